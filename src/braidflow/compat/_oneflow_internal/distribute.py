"""`oneflow._oneflow_internal.distribute`."""

from braidflow.legacy.distribute import BroadcastDistribute, SplitDistribute, broadcast, split

__all__ = ["BroadcastDistribute", "SplitDistribute", "broadcast", "split"]
