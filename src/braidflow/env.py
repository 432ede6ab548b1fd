"""This process's place in the run."""

from braidflow._ranks import get_local_rank, get_node_size, get_rank, get_world_size
from braidflow.sbp.placement import Placement

all_device_placement = Placement.all

__all__ = ["all_device_placement", "get_local_rank", "get_node_size", "get_rank", "get_world_size"]
