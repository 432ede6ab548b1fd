"""This process's place in the run."""

import warnings

from braidflow._base.rank_variables import get_local_rank, get_node_size, get_rank, get_world_size
from braidflow._tensor.layout.layout import Placement

__all__ = [
    "all_device_placement", "destory_rdma", "get_local_rank", "get_node_size", "get_rank",
    "get_world_size", "init_rdma", "rdma_is_initialized",
]  # fmt: skip

all_device_placement = Placement.all


def init_rdma() -> None:
    """Warn that there is no RDMA transport to select, as OneFlow does on a host without one."""
    warnings.warn(
        "init_rdma() selects nothing: NCCL finds InfiniBand by itself for cuda placements, and "
        "cpu placements do not use it",
        stacklevel=2,
    )


def rdma_is_initialized() -> bool:
    """Return False, since `init_rdma` starts no transport."""
    return False


def destory_rdma() -> None:
    """Undo `init_rdma`, which leaves nothing to undo. The spelling is OneFlow's."""
