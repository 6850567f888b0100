"""Checks the system description of a submission, `systems/NAME.json`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from trainbench.core.findings import Finding, error, warning
from trainbench.rules.mllog import short_repr
from trainbench.rules.official import version_of

# A description must have all FIELDS, but only the essential ones need a value.
ESSENTIAL = (
    *("submitter", "division", "status", "system_name", "number_of_nodes"),
    *("host_processors_per_node", "host_processor_model_name", "host_processor_core_count"),
    *("host_memory_capacity", "host_storage_type", "host_storage_capacity", "host_networking"),
    *("accelerators_per_node", "accelerator_model_name", "accelerator_memory_capacity"),
    *("framework", "operating_system"),
)
FIELDS = (
    *ESSENTIAL,
    *("host_processor_vcpu_count", "host_processor_frequency", "host_processor_caches"),
    *("host_processor_interconnect", "host_networking_topology", "host_memory_configuration"),
    *("accelerator_host_interconnect", "accelerator_frequency", "accelerator_on-chip_memories"),
    *("accelerator_memory_configuration", "accelerator_interconnect"),
    *("accelerator_interconnect_topology", "cooling", "other_software_stack"),
    *("hw_notes", "sw_notes"),
)
# The official checker crashes unless these fields are strings.
TEXT_FIELDS = (
    *("submitter", "system_name", "host_processor_model_name", "host_processor_core_count"),
    *("accelerator_model_name", "accelerators_per_node", "framework"),
)
COUNT_FIELDS = ("number_of_nodes", "host_processors_per_node", "accelerators_per_node")
DIVISIONS = ("closed", "open")
STATUSES = (
    "Available on-premise",
    "Available cloud",
    "Preview",
    "Research, Development, or Internal (RDI)",
)


def gpu_model(name: str) -> str:
    """Extract the model, such as H100, GB300 or MI355X, from an accelerator's full name."""
    pattern = r"(?<![A-Z0-9])(?!SXM|HBM|NVL)[A-Z]{1,3}\d{1,4}[A-Z]?(?![A-Z0-9])"
    found = re.search(pattern, name.upper())
    return found[0] if found else name.upper()


def check_system(system: Mapping[str, Any], ruleset: str, file: str) -> Iterator[Finding]:
    def wrong(field: str, wanted: str) -> str:
        return f"{field} is {short_repr(system[field])}; the rules want {wanted}."

    if missing := [field for field in FIELDS if field not in system]:
        yield error("system", f"The system description lacks {', '.join(missing)}.", file)
    if version_of(ruleset) >= (4, 0) and system.get("status", STATUSES[0]) not in STATUSES:
        yield error("system", wrong("status", f"one of {list(STATUSES)}"), file)
    for field in TEXT_FIELDS:
        if not isinstance(system.get(field, ""), str):
            yield error("system", wrong(field, "text in quotes"), file)
    # The package checker lets these pass, and the results table then misreads or omits the system.
    if system.get("division", DIVISIONS[0]) not in DIVISIONS:
        yield warning("system", wrong("division", "'closed' or 'open'"), file)
    for field in COUNT_FIELDS:
        if not str(system.get(field, 0)).strip().isdecimal():
            yield warning("system", wrong(field, "a whole number"), file)
