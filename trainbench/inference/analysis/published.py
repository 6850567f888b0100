"""Reading, filtering and ranking the results tables that MLPerf Inference publishes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainbench.core.conditions import require_comparable
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.core.models import Frozen
from trainbench.inference.tables import read_table

# Column names with their aliases. Rows compare only if their conditions are equal.
CONDITIONS = {
    "version": (),
    "model": ("benchmark",),
    "scenario": (),
    "division": ("category",),
    "availability": (),
    "suite": ("system_type",),
    "unit": ("performance_units", "units"),
}
LABELS = {
    "id": ("public_id",),
    "submitter": ("organization",),
    "system": ("system_name",),
    "accelerator": ("accelerator_model_name",),
    "used_model": (),
}
OTHERS = {
    "result": ("performance_result",),
    "nodes": ("number_of_nodes",),
    "a#": ("accelerators_per_node",),
    "inferred": (),
    "errors": (),
    "mlperf_model": (),
}
NOT_GIVEN = ("n/a", "na", "-", "none")
FILTERS = [*CONDITIONS, "accuracy", *LABELS]


class Row(Frozen):
    basis: dict[str, str]
    labels: dict[str, str]
    result: float
    accelerators: int | None
    note: str  # why the result should be read with care, if there is a reason

    @property
    def is_latency(self) -> bool:
        return "latency" in self.basis["unit"] or self.basis["unit"] in ("ms", "ns")

    @property
    def per_accelerator(self) -> float | None:
        """The throughput per accelerator, which is not an official MLPerf metric."""
        if self.is_latency or not self.accelerators:
            return None
        return self.result / self.accelerators


def read_rows(path: Path) -> list[Row]:
    table = read_table(path, columns := CONDITIONS | LABELS | OTHERS, ["result"])
    table.report_unused(columns)
    for row in table.rows:
        # The submission checker's CSV has the submitter's own name for the model under Model.
        if "mlperf_model" in row:
            row["used_model"], row["model"] = row.get("model", ""), row["mlperf_model"]
        for count in ("nodes", "a#"):
            if str(row.get(count, "")).strip().lower() in NOT_GIVEN:
                del row[count]
    for column in ("result", *(name for name in CONDITIONS if name != "suite")):
        table.require(column)
    texts = {column: table.texts(column) for column in (*CONDITIONS, *LABELS, "inferred")}
    results, nodes, per_node, errors = (
        table.numbers(name, whole=name != "result") for name in ("result", "nodes", "a#", "errors")
    )
    rows = []
    for index in range(len(table.rows)):
        basis = {name: texts[name][index].lower() for name in CONDITIONS}
        # A name such as llama2-70b-99.9 ends with the accuracy target.
        model, *target = re.split(r"-(99(?:\.9)?)$", basis["model"])
        notes = []
        if texts["inferred"][index].lower() in ("1", "true"):
            notes.append("inferred from another scenario")
        if found := errors[index]:
            notes.append(f"errors found by the submission checker: {found:.0f}")
        rows.append(
            Row(
                basis=basis | {"model": model, "accuracy": target[0] if target else "standard"},
                labels={name: texts[name][index] for name in LABELS},
                result=results[index] or 0,
                accelerators=int((nodes[index] or 1) * (per_node[index] or 0)) or None,
                note="; ".join(notes),
            )
        )
    return rows


def comparable_rows(rows: Sequence[Row], filters: Mapping[str, str]) -> list[Row]:
    """Filter the rows and sort them best first. Labels match by substring, conditions exactly."""
    for name, text in filters.items():
        if name not in FILTERS:
            raise BadInput(f"There is no filter {name}. Choose from {', '.join(FILTERS)}.")
        if not (kept := [row for row in rows if _matches(row, name, text.lower())]):
            present = sorted({(row.basis | row.labels)[name] for row in rows})
            raise BadInput(
                f"No row is left with {name}={text}.{did_you_mean(text, present)} "
                f"There are: {', '.join(present[:30])}."
            )
        rows = kept
    # A row that is in both suites compares with the rows of either.
    if common := set.intersection(*(_suites(row.basis["suite"]) for row in rows)):
        rows = [row.replace(basis=row.basis | {"suite": ",".join(sorted(common))}) for row in rows]
    require_comparable([row.basis for row in rows], "Add a filter for each, as in scenario=server.")
    return sorted(rows, key=lambda row: row.result, reverse=not rows[0].is_latency)


def _suites(text: str) -> set[str]:
    return set(re.findall(r"\w+", text)) or {""}


def _matches(row: Row, name: str, text: str) -> bool:
    if name in LABELS:
        return text in row.labels[name].lower()
    if name == "suite":
        return _suites(text) <= _suites(row.basis["suite"])
    if name == "model":
        if text == f"{row.basis['model']}-{row.basis['accuracy']}":
            return True
        if row.basis["division"] == "closed" and text == row.labels["used_model"].lower():
            return True
    return row.basis[name].lstrip("v") == text.replace("_", "").rstrip("%").lstrip("v")
