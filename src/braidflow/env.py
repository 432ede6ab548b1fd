"""This process's place in the run."""

from braidflow._base.namespaces import facade
from braidflow._base.rank_variables import get_local_rank, get_node_size, get_rank, get_world_size
from braidflow._oneflow import late_names
from braidflow._oneflow.switches import destory_rdma, init_rdma, rdma_is_initialized
from braidflow._tensor.layout.layout import Placement

__all__ = [
    "all_device_placement", "destory_rdma", "get_local_rank", "get_node_size", "get_rank",
    "get_world_size", "init_rdma", "rdma_is_initialized",
]  # fmt: skip

all_device_placement = Placement.all

__getattr__ = facade(__name__, late=late_names.ENV)
