"""Reading and ranking the results of MLCommons' endpoints tool.

Each report is one point: a system under one load, which is usually a fixed concurrency.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from trainbench.config.compose import compose_settings
from trainbench.config.folders import read_text
from trainbench.config.inference import BOUNDS, Bound, Limit, Price, label
from trainbench.core.conditions import require_comparable
from trainbench.core.errors import BadInput
from trainbench.core.findings import warning
from trainbench.core.models import Frozen, first_problem
from trainbench.inference.analysis.cost import PriceList, by_cost, cost_columns, cost_of
from trainbench.inference.result import MIN_LENGTH_RATIO, Cost
from trainbench.report.terminal import print_finding

SUMMARY = "result_summary.json"
PERCENTILE = 90  # the one that MLPerf Endpoints publishes
FIXED_BY_RULES = "standardized"  # in this division, the model decides the data set and the sampling
FILTERS = ("system", "model", "division", "category", "load_pattern", "concurrency", "qps")
SAMPLING = (
    *("temperature", "top_p", "top_k", "presence_penalty", "repetition_penalty"),
    *("max_new_tokens", "chat_template_kwargs"),
)


class _Theirs(BaseModel):
    """A part of one of the tool's files. Fields that a ranking does not need are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)


class _Series(_Theirs):
    total: float = 0
    percentiles: dict[float, float] = {}  # times are in nanoseconds


class _Summary(_Theirs):
    n_samples_completed: NonNegativeInt  # includes the requests that failed
    n_samples_failed: NonNegativeInt = 0
    duration_ns: float | None
    complete: bool = True
    qps: float | None = None  # early versions of the tool store neither of these rates
    tps: float | None = None
    latency: _Series = _Series()
    ttft: _Series = _Series()
    tpot: _Series = _Series()
    output_sequence_lengths: _Series = _Series()


class _Sessions(_Theirs):
    enable_salt: bool = False
    inject_tool_delay: bool = False


class _Dataset(_Theirs):
    name: str = ""
    type: str = "performance"
    path: str | None = None
    agentic_inference: _Sessions | None = None


class _Load(_Theirs):
    type: str
    target_concurrency: int | None = None
    target_qps: float | None = None


class _Settings(_Theirs):
    load_pattern: _Load


class _Config(_Theirs):
    generation: dict[str, Any] = Field(alias="model_params")
    datasets: list[_Dataset]
    settings: _Settings


class _Submitted(_Theirs):
    """point.yaml and system_desc.json, which only a submission has."""

    model: str | None = Field(None, alias="model_name")
    division: str | None = None
    system_category: str | None = None
    system_availability_status: str | None = None


class _Score(_Theirs):
    dataset_name: str
    score: Any = None


class _Accuracy(_Theirs):
    accuracy_scores: list[_Score] = []


class _Wanted(Frozen):
    limit: Limit
    price: Price = Price()


class Point(Frozen):
    folder: Path
    system: str
    curve: Path  # the folder that has all points of this system
    basis: dict[str, str]  # conditions that a ranking must share
    load: dict[str, str]  # the concurrency or the rate, which an SLO makes comparable
    problem: str | None  # why the report has no result
    qps: float
    tokens_per_s: float | None
    failed_share: float
    times_ms: dict[Bound, dict[float, float]]  # by percentile
    accuracy: str
    availability: str

    @property
    def name(self) -> str:
        return " ".join([self.system, *(f"{key}={value}" for key, value in self.load.items())])

    @property
    def output_tokens(self) -> float | None:
        return self.tokens_per_s / self.qps if self.tokens_per_s and self.qps else None


Theirs = TypeVar("Theirs", bound=_Theirs)


def _read(model: type[Theirs], *choices: Path) -> Theirs:
    """Read the first of these files that exists. If none does, the model must need no field."""
    path = next((path for path in choices if path.is_file()), None)
    if not path and any(field.is_required() for field in model.model_fields.values()):
        raise BadInput(f"{choices[0]} is missing, so it is not known what the report measured.")
    parse = yaml.safe_load if choices[0].suffix == ".yaml" else json.loads
    try:
        return model.model_validate(parse(read_text(path)) if path else {})
    except ValidationError as error:
        raise BadInput(f"Cannot read {path}: {first_problem(error)}.") from error
    except (ValueError, yaml.YAMLError):
        # The parser's message would quote the line, which may have an API key.
        raise BadInput(f"{path} is not valid {choices[0].suffix[1:].upper()}.") from None


