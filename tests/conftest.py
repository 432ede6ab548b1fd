import gc
import os

import fused_tier
import pytest
import rank_pool
import stand_in
import torch
from devices import needs_gpus, using_device
from hypothesis import HealthCheck, settings
from user_shell import shell  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(rank_pool.OBJECTS_PER_COLLECTION)
torch.set_num_threads(1)  # The cores are shared with another worker, and with the ranks.


def pytest_addoption(parser):
    modes = {"nargs": "?", "const": "compiled", "choices": ["compiled", "interpreted"]}
    parser.addoption("--fused", **modes, help="turn kernel fusion on in every graph")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if mode := config.getoption("fused"):
        os.environ[fused_tier.VARIABLE] = mode
    if mode == "compiled":  # With a cold cache, one test may compile for many minutes.
        config.option.timeout = rank_pool.SECONDS_PER_CALL = 1800
    fused_tier.apply()


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        cuda = pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpus(1)])
        kinds = ["cpu"] if metafunc.definition.get_closest_marker("cpu_only") else ["cpu", cuda]
        metafunc.parametrize("device", kinds, indirect=True)


def pytest_collection_modifyitems(items):
    """CUDA's tests go last, since a pool restarts whenever the device changes."""
    items.sort(key=lambda item: item.get_closest_marker("cuda") is not None)


def pytest_runtest_setup(item):
    gap = item.get_closest_marker("stand_in_lacks")
    if gap and stand_in.is_active() and item.get_closest_marker("cuda"):
        pytest.skip(f"the stand-in lacks {gap.args[0]}")


@pytest.fixture
def cuda_by_default():
    with using_device("cuda"):
        yield


@pytest.fixture
def device(request):
    """The type of PyTorch's default device, here and on the pools' ranks."""
    with using_device(request.param):
        yield request.param


@pytest.fixture(params=["unfrozen", "frozen"])
def maybe_freeze(request):
    """A function to call where a program might call `gc.freeze`."""
    yield gc.freeze if request.param == "frozen" else lambda: None
    gc.unfreeze()


def _pool(size):
    @pytest.fixture(scope="session")
    def ranks():
        pool = rank_pool.RankPool(size)
        yield pool
        pool.close()

    return ranks


two_ranks, three_ranks, four_ranks = _pool(2), _pool(3), _pool(4)
eight_ranks = _pool(8)
