"""Run one ATen op on eager global tensors: choose layouts, box, and compute on the shards.

`_run_by_rules` does that for any op. A small op would spend most of its time there, so `run_op`
remembers the calls that turned out to be the same op on the shards, and repeats them directly.
`run_binary_directly` reaches `run_op` without PyTorch's dispatcher, where that has nothing to add.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import LayoutError
from braidflow._base.torch_internals import OpOverload
from braidflow._tensor import across_stages, attention_masks, batch_norm, inference
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.exchange import converter, dense_in_order
from braidflow._tensor.decompositions import DECOMPOSITIONS
from braidflow._tensor.deferred import rewrite_formula
from braidflow._tensor.global_tensor import (
    SIGN_VIEWS,
    CopiedView,
    GlobalTensor,
    from_whole,
    repeats_elements,
    require_distinct_elements,
)
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout import choice as choices
from braidflow._tensor.layout.calls import (
    Call,
    Operand,
    TensorSpec,
    abstracted,
    dtype_name,
    filled,
    flattened,
)
from braidflow._tensor.layout.choice import Choice, choose
from braidflow._tensor.layout.layout import Layout, Placement, broadcast_on
from braidflow._tensor.layout.signatures import ON_NEW_RULE, Kernel, base_name
from braidflow._tensor.random_ops import is_layout_independent, positional, seeded, shared_seed
from braidflow._tensor.routed_ops import GROUPED
from braidflow._tensor.update_kernels import UPDATE_KERNELS
from braidflow._tensor.wrapper import common_placement, layout_of, mixed_error

aten = torch.ops.aten

_CACHE_SIZE = 1 << 13
_CONSTANTS = frozenset({int, float, bool, str, type(None)})
# Their Python bindings take the op's own positional arguments, and parse them faster.
_PLAIN_BINDINGS = frozenset({"add", "sub", "mul", "div", "neg", "mm", "bmm", "addmm", "relu"})

_MM = aten.mm.default
_BINARY_OPS = {
    getattr(owner, name): op
    for owner in (torch, torch_internals.TensorBase)
    for name, op in {
        "add": aten.add.Tensor,
        "sub": aten.sub.Tensor,
        "mul": aten.mul.Tensor,
        "mm": _MM,
        "matmul": _MM,
    }.items()
}


class _Shortcut(NamedTuple):
    """A call that is the same op on the shards, and the description of its result."""

    function: Callable[..., torch.Tensor]
    spec: TensorSpec
    layout: Layout
    is_view: bool = False


class _Decision(NamedTuple):
    """How this rank runs a call whose operands have certain layouts."""

    choice: Choice
    kernel: Kernel | None
    inside: bool
    """Whether this rank is in the placement."""
    moves_first: bool
    """Whether a view of the first operand is a copy, as when that has to be boxed."""
    orders: tuple[tuple[int, ...] | None, ...]
    """The order in memory of each result's axes."""
    addresses_memory: bool
    """Whether the op depends on where elements lie, as `as_strided` does."""


_shortcuts: dict[tuple[object, ...], _Shortcut | None] = {}
_seen_once: set[tuple[object, ...]] = set()
ON_NEW_RULE.append(_shortcuts.clear)


def run_op(op: OpOverload, args: Sequence[Any], kwargs: dict[str, object] | None) -> object:
    """Run an ATen op that has a global operand."""
    if args and getattr(args[0], "_formula", None) and rewrite_formula(op, args, kwargs or {}):
        return args[0]
    if kwargs:
        return _run_by_rules(op, args, kwargs)
    parts, local_args = [id(op), torch.get_default_dtype()], []
    for argument in args:
        if (kind := type(argument)) is GlobalTensor and argument._copied is None:
            parts += argument._spec, argument._layout
            local_args.append(argument._local)
        elif kind in _CONSTANTS:
            parts += kind, argument
            local_args.append(argument)
        elif kind is list and all(type(item) is int for item in argument):
            parts.append(tuple(argument))
            local_args.append(argument)
        else:
            return _run_by_rules(op, args, {})
    if shortcut := _shortcuts.get(key := tuple(parts)):
        function, spec, layout, is_view = shortcut
        if not is_view:
            return GlobalTensor._of(function(*local_args).contiguous(), spec, layout)
        view = GlobalTensor._of(function(local_args[0]), spec, layout)
        view._writes = args[0]._writes
        return view
    result = _run_by_rules(op, args, {})
    if key not in _shortcuts and type(result) is GlobalTensor:
        _remember(key, op, args)
    return result


