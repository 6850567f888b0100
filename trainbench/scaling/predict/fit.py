"""Fitting the model to measured jobs, and predicting with 80% intervals.

The fit is Bayesian, in the logarithms of times and parameters. Wide priors decide only what the
measurements leave open. A prediction evaluates the model on many draws from the posterior, each a
`Cluster`, and takes quantiles. The same draws serve every fabric, so a better fabric never raises
a quantile. A "sick" job is an outlier that ran far slower than the model says.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import NormalDist, median
from typing import NamedTuple

import numpy as np

from trainbench.core.statistics import Estimate
from trainbench.scaling.predict.model import Cluster, Values, parts_of, slowest_deviations, work_of
from trainbench.scaling.predict.setup import Case, Measurement, Setup

# Each parameter's typical value on GPUs and on CPUs, and the factor by which it commonly differs
# (one standard deviation). docs/concepts/scaling.md says where they come from.
PRIORS = {
    "matmul_flops_per_s": (4e14, 5e10, 3),  # centred on the measurements before it is used
    "fp8_speed": (1.5, 1, 1.3),
    "fp32_speed": (0.25, 1, 3),
    "attention_speed": (0.6, 0.6, 1.6),
    "activation_flops": (2000, 100, 3),
    "logit_flops": (4000, 200, 3),
    "weight_flops": (1500, 75, 3),
    "optimizer_flops": (6000, 300, 3),
    "recompute_share": (1 / 3, 1 / 3, 1.25),
    "launch_seconds": (1e-3, 2e-3, 3),
    "launch_hiding": (4, 1e-6, 2),
    "jitter": (0.01, 0.03, 3),
    "overlap": (2, 1, 5),  # as odds, so that the share stays below 1
    "inside_bytes_per_s": (2e11, 1e9, 3),
    "inside_latency_seconds": (3e-6, 2e-4, 2),
    "between_bytes_per_s": (1e11, 1e9, 4),
    "between_latency_seconds": (15e-6, 2e-4, 2),
    "bandwidth_share": (0.9, 1, 1.3),
    "latency_factor": (1, 1, 2),
}
# The noise between repeats of a job, and how far one set of kernels is off the model. The fit
# estimates both, and gives each of these guesses the weight of GUESS_WEIGHT measurements.
NOISE_GUESS, KERNEL_GUESS, GUESS_WEIGHT = 0.03, 0.05, 1
# No fit claims less noise than MIN_SPREAD, unless repeated timings show less.
MIN_SPREAD, MIN_SHOWN_SPREAD, MIN_JITTER = 0.002, 1e-7, 1e-8
SPLIT_NOISE = 2  # profiling disturbs a step, so its parts are this many times as noisy as the whole
FREEDOM = 2  # of Student's t for the noise, whose long tails keep sick jobs from bending the fit
# What each doubling beyond the measured range adds to the standard deviation: of communication
# for nodes, and of compute for the sizes of the model, the micro-batch and the parallel groups.
NETWORK_PER_DOUBLING, COMPUTE_PER_DOUBLING = 0.1, 0.03
SICK_ABOVE = 1.25  # times the model's time, and at least four standard deviations
ROUNDS, DRAWS, WALK_STEPS, BATCH = 12, 512, 320, 500
LOW, HIGH = 0.1, 0.9  # the quantiles at the ends of an interval


def _cluster(logs: Values) -> Cluster:
    """The clusters whose parameters have these logarithms, one in each row."""
    values = dict(zip(PRIORS, np.exp(logs).T[..., None], strict=True))
    return Cluster(**values | {"overlap": values["overlap"] / (1 + values["overlap"])})


def _kernels(setup: Setup) -> Hashable:
    """Jobs with the same value run the same kernels, and so share the model's error in compute."""
    # Without a shape, only the micro-batch shows the fixed cost, which an offset would absorb.
    sizes = setup.micro_batch if setup.shape else None, setup.tp, setup.sp, setup.ep
    return setup.shape, sizes, setup.recompute, setup.precision, setup.variant


def _sizes(setup: Setup) -> list[float]:
    """The base-2 logarithms of the nodes, and then of the sizes that compute depends on."""
    hidden, seq_len = (setup.shape.hidden, setup.shape.seq_len) if setup.shape else (1, 1)
    sizes = setup.nodes, hidden, seq_len, setup.micro_batch * seq_len, setup.tp, setup.sp, setup.ep
    return [math.log2(size) for size in sizes]


