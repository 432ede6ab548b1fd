"""Custom ops, `grad` and activation checkpointing, on braidflow tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.utils.checkpoint

from braidflow._tensor.local import gradients, tag_all

_R = TypeVar("_R")
_Tensors = torch.Tensor | Sequence[torch.Tensor]


class Function(torch.autograd.Function):
    """An op with static `forward` and `backward` methods of its own, called through `apply`."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "backward" in vars(cls):
            cls.backward = staticmethod(_tagging_gradients(cls.backward))  # type: ignore[method-assign]


def _tagging_gradients(formula: Callable[..., _R]) -> Callable[..., _R]:
    """Autograd passes plain tensors to `backward`. Make them braidflow's."""

    @functools.wraps(formula)
    def tagged(ctx: object, *incoming: object) -> _R:
        return formula(ctx, *tag_all(incoming))

    return tagged


def grad(
    outputs: _Tensors,
    inputs: _Tensors,
    grad_outputs: _Tensors | None = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, ...]:
    """As `torch.autograd.grad`."""
    return tag_all(gradients(outputs, inputs, grad_outputs, *args, **kwargs), keep=grad_outputs)


def checkpoint(
    function: Callable[..., _R], *args: object, use_reentrant: bool = False, **kwargs: Any
) -> _R:
    """Call `function` without keeping its activations; the backward pass calls it again."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=use_reentrant, **kwargs)


def checkpoint_sequential(
    functions: torch.nn.Sequential | Sequence[Callable[..., torch.Tensor]],
    segments: int,
    input: torch.Tensor,
    use_reentrant: bool = False,
    **kwargs: object,
) -> torch.Tensor:
    """Run layers in order, keeping only the input of each of the `segments`."""
    return torch.utils.checkpoint.checkpoint_sequential(
        functions, segments, input, use_reentrant, **kwargs
    )