def run_binary_directly(func: object, args: Sequence[object]) -> object:
    """Do what `func(*args)` does, or return None if PyTorch's dispatcher has to see the call."""
    if (op := _BINARY_OPS.get(func)) is None or len(args) != 2:
        return None
    left, right = args
    if type(left) is not GlobalTensor or type(right) is not GlobalTensor:
        return None
    if op is _MM and not len(left._spec.shape) == len(right._spec.shape) == 2:
        return None
    if (
        torch_internals.is_plain_data(left)
        and torch_internals.is_plain_data(right)
        and torch_internals.no_mode_is_on()
    ):
        return run_op(op, args, None)
    return None


@functools.lru_cache(maxsize=_CACHE_SIZE)
def rank_kernel(call: Call, choice: Choice) -> Kernel | None:
    """Return what this rank runs for a call, in eager mode and in plans alike.

    A rank outside the placement runs nothing, except to draw a seed for a random op.
    """
    layout, rank = (*choice.produced, *choice.inputs)[0], world.get_rank()
    if not layout.holds(rank):
        return Kernel(seeded(call.op, call, layout), (), {}) if call.is_random else None
    kernel = choices.kernel(call, choice, rank)
    if kernel.function is call.op and call.op in attention_masks.KERNELS:
        kernel = kernel._replace(function=attention_masks.KERNELS[call.op])
    return _random_kernel(call, layout, kernel) if call.is_random else kernel


