"""Custom ops, `grad` and activation checkpointing, on braidflow tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from braidflow._tensor.local import tag_all
from braidflow._tensor.methods.backward import gradients


class Function(torch.autograd.Function):
    """An op with static `forward` and `backward` methods of its own, called through `apply`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "backward" in vars(cls):
            cls.backward = staticmethod(_tagging_gradients(cls.backward))  # type: ignore[method-assign]


def _tagging_gradients(formula: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(formula)
    def tagged(ctx: Any, *incoming: Any) -> Any:
        return formula(ctx, *tag_all(incoming))

    return tagged


def grad(outputs: Any, inputs: Any, grad_outputs: Any = None, *args: Any, **kwargs: Any) -> Any:
    """As `torch.autograd.grad`."""
    return tag_all(gradients(outputs, inputs, grad_outputs, *args, **kwargs), keep=grad_outputs)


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
