"""The GPU tests need no internet, Ray or MLflow. `--gpu-tests-on-cpu` rehearses them on a CPU."""

from pathlib import Path

import pytest
from support import CONFIGS
from support.offline_text import write_offline_config
from support.warm_agent import WarmAgent

from trainbench.config.compose import compose
from trainbench.config.folders import python_sources
from trainbench.launch.hardware import count_gpus
from trainbench.series.pool import TrainingPool


def pytest_addoption(parser):
    parser.addoption("--gpu-tests-on-cpu", action="store_true", help="run tests/gpu on the CPU")


def is_rehearsal(config):
    return config.getoption("--gpu-tests-on-cpu", default=False)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """In a rehearsal, the GPU tests are ordinary tests that train."""
    for item in items:
        if is_rehearsal(config) and item.path.parent == Path(__file__).parent:
            for node in item.listchain():
                node.own_markers = [mark for mark in node.own_markers if mark.name != "gpu"]
            item.add_marker(pytest.mark.trains)


@pytest.fixture(scope="session")
def device(request):
    return "cpu" if is_rehearsal(request.config) else "cuda"


@pytest.fixture(scope="session")
def data_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="session")
def offline_config(tmp_path_factory):
    return write_offline_config(tmp_path_factory.mktemp("config"))


@pytest.fixture
def cli(cli, offline_config, device):
    cli.env |= {"TRAINBENCH_CONFIG": offline_config, "HF_HUB_OFFLINE": 1}
    if device == "cpu":
        cli.env["CUDA_VISIBLE_DEVICES"] = ""
    return cli


class DeviceAgent(WarmAgent):
    """Its ranks use one GPU, or two where there are several."""

    def __init__(self, device, folders):
        self.device, self.folders = device, folders

    def config(self, *overrides):
        gpus = min(count_gpus(), 2)
        words = f"device={self.device}", f"procs_per_node={gpus or 1}", *map(str, overrides)
        return compose(words, self.folders).placed(gpus)


@pytest.fixture(scope="module")
def agent(device, offline_config, data_cache):
    agent = DeviceAgent(device, [CONFIGS, offline_config])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINBENCH_DATA", str(data_cache))
        with TrainingPool(agent.config(), python_sources([CONFIGS])) as pool:
            agent.nodes = pool.nodes()
            yield agent
