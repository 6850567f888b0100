"""The description of the nodes that is stored with a result. survey.py fills it in."""

from pydantic import Field

from trainbench.config.identity import Difference, differences
from trainbench.core.findings import Finding
from trainbench.core.models import Frozen

MIXED = " and also "  # joins the kinds of hardware in a fact on which the nodes differ
ALL_NODES, OTHER_NODES = "all", "the others"  # these stand for lists of hosts in an inventory
# The facts about a node, beside its hardware and software, that change its speed.
SETTINGS = {
    *("cores", "niceness", "cpu_governor"),
    *("gpu_driver", "gpu_power_cap", "gpu_max_clock", "gpu_set_clock"),
}


class System(Frozen):
    """Everything about the nodes that a time depends on. The runs of a series must agree in it."""

    software: dict[str, str]
    hardware: dict[str, str]
    # Usable cores, the GPUs' driver, clocks and power caps, and variables such as NCCL_*.
    settings: dict[str, str] = Field(default_factory=dict)
    # The next two fields describe the allocated nodes, and may differ between the runs of a series.
    # Devices, binding, limits and NCCL's transport: for each fact, the hosts that have each value.
    inventory: dict[str, dict[str, str]] = Field(default_factory=dict)
    findings: list[Finding] = Field(default_factory=list)  # such as an adapter that is down

    @property
    def facts(self) -> dict[str, str]:
        return self.software | self.hardware | self.settings

    def summary(self) -> dict[str, str]:
        """The inventory with one text for each fact."""
        return {
            name: "; ".join(
                value if hosts == ALL_NODES else f"{value} (on {hosts})"
                for value, hosts in values.items()
            )
            for name, values in self.inventory.items()
        }

    def differences(self, other: "System") -> list[Difference]:
        # trainbench's version is ignored, because its timed code is compared by a separate hash.
        return [
            change for change in differences(self.facts, other.facts) if change.key != "trainbench"
        ]
