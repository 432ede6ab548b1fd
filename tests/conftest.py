import pytest
import torch
from hypothesis import HealthCheck, settings
from rank_pool import RankPool
from user_shell import shell  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # The cores are shared with another worker, and with the ranks.


def _pool(size):
    @pytest.fixture(scope="session")
    def ranks():
        pool = RankPool(size)
        yield pool
        pool.close()

    return ranks


two_ranks, three_ranks, four_ranks = _pool(2), _pool(3), _pool(4)
eight_ranks = _pool(8)
