"""Data parallelism on local tensors."""

from braidflow._base.namespaces import add_submodule, facade
from braidflow._eager.nn.parallel import DistributedDataParallel

__all__ = ["DistributedDataParallel"]

add_submodule(__name__, "distributed", {"DistributedDataParallel": DistributedDataParallel})
facade(__name__)
