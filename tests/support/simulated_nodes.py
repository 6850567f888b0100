"""Simulated nodes of eight H100s, which answer an acceptance's tasks in place of real agents."""

import importlib.util
import random
from dataclasses import dataclass, field
from queue import SimpleQueue

import pytest

from support import CONFIGS, topologies
from trainbench.health.job import Accept
from trainbench.jobs.driver import drive
from trainbench.jobs.plan import Request
from trainbench.launch import hardware, protocol, sysfs
from trainbench.launch.ray import RayLauncher
from trainbench.launch.survey import survey_node
from trainbench.network.links import schedule
from trainbench.network.spec import ROW_MARK, row_of

GPUS = 8
STEPS = {"steps": [], "step_us": [], "input_us": [], "forward_us": [], "work_per_forward": 3}
HEALTHY = {"matmul": 690e12, "memory": 3e12, "host_copy": 52e9, "in_node": 470e9}
RANK_BYTES_PER_S, NOISE = 47e9, 0.01
WORDS = "launcher=ray", "launcher.address=simulated", f"launcher.gpus_per_node={GPUS}"


def nvml_stand_in():
    spec = importlib.util.spec_from_file_location("pynvml", CONFIGS / "nvml/pynvml.py")
    spec.loader.exec_module(nvml := importlib.util.module_from_spec(spec))
    return nvml


def survey_of(tree):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "pynvml", nvml_stand_in())
        patch.setenv(sysfs.ROOT_VARIABLE, str(tree.root))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        return survey_node({"torch": "2"}, GPUS, uses_gpus=True)


def healthy_survey(folder):
    return survey_of(topologies.hgx(folder))


@dataclass
class Node:
    """How a node differs from a healthy one. Tasks are named by the end of their function."""

    survey: object = None
    speed: dict = field(default_factory=dict)  # factors on figures; on GPU 3, or on all if `whole`
    whole: bool = False
    slow_in: range = range(10**6)  # the timings of its devices, counted from 0, that `speed` slows
    results: tuple = ("right", "right")  # GPU 3's fingerprints, or every GPU's if `whole`
    dies_in: str | None = None  # a task, or "start"
    falls_silent_in: str | None = None
    crashes_in: str | None = None  # a task in which its ranks exit, and so do all their peers
    counters: dict = field(default_factory=dict)  # what it reports from the second reading on
    timings: int = 0
    readings: int = 0


class SimulatedLink:
    def __init__(self, survey, nodes):
        self.inbox, self.survey, self.nodes = SimpleQueue(), survey, nodes
        self.living, self.random = set(range(len(nodes))), random.Random(0)

    def say(self, node, report):
        for line in protocol.encode_report(node, report).splitlines():
            self.inbox.put(line)

    def close(self):
        pass

    def send(self, data):
        order = protocol.ORDERS.validate_json(data)
        if isinstance(order, protocol.Task):
            self.run(order)
            return
        for number in sorted(self.living):
            if isinstance(order, protocol.Setup):
                self.say(number, protocol.Started(host=host_of(number)))
                if self.survives(number, "start"):
                    self.say(number, protocol.Ready(host=host_of(number)))
            else:
                self.say(number, protocol.NodeHeartbeat())

    def survives(self, number, name):
        node = self.nodes[number]
        if node.dies_in and name.endswith(node.dies_in):
            self.say(number, protocol.Gone(reason="The actor died."))
            self.living.discard(number)
        if node.falls_silent_in and name.endswith(node.falls_silent_in):
            self.living.discard(number)
        return number in self.living

    def run(self, task):
        members = task.members or list(range(len(self.nodes)))
        answering = {number for number in members if self.survives(number, task.function)}
        crashing = {n for n in members if task.function.endswith(self.nodes[n].crashes_in or "?")}
        is_joint = task.rendezvous and task.rendezvous.port
        all_fail = is_joint and (crashing or len(answering) < len(members))
        for place, number in enumerate(members):
            for gpu in range(task.processes if number in answering else 0):
                rank, fails = place * task.processes + gpu, bool(all_fail or number in crashing)
                value = None if fails else self.answer(task, members, number, gpu)
                self.say(number, protocol.Exit(task=task.id, rank=rank, code=fails, value=value))

    def noisy(self, value):
        return value * self.random.gauss(1, NOISE)

    def answer(self, task, members, number, gpu):
        node, is_first = self.nodes[number], number == members[0] and gpu == 0
        is_affected = node.whole or gpu == 3
        match task.function.rpartition(".")[2]:
            case "node:survey":
                return node.survey or self.survey
            case "rendezvous:free_port":
                return 1
            case "counters:read":
                node.readings += 1
                return {"machine": str(number)} | (node.counters if node.readings > 1 else {})
            case "devices:measure":
                speed = node.speed if is_affected and node.timings in node.slow_in else {}
                node.timings += gpu == GPUS - 1
                figures = task.argument["figures"]
                return {"values": {n: self.noisy(HEALTHY[n] * speed.get(n, 1)) for n in figures}}
            case "devices:fingerprints":
                return node.results if is_affected else ("right", "right")
            case "devices:read_storage":
                return {"bytes_per_s": self.noisy(2e9 * node.speed.get("storage", 1))}
            case "collectives:sweep" if is_first:
                sweep = task.argument["sweep"]
                for name in sweep["collectives"]:
                    row = row_of(name, len(members), GPUS * len(members), sweep["sizes"][0], 0.006)
                    text = ROW_MARK + row.model_dump_json()
                    self.say(number, protocol.Output(task=task.id, rank=0, text=text))
            case "transfers:measure" if is_first:
                return self.links(task.argument, members)
            case "timing:measure":
                self.say(number, protocol.Reading())
                launch = {"seconds": [0.17] * 5, "warm_up_steps": 3, "is_settled": True}
                launch |= {"peak_memory_bytes": 1, "parameters": 1, "tokens_per_sample": 2048}
                return {"launch": launch if is_first else None, "steps": STEPS}
        return None

    def links(self, spec, members):
        found = []
        for turn in schedule(len(members), GPUS, spec["net"]["pair_rounds"], spec["across_rails"]):
            for sender, receiver in turn.pairs:
                sends, receives = (self.nodes[members[end]].speed for end in (sender, receiver))
                factor = min(sends.get("send", 1), receives.get("receive", 1))
                rate = round(self.noisy(RANK_BYTES_PER_S * factor))
                link = {"sender": sender, "receiver": receiver, "rail_shift": turn.rail_shift}
                link |= dict.fromkeys(["bytes_per_s", "best_bytes_per_s"], GPUS * rate)
                found.append(link | {"by_rank": [rate] * GPUS})
        return found


def host_of(number):
    return f"gpu{number:04}"


def simulated_acceptance(folder, survey, nodes, *overrides):
    """The finished job. `nodes` is a list of `Node`s."""
    words = [*WORDS, f"nodes={len(nodes)}", "tracking=off", f"out={folder}", *overrides]
    job = Accept.draft(Request.of("accept", words)).create()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RayLauncher, "connect", lambda *_: SimulatedLink(survey, nodes))
        drive(job)
    return job
