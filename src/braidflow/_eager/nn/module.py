"""The base class of modules, and every layer of `torch.nn` adapted to derive from it."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from braidflow._base.errors import LayoutError
from braidflow._eager import creation
from braidflow._eager.functional import class_labels, cross_entropy, without_legacy_arguments
from braidflow._tensor.conversion import to_global, to_local
from braidflow._tensor.creation import global_mode
from braidflow._tensor.layout.layout import Placement, Sbp
from braidflow._tensor.local import Parameter, Tensor, for_parameter, tag

# Containers hold only what the caller gives them, which must keep its class.
_CONTAINERS = ("ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential")
_ON_CLASS_LABELS = ("MultiLabelMarginLoss", "MultiMarginLoss", "NLLLoss")
_RECURRENT = ("GRU", "GRUCell", "LSTM", "LSTMCell", "RNN", "RNNCell")
_WRAP_GIVEN_WEIGHTS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
_LEFT_OUT = ("Container", "Module", "NLLLoss2d")


class Module(torch.nn.Module):
    """A `torch.nn.Module` with OneFlow's defaults, whose tensors can be made global."""

    def state_dict(  # type: ignore[override]
        self, destination: Any = None, prefix: str = "", keep_vars: bool = True
    ) -> dict[str, Any]:
        """The parameters and buffers themselves; with `keep_vars=False`, detached views."""
        return super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As in PyTorch; values may be NumPy arrays. Global ones take their target's layout."""
        if isinstance(state_dict, Mapping):
            state_dict = self._converted(state_dict, assign)
        return super().load_state_dict(state_dict, strict, assign)

    def _converted(self, state_dict: Mapping[str, Any], assign: bool) -> Mapping[str, Any]:
        # A shallow copy keeps the version numbers that PyTorch attaches to a state dict.
        converted = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
        targets: dict[str, torch.Tensor] = {
            **dict(self.named_buffers(remove_duplicate=False)),
            **dict(self.named_parameters(remove_duplicate=False)),
        }
        for key, value in state_dict.items():
            if str(key).endswith("_extra_state"):
                continue  # Only the module knows how to read that.
            target = targets.get(key)
            is_global = getattr(target, "is_global", False)
            layout = {name: getattr(target, name) for name in ("placement", "sbp") if is_global}
            if isinstance(value, (np.ndarray, np.generic)):
                with global_mode(False):
                    converted[key] = creation.tensor(np.asarray(value), **layout)
            elif target is None or not isinstance(value, torch.Tensor) or target.is_meta:
                continue
            elif is_global != getattr(value, "is_global", False):
                kinds = ("global", "local") if is_global else ("local", "global")
                fix = "use flow.load(path, into=model), which reads any layout"
                raise LayoutError(
                    "{} is {}, and cannot load a {} tensor: {}".format(key, *kinds, fix)
                )
            elif is_global and assign and value.shape == target.shape:
                # Without `assign`, `copy_` converts one tensor at a time.
                converted[key] = to_global(value.detach(), **layout)
        return converted

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Fill the gradients with zeros, or drop them."""
        super().zero_grad(set_to_none)

    def to_global(
        self, placement: Placement | None = None, sbp: Sbp | Sequence[Sbp] | None = None
    ) -> Self:
        """Give every parameter, gradient and buffer this layout, in place."""
        return to_global(self, placement, sbp)

    def to_consistent(
        self, placement: Placement | None = None, sbp: Sbp | Sequence[Sbp] | None = None
    ) -> Self:
        """The name of `to_global` up to OneFlow 0.6."""
        return self.to_global(placement, sbp)

    def to_local(self) -> Self:
        """Replace every global parameter, gradient and buffer by this rank's shard."""
        return to_local(self)


@functools.cache
def _adapt(layer: type[torch.nn.Module]) -> type:
    """The class that derives from both `Module` and PyTorch's `layer`."""
    name = layer.__name__
    members: dict[str, object] = {"__module__": "braidflow.nn", "__doc__": layer.__doc__}
    if name not in _CONTAINERS:
        members["__init__"] = _adopting_init(layer)
    if name in _ON_CLASS_LABELS:
        members["forward"] = _widening_forward(layer.forward)
    if layer is torch.nn.CrossEntropyLoss:
        members["forward"] = _cross_entropy_forward
    if name in _RECURRENT:
        members["forward"] = _starting_globally(layer.forward)
    if materialized := getattr(layer, "cls_to_become", None):
        members["cls_to_become"] = _adapt(materialized)
    return type(name, (Module, layer), members)


def _adopting_init(layer: type[torch.nn.Module]) -> Callable[..., None]:
    build: Callable[..., None] = layer.__init__
    if "size_average" in inspect.unwrap(build).__code__.co_varnames:
        build = without_legacy_arguments(build)

    @functools.wraps(build)
    def __init__(self: Module, *args: object, **kwargs: object) -> None:
        if layer in _WRAP_GIVEN_WEIGHTS:
            args = tuple(map(for_parameter, args))
            kwargs = {name: for_parameter(value) for name, value in kwargs.items()}
        build(self, *args, **kwargs)
        adopt_tensors(self, given=[*args, *kwargs.values()])

    return __init__


def adopt_tensors(module: torch.nn.Module, given: Sequence[object] = ()) -> None:
    """Give braidflow's classes to the tensors that a constructor made, but not to those `given`."""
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


def _starting_globally(run: Callable[..., object]) -> Callable[..., object]:
    """Give a global input a global first state. PyTorch's recurrent layers would make it local."""

    def forward(self: Any, input: Any, hx: object = None) -> object:
        if hx is None and isinstance(input, Tensor) and input.is_global and input.is_eager:
            rows = tuple(input.shape[:-1])
            if isinstance(self, torch.nn.RNNBase):
                batch = rows[:-1] if self.batch_first else rows[1:]
                rows = (self.num_layers * (1 + self.bidirectional), *batch)
            hx = input.new_zeros((*rows, getattr(self, "proj_size", 0) or self.hidden_size))
            if isinstance(self, torch.nn.LSTM | torch.nn.LSTMCell):
                hx = hx, input.new_zeros((*rows, self.hidden_size))
        return run(self, input, hx)

    return forward


def _cross_entropy_forward(
    self: torch.nn.CrossEntropyLoss, input: torch.Tensor, target: torch.Tensor
) -> torch.Tensor:
    options = {"ignore_index": self.ignore_index, "label_smoothing": self.label_smoothing}
    return cross_entropy(input, target, self.weight, reduction=self.reduction, **options)


TORCH_LAYERS = {
    name: _adapt(getattr(torch.nn, name))
    for name in torch.nn.modules.__all__
    if name not in _LEFT_OUT
}