class Cliff(NamedTuple):
    """The largest measured sizes, if most jobs of each were far slower than the model."""

    beyond_nodes: int  # the largest size at which the model holds
    jobs: list[tuple[Measurement, float]]  # all of these sizes, with their time over the model's


@dataclass(frozen=True)
class Fit:
    """Draws of the model's parameters from their posterior, given some measurements."""

    measurements: Sequence[Measurement]
    logs: Values  # of the parameters, with a row for each draw
    prior_spread: Values
    offsets: dict[Hashable, Values]  # the log of compute's error for each measured set of kernels
    kernel_spread: float
    noise: float
    best: Cluster  # the most probable one
    fitted_seconds: list[float]  # of each measurement

    def cluster_for(self, setup: Setup) -> Cluster:
        """The most probable cluster for a job, to be given to `step_seconds`."""
        offset = np.mean(self.offsets.get(_kernels(setup), 0))
        return self.best._replace(slowness=math.exp(offset))

    def predict(self, cases: Sequence[Case]) -> list[Estimate]:
        """The median step time of each case, with its 80% interval."""
        found = []
        for start in range(0, len(cases), BATCH):
            batch = cases[start : start + BATCH]
            # Uncertain factors on two terms would raise the median of their sum, so the allowances
            # for extrapolating count only for the interval.
            medians = np.median(self.draws(batch, with_allowances=False), axis=0)
            pairs = zip(estimates(self.draws(batch)), medians, strict=True)
            found += [interval.replace(value=float(value)) for interval, value in pairs]
        return found

    def draws(
        self, cases: Sequence[Case], *, with_noise: bool = True, with_allowances: bool = True
    ) -> Values:
        """Possible step times, with a row for each draw and a column for each case."""
        measured = self._measured_sizes
        asked = np.array([_sizes(case.setup) for case in cases])
        beyond = np.maximum(np.maximum(asked - measured.max(0), measured.min(0) - asked), 0)
        more_nodes = np.maximum(asked[:, 0] - measured[:, 0].max(), 0)
        kernel, size, network, noise, cliff = _normal_draws(5)[..., None]
        size, network = with_allowances * size, with_allowances * network
        unmeasured = self.kernel_spread * kernel[:, 0]
        offsets = np.transpose([self.offsets.get(_kernels(c.setup), unmeasured) for c in cases])
        offsets += size * COMPUTE_PER_DOUBLING * np.linalg.norm(beyond[:, 1:], axis=1)
        cluster = _cluster(self.logs)._replace(
            slowness=np.exp(offsets), congestion=np.exp(network * NETWORK_PER_DOUBLING * more_nodes)
        )
        own_error = median(one.log_error or 0 for one in self.measurements)
        error = with_noise * noise * math.hypot(self.noise, own_error)
        if self.cliff:  # a job there is slowed like one of those measured, or not at all
            slowdowns = np.log([1, *(factor for _, factor in self.cliff.jobs)])
            drawn = np.quantile(slowdowns, np.vectorize(NormalDist().cdf)(cliff))
            error = error + drawn * [self.is_beyond_cliff(case.setup) for case in cases]
        return parts_of(work_of(cases), cluster).step * np.exp(error)

    @cached_property
    def _measured_sizes(self) -> Values:
        return np.array([_sizes(one.case.setup) for one in self.measurements])

    def parameters(self) -> dict[str, Estimate]:
        """The parameters that the measurements say something about, with 80% intervals."""
        is_informed = self.logs.std(axis=0) < 0.7 * self.prior_spread
        values = np.hstack(_cluster(self.logs)[: len(PRIORS)])
        found = zip(PRIORS, estimates(values), is_informed, strict=True)
        return {name: estimate for name, estimate, informed in found if informed}

    def slowdowns(self) -> list[tuple[Measurement, float]]:
        """Each measurement, with its time over the model's."""
        pairs = zip(self.measurements, self.fitted_seconds, strict=True)
        return [(one, one.seconds / fitted) for one, fitted in pairs]

    def is_far_slower(self, one: Measurement, factor: float) -> bool:
        return factor > max(SICK_ABOVE, math.exp(4 * math.hypot(self.noise, one.log_error or 0)))

    def sick(self) -> list[tuple[Measurement, float]]:
        """The measurements that are far slower than the model, and by what factor."""
        return [job for job in self.slowdowns() if self.is_far_slower(*job)]

    @cached_property
    def cliff(self) -> Cliff | None:
        by_nodes: dict[int, list[bool]] = {}
        for one, factor in self.slowdowns():
            by_nodes.setdefault(one.case.setup.nodes, []).append(self.is_far_slower(one, factor))
        holding = [nodes for nodes, slow in by_nodes.items() if 2 * sum(slow) <= len(slow)]
        last = max(holding, default=0)
        jobs = [job for job in self.slowdowns() if job[0].case.setup.nodes > last]
        return Cliff(last, jobs) if jobs else None

    def is_beyond_cliff(self, setup: Setup) -> bool:
        return self.cliff is not None and setup.nodes > self.cliff.beyond_nodes

    @cached_property
    def disagreeing_tables(self) -> tuple[str, str] | None:
        """A slow and a fast table whose jobs on several nodes cannot have run on one fabric."""
        by_fabric: dict[float | None, dict[str, list[float]]] = {}
        for one, factor in self.slowdowns():
            if one.table and one.case.setup.nodes > 1:
                tables = by_fabric.setdefault(one.case.network.bytes_per_s, {})
                tables.setdefault(one.table, []).append(factor)
        for tables in by_fabric.values():
            typical = sorted((median(factors), name) for name, factors in tables.items())
            if typical[-1][0] > SICK_ABOVE * typical[0][0]:
                return typical[-1][1], typical[0][1]
        return None


