"""Run one test on the CPU and on CUDA, by making each PyTorch's default device in turn.

Mark a test or a file with `on_every_device`, and write `device_type()` in its placements.
Tensors and placements made on import stay on the CPU, except on the ranks of a pool.
"""

import contextlib

import pytest
import stand_in
import torch
from torch.utils._pytree import tree_map_only

on_every_device = pytest.mark.usefixtures("device")
cpu_only = pytest.mark.cpu_only
"""Exempts one test of a file that is marked `on_every_device`."""
on_stand_in = [
    pytest.mark.cuda,
    pytest.mark.skipif(not stand_in.is_active(), reason="reads the stand-in's counters"),
    pytest.mark.usefixtures("cuda_by_default"),
]
"""The marks of a file whose tests run only on the stand-in for GPUs."""


def stand_in_lacks(gap):
    """Skips a test's CUDA variant on the stand-in."""
    return pytest.mark.stand_in_lacks(gap)


def device_type():
    return torch.get_default_device().type


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=lack_of_gpus(count))


def lack_of_gpus(count):
    return "needs a GPU" if count == 1 else f"needs {count} GPUs"


def set_device(kind):
    # Naming the CPU would leave a function mode on, which users' programs do not have.
    torch.set_default_device(None if kind == "cpu" else kind)
    if kind == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # The tolerances are float32's.


@contextlib.contextmanager
def using_device(kind):
    before = device_type()
    set_device(kind)
    try:
        yield
    finally:
        set_device(before)


def moved(nest, kind):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(kind), nest)
