"""The fast way through a small eager op, whose time is otherwise spent in two dispatchers.

`run_directly` skips PyTorch's, where that has nothing to add. `run` skips ours, for a call that
has been seen to be just the same op on the shards.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from braidflow import _torch
from braidflow.comm import world
from braidflow.sbp.calls import Operand, TensorSpec
from braidflow.sbp.choice import choose
from braidflow.sbp.layout import Layout
from braidflow.sbp.registry import ON_NEW_RULE, base_name
from braidflow.tensor import inference
from braidflow.tensor.decompositions import DECOMPOSITIONS
from braidflow.tensor.deferred.deferred_global import rewrote_formula
from braidflow.tensor.eager.dispatch import dispatch
from braidflow.tensor.eager.kernels import rank_kernel
from braidflow.tensor.global_tensor import GlobalTensor

_CACHE_SIZE = 1 << 13
_CONSTANTS = frozenset({int, float, bool, str, type(None)})
# Their Python bindings take the op's own positional arguments, and parse them faster.
_PLAIN_BINDINGS = frozenset({"add", "sub", "mul", "div", "neg", "mm", "bmm", "addmm", "relu"})

_MM = torch.ops.aten.mm.default
_BINARY_OPS = {
    getattr(owner, name): op
    for owner in (torch, _torch.TensorBase)
    for name, op in {
        "add": torch.ops.aten.add.Tensor,
        "sub": torch.ops.aten.sub.Tensor,
        "mul": torch.ops.aten.mul.Tensor,
        "mm": _MM,
        "matmul": _MM,
    }.items()
}


class _Shortcut(NamedTuple):
    function: Callable[..., torch.Tensor]
    spec: TensorSpec
    layout: Layout


_shortcuts: dict[tuple[Any, ...], _Shortcut | None] = {}
_seen_once: set[tuple[Any, ...]] = set()
ON_NEW_RULE.append(_shortcuts.clear)


def run_directly(func: Callable[..., Any], args: Any) -> Any:
    """Do what `func(*args)` does, or return None if PyTorch's dispatcher has to see the call."""
    if (op := _BINARY_OPS.get(func)) is None or len(args) != 2:
        return None
    left, right = args
    if type(left) is not GlobalTensor or type(right) is not GlobalTensor:
        return None
    if op is _MM and not len(left._spec.shape) == len(right._spec.shape) == 2:
        return None
    if _torch.is_unwatched(left) and _torch.is_unwatched(right) and _torch.no_mode_is_on():
        return run(op, args, None)
    return None


def run(op: _torch.OpOverload, args: Any, kwargs: dict[str, Any] | None) -> Any:
    """Do what `dispatch` does."""
    if args and getattr(args[0], "_formula", None) and rewrote_formula(op, args, kwargs or {}):
        return args[0]
    if kwargs:
        return dispatch(op, args, kwargs)
    parts, local_args = [id(op), torch.get_default_dtype()], []
    for argument in args:
        if (kind := type(argument)) is GlobalTensor and argument._copied is None:
            parts += argument._spec, argument._layout
            local_args.append(argument._local)
        elif kind in _CONSTANTS:
            parts += kind, argument
            local_args.append(argument)
        else:
            return dispatch(op, args, {})
    if shortcut := _shortcuts.get(key := tuple(parts)):
        function, spec, layout = shortcut
        return GlobalTensor._of(function(*local_args).contiguous(), spec, layout)
    result = dispatch(op, args, {})
    if key not in _shortcuts and type(result) is GlobalTensor:
        _note(key, op, args)
    return result


def _note(key: tuple[Any, ...], op: _torch.OpOverload, args: Any) -> None:
    if len(_seen_once) >= _CACHE_SIZE:
        _seen_once.clear()
        _shortcuts.clear()
    # A scalar that changes with every step would make the search a loss.
    if key in _seen_once:
        _shortcuts[key] = _find(op, args)
    _seen_once.add(key)


def _find(op: _torch.OpOverload, args: Any) -> _Shortcut | None:
    if op.is_view or _torch.schema(op).is_mutable:
        return None
    if op in DECOMPOSITIONS or _torch.is_composite(op):
        return None
    try:
        call, operands = inference.infer(op, args, {})
    except inference.NeedsValues:
        return None
    layouts = tuple(operand._layout for operand in operands)  # type: ignore[attr-defined]
    if call.returns != Operand(0) or not layouts[0].holds(world.get_rank()):
        return None
    choice = choose(call, layouts)
    if choice.inputs != layouts or choice.produced != choice.outputs or call.outputs[0].axis_order:
        return None
    if rank_kernel(call, choice) != (op, call.args, {}):
        return None
    name = base_name(op)
    is_plain = name in _PLAIN_BINDINGS and isinstance(args[0], GlobalTensor)
    function = _torch.binding(name) if is_plain else _torch.direct_call(op)
    return _Shortcut(function, call.outputs[0], choice.outputs[0])
