"""Advice from a fit: which jobs were outliers, what to measure next, and what bandwidth to buy."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from trainbench.core.findings import Finding, warning
from trainbench.core.statistics import Estimate
from trainbench.report.text import plural, seconds_text
from trainbench.scaling.predict.fit import Fit, estimates
from trainbench.scaling.predict.model import Values, may_fit
from trainbench.scaling.predict.setup import Case, Measurement, Network, Setup
from trainbench.scaling.predict.stored import ModelledPoint, is_informative
from trainbench.scaling.predict.text import network_text, rounded

DEFAULT_FACTORS = (1, 2, 4, 8)  # times the most nodes that were measured
NEARLY_AS_USEFUL = 0.8  # prefer a smaller job if it gives this share of the best job's information
DIFFERENT_ABOVE = 1.25  # bandwidths that are closer than this may be noise on one fabric
SIXTEEN_BITS = {"bf16", "fp16"}  # which run at the same speed
BANDWIDTH_GRID = 2 ** np.arange(14, 46, 1 / 16)  # bytes/s, from 16 kB/s to 70 TB/s


def default_nodes(measurements: Sequence[Measurement]) -> list[int]:
    widest = max(one.case.setup.nodes for one in measurements)
    return [factor * widest for factor in DEFAULT_FACTORS]


def modelled_points(found: Fit) -> list[ModelledPoint]:
    return [
        ModelledPoint(
            name=one.name,
            nodes=one.case.setup.nodes,
            measured_seconds=one.seconds,
            model_seconds=seconds,
        )
        for one, seconds in zip(found.measurements, found.fitted_seconds, strict=True)
    ]


def misfit_findings(found: Fit) -> Iterator[Finding]:
    """What the model cannot explain: tables that disagree, a cliff, and sick jobs."""
    if tables := found.disagreeing_tables:
        message = (
            f"On several nodes, the jobs of {tables[0]} are far slower than those of {tables[1]}, "
            "so they probably ran on different fabrics. Give each table a bandwidth column, or "
            "use only one."
        )
        yield warning("mixed_fabrics", message)
        return
    if cliff := found.cliff:
        slow = [job for job in cliff.jobs if found.is_far_slower(*job)]
        message = (
            f"On more than {plural(cliff.beyond_nodes, 'node')}, {len(slow)} of "
            f"{plural(len(cliff.jobs), 'job')} took far longer than the model says, typically "
            f"{median(factor for _, factor in slow):.1f} times as long. Either scaling has a cliff "
            "there or the cluster was sick, so the data cannot tell what such sizes take."
        )
        yield warning("scaling_cliff", message)
    if sick := found.sick():
        listed = ", ".join(
            f"{one.name} ({factor:.1f}x, {one.case.setup.model} on "
            f"{plural(one.case.setup.nodes, 'node')})"
            for one, factor in sick
        )
        message = f"These jobs took far longer than the model says, and may be sick: {listed}."
        yield warning("sick_job", f"{message} They have next to no weight in the fit.")


def assumption_findings(found: Fit, cases: Sequence[Case]) -> Iterator[Finding]:
    """What the predictions for these cases take from the priors or from a doubtful bandwidth."""
    measured = [one.case for one in found.measurements if one.case.setup.nodes > 1]
    is_unswept = not any(case.network.bytes_per_s for case in measured)
    if is_unswept and any(case.network.bytes_per_s and case.setup.nodes > 1 for case in cases):
        message = (
            "No job ran on a fabric of known bandwidth, so training is assumed to reach about "
            f"{found.best.bandwidth_share:.0%} of a stated one."
        )
        yield warning("assumed_bandwidth", message)
    elif (share := found.parameters().get("bandwidth_share")) and (
        share.low or 0
    ) > DIFFERENT_ABOVE:
        message = (
            f"The jobs reached {share.value:.0%} of the bandwidth that was swept or stated. Check "
            "that it is of the same fabric, and of all adapters of a node."
        )
        yield warning("implausible_speed", message)
    for name in sorted({c.setup.precision for c in cases if not knows_precision(found, c.setup)}):
        message = f"No job ran in {name}, and its speed does not follow from another precision."
        yield warning("unmeasured_precision", message)


def is_supported(found: Fit, case: Case) -> bool:
    """Whether the measurements bear on the case. If not, even a narrow interval is a guess."""
    setup = case.setup
    if found.is_beyond_cliff(setup) or (found.disagreeing_tables and setup.nodes > 1):
        return False
    return knows_fabric(found, case) and knows_precision(found, setup)


def knows_precision(found: Fit, setup: Setup) -> bool:
    alike = SIXTEEN_BITS if setup.precision in SIXTEEN_BITS else {setup.precision}
    return any(one.case.setup.precision in alike for one in found.measurements)


def knows_fabric(found: Fit, case: Case) -> bool:
    """Whether anything but a guess says how fast the case's nodes can talk to each other."""
    spans_nodes = any(one.case.setup.nodes > 1 for one in found.measurements)
    return bool(case.setup.nodes == 1 or case.network.bytes_per_s or spans_nodes)


