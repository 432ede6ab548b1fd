"""`flow.data`: batches that a global function makes for itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from braidflow._oneflow.global_function.body import body, named
from braidflow._oneflow.global_function.variables import checked_shape
from braidflow._oneflow.initializer_confs import initialize, random_uniform_initializer
from braidflow._tensor.creation import create
from braidflow._tensor.layout.layout import Split

if TYPE_CHECKING:
    from google.protobuf.message import Message

__all__ = ["decode_random"]


def decode_random(
    shape: Sequence[int],
    dtype: torch.dtype,
    batch_size: int = 1,
    initializer: Message | None = None,
    name: str | None = None,
) -> torch.Tensor:
    """Draw `batch_size` new samples of `shape` at each call, by default uniformly from [0, 1).

    Under gradient accumulation, each micro-batch draws that many.
    """
    current = body("decode_random")
    sizes = checked_shape("a batch", [batch_size, *checked_shape("a sample", shape)])
    current.note_own_batch()
    if current.is_global:
        placement = current.placement()
        sbp = [Split(0)] * len(placement.hierarchy)
        batch = create(torch.zeros, (sizes,), {"dtype": dtype}, placement, sbp)
    else:
        batch = torch.zeros(sizes, dtype=dtype, device=current.device)
    initialize(batch, initializer or random_uniform_initializer(dtype=dtype))
    return named(batch, name)
