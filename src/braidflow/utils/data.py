"""`torch.utils.data`, with batches of braidflow tensors."""

import torch.utils.data

from braidflow._base import torch_internals
from braidflow._base.namespaces import add_submodule, facade, mirror_submodule
from braidflow._eager.data import (
    DataLoader,
    DistributedSampler,
    Sampler,
    default_collate,
    default_convert,
)

__all__ = [
    "DataLoader", "DistributedSampler", "Sampler", "default_collate", "default_convert",
    "distributed",
]  # fmt: skip

distributed = add_submodule(__name__, "distributed", {"DistributedSampler": DistributedSampler})
for _source in (torch.utils.data.dataloader, torch.utils.data.dataset, torch.utils.data.sampler):
    mirror_submodule(__name__, _source, {name: globals()[name] for name in __all__})
_INNER = mirror_submodule(__name__, torch_internals.loader_helpers, {})
for _source in (_INNER.collate, _INNER.worker):
    mirror_submodule(_INNER.__name__, _source, {name: globals()[name] for name in __all__})

__getattr__ = facade(__name__, forward=[torch.utils.data])
