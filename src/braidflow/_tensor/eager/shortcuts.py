"""The fast way through a small eager op, whose time is otherwise spent in two dispatchers.

`run_directly` skips PyTorch's, where that has nothing to add. `run` skips ours, for a call that
has been seen to be just the same op on the shards.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from braidflow._base import torch_internals
from braidflow._tensor import inference
from braidflow._tensor.comm import world
from braidflow._tensor.decompositions import DECOMPOSITIONS
from braidflow._tensor.deferred.deferred_global import rewrote_formula
from braidflow._tensor.eager.dispatch import dispatch
from braidflow._tensor.eager.kernels import rank_kernel
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import Operand, TensorSpec
from braidflow._tensor.layout.choice import choose
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.layout.signatures import ON_NEW_RULE, base_name

_CACHE_SIZE = 1 << 13
_CONSTANTS = frozenset({int, float, bool, str, type(None)})
# Their Python bindings take the op's own positional arguments, and parse them faster.
_PLAIN_BINDINGS = frozenset({"add", "sub", "mul", "div", "neg", "mm", "bmm", "addmm", "relu"})

_MM = torch.ops.aten.mm.default
_BINARY_OPS = {
    getattr(owner, name): op
    for owner in (torch, torch_internals.TensorBase)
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
    if (
        torch_internals.is_unwatched(left)
        and torch_internals.is_unwatched(right)
        and torch_internals.no_mode_is_on()
    ):
        return run(op, args, None)
    return None


def run(op: torch_internals.OpOverload, args: Any, kwargs: dict[str, Any] | None) -> Any:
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


def _note(key: tuple[Any, ...], op: torch_internals.OpOverload, args: Any) -> None:
    if len(_seen_once) >= _CACHE_SIZE:
        _seen_once.clear()
        _shortcuts.clear()
    # A scalar that changes with every step would make the search a loss.
    if key in _seen_once:
        _shortcuts[key] = _find(op, args)
    _seen_once.add(key)


def _find(op: torch_internals.OpOverload, args: Any) -> _Shortcut | None:
    if op.is_view or torch_internals.schema(op).is_mutable:
        return None
    if op in DECOMPOSITIONS or torch_internals.is_composite(op):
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
    function = torch_internals.binding(name) if is_plain else torch_internals.direct_call(op)
    return _Shortcut(function, call.outputs[0], choice.outputs[0])