def estimates(draws: Values) -> list[Estimate]:
    """The median and the 80% interval of each column."""
    quantiles = np.quantile(draws, [LOW, 0.5, HIGH], axis=0).T
    return [Estimate(value=value, low=low, high=high) for low, value, high in quantiles]


@cache
def _normal_draws(count: int) -> Values:
    """Rows of evenly spaced normal quantiles in a fixed random order, so results never vary."""
    quantiles = [NormalDist().inv_cdf((index + 0.5) / DRAWS) for index in range(DRAWS)]
    return np.random.default_rng(0).permuted(np.tile(quantiles, (count, 1)), axis=1)


def fit(measurements: Sequence[Measurement]) -> Fit:
    """Fit measurements that were all made on one kind of device."""
    problem = _Problem(measurements)
    best = problem.solve()
    rng = np.random.default_rng(0)
    logs = problem.sample(best, rng)
    offsets = problem.offsets(problem.errors(logs))
    offsets += rng.standard_normal(offsets.shape) / np.sqrt(problem.offset_precision)
    errors = problem.errors(best[None])
    remaining = problem.without_offsets(errors, problem.offsets(errors))[0]
    return Fit(
        measurements,
        logs,
        problem.prior_spread,
        dict(zip(problem.groups, offsets.T, strict=True)),
        problem.kernel_spread,
        problem.noise,
        Cluster(*(float(np.squeeze(value)) for value in _cluster(best[None]))),
        list(np.exp(problem.observed - remaining)[: len(measurements)]),
    )


