"""The bridge process, which relays between the driver's pipes and one Ray actor per node."""

import asyncio
import os
import signal
import sys
import threading
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from trainbench.config.launcher import Ray, is_dashboard
from trainbench.core.errors import InfrastructureError, TrainbenchError, is_our_bug
from trainbench.launch.link import Lost
from trainbench.launch.protocol import Gone, encode_report
from trainbench.launch.ray import BridgeRequest, Cluster, cluster

CLOSE_TIMEOUT_S = 3


def main() -> None:
    # Read a duplicate, because the interpreter cannot exit while a thread reads sys.stdin.
    stdin = os.fdopen(os.dup(0), "rb")
    request = BridgeRequest.model_validate_json(stdin.readline())
    launcher = request.resources.launcher
    address = launcher.address if isinstance(launcher, Ray) else None
    orders: SimpleQueue[bytes] = SimpleQueue()

    def read_orders() -> None:
        for line in stdin:
            orders.put(line)
        os.kill(os.getpid(), signal.SIGTERM)  # this also ends a wait for the cluster

    code = 0
    try:
        with ExitStack() as stack:
            if request.probe:
                print(_probe(str(address)).model_dump_json())
                return
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            threading.Thread(target=read_orders, daemon=True).start()
            env = request.env if address else {"HOME": str(Path.home())} | request.env
            if address:
                cluster.attach(address)
            else:
                cluster.start_private(request.resources, stack)
            signal.signal(signal.SIGTERM, _exit_once)  # Ray has replaced the handler with its own
            asyncio.run(_relay(_actors(request, env, not address, stack), orders))
    except SystemExit:
        pass
    except Exception as error:  # Ray raises many types, and each means that the cluster failed
        if is_our_bug(error):
            traceback.print_exc()
        text = str(error) if isinstance(error, TrainbenchError) else f"Ray failed: {error}"
        print(" ".join(text.split()), file=sys.stderr)
        code = InfrastructureError.exit_code
    os._exit(code)


def _exit_once(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit()


def _probe(address: str) -> Cluster:
    if is_dashboard(address):
        from ray.util.state import list_nodes

        cluster.check_reachable(address)
        alive = list_nodes(address, [("state", "=", "ALIVE")], limit=10_000)
        nodes, dashboard = [node.resources_total for node in alive], str(address)
    else:
        dashboard, nodes = cluster.attach(address) or "", cluster.node_resources()
    return Cluster(gpus=[int(node.get("GPU", 0)) for node in nodes], dashboard=dashboard or None)


def _actors(
    request: BridgeRequest, env: dict[str, str], private: bool, stack: ExitStack
) -> list[Any]:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    resources, bundle = request.resources, cluster.bundle_of(request.resources)
    group = cluster.reserve(resources, bundle)
    stack.callback(ray.util.remove_placement_group, group)
    # Limit the ranks' threads to their share of the CPUs, except on a private cluster's GPU nodes.
    if not (private and resources.device == "cuda"):
        cpus = cluster.cpus_of(resources, cluster.node_resources())  # an autoscaler may add nodes
        env = {"OMP_NUM_THREADS": str(max(cpus // resources.local_ranks, 1))} | env
    host: Any = ray.remote(cluster.AgentHost)
    options = {"num_cpus": bundle.pop("CPU"), "num_gpus": bundle.pop("GPU", 0), "resources": bundle}
    options["max_concurrency"] = 3  # a read, a write and the close
    places = (PlacementGroupSchedulingStrategy(group, node) for node in range(resources.nodes))
    actors = [
        host.options(**options, scheduling_strategy=place).remote(node, env, private)
        for node, place in enumerate(places)
    ]

    @stack.callback
    def close() -> None:
        with suppress(ray.exceptions.RayError):
            closing = [actor.close.remote() for actor in actors]
            ray.wait(closing, num_returns=len(closing), timeout=CLOSE_TIMEOUT_S)

    return actors


async def _relay(actors: list[Any], orders: SimpleQueue[bytes]) -> None:
    loop, pending = asyncio.get_running_loop(), [asyncio.Queue[bytes]() for _ in actors]

    def broadcast() -> None:
        while order := orders.get():
            for queue in pending:
                loop.call_soon_threadsafe(queue.put_nowait, order)

    async def write(actor: Any, queue: asyncio.Queue[bytes]) -> None:
        while True:  # one call at a time, so that orders arrive in sequence
            await actor.write.remote(await queue.get())

    async def read(actor: Any) -> None:
        while True:
            for item in await actor.read.remote():
                if isinstance(item, Lost):
                    raise InfrastructureError(item.reason)
                sys.stdout.buffer.write(item + b"\n")
            sys.stdout.buffer.flush()

    async def serve(node: int) -> None:
        try:
            await asyncio.gather(read(actors[node]), write(actors[node], pending[node]))
        except Exception as error:
            reason = " ".join(str(error).split())[-500:]
            sys.stdout.buffer.write(encode_report(node, Gone(reason=reason)))
            sys.stdout.buffer.flush()

    threading.Thread(target=broadcast, daemon=True).start()
    await asyncio.gather(*map(serve, range(len(actors))), asyncio.Event().wait())


if __name__ == "__main__":
    main()