def reports_under(folder: Path) -> list[Path]:
    """The report folders at any depth. Newer versions keep the summary in `performance/`."""
    parents = (summary.parent for summary in folder.absolute().rglob(SUMMARY))
    return sorted({path.parent if path.name == "performance" else path for path in parents})


def read_points(reports: Sequence[Path]) -> list[Point]:
    """One damaged report does not keep the others from being ranked."""
    points, problems = [], []
    for report in reports:
        try:
            points.append(_read_point(report))
        except BadInput as problem:
            problems.append(problem)
    if not points:
        raise problems[0]
    for unread in problems:
        print_finding(warning("not_ranked", f"A report is left out. {unread}"))
    return points


def _read_point(folder: Path) -> Point:
    summary = _read(_Summary, folder / "performance" / SUMMARY, folder / SUMMARY)
    config = _read(_Config, folder / "config.yaml")
    point = _read(_Submitted, folder / "point.yaml")
    system = _read(_Submitted, folder / "system_desc.json")
    scores = _read(_Accuracy, *(folder / d / "accuracy_results.json" for d in ("accuracy", "")))
    # A submission keeps its points in results/SYSTEM/MODEL/rCONCURRENCY.
    is_submitted = (folder / "point.yaml").is_file() and folder.parts[-4:-3] == ("results",)
    load, ended = config.settings.load_pattern, summary.n_samples_completed
    loads = {"concurrency": load.target_concurrency, "qps": load.target_qps}
    seconds, succeeded = (summary.duration_ns or 0) / 1e9, ended - summary.n_samples_failed
    problem, qps, tokens_per_s = None, 0.0, None
    if not summary.complete:
        problem = "interrupted or incomplete"
    elif seconds <= 0 or succeeded <= 0:
        problem = "no timed request succeeded"
    else:
        qps = (summary.qps or ended / seconds) * succeeded / ended
        tokens_per_s = summary.tps or summary.output_sequence_lengths.total / seconds or None
    return Point(
        folder=folder,
        system=folder.parents[1].name if is_submitted else folder.name,
        curve=folder.parent if is_submitted else folder,
        basis=_basis_of(config, point, system),
        load={key: f"{value:.12g}" for key, value in loads.items() if value},
        problem=problem,
        qps=qps,
        tokens_per_s=tokens_per_s,
        failed_share=summary.n_samples_failed / max(ended, 1),
        times_ms={
            name: {rank: ns / 1e6 for rank, ns in getattr(summary, name).percentiles.items()}
            for name in BOUNDS
        },
        accuracy=", ".join(
            f"{one.dataset_name} {one.score:.4g}"
            for one in scores.accuracy_scores
            if isinstance(one.score, int | float)
        ),
        availability=(system.system_availability_status or "").lower(),
    )


def _basis_of(config: _Config, point: _Submitted, system: _Submitted) -> dict[str, str]:
    served = Path(str(config.generation.get("name") or "unknown")).name
    basis = {
        "model": (point.model or served).lower(),
        "division": (point.division or system.division or "none").lower(),
        "category": (system.system_category or "none").lower(),
        "load_pattern": config.settings.load_pattern.type,
    }
    timed = [dataset for dataset in config.datasets if dataset.type == "performance"]
    for sessions in filter(None, (dataset.agentic_inference for dataset in timed)):
        basis |= {key: str(value).lower() for key, value in sessions}
    if basis["division"] != FIXED_BY_RULES:  # submitters give one data set different names
        basis["dataset"] = ", ".join(Path(dataset.path or dataset.name).name for dataset in timed)
        given = {key: config.generation.get(key) for key in SAMPLING}
        basis |= {key: _text(value) for key, value in given.items() if value is not None}
    return basis


def _text(value: Any) -> str:
    """The same text for 1 and 1.0, and for a mapping in any order."""
    return f"{value:.12g}" if isinstance(value, int | float) else json.dumps(value, sort_keys=True)


class Ranking(Frozen):
    basis: dict[str, str]
    rows: list[dict[str, Any]]