class _Problem:
    """The least-squares problem, whose weights and scales are refined from round to round.

    An observation is a measurement's step time or, where it was profiled, one of its two parts.
    Its error is the noise, plus the measurement's own error, plus the offset of its kernels times
    its share of compute.
    """

    def __init__(self, measurements: Sequence[Measurement]) -> None:
        from scipy.sparse import csr_array

        parts = [(m.seconds, m.compute_seconds, m.communication_seconds) for m in measurements]
        seconds = np.array(parts, dtype=float).T
        self.work = work_of([one.case for one in measurements])
        self.prior, self.prior_spread = _priors(measurements)
        modelled = np.vstack(parts_of(self.work, _cluster(self.prior[None])))
        self.part, self.row = np.nonzero((seconds > 0) & (modelled > 0))
        self.observed = np.log(seconds[self.part, self.row])
        kernels = [_kernels(one.case.setup) for one in measurements]
        self.groups = {key: index for index, key in enumerate(dict.fromkeys(kernels))}
        self.group = np.array([self.groups[key] for key in kernels])[self.row]
        count = len(self.row)
        self.members = csr_array((np.ones(count), (self.group, np.arange(count))))
        self.weights, self.compute_share = np.ones(count), np.zeros(count)
        self.noise, self.kernel_spread = NOISE_GUESS, KERNEL_GUESS
        self.own_errors = np.array([one.log_error or 0 for one in measurements])[self.row]
        shown = max(MIN_SPREAD if m.log_error is None else m.log_error for m in measurements)
        self.least_noise = min(max(shown, MIN_SHOWN_SPREAD), MIN_SPREAD)

    @property
    def noise_share(self) -> Values:
        """The noise, as a share of each observation's standard deviation."""
        of_step = np.hypot(self.noise, self.own_errors)
        return self.noise / np.where(self.part, SPLIT_NOISE * of_step, of_step)

    def weights_of(self, errors: Values) -> Values:
        return _weights(errors * self.noise_share / self.noise) * self.noise_share**2

    def errors(self, logs: Values, slowness: float = 1) -> Values:
        parts = np.stack(parts_of(self.work, _cluster(logs)._replace(slowness=slowness)), axis=1)
        return self.observed - np.log(parts[:, self.part, self.row])

    @property
    def offset_precision(self) -> Values:
        evidence = self.members @ (self.weights * self.compute_share**2)
        return evidence / self.noise**2 + 1 / self.kernel_spread**2

    def offsets(self, errors: Values) -> Values:
        sums = self.members @ (errors * self.weights * self.compute_share).T
        return sums.T / self.noise**2 / self.offset_precision

    def without_offsets(self, errors: Values, offsets: Values) -> Values:
        return errors - offsets[:, self.group] * self.compute_share

    def residuals(self, logs: Values) -> Values:
        """For each row of parameters, the terms whose squares add up to -2 log(posterior)."""
        errors = self.errors(logs)
        offsets = self.offsets(errors)
        noise = self.without_offsets(errors, offsets) * np.sqrt(self.weights) / self.noise
        priors = (logs - self.prior) / self.prior_spread
        return np.hstack([noise, offsets / self.kernel_spread, priors])

    def jacobian(self, logs: Values) -> Values:
        residuals = self.residuals(np.vstack([logs, logs + 1e-6 * np.eye(len(logs))]))
        return (residuals[1:] - residuals[0]).T / 1e-6

    def covariance(self, logs: Values) -> Values:
        jacobian = self.jacobian(logs)
        return np.linalg.inv(jacobian.T @ jacobian)

    def solve(self) -> Values:
        """The most probable parameters, by iteratively reweighted least squares."""
        best = self._robust_start()
        for _ in range(ROUNDS):
            self._reweigh(best)
            best = self._minimize(best).x
        return best

    def _minimize(self, start: Values) -> Values:
        from scipy.optimize import least_squares

        reach = 8 * self.prior_spread  # which keeps every time finite
        return least_squares(
            lambda logs: self.residuals(logs[None])[0],
            start,
            self.jacobian,
            bounds=(self.prior - reach, self.prior + reach),
            ftol=1e-4,
            x_scale=self.prior_spread,
        )

    def _robust_start(self) -> Values:
        """Fit without the offsets, since a sick job with kernels of its own would hide in one.

        Launch overhead and the fabric matter only once they are the bottleneck. Elsewhere the
        gradient is flat, so the search is also started with each of them set to be slow.
        """
        names, found = list(PRIORS), []
        for name, change in [(names[0], 0), ("launch_seconds", 2), ("between_bytes_per_s", -3)]:
            logs = self.prior.copy()
            logs[names.index(name)] += change
            for scale in (0.4, 0.2, 0.1, 0.05):
                self.noise = scale
                self.weights = self.weights_of(self.errors(logs[None])[0])
                logs = self._minimize(logs).x
            misfit = -(FREEDOM + 1) * np.log(self.weights_of(self.errors(logs[None])[0])).sum()
            found.append((misfit + np.sum(((logs - self.prior) / self.prior_spread) ** 2), logs))
        best = min(found, key=lambda entry: entry[0])[1]
        self.weights = self.weights_of(self.errors(best[None])[0])
        return best

    def _reweigh(self, logs: Values) -> None:
        errors = self.errors(logs[None])
        self.compute_share = (errors - self.errors(logs[None], math.exp(0.01)))[0] / 0.01
        offsets = self.offsets(errors)
        remaining = self.without_offsets(errors, offsets)[0]
        self.weights = self.weights_of(remaining)
        # Residuals understate the errors, so subtract the degrees of freedom that the fit used.
        jacobian, count = self.jacobian(logs), len(remaining)
        leverage = np.sum(jacobian @ self.covariance(logs) * jacobian, axis=1)
        used_by_offsets = np.sum(1 - 1 / (self.offset_precision * self.kernel_spread**2))
        spare = count - used_by_offsets - leverage[:count].sum()
        self.noise = _spread(NOISE_GUESS, remaining * self.noise_share, spare, self.least_noise)
        spare = used_by_offsets - leverage[count : count + len(self.groups)].sum()
        self.kernel_spread = _spread(KERNEL_GUESS, offsets[0], spare, MIN_SPREAD)

    def sample(self, best: Values, rng: np.random.Generator) -> Values:
        """Draw from the posterior with Metropolis walks, which start at its peak.

        A normal approximation would not do: traffic that compute hides shows only that the
        bandwidth is above some value.
        """
        walks = int(np.clip(2 ** round(math.log2(6000 / len(self.row))), 8, 128))
        strides = np.linalg.cholesky(self.covariance(best)).T
        logs = np.tile(best, (walks, 1))
        cost, kept = np.sum(self.residuals(logs) ** 2, axis=1) / 2, []
        for _ in range(WALK_STEPS):
            moving = rng.random(logs.shape) < 0.2  # a few axes at a time, each by a long stride
            proposed = logs + (moving * rng.standard_normal(logs.shape)) @ strides
            new_cost = np.sum(self.residuals(proposed) ** 2, axis=1) / 2
            accepted = new_cost - cost < rng.exponential(size=walks)
            logs = np.where(accepted[:, None], proposed, logs)
            cost = np.where(accepted, new_cost, cost)
            kept.append(logs)
        steps = np.linspace(WALK_STEPS - 1, WALK_STEPS // 3, DRAWS // walks, dtype=int)
        return np.vstack([kept[step] for step in steps])


def _weights(deviations: Values) -> Values:
    return (FREEDOM + 1) / (FREEDOM + deviations**2)


def _spread(guess: float, residuals: Values, spare: float, least: float) -> float:
    """The standard deviation whose 80% interval holds 80% of the errors behind these residuals.

    `spare` is their degrees of freedom. With few of them, the result stays near the guess.
    """
    if spare <= 0:
        return guess
    half_width = np.quantile(np.abs(residuals), HIGH - LOW) * math.sqrt(len(residuals) / spare)
    found = max(half_width / NormalDist().inv_cdf(HIGH), least)
    trust = spare / (spare + GUESS_WEIGHT)
    return float(found**trust * guess ** (1 - trust))


def _priors(measurements: Sequence[Measurement]) -> tuple[Values, Values]:
    """The mean and the standard deviation of the logarithm of each parameter."""
    setup = measurements[0].case.setup
    typical = {name: float(prior[setup.on_cpu]) for name, prior in PRIORS.items()}
    spread = {name: float(prior[2]) for name, prior in PRIORS.items()}
    measured_directly: dict[str, Sequence[float | None]] = {
        "inside_bytes_per_s": [one.inside.bytes_per_s for one in measurements],
        "inside_latency_seconds": [one.inside.latency_seconds for one in measurements],
        "jitter": [
            max(one.straggling / slowest_deviations(one.case.setup.ranks), MIN_JITTER)
            for one in measurements
            if one.straggling is not None and one.case.setup.ranks > 1
        ],
    }
    for name, values in measured_directly.items():
        if known := list(filter(None, values)):
            typical[name], spread[name] = median(known), 1.5
    # Devices differ a million-fold in speed, so the quicker jobs say where to look for it.
    parts = parts_of(
        work_of([one.case for one in measurements]), Cluster(**typical)._replace(launch_seconds=0)
    )
    seconds = np.array([one.compute_seconds or one.seconds for one in measurements])
    typical["matmul_flops_per_s"] *= np.quantile(parts.compute / seconds, 0.75)
    if not setup.shape:  # all that is known of such a workload is that it has some fixed cost
        typical["launch_seconds"], spread["launch_seconds"] = 0.1 * min(seconds), 5
    return np.log(list(typical.values())), np.log(list(spread.values()))
