"""Reach the plain tensor that this rank holds, whatever kind of tensor wraps it."""

from __future__ import annotations

import torch


def local_piece(tensor: torch.Tensor) -> torch.Tensor:
    """Return a global tensor's shard, sharing memory, or a local tensor itself."""
    return getattr(tensor, "_local", tensor)