def rank_points(points: Sequence[Point], words: Sequence[str], prices: Path | None) -> Ranking:
    """Rank the points of one load or, given an SLO, the best point of each system that meets it.

    `words` are filters, and overrides of `limit` and `price`.
    """
    pairs = (word.partition("=") for word in words)
    filters = {key: value.lower() for key, _, value in pairs if "." not in key}
    overrides = [word for word in words if word.partition("=")[0] not in filters]
    limit = compose_settings(_Wanted, {"limit": {"percentile": PERCENTILE}}, overrides).limit
    points = _filtered(points, filters)
    measured = [point for point in points if not point.problem]
    bases = [point.basis | ({} if limit.seconds else point.load) for point in measured]
    require_comparable(
        bases,
        f"Name fewer folders, or filter by {', '.join(FILTERS)}. Different loads are ranked under "
        "an SLO, as in limit.ttft_ms=2000 limit.tpot_ms=50.",
    )
    chosen, left_out = _best_of_each_curve(measured, limit) if limit.seconds else (measured, [])
    lengths = list(filter(None, (point.output_tokens for point in chosen)))
    if lengths and min(lengths) < MIN_LENGTH_RATIO * max(lengths):
        raise BadInput(
            f"These results cannot be ranked: their answers have from {min(lengths):.1f} to "
            f"{max(lengths):.1f} tokens on average, so a request is not the same work."
        )
    price_list = PriceList(prices, [word for word in overrides if not word.startswith("limit.")])
    costs = [cost_of(price_list.price_of(p.name), p.qps, p.output_tokens) for p in chosen]
    order = by_cost([(p.name, p.qps, cost) for p, cost in zip(chosen, costs, strict=True)])
    left_out += [point for point in points if point.problem]
    rows = [_row(chosen[index], costs[index], limit) for index in order]
    rows += [_row(point, None, limit) for point in left_out]
    slo = {"limit": str(limit)} if limit.seconds else {}
    return Ranking(basis=(bases[0] if bases else {}) | slo, rows=rows)


def _filtered(points: Sequence[Point], filters: Mapping[str, str]) -> Sequence[Point]:
    """A system's name matches in part, and everything else exactly."""
    for key, text in filters.items():
        if key not in FILTERS:
            raise BadInput(f"There is no filter {key}. Choose from {', '.join(FILTERS)}.")
        values = [({"system": p.system} | p.basis | p.load).get(key, "none") for p in points]
        points = [
            point
            for point, value in zip(points, values, strict=True)
            if (text in value.lower() if key == "system" else text == value)
        ]
        if not points:
            present = ", ".join(sorted(set(values))[:30])
            raise BadInput(f"No report is left with {key}={text}. There are: {present}.")
    return points


def _best_of_each_curve(points: Sequence[Point], limit: Limit) -> tuple[list[Point], list[Point]]:
    """Each system's fastest point within the SLO, and the lightest of those that have none."""
    chosen, left_out = [], []
    for curve in dict.fromkeys(point.curve for point in points):
        own = sorted((point for point in points if point.curve == curve), key=lambda p: p.qps)
        if within := [point for point in own if not any(_violations(point, limit))]:
            chosen.append(within[-1])
        else:
            left_out.append(own[0].replace(problem=next(_violations(own[0], limit))))
    return chosen, left_out


def _violations(point: Point, limit: Limit) -> Iterator[str]:
    for name, seconds in limit.seconds.items():
        if not (times := point.times_ms[name]):
            yield f"has no {label(name)}"
        # Failed requests have no times, and count as the slowest. That moves the percentile up.
        elif ranks := [r for r in times if r * (1 - point.failed_share) >= limit.percentile]:
            if times[min(ranks)] / 1000 > seconds:
                yield f"misses the {label(name)} bound"
        elif point.failed_share:
            yield "too many requests failed"
        else:
            raise BadInput(f"{point.folder} has no percentile above {max(times):g}.")


def _row(point: Point, cost: Cost | None, limit: Limit) -> dict[str, Any]:
    failures = f", {100 * point.failed_share:.2g}% failed" if point.failed_share else ""
    is_ranked, rank = not point.problem, limit.percentile
    return {
        "name": point.name,
        "verdict": (point.problem or "complete") + failures,
        "requests_per_s": point.qps if is_ranked else None,
        "tokens_per_s": point.tokens_per_s if is_ranked else None,
        **{f"p{rank:g}_{name}_ms": point.times_ms[name].get(rank) for name in BOUNDS},
        **cost_columns(cost),
        "accuracy": point.accuracy,
        "availability": point.availability,
        "folder": str(point.folder),
    }