def measure_next(found: Fit, target: Case) -> str:
    """Name the one measurement that would narrow the target's interval most, or nearly so."""
    setup = target.setup
    if found.disagreeing_tables:
        return "a `net` sweep of each fabric, for a bandwidth column in its table"
    if found.cliff and found.is_beyond_cliff(setup):
        nodes = min(one.case.setup.nodes for one, _ in found.cliff.jobs)
        return f"a repeat of a slow job on {plural(nodes, 'node')} that `net` has found healthy"
    stated = [one.case.network for one in found.measurements if one.case.network.bytes_per_s]
    spans_nodes = any(one.case.setup.nodes > 1 for one in found.measurements)
    if target.network.bytes_per_s and spans_nodes and not stated:
        return "a `net` sweep of the fabric on which these jobs ran"
    sizes = sorted({setup.nodes, *(2**power for power in range(setup.nodes.bit_length()))})
    batches = {n: (setup.global_batch, setup.global_batch * n / setup.nodes) for n in sizes}
    options = [setup.resized(nodes, batch) for nodes in sizes for batch in batches[nodes]]
    fewest = 1 if knows_fabric(found, target) else 2
    options = [one for one in options if one.nodes >= fewest and not one.problem()]
    options = list(filter(may_fit, options)) or [setup]
    if not knows_precision(found, setup):  # the smallest job shows its speed as well as any
        return f"{_step_time_of(options[0])} precision={setup.precision}"
    network = stated[-1] if stated else target.network
    cases = [target, *(Case(one, network) for one in options)]
    wanted, *measurable = np.log(found.draws(cases, with_noise=False)).T
    # How much each measurement would reduce the target's variance, assuming normal distributions.
    gains = [np.cov(wanted, x)[0, 1] ** 2 / (x.var() + found.noise**2) for x in measurable]
    pairs = zip(options, gains, strict=True)
    best = next(one for one, gain in pairs if gain >= NEARLY_AS_USEFUL * max(gains))
    return _step_time_of(best)


def _step_time_of(job: Setup) -> str:
    return (
        f"the step time of {job.model} on {plural(job.nodes, 'node')}, with {job.layout} "
        f"global_batch={job.global_batch}"
    )


