"""`eager_call`: run a function that cannot be recorded on real tensors, within a graph's step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._compiler.graph.blocks import ModuleBlock
from braidflow._compiler.ir.job import HostCall
from braidflow._compiler.trace.host_calls import call_on_host
from braidflow._compiler.trace.recorder import Recorder, open_recorder
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Placement, broadcast_on
from braidflow._tensor.relayout import boxed_spec, from_pieces, relayout, to_piece
from braidflow._tensor.wrapper import layout_of

_P = ParamSpec("_P")
_T = TypeVar("_T")


def eager_call(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Have graphs call a function at every step, on real tensors, instead of recording it.

    It may use NumPy or SciPy. It gets copies of its tensors, whole and without gradients, and
    returns tensors whose shapes depend only on those of its arguments. It may be called more than
    once a step, as when compiling learns those shapes. Outside a graph it is called as it is.
    """

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        recorder = open_recorder()
        if recorder is None or recorder.is_paused:
            return function(*args, **kwargs)
        return _record(recorder, _FlatFunction(function, (args, kwargs)))

    return call


class _FlatFunction:
    """A call whose arguments are fixed, but for the tensors."""

    def __init__(self, function: Callable[..., object], arguments: object) -> None:
        self.name, self._function = getattr(function, "__name__", "eager_call"), function
        leaves, self._arguments = torch_internals.tree_flatten(arguments)
        self.tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self._positions = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self._leaves = [None if isinstance(x, torch.Tensor) else _real(x) for x in leaves]
        self.structure: Any = None
        self.results: list[TensorSpec] = []

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        leaves = list(self._leaves)
        for position, tensor in zip(self._positions, tensors, strict=True):
            leaves[position] = tensor.detach().clone()
        args, kwargs = self._arguments.unflatten(leaves)
        with torch.no_grad():
            found, structure = torch_internals.tree_flatten(self._function(*args, **kwargs))
        if not all(isinstance(x, torch.Tensor) and not layout_of(x) for x in found):
            raise JobError(f"{self.name} is an eager_call, and must return only local tensors")
        results = [TensorSpec.dense(x.shape, x.dtype, x.device) for x in found]
        if self.structure is None:
            self.structure, self.results = structure, results
        if (structure, results) != (self.structure, self.results):
            raise JobError(
                f"{self.name} returned {[*map(str, self.results)]} when the graph was compiled, "
                f"and now {[*map(str, results)]}: pad the results of an eager_call to one shape"
            )
        return [x.detach().clone(memory_format=torch.contiguous_format) for x in found]


def _real(x: Any) -> Any:
    """Return a block's module, or fix a free size, for which the results' shapes may differ."""
    if isinstance(x, ModuleBlock):
        return x._block_origin
    if isinstance(x, torch.SymInt):
        return int(x)
    return float(x) if isinstance(x, torch.SymFloat) else x


def _record(recorder: Recorder, function: _FlatFunction) -> Any:
    if recorder.rehearser is None:
        raise JobError(f"{function.name} is an eager_call, which only an nn.Graph's step can make")
    tensors, function.tensors = list(map(recorder.lazy, function.tensors)), []
    for tensor in tensors:
        list(map(_real, tensor.shape))
    layouts = list(filter(None, map(layout_of, tensors)))
    everywhere = broadcast_on(Placement.all(layouts[0].placement.type)) if layouts else None
    inputs: Sequence[torch.Tensor] = [
        to_piece(relayout(x.detach(), everywhere), everywhere)
        if everywhere and layout_of(x)
        else x.detach()
        for x in tensors
    ]
    recorder.rehearser(function, inputs, function.name)
    has_floats = any(spec.dtype.is_floating_point for spec in function.results)
    if has_floats and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise JobError(
            f"no gradient passes through {function.name}, which is an eager_call and returns "
            "floats: detach its arguments"
        )
    results = call_on_host(HostCall(function.name, function, True), inputs, function.results)
    if everywhere:
        home = broadcast_on(layouts[0].placement)
        results = [
            relayout(from_pieces(x, everywhere, boxed_spec(spec, everywhere)), home)
            for x, spec in zip(results, function.results, strict=True)
        ]
    return function.structure.unflatten(results)
