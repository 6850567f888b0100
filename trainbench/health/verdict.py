"""Sums up the cycles and faults of an acceptance as its verdict, with a finding for each node."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from trainbench.core.findings import Finding, error, has_error, note
from trainbench.health.plan import AcceptPlan
from trainbench.health.result import Acceptance, Cycle, Fault, Moment, Progress, Reading
from trainbench.report.text import duration

MAX_FINDINGS_PER_CODE = 20  # a burn-in may find the same thing, with other numbers, in every cycle
# The message of such a finding names its subject before a colon, and the details vary by cycle.
RECURRING = ("slow_cluster", "not_judged")
# What a fault does to a training job, with the gravest first. A node's finding has its first code.
HARM = {
    "corruption": "A job on it would train a wrong model without any error.",
    "node_lost": "A job on it would stop, and lose its work since the last checkpoint.",
    "check_failed": "A job on it would crash or hang.",
    "gpu_missing": "A job on it would not start.",
    "software": "A job on it would be refused, or give other results.",
    "hardware_errors": "A job on it is likely to crash.",
    "storage_unusable": "A job on it could not use its data.",
    "slow_device": "Every step of a job would wait for it.",
    "slow_node": "Every step of a job would wait for it.",
    "slow_link": "Every collective of a job would wait for it.",
    "adapter_down": "A job on it would hang, or wait for it in every collective.",
    "adapter_slow": "Every collective of a job would wait for it.",
    "memlock": "A job on it could not use RDMA.",
    "slow_storage": "A job would wait for it whenever it loads data or a checkpoint.",
}


def acceptance_of(
    plan: AcceptPlan, progress: Progress, cycles: Iterable[Cycle], *, is_complete: bool
) -> Acceptance:
    by_host = faults_by_host(progress.faults)
    worst: defaultdict[str, dict[str, Reading]] = defaultdict(dict)
    kinds, timeline, seconds, last = dict[str, str](), [], 0.0, None
    of_cycles: list[Finding] = []
    for number, last in enumerate(cycles):
        kinds |= last.kinds
        seconds += last.seconds
        for host, readings in last.readings.items():
            for figure, one in readings.items():
                if one.share < worst[host].setdefault(figure, one).share:
                    worst[host][figure] = one
        place = f"cycle {number + 1}"
        of_cycles += [one.replace(file=place) if number else one for one in last.findings]
        timeline.append(_moment(last, seconds, by_host))
    others = without_repeats(of_cycles)
    findings = [_finding(faults, plan.config.nodes) for faults in by_host.values()]
    findings += sorted(others, key=lambda one: ("error", "warning", "note").index(one.level))
    return Acceptance(
        verdict="fail" if has_error(findings) else "pass" if is_complete else "unfinished",
        exclude=[host for host in progress.hosts if host in by_host],
        findings=findings,
        id=plan.id,
        created=plan.created,
        complete=is_complete,
        hosts=progress.hosts,
        faults=progress.faults,
        cycles=progress.cycles,
        seconds=progress.seconds,
        rounds=last.rounds if last else 0,
        kinds=kinds,
        readings=worst,
        typical=last.typical if last else [],
        training=last.training if last else None,
        checks=last.checks if last else {},
        system=last.system if last else {},
        timeline=timeline,
    )


def without_repeats(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Keep the first finding on each subject, so that one lasting fault does not hide others."""
    by_subject = defaultdict(list)
    for one in findings:
        subject = one.message.partition(": ")[0] if one.code in RECURRING else one.message
        by_subject[one.level, one.code, subject].append(one)
    counts = Counter[tuple[str, str]]()
    for (level, code, _), same in by_subject.items():
        counts[level, code] += 1
        first, cycles = same[0], len({one.file for one in same})
        if counts[level, code] <= MAX_FINDINGS_PER_CODE:
            again = f" This was found in {cycles:,} cycles." if cycles > 1 else ""
            yield first.replace(message=first.message + again) if level == "error" else first
    for (severity, code), count in counts.items():
        if (more := count - MAX_FINDINGS_PER_CODE) > 0:
            yield note(code, f"The files in cycles/ have {more:,} more of these {severity}s.")


def faults_by_host(faults: Iterable[Fault]) -> dict[str, list[Fault]]:
    """The gravest fault of a host comes first, and so does the host with the gravest."""
    found, order = defaultdict(list), list(HARM)
    for fault in sorted(faults, key=lambda one: (order.index(one.code), -(one.slowdown or 0))):
        found[fault.host].append(fault)
    return found


def slowdown_of(faults: Iterable[Fault]) -> float | None:
    return max(filter(None, (fault.slowdown for fault in faults)), default=None)


def cost_text(slowdown: float, nodes: int) -> str:
    """The end of a sentence about a job."""
    lost = 1 - 1 / slowdown
    return (
        f"would take {slowdown - 1:.0%} longer, which wastes {lost * 24 * nodes:,.0f} node-hours "
        "a day"
    )


def _finding(faults: Sequence[Fault], nodes: int) -> Finding:
    gravest, first = faults[0], min(faults, key=lambda fault: fault.after_seconds)
    sentences = [f"Drain {gravest.host}.", *(fault.evidence for fault in faults)]
    if first.cycle:
        when = f"cycle {first.cycle + 1}, after {duration(first.after_seconds)}"
        sentences.append(f"It was healthy until {when}.")
    if (slowdown := slowdown_of(faults)) and slowdown >= 1.005:
        sentences.append(f"With it, training on all {nodes:,} nodes {cost_text(slowdown, nodes)}.")
    if not gravest.slowdown or len(sentences) == len(faults) + 1:
        sentences.append(HARM[gravest.code])
    return error(gravest.code, " ".join(sentences))


def _moment(cycle: Cycle, seconds: float, hosts: Iterable[str]) -> Moment:
    readings = {host: cycle.readings[host].values() for host in hosts if host in cycle.readings}
    return Moment(
        after_seconds=seconds,
        shares={host: min(one.share for one in found) for host, found in readings.items()},
        tokens_per_s_per_device=cycle.training.tokens_per_s_per_device if cycle.training else None,
    )
