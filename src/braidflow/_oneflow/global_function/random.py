"""`flow.random`: the draws of a global function."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from braidflow._oneflow.global_function.arrays import gather
from braidflow._oneflow.global_function.body import Blob, body, named
from braidflow._oneflow.global_function.data import coin_flip
from braidflow._oneflow.global_function.distribute import BroadcastDistribute
from braidflow._oneflow.global_function.indexing import argsort
from braidflow._oneflow.global_function.nn import uniform_like

__all__ = [
    "CoinFlip", "bernoulli", "coin_flip", "generate_random_batch_permutation_indices", "shuffle",
]  # fmt: skip

CoinFlip = coin_flip


def bernoulli(
    x: Tensor, seed: int | None = None, dtype: torch.dtype | None = None, name: str | None = None
) -> Tensor:
    """Draw 1 with the probability in `x`, and otherwise 0."""
    return named((uniform_like(x, seed) < x).to(dtype or x.dtype), name)


def generate_random_batch_permutation_indices(
    value: Tensor, seed: int | None = None, name: str | None = None
) -> Tensor:
    """Return the positions along axis 0 in a random order, as int32."""
    body("a shuffle")
    index: list[Any] = [slice(None), *[0] * (value.ndim - 1)]
    firsts = value[tuple(index)]
    keys = uniform_like(firsts, seed)
    assert isinstance(keys, Blob)
    # Draws follow their layout, and one seed must give the same order whatever uses it.
    return argsort(keys.with_distribute(BroadcastDistribute()), name=name)


def shuffle(value: Tensor, seed: int | None = None, name: str | None = None) -> Tensor:
    """Put the slices along axis 0 in a random order, which is the same for the same seed."""
    return gather(value, generate_random_batch_permutation_indices(value, seed), name=name)