def _run_by_rules(op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> Any:
    """The general way: choose layouts by the op's SBP rule, box, and run on the shards."""
    op, args = inference.with_honest_schema(op, args)
    special = _special_case(op)
    if special is not None and (result := special(*args, **kwargs)) is not NotImplemented:
        return result
    try:
        call, tensors = inference.infer(op, args, kwargs)
        needs_values = False
    except inference.NeedsValues as unknown:
        call, tensors, needs_values = unknown.call, unknown.tensors, True
    if call.written and not any(layout_of(tensors[index]) for index in call.written):
        return _write_local(call, tensors)
    if len(tensors) > 1 and across_stages.are_apart(tensors):
        tensors = across_stages.together(call, tensors)
    operands = _all_global(call, tensors)
    if needs_values:  # Outside the handler, or every failure here would show that exception too.
        return _run_on_whole_values(call, operands)
    decision = _decide(call, tuple([operand._layout for operand in operands]))
    choice, kernel = decision.choice, decision.kernel
    shards = [t._shard(layout) for t, layout in zip(operands, choice.inputs, strict=True)]
    if decision.addresses_memory:
        shards[0] = _with_logical_strides(operands[0], shards[0], decision.moves_first)
    results: Sequence[torch.Tensor | None] = [None] * len(call.outputs)
    if kernel is not None:
        result = kernel.function(*filled(kernel.args, shards), **filled(kernel.kwargs, shards))
        if decision.inside:
            results = _matched(call.returns, result)
    if call.written:
        return _finish_writes(call, choice, operands, shards, results)
    outputs = []
    for index, (spec, shard) in enumerate(zip(call.outputs, results, strict=True)):
        if choice.produced[index] is not choice.outputs[index]:
            shard = converter(spec, choice.produced[index], choice.outputs[index])(shard)
        if shard is not None and not op.is_view:
            shard = dense_in_order(shard, decision.orders[index])
        output = GlobalTensor._of(shard, spec, choice.outputs[index])
        if op.is_view:
            output._writes = operands[0]._writes
            if decision.moves_first or operands[0]._copied is not None:
                output._copied = CopiedView(operands[0], call, index)
        outputs.append(output)
    return filled(call.returns, outputs)


@functools.cache
def _special_case(op: OpOverload) -> Callable[..., object] | None:
    """Return the function to try before the op's rule, if there is one."""
    if op in DECOMPOSITIONS:
        return DECOMPOSITIONS[op]
    if base_name(op) in GROUPED:
        return GROUPED[base_name(op)]
    if op in UPDATE_KERNELS:
        return UPDATE_KERNELS[op]
    if op is aten.multinomial.default:
        return _sample_as_one_process
    if (view := inference.view_behind(op)) is not None:
        return functools.partial(_view_in_place, view)
    if torch.Tag.inplace_view in op.tags:
        return functools.partial(
            _refuse, f"{base_name(op)}_ cannot change the storage of a global tensor"
        )
    if base_name(op).startswith("_to_sparse"):
        return functools.partial(_refuse, "a global tensor cannot be sparse")
    if torch_internals.is_composite(op):  # Seen only in inference mode, which skips autograd.
        return functools.partial(torch_internals.decomposed, op)
    return None


@functools.lru_cache(maxsize=_CACHE_SIZE)
def _decide(call: Call, layouts: tuple[Layout, ...]) -> _Decision:
    common_placement(call, list(layouts))
    choice = choose(call, layouts)
    for index in call.written:
        require_distinct_elements(call.inputs[index])
    kernel = rank_kernel(call, choice)
    if kernel is not None and call.op in SIGN_VIEWS:
        kernel = kernel._replace(function=SIGN_VIEWS[call.op])
    if kernel is not None and kernel.function is batch_norm.BACKWARD:
        kernel = kernel._replace(function=batch_norm.backward)
    moves_first = bool(boxing_plan.plan(call.inputs[0].shape, layouts[0], choice.inputs[0]))
    return _Decision(
        choice,
        kernel,
        layouts[0].holds(world.get_rank()),
        moves_first or call.op in SIGN_VIEWS,
        tuple(spec.axis_order for spec in call.outputs),
        base_name(call.op).startswith("as_strided"),
    )


def _write_local(call: Call, tensors: list[Any]) -> object:
    """Write to a tensor that is alike on all ranks, such as an optimizer's zeros. It stays so."""
    layouts = [layout_of(tensor) for tensor in tensors]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise mixed_error(base_name(call.op), call.inputs, layouts)
    wholes = [t._plain_whole() if a else t for t, a in zip(tensors, layouts, strict=True)]
    return call.op(*filled(call.args, wholes), **filled(call.kwargs, wholes))


def _sample_as_one_process(weights: GlobalTensor, *args: Any, **kwargs: Any) -> GlobalTensor:
    """Pick what one process with rank 0's generator would. All draw, and so stay in step."""
    picked = aten.multinomial.default(weights._plain_whole(), *args, **kwargs)
    spec, layout = TensorSpec.of(picked), broadcast_on(weights.placement)
    first = broadcast_on(Placement(layout.placement.type, [0]))
    shard = converter(spec, first, layout)(picked if world.get_rank() == 0 else None)
    return GlobalTensor._of(shard, spec, layout)


def _all_global(call: Call, tensors: list[Any]) -> list[GlobalTensor]:
    """Make local operands broadcast. Those of the user's have been found alike on all ranks."""
    if set(map(type, tensors)) == {GlobalTensor}:
        return tensors
    layouts = [layout_of(tensor) for tensor in tensors]
    placement = common_placement(call, layouts)
    if placement is None or any(layouts[index] is None for index in call.written):
        raise mixed_error(base_name(call.op), call.inputs, layouts)
    everywhere = broadcast_on(placement)
    return [t if a else from_whole(t, everywhere) for t, a in zip(tensors, layouts, strict=True)]


def _matched(template: object, result: Any) -> list[torch.Tensor]:
    """Return a kernel's tensors in the places where inference found one."""
    if isinstance(template, (list, tuple)):
        return [t for pair in zip(template, result, strict=True) for t in _matched(*pair)]
    return [result] if isinstance(result, torch.Tensor) and template is not None else []


def _finish_writes(
    call: Call,
    choice: Choice,
    operands: list[GlobalTensor],
    shards: Sequence[torch.Tensor | None],
    results: Sequence[torch.Tensor | None],
) -> object:
    """Bring an in-place op's writes back to its operands, and return its result."""
    returned = {call[name].index: i for i, name in inference.returned_arguments(call.op).items()}
    outputs = []
    for index, (spec, shard) in enumerate(zip(call.outputs, results, strict=True)):
        if shard is not None and index not in returned.values():  # As batch norm's results are.
            shard = dense_in_order(shard, spec.axis_order)
        outputs.append(GlobalTensor._of(shard, spec, choice.outputs[index]))
    for index in call.written:
        target, shard = operands[index], shards[index]
        if index in returned:
            result, outputs[returned[index]] = outputs[returned[index]], target
            if result._spec.shape != target._spec.shape:  # An `out=` tensor was resized.
                target._reshape_in_place(result._spec)
                target._local, target._layout, target._copied = result._local, result._layout, None
                continue
        # The op may have needed another layout, and then it changed a copy.
        shard = converter(target._spec, choice.inputs[index], target._layout)(shard)
        if shard is not None and shard is not target._local:
            target._local.copy_(shard)
        target._note_write()
    return filled(call.returns, outputs)


def _view_in_place(view: OpOverload, x: GlobalTensor, *args: object) -> GlobalTensor:
    before = _run_by_rules(aten.alias.default, (x,), {})
    before._copied = x._copied
    after = _run_by_rules(view, (before, *args), {})
    x._reshape_in_place(after._spec)
    x._local, x._layout, x._copied = after._local, after._layout, after._copied
    return x


def _refuse(message: str, *args: object, **kwargs: object) -> NoReturn:
    raise LayoutError(message)


def _run_on_whole_values(call: Call, operands: list[GlobalTensor]) -> object:
    """Run an op such as `item` or `nonzero`, whose result's shape depends on values."""
    placement = common_placement(call, [operand._layout for operand in operands])
    assert placement is not None
    if call.written:
        raise LayoutError(f"{call.op} cannot write to a global tensor: use its result")
    layout, inside = broadcast_on(placement), operands[0]._layout.holds(world.get_rank())
    if call.op in (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default):
        wholes = [operand._whole() for operand in operands]
        return call.op(*filled(call.args, wholes), **filled(call.kwargs, wholes))
    shards = [operand._shard(layout) for operand in operands]
    results: list[torch.Tensor] = []
    if inside:
        kernel = rank_kernel(call, Choice((layout,) * len(operands), (), ()))
        assert kernel is not None
        result = kernel.function(*filled(call.args, shards), **filled(call.kwargs, shards))
        call = replace(call, returns=abstracted(result, []))
        results = [shard.contiguous() for shard in flattened(result)]
    described: list[Any] = [[list(shard.shape), dtype_name(shard.dtype)] for shard in results]
    if len(layout.members) < world.get_world_size():
        described = groups.gather_values(described)[layout.members[0]]
    device = world.device_for(placement.type)
    outputs = [
        GlobalTensor._of(
            results[index] if inside else None,
            TensorSpec.dense(shape, getattr(torch, dtype), device),
            layout,
        )
        for index, (shape, dtype) in enumerate(described)
    ]
    if inside:
        return filled(call.returns, outputs)
    return outputs[0] if len(torch_internals.schema(call.op).returns) == 1 else tuple(outputs)


def _with_logical_strides(
    x: GlobalTensor, shard: torch.Tensor | None, moved: bool
) -> torch.Tensor | None:
    """Return the whole of `x` with the strides that `x` reports, for ops like `as_strided`."""
    if not moved and x._copied is None:
        return shard
    spec = x._spec
    # A copy has the same addresses only if the tensor fills its memory from the start.
    if spec.offset or spec.reach > max(spec.numel, 1) or repeats_elements(spec):
        raise LayoutError("as_strided of a split or partial view: clone the view first")
    return None if shard is None else dense_in_order(shard, spec.axis_order).clone()


def _random_kernel(call: Call, layout: Layout, kernel: Kernel) -> Kernel:
    by_shard = seeded(kernel.function, call, layout)

    def draw(*shards: torch.Tensor) -> object:
        if is_layout_independent() and call.outputs:
            seed = shared_seed(layout.members, call.get("generator"))
            return positional(call, layout)(seed, 0, *shards)
        return by_shard(*filled(kernel.args, shards), **filled(kernel.kwargs, shards))

    return Kernel(draw, tuple(map(Operand, range(len(call.inputs)))), {})


def _remember(key: tuple[object, ...], op: OpOverload, args: Sequence[object]) -> None:
    """Look for a shortcut when a call comes for the second time."""
    if len(_seen_once) >= _CACHE_SIZE:
        _seen_once.clear()
        _shortcuts.clear()
    # Not the first time: with a scalar that changes at every step, the search would be wasted.
    if key in _seen_once:
        _shortcuts[key] = _find_shortcut(op, args)
    _seen_once.add(key)


def _find_shortcut(op: OpOverload, args: Sequence[object]) -> _Shortcut | None:
    if torch_internals.schema(op).is_mutable or _special_case(op) is not None:
        return None
    try:
        call, tensors = inference.infer(op, args, {})
    except inference.NeedsValues:
        return None
    if across_stages.are_apart(tensors):
        return None
    layouts = tuple(operand._layout for operand in _all_global(call, tensors))
    decision = _decide(call, layouts)
    choice = decision.choice
    if call.returns != Operand(0) or choice.inputs != layouts or choice.produced != choice.outputs:
        return None
    if op.is_view:
        return _view_shortcut(call, decision)
    if not decision.inside or decision.kernel != (op, call.args, {}) or call.outputs[0].axis_order:
        return None
    name = base_name(op)
    is_plain = name in _PLAIN_BINDINGS and isinstance(args[0], GlobalTensor)
    function = torch_internals.binding(name) if is_plain else torch_internals.direct_call(op)
    return _Shortcut(function, call.outputs[0], choice.outputs[0])


def _view_shortcut(call: Call, decision: _Decision) -> _Shortcut | None:
    if decision.moves_first or decision.addresses_memory or len(call.inputs) > 1:
        return None
    kernel = decision.kernel

    def view(shard: torch.Tensor) -> Any:
        if kernel is None:
            return None
        return kernel.function(*filled(kernel.args, [shard]), **kernel.kwargs)

    return _Shortcut(view, call.outputs[0], decision.choice.outputs[0], is_view=True)
