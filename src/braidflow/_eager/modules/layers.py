"""Every layer and container of `torch.nn`, as a braidflow module with braidflow tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from braidflow._eager.functions.losses import class_labels, without_legacy_arguments
from braidflow._eager.modules.module import Module
from braidflow._tensor.local import Parameter, Tensor, tag

# These hold only what the caller gives them, and that keeps its class.
_CONTAINERS = ("ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential")
_ON_CLASS_LABELS = ("CrossEntropyLoss", "MultiLabelMarginLoss", "MultiMarginLoss", "NLLLoss")
_LEFT_OUT = ("Container", "Module", "NLLLoss2d")


@functools.cache
def adapt(layer: type[torch.nn.Module]) -> Any:
    """The class that derives from both `Module` and PyTorch's `layer`."""
    name = layer.__name__
    members: dict[str, Any] = {"__module__": "braidflow.nn", "__doc__": layer.__doc__}
    if name not in _CONTAINERS:
        members["__init__"] = _adopting_init(layer)
    if name in _ON_CLASS_LABELS:
        members["forward"] = _widening_forward(layer.forward)
    if materialized := getattr(layer, "cls_to_become", None):
        members["cls_to_become"] = adapt(materialized)
    return type(name, (Module, layer), members)


def _adopting_init(layer: type[torch.nn.Module]) -> Callable[..., None]:
    build: Callable[..., None] = layer.__init__
    if "size_average" in inspect.unwrap(build).__code__.co_varnames:
        build = without_legacy_arguments(build)

    @functools.wraps(build)
    def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        adopt_tensors(self, given=[*args, *kwargs.values()])

    return __init__


def adopt_tensors(module: torch.nn.Module, given: Sequence[object] = ()) -> None:
    """Retag the tensors that PyTorch's constructor made, but none that the caller passed to it."""
    foreign = {id(argument) for argument in given}
    for argument in given:
        if isinstance(argument, torch.nn.Module):
            foreign.update(map(id, (*argument.parameters(), *argument.buffers())))
    for kind, tensors in ((Parameter, module.parameters()), (Tensor, module.buffers())):
        for tensor in tensors:
            if id(tensor) in foreign:
                continue
            if is_lazy(tensor):
                tensor.cls_to_become = kind  # type: ignore[union-attr]
            elif kind is Parameter and type(tensor) in (torch.nn.Parameter, Tensor):
                tensor.__class__ = Parameter
            else:
                tag(tensor)


def _widening_forward(loss: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def forward(self: Module, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return loss(self, input, class_labels(target))

    return forward


__all__ = [name for name in torch.nn.modules.__all__ if name not in _LEFT_OUT]

globals().update({name: adapt(getattr(torch.nn, name)) for name in __all__})
