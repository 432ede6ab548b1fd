"""`torch.autograd`, handing braidflow tensors to the code that it calls back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from braidflow._forward import forward, mirror_submodule
from braidflow.tensor.local import tag_all

__all__ = ["Function", "functional", "graph", "is_grad_enabled", "profiler"]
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


def _tagging_gradients(backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward)
    def tagged(ctx: Any, *gradients: Any) -> Any:
        return backward(ctx, *tag_all(gradients))

    return tagged


mirror_submodule(__name__, torch.autograd.function, {"Function": Function})
__getattr__ = forward(globals(), torch.autograd)
