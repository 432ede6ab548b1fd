"""Data parallelism on local tensors."""

from braidflow.nn.parallel.distributed import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
