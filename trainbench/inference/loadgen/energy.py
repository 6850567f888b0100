"""The energy counters of this node: NVML for its GPUs, RAPL for its processor packages."""

from contextlib import suppress
from pathlib import Path

import pynvml

from trainbench.launch.hardware import visible_handles

POWERCAP = Path("/sys/class/powercap")


class Meter:
    """Counts joules since its creation. Call `read` often, as RAPL wraps around within minutes."""

    def __init__(self, with_gpus: bool, powercap: Path = POWERCAP) -> None:
        self._gpus = _visible_gpus() if with_gpus else []
        self._gpus_at_start = self._gpu_joules()
        self._packages: dict[Path, int] = {}
        self._microjoules = 0
        with suppress(OSError):  # most systems let only root read these
            self._packages = {
                zone: _number(zone / "energy_uj")
                for zone in powercap.glob("intel-rapl:*")
                if (zone / "name").read_text().startswith("package")
            }

    def read(self) -> dict[str, float]:
        for zone, before in self._packages.items():
            self._packages[zone] = now = _number(zone / "energy_uj")
            self._microjoules += (now - before) % (_number(zone / "max_energy_range_uj") + 1)
        joules = {"rapl": self._microjoules / 1e6} if self._packages else {}
        return joules | ({"nvml": self._gpu_joules() - self._gpus_at_start} if self._gpus else {})

    def _gpu_joules(self) -> float:
        return float(sum(map(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._gpus))) / 1000


def _number(path: Path) -> int:
    return int(path.read_text())


def _visible_gpus() -> list[object]:
    try:
        for gpu in (gpus := visible_handles()):
            pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
    except pynvml.NVMLError:  # no driver, or GPUs without the counter
        return []
    return gpus