def needed_bandwidth(found: Fit, case: Case, baseline: Case, efficiency: float) -> str:
    """Say which bandwidth per node keeps this share of the baseline's throughput per GPU."""
    cases = [Case(case.setup, case.network._replace(bytes_per_s=rate)) for rate in BANDWIDTH_GRID]
    reached = estimates(efficiency_draws(found, cases, baseline))
    goal = f"{efficiency:.0%} efficiency on {plural(case.setup.nodes, 'node')}"
    if reached[-1].value < efficiency:
        return (
            f"No bandwidth gives {goal}. Latency and the small share of work for each GPU keep it "
            f"at about {reached[-1].value:.0%} or less."
        )

    def first_rate(end: str) -> float:
        pairs = zip(BANDWIDTH_GRID, reached, strict=True)
        return next((rate for rate, one in pairs if getattr(one, end) >= efficiency), math.inf)

    value, low, high = (first_rate(end) * 8 / 1e9 for end in ("value", "high", "low"))
    scale, unit = (1, "Gbit/s") if value >= 1 else (1000, "Mbit/s")
    if high == math.inf:
        least = f"{_two_digits(scale * low)} {unit} per node"
        return f"{goal} needs at least {least}, and may be out of reach."
    rates = f"{_two_digits(scale * low)} to {_two_digits(scale * high)}"
    return f"{goal} needs {_two_digits(scale * value)} {unit} per node ({rates})."


def _two_digits(number: float) -> str:
    return f"{float(f'{number:.2g}'):,g}"


def efficiency_draws(found: Fit, cases: Sequence[Case], baseline: Case) -> Values:
    """The throughput per GPU of each case, as a share of the baseline's."""
    everything = [baseline, *cases]
    samples = np.array([case.setup.global_batch / case.setup.ranks for case in everything])
    rates = samples / found.draws(everything, with_noise=False)
    return rates[:, 1:] / rates[:, :1]


def compare_fabrics(found: Fit, target: Setup, swept: Sequence[Network] = ()) -> str | None:
    """One sentence on the slowest and the fastest fabric that were measured, if there are two.

    One fabric can read differently at two sizes, so only jobs of one size are compared.
    """
    jobs = [one for one in found.measurements if one.case.setup.nodes > 1]
    sizes = sorted({one.case.setup.nodes for one in jobs}, reverse=True)
    by_size = ([one.case.network for one in jobs if one.case.setup.nodes == n] for n in sizes)
    if not (pair := next(filter(None, map(_extremes, [*by_size, swept])), None)):
        return None
    slow, fast = pair
    draws = found.draws([Case(target, slow), Case(target, fast)], with_noise=False)
    (gain,) = estimates(draws[:, :1] / draws[:, 1:])
    words = [network_text(fast), "instead of", network_text(slow), _measured_gain(jobs, slow, fast)]
    return " ".join(filter(None, [*words, _predicted_gain(gain, target)])) + "."


def _measured_gain(jobs: Sequence[Measurement], slow: Network, fast: Network) -> str | None:
    """What the faster fabric did for the widest job that ran on both."""

    def on(network: Network) -> dict[str, Measurement]:
        near = (
            one
            for one in jobs
            if _rate(one.case.network) and not _extremes([one.case.network, network])
        )
        return {one.case.setup.model_dump_json(exclude={"recording"}): one for one in near}

    before, after = on(slow), on(fast)
    pairs = [(one, after[job]) for job, one in before.items() if after.get(job, one) is not one]
    if not pairs:
        return None
    old, new = max(pairs, key=lambda pair: pair[0].case.setup.nodes)
    return (
        f"made a step on {old.case.setup.nodes:,} nodes {old.seconds / new.seconds:.2f} times as "
        f"fast ({seconds_text(new.seconds)} against {seconds_text(old.seconds)}), and"
    )


def _predicted_gain(gain: Estimate, target: Setup) -> str:
    step = f"a step on {plural(target.nodes, 'node')}"
    if not is_informative(gain):
        return f"would speed up {step} by a factor that the data cannot tell"
    return f"would make {step} {rounded(gain, ' times')} as fast"


def _rate(network: Network) -> float:
    return network.bytes_per_s or 0


def _extremes(networks: Sequence[Network]) -> tuple[Network, Network] | None:
    ordered = sorted(filter(_rate, networks), key=_rate)
    if ordered and _rate(ordered[-1]) > DIFFERENT_ABOVE * _rate(ordered[0]):
        return ordered[0], ordered[-1]
    return None
