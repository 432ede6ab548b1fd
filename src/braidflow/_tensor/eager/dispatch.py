"""Run one ATen op on eager global tensors: choose layouts, box, and run on the shards."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import LayoutError
from braidflow._tensor import inference
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.exchange import converter, dense_in_order
from braidflow._tensor.decompositions import DECOMPOSITIONS
from braidflow._tensor.eager.kernels import rank_kernel
from braidflow._tensor.eager.views import (
    SIGN_VIEWS,
    CopiedView,
    require_distinct_elements,
    with_logical_strides,
)
from braidflow._tensor.global_tensor import GlobalTensor, from_whole
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.calls import (
    Call,
    TensorSpec,
    abstracted,
    dtype_name,
    filled,
    flattened,
)
from braidflow._tensor.layout.choice import Choice, choose
from braidflow._tensor.layout.layout import Layout, broadcast_on
from braidflow._tensor.layout.signatures import Kernel, base_name
from braidflow._tensor.wrapper import common_placement, layout_of, mixed_error

aten = torch.ops.aten


class _Decision(NamedTuple):
    choice: Choice
    kernel: Kernel | None
    inside: bool
    moves_first: bool
    """Whether a view of the first operand is a copy, as when that has to move."""
    orders: tuple[tuple[int, ...] | None, ...]
    addresses_memory: bool


def dispatch(op: torch_internals.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    op, args = inference.with_honest_schema(op, args)
    special = _special_case(op)
    if special is not None and (result := special(*args, **kwargs)) is not NotImplemented:
        return result
    try:
        call, tensors = inference.infer(op, args, kwargs)
        needs_values = False
    except inference.NeedsValues as unknown:
        call, tensors, needs_values = unknown.call, unknown.tensors, True
    operands = _all_global(call, tensors)
    if needs_values:  # Outside the handler, or every failure here would show that exception too.
        return _run_on_whole_values(call, operands)
    decision = _decide(call, tuple([operand._layout for operand in operands]))
    choice, kernel = decision.choice, decision.kernel
    shards = [t._shard(layout) for t, layout in zip(operands, choice.inputs, strict=True)]
    if decision.addresses_memory:
        shards[0] = with_logical_strides(operands[0], shards[0], decision.moves_first)
    results: list[Any] = [None] * len(call.outputs)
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
def _special_case(op: torch_internals.OpOverload) -> Any:
    if op in DECOMPOSITIONS:
        return DECOMPOSITIONS[op]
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


@functools.lru_cache(maxsize=1 << 13)
def _decide(call: Call, layouts: tuple[Layout, ...]) -> _Decision:
    common_placement(call, list(layouts))
    choice = choose(call, layouts)
    for index in call.written:
        require_distinct_elements(call.inputs[index])
    kernel = rank_kernel(call, choice)
    if kernel is not None and call.op in SIGN_VIEWS:
        kernel = kernel._replace(function=SIGN_VIEWS[call.op])
    moves_first = bool(boxing_plan.plan(call.inputs[0].shape, layouts[0], choice.inputs[0]))
    return _Decision(
        choice,
        kernel,
        layouts[0].holds(world.get_rank()),
        moves_first or call.op in SIGN_VIEWS,
        tuple(spec.axis_order for spec in call.outputs),
        base_name(call.op).startswith("as_strided"),
    )


def _all_global(call: Call, tensors: list[Any]) -> list[GlobalTensor]:
    """Users' local operands are refused earlier, so these are PyTorch's own constants."""
    if set(map(type, tensors)) == {GlobalTensor}:
        return tensors
    layouts = [layout_of(tensor) for tensor in tensors]
    placement = common_placement(call, layouts)
    if placement is None or any(layouts[index] is None for index in call.written):
        raise mixed_error(base_name(call.op), call.inputs, layouts)
    everywhere = broadcast_on(placement)
    return [t if a else from_whole(t, everywhere) for t, a in zip(tensors, layouts, strict=True)]


def _matched(template: Any, result: Any) -> list[Any]:
    """Return a kernel's tensors in the places where inference found one."""
    if isinstance(template, (list, tuple)):
        return [t for pair in zip(template, result, strict=True) for t in _matched(*pair)]
    return [result] if isinstance(result, torch.Tensor) and template is not None else []


def _finish_writes(
    call: Call, choice: Choice, operands: list[GlobalTensor], shards: list[Any], results: list[Any]
) -> Any:
    outputs = [
        GlobalTensor._of(shard, spec, layout)
        for shard, spec, layout in zip(results, call.outputs, choice.outputs, strict=True)
    ]
    returned = {call[name].index: i for i, name in inference.returned_arguments(call.op).items()}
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


def _view_in_place(view: torch_internals.OpOverload, x: GlobalTensor, *args: Any) -> GlobalTensor:
    before = dispatch(aten.alias.default, (x,), {})
    before._copied = x._copied
    after = dispatch(view, (before, *args), {})
    x._reshape_in_place(after._spec)
    x._local, x._layout, x._copied = after._local, after._layout, after._copied
    return x


def _refuse(message: str, *args: Any, **kwargs: Any) -> None:
    raise LayoutError(message)


def _run_on_whole_values(call: Call, operands: list[GlobalTensor]) -> Any:
    """Run an op such as `item` or `nonzero`, and tell the ranks outside what came of it."""
    placement = common_placement(call, [operand._layout for operand in operands])
    assert placement is not None
    if call.written:
        raise LayoutError(f"{call.op} cannot write to a global tensor: use its result")
    layout, inside = broadcast_on(placement), operands[0]._layout.holds(world.get_rank())
    if call.op in (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default):
        wholes = [operand._whole() for operand in operands]
        return call.op(*filled(call.args, wholes), **filled(call.kwargs, wholes))
    shards = [operand._shard(layout) for operand in operands]
    results: list[Any] = []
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
