"""`oneflow._oneflow_internal.distribute`."""

from braidflow._oneflow.global_function.distribute import (
    BroadcastDistribute,
    SplitDistribute,
    broadcast,
    split,
)

__all__ = ["BroadcastDistribute", "SplitDistribute", "broadcast", "split"]
