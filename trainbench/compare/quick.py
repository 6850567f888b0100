"""Which figures of a quick sweep are compared and followed: means and throughput at each load.

A load lasts seconds, so its tail percentiles vary too much for a gate. A slow tail moves the mean.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from trainbench.compare.compared_result import Figure, Side, settings_of
from trainbench.compare.members import QUICK, Members
from trainbench.compare.tracked import tracked
from trainbench.config.inference import BOUNDS, Loads, label
from trainbench.core.findings import Finding, note
from trainbench.core.models import flattened
from trainbench.inference.loadgen.slo import describe_failures
from trainbench.inference.quick.result import Curve, Point, load_name
from trainbench.tracking.record import OVERLOADED, TrackedFigure

# With one of these warnings, the server did less work than the traffic asks for.
SHORTCUTS = ("cached_prompts", "short_prompts")
# The keys that say what is asked of the system. The others say how it is set up.
WORK: Any = dict.fromkeys(["traffic", "dataset", "sampling"], True)
WORK["system"] = {"target", "model", "api", "extra"}


def quick_members(name: str, curves: Sequence[Curve]) -> Members:
    found = Members(QUICK)
    for curve in curves:
        facts = curve.node | curve.files | settings_of(curve.config.model_dump(mode="json"))
        # A sweep of 0.2.0 lists no files, which does not mean that they are new.
        source = QUICK if "files" in curve.model_fields_set else f"{QUICK} without files"
        for point in curve.points:
            load = _load_label(curves, curve, point.name)
            if _is_overloaded(point):
                # Many sweeps end in overload on purpose, so it counts only if A coped with it.
                message = f"{load} overloaded the system, so it has no latency to compare."
                found.findings.append(note("overloaded", message, name))
                found.failed.add(load)
            elif point.measurement.failures:
                found.leave_out(load, name, f"{describe_failures(point.measurement)}.")
            else:
                for figure in _figures(curve, load, point, at_rate=bool(point.qps)):
                    side = Side(name, figure, facts, source=source, system=set(curve.node))
                    found.add(figure.title, side)
    return found


def tracked_figures(curves: Sequence[Curve], loads: Loads) -> Iterator[TrackedFigure]:
    """Every load has its figures, even one that failed, so that all nights have the same ones."""
    for curve in curves:
        points = {point.name: point for point in curve.points}
        for concurrency, qps in loads.each():
            name = load_name(concurrency, qps)
            point, load = points.get(name), _load_label(curves, curve, name)
            for figure in _figures(curve, load, point, at_rate=bool(qps)):
                one = tracked(f"quick sweep of {curve.config.name}", figure, loads.duration_s)
                if not point or _is_overloaded(point):  # loads above an overload are not tried
                    yield one.replace(value=None, left_out=OVERLOADED)
                elif point.measurement.failures:
                    yield one.replace(value=None, left_out="invalid")
                else:
                    yield one


def _load_label(curves: Sequence[Curve], curve: Curve, load: str) -> str:
    return f"{curve.config.name} {load}" if len(curves) > 1 else load


def _is_overloaded(point: Point) -> bool:
    return point.is_overloaded or bool(point.unanswered)


def _figures(curve: Curve, load: str, point: Point | None, *, at_rate: bool) -> Iterator[Figure]:
    """The figures of one load. They have no values if it was not measured."""
    config = curve.config
    work = dict(flattened(config.model_dump(mode="json", include=WORK)))
    if curve.data_sha256:  # a table may move, or be edited in place
        work["traffic.data"] = curve.data_sha256[:12]
    if curve.files_digest:
        work["traffic files"] = curve.files_digest
    base = Figure(load, "", None, "", work)
    if point:
        measured = point.measurement
        base = replace(
            base,
            run_id=measured.model_dump_json(),
            findings=list(_caveats(curve, point)),
            answer_length=(measured.output_tokens or 0) / (measured.asked_tokens or 1),
        )

    def figure(measure: str, value: float | None, unit: str) -> Figure:
        return replace(base, title=f"{load}: {measure}", measure=measure, value=value, unit=unit)

    timed = {"latency", *(bound for each in curve.points for bound in each.measurement.times)}
    for bound in filter(timed.__contains__, BOUNDS):
        times = point.measurement.times.get(bound) if point else None
        yield figure(f"mean {label(bound)}", 1000 * times.mean if times else None, "ms")
    if not at_rate:  # a rate that was given is not a measurement
        rate = figure("throughput", point.requests_per_s if point else None, "requests/s")
        yield replace(rate, needs_no_repeats=True)


def _caveats(curve: Curve, point: Point) -> Iterator[Finding]:
    """A warning names the first load that has it, and may hold for the higher ones too."""
    names = [each.name for each in curve.points]
    so_far = (None, *names[: names.index(point.name) + 1])
    for finding in curve.findings:
        if finding.level == "warning" and finding.file in so_far:
            yield finding.replace(code="easier_test") if finding.code in SHORTCUTS else finding
