"""Finds the ranks that need longer than their peers for the same work, and what that costs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import mul
from statistics import fmean
from typing import NamedTuple

from trainbench.core.findings import Finding, warning
from trainbench.core.ranges import hostlist, ranges
from trainbench.disturbance.significance import is_above_zero
from trainbench.report.text import seconds_text
from trainbench.training.spec import RankSteps

# A rank is reported if it costs this share of the step time. Healthy GPUs differ by some percent
# under a power cap, and CPU cores by more, with their clocks and their neighbours' use of caches.
MIN_GPU_COST, MIN_CPU_COST = 0.1, 0.2
MAX_FINDINGS = 8  # each is about one host, and one more lists the remaining hosts


class Lag(NamedTuple):
    """One rank in one run, against a healthy rank. The times are sums over the run's steps."""

    host: str
    rank: int
    steps: int
    step_s: float
    own_s: float  # for its input and its compute, without waiting for its peers
    healthy_s: float  # the same for the healthy rank
    extra_input_s: float = 0  # the part of the difference that it spent on input
    # The measured difference in each block of steps, in microseconds. The profiler has no blocks.
    differences: Sequence[float] = ()

    @property
    def cost_s(self) -> float:
        """`own_s` is an estimate. If it exceeds the step, the difference is scaled down too."""
        return (self.own_s - self.healthy_s) * self.step_s / max(self.own_s, self.step_s, 1e-9)


def healthy_rank(own_s: Sequence[float]) -> int:
    """The rank at the lower quartile. The median would be a slow one if half of the ranks are."""
    return sorted(range(len(own_s)), key=own_s.__getitem__)[(len(own_s) - 1) // 4]


def host_of(rank: int, ranks: int, hosts: Sequence[str]) -> str:
    return hosts[rank * len(hosts) // ranks]


def lags_of(ranks: Sequence[RankSteps], hosts: Sequence[str]) -> list[Lag]:
    if not (ranks and ranks[0].steps):
        return []
    inputs = [_seconds(rank, rank.input_us) for rank in ranks]
    own = [
        input_s + rank.work_per_forward * _seconds(rank, rank.forward_us)
        for input_s, rank in zip(inputs, ranks, strict=True)
    ]
    healthy = healthy_rank(own)
    healthy_blocks = _measured_blocks(ranks[healthy])
    return [
        Lag(
            host=host_of(index, len(ranks), hosts),
            rank=index,
            steps=sum(rank.steps),
            step_s=_seconds(rank, rank.step_us),
            own_s=own[index],
            healthy_s=own[healthy],
            extra_input_s=inputs[index] - inputs[healthy],
            differences=[
                a - b for a, b in zip(_measured_blocks(rank), healthy_blocks, strict=True)
            ],
        )
        for index, rank in enumerate(ranks)
    ]


def lags_in_mean_step(own_s: Sequence[float], step_s: float, hosts: Sequence[str]) -> list[Lag]:
    """The lags from each rank's own time in a mean step, as the profiler measures it."""
    healthy_s = own_s[healthy_rank(own_s)]
    return [
        Lag(host_of(rank, len(own_s), hosts), rank, 1, step_s, seconds, healthy_s)
        for rank, seconds in enumerate(own_s)
    ]


def _seconds(rank: RankSteps, block_means_us: list[int]) -> float:
    return float(sum(map(mul, block_means_us, rank.steps))) / 1e6


def _measured_blocks(rank: RankSteps) -> list[int]:
    return [a + b for a, b in zip(rank.input_us, rank.forward_us, strict=True)]


def pooled(runs: Sequence[Sequence[Lag]]) -> list[Lag]:
    """Add up each rank's runs. A rank that moved to another host counts as another rank."""
    by_rank = defaultdict(list)
    for lag in (lag for run in runs for lag in run):
        by_rank[lag.host, lag.rank].append(lag)
    return [
        Lag(
            host,
            rank,
            steps=sum(lag.steps for lag in lags),
            step_s=sum(lag.step_s for lag in lags),
            own_s=sum(lag.own_s for lag in lags),
            healthy_s=sum(lag.healthy_s for lag in lags),
            extra_input_s=sum(lag.extra_input_s for lag in lags),
            differences=[difference for lag in lags for difference in lag.differences],
        )
        for (host, rank), lags in by_rank.items()
    ]


def stragglers(runs: Sequence[Sequence[Lag]], *, on_gpus: bool) -> Iterator[Finding]:
    """Give a warning for each host that has slow ranks, starting with the most costly."""
    lags, step_s = pooled(runs), sum(run[0].step_s for run in runs if run)
    min_cost_s = (MIN_GPU_COST if on_gpus else MIN_CPU_COST) * step_s
    by_host = defaultdict(list)
    for lag in sorted(lags, key=lambda lag: -lag.cost_s):
        # Uneven batches, an MoE's routing and single stalls hit every rank by turns.
        if lag.cost_s > min_cost_s and (
            not lag.differences or is_above_zero(lag.differences, len(lags))
        ):
            by_host[lag.host].append(lag)
    hosts = list(by_host)
    for host in hosts[:MAX_FINDINGS]:
        yield warning("straggler", _message(by_host[host]))
    if rest := hosts[MAX_FINDINGS:]:
        slow = ranges(lag.rank for host in rest for lag in by_host[host])
        yield warning("straggler", f"Ranks {slow} on {hostlist(rest)} are slow too, by less.")


def _message(lags: list[Lag]) -> str:
    worst, slow = lags[0], ranges(lag.rank for lag in lags)
    who = f"Rank {slow} on {worst.host} is"
    if len(lags) > 1:
        who = f"Ranks {slow} on {worst.host} are"
    is_input = worst.extra_input_s > (worst.own_s - worst.healthy_s) / 2
    what = "slow to read input" if is_input else "slow"
    cost, share = seconds_text(worst.cost_s / worst.steps), worst.cost_s / worst.step_s
    message = f"{who} {what}. The other ranks wait about {cost} in each step ({share:.0%} of it)"
    if worst.differences and not is_input:
        measured = seconds_text(fmean(worst.differences) / 1e6)
        message += f", judging by the {measured} lost in the timed part of the forward pass"
    return f"{message}."
