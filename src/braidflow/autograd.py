"""`torch.autograd`, handing braidflow tensors to the code that it calls back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from braidflow._base.namespaces import forward, mirror_submodule
from braidflow._tensor.local import tag_all
from braidflow._tensor.methods.backward import backward, gradients

__all__ = ["Function", "backward", "functional", "grad", "graph", "is_grad_enabled", "profiler"]
__path__: list[str] = []  # Makes this a package, so that `autograd.function` can be imported.

functional = torch.autograd.functional
graph = torch.autograd.graph
profiler = torch.autograd.profiler
is_grad_enabled = torch.is_grad_enabled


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


mirror_submodule(__name__, torch.autograd.function, {"Function": Function})
__getattr__ = forward(globals(), torch.autograd)
