"""Activation checkpointing for eager code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

__all__ = ["checkpoint", "checkpoint_sequential"]


def checkpoint(
    function: Callable[..., Any], *args: Any, use_reentrant: bool = False, **kwargs: Any
) -> Any:
    """Call `function` without keeping its activations; the backward pass calls it again."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=use_reentrant, **kwargs)


def checkpoint_sequential(
    functions: Any, segments: int, input: Any, use_reentrant: bool = False, **kwargs: Any
) -> Any:
    """Run layers in order, keeping only the input of each of `segments` stretches."""
    return torch.utils.checkpoint.checkpoint_sequential(
        functions, segments, input, use_reentrant, **kwargs
    )
