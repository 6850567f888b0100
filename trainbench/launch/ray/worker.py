"""Joins this node to a private Ray head, until standard input ends.

Arguments: the head's address, then flags of `ray start`.
"""

import os
import sys
import threading
from contextlib import ExitStack

from trainbench.launch.ray.cluster import OBJECT_STORE_BYTES, use_temporary_home
from trainbench.launch.rendezvous import address_toward
from trainbench.launch.supervisor import kill_descendants

ANY_PORT = ("min-worker-port", "max-worker-port", "dashboard-agent-listen-port")


def main() -> None:
    head, *flags = sys.argv[1:]
    own_address = address_toward(head.rpartition(":")[0])
    with ExitStack() as stack:
        flags.append(f"--temp-dir={use_temporary_home(stack)}")
        # These are private names of Ray's. tests/unit/test_library_internals.py checks them.
        from ray._private import ray_constants, services
        from ray.scripts import scripts

        # The setting that stops Ray's probe of a public address also forbids joining a cluster.
        # So allow joining in this process, and replace the probe with the known address.
        ray_constants.ENABLE_RAY_CLUSTER = True
        vars(services)["node_ip_address_from_perspective"] = lambda _=None: own_address
        threading.Thread(target=_end_with_input, args=[stack], daemon=True).start()
        flags += [f"--address={head}", f"--node-ip-address={own_address}", "--disable-usage-stats"]
        flags += [f"--object-store-memory={OBJECT_STORE_BYTES}", *(f"--{p}=0" for p in ANY_PORT)]
        scripts.start.main(["--block", *flags])


def _end_with_input(stack: ExitStack) -> None:
    while os.read(0, 1024):
        pass
    kill_descendants()  # if asked with a signal, Ray would drain the node for half a minute
    stack.close()
    os._exit(0)


if __name__ == "__main__":
    main()
