"""`torch.utils.data`, with batches of braidflow tensors."""

from __future__ import annotations

import torch.utils.data

from braidflow._base.namespaces import forward, mirror_submodule
from braidflow.utils.data import distributed
from braidflow.utils.data.distributed import DistributedSampler
from braidflow.utils.data.loading import DataLoader, Sampler, default_collate, default_convert

__all__ = [
    "DataLoader",
    "DistributedSampler",
    "Sampler",
    "default_collate",
    "default_convert",
    "distributed",
]

for _source in (torch.utils.data.dataloader, torch.utils.data.dataset, torch.utils.data.sampler):
    mirror_submodule(__name__, _source, {name: globals()[name] for name in __all__})

__getattr__ = forward(globals(), torch.utils.data)
