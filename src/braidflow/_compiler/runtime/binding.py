"""Bind a plan to this process: find the function that carries out each instruction.

An ATen op gets the quickest call that gives the same values, and may write over an operand that
nothing reads afterwards. Process groups are made when a transfer first runs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._base.sizes import PerSize, estimate, surely_equal, symbols_in
from braidflow._base.torch_internals import OpOverload
from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.job import Routed
from braidflow._compiler.ir.plan import (
    Builtin,
    Convert,
    Instruction,
    Plan,
    PositionalDraw,
    ReadRegion,
    Register,
    ShardKernel,
    StartAllReduce,
    StartBucket,
    StartLossSum,
    StartTransfer,
    Subplan,
)
from braidflow._compiler.runtime import matmul
from braidflow._compiler.runtime.codegen import Function, last_uses
from braidflow._compiler.runtime.routed import routed_function
from braidflow._tensor import attention_masks, batch_norm
from braidflow._tensor.arrivals import arrived
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.exchange import (
    async_converter,
    bucket_converter,
    converter,
    copied,
    dense_in_order,
)
from braidflow._tensor.dispatch import rank_kernel
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.calls import Operand, TensorSpec, filled, flattened
from braidflow._tensor.layout.regions import COMBINE, Window
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.random_ops import derived_seed, positional, shared_seed
from braidflow._tensor.relayout import adopt_piece

aten = torch.ops.aten

UpdateFunction = Callable[[Sequence[Tensor], Sequence[Tensor]], None]
"""Updates one parameter group, given its variables' shards and their gradients."""


class StepUpdates(list[UpdateFunction]):
    """The updates of one step, by the number of their group."""

    _is_finite: bool | None = None

    def is_finite(self, flag: Tensor) -> bool:
        """Read the step's flag only once, since on a GPU each read is a host sync."""
        if self._is_finite is None:
            self._is_finite = bool(flag)
        return self._is_finite


def _aten_ops(names: str) -> set[OpOverload]:
    parts = [(*name.split("."), "default") for name in names.split()]
    return {getattr(getattr(aten, name), overload) for name, overload, *_ in parts}


# Ops whose Python binding takes the same arguments, and is called in half the time.
_WITH_BINDING = _aten_ops("""
    mm addmm bmm t transpose.int permute expand reshape unsqueeze relu gelu silu tanh sigmoid
    add.Tensor sub.Tensor mul.Tensor div.Tensor neg sum.dim_IntList cat stack _softmax _log_softmax
    native_layer_norm embedding
""")
# Ops that can write their result over their first operand, and the forms that do so.
_IN_PLACE = {
    op: getattr(Tensor, f"{base_name(op)}_")
    for op in _aten_ops("""
        add.Tensor sub.Tensor mul.Tensor div.Tensor mul.Scalar div.Scalar neg relu tanh sigmoid exp
        sqrt rsqrt masked_fill.Scalar
    """)
}
_OUT_FORMS = {
    aten.gelu_backward.default: (aten.gelu_backward.grad_input, "grad_input"),
    aten.silu_backward.default: (aten.silu_backward.grad_input, "grad_input"),
    aten.tanh_backward.default: (aten.tanh_backward.grad_input, "grad_input"),
    aten.threshold_backward.default: (aten.threshold_backward.grad_input, "grad_input"),
    aten._log_softmax.default: (aten._log_softmax.out, "out"),
    aten._log_softmax_backward_data.default: (aten._log_softmax_backward_data.out, "out"),
}
_WITH_SIZES = (
    Convert,
    StartTransfer,
    StartAllReduce,
    ReadRegion,
    ShardKernel,
    PositionalDraw,
    Routed,
)
_SMALLEST_OUT_BYTES = 1 << 16
"""Smaller tensors stay in cache anyway, and allocating one costs less than passing `out=`."""


def bind(plan: Plan, subplans: Mapping[Subplan, Function] | None = None) -> list[Function]:
    """Return a function for each instruction. `subplans` has those for the plans inside."""
    if plan.rank != world.get_rank():
        raise JobError(f"rank {world.get_rank()} cannot run {plan.name} for rank {plan.rank}")
    overwriting = _last_readers(plan)
    per_size: dict[object, Any] = {}

    def function(each: Instruction) -> Function:
        if not isinstance(each.op, _WITH_SIZES) or not (symbols := symbols_in(each.op)):
            return _function(each, each in overwriting, subplans or {})
        late = PerSize(
            lambda known: _function(replace(each, op=known(each.op)), False, {}), symbols, each.name
        )
        return per_size.setdefault(each.op, late)

    return list(map(function, plan.instructions))


def run_setup(plan: Plan, frozen: Mapping[Register, Tensor]) -> tuple[Plan, dict[Register, Tensor]]:
    """Run the plan's setup, which may read the `frozen` feeds. Return the tensors that steps read.

    An ATen op that fails moves into the returned plan's step, where its error names the line of
    the user's code.
    """
    known, failed = dict(frozen), []
    with (
        torch_internals.real_tensors(),
        torch_internals.no_autocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        for each in plan.setup:
            function = each.op if isinstance(each.op, OpOverload) else _function(each, False, {})
            try:
                operands = [known[register] for register in each.inputs]
                result = function(*filled(each.args, operands), **filled(each.kwargs, operands))
                known.update(zip(each.outputs, flattened(result), strict=True))
            except (RuntimeError, LookupError, ValueError):
                if not isinstance(each.op, OpOverload) and known.keys() >= set(each.inputs):
                    raise
                failed.append(each)
    setup = tuple(each for each in plan.setup if each not in failed)
    plan = replace(plan, setup=setup, instructions=(*failed, *plan.instructions))
    read = {*plan.results, *(register for each in plan.instructions for register in each.inputs)}
    return plan, {r: known[r] for each in setup for r in each.outputs if r in read}


def may_overwrite(op: OpOverload) -> bool:
    """Tell whether an op's result takes the place of its first operand, if that is dead."""
    return op in _IN_PLACE or op in _OUT_FORMS


def _function(
    instruction: Instruction, overwrites: bool, subplans: Mapping[Subplan, Function]
) -> Function:
    match op := instruction.op:
        case OpOverload():
            return _aten_function(op, instruction, overwrites)
        case Builtin():
            return _BUILTINS[op]
        case Convert() if boxing_plan.plan(op.spec.shape, op.source, op.target):
            return converter(op.spec, op.source, op.target)
        case Convert():  # It moves data only for other values of its symbolic sizes.
            return copied
        case StartTransfer():
            return async_converter(op.spec, op.source, op.target)
        case StartBucket():
            return bucket_converter([(c.spec, c.source, c.target) for c in op.conversions])
        case StartLossSum():
            return functools.partial(_start_loss_sum, op)
        case StartAllReduce():
            return functools.partial(_start_all_reduce, op)
        case ReadRegion():
            return functools.partial(_read_region, Window(op.held, op.part), op.axis_order)
        case ShardKernel():
            kernel = rank_kernel(op.call, op.choice)
            assert kernel is not None
            return kernel.function
        case Routed():
            return routed_function(op)
        case PositionalDraw():
            return positional(op.call, op.layout, op.rows)
        case Subplan():
            return subplans[op]
    return op


def _aten_function(op: OpOverload, instruction: Instruction, overwrites: bool) -> Function:
    if overwrites and op in _OUT_FORMS and _is_large_on_cpu(instruction.inputs[0]):
        return _with_out(op)
    if overwrites and op in _IN_PLACE:
        return _IN_PLACE[op]
    is_matmul = op in matmul.MATMULS or (op is aten.bmm.default and matmul.is_widened(instruction))
    if is_matmul and (library := matmul.library_for(instruction)) is not matmul.ATEN:
        return getattr(library, base_name(op))
    if op is batch_norm.BACKWARD:
        return batch_norm.backward
    if op in attention_masks.KERNELS:
        return attention_masks.KERNELS[op]
    if op in RESHAPES:
        # A pure job cannot tell a view from a copy, and `reshape` copes with any strides.
        return torch.reshape
    if op in _WITH_BINDING and isinstance(instruction.args[0], (Operand, list, tuple)):
        return torch_internals.binding(base_name(op))
    return torch_internals.direct_call(op)


@functools.cache
def _with_out(op: OpOverload) -> Function:
    """Return the op in a form that writes its result over its first operand."""
    form, keyword = _OUT_FORMS[op]

    def call(x: Tensor, *args: object, **kwargs: object) -> Tensor:
        # Some kernels fill `out` in row order whatever its strides, which only a run can tell.
        if x.is_contiguous():
            return form(x, *args, **kwargs, **{keyword: x})
        return op(x, *args, **kwargs)

    call.__name__ = f"{base_name(op)}_over"
    return call


def _last_readers(plan: Plan) -> set[Instruction]:
    """Find the instructions whose result fits in their first operand, which is dead afterwards."""
    ends: dict[Register, int] = {}
    for register, position in last_uses(plan).items():
        ends[register.root] = max(position, ends.get(register.root, 0))
    own = {register for instruction in plan.instructions for register in instruction.outputs}
    found = set()
    for position, instruction in enumerate(plan.instructions):
        if instruction.args[:1] != (Operand(0),) or len(instruction.outputs) != 1:
            continue
        first, *others = instruction.inputs
        root = first.root
        if (
            root in own
            and ends[root] == position
            and all(other.root is not root for other in others)
            and surely_equal(first.spec, instruction.outputs[0].spec)
            and _covers_its_memory(first)
        ):
            found.add(instruction)
    return found


def _covers_its_memory(register: Register) -> bool:
    """Tell whether no view on the way to the register has expanded or sliced its owner."""
    while (spec := register.spec) is not None and (owner := register.owner) is not None:
        if owner.spec is None or not surely_equal(owner.spec.numel, spec.numel):
            return False
        register = owner
    return spec is not None


def _is_large_on_cpu(register: Register) -> bool:
    spec = register.spec
    return bool(spec and spec.device.type == "cpu" and estimate(spec.nbytes) >= _SMALLEST_OUT_BYTES)


def _start_all_reduce(op: StartAllReduce, bucket: Tensor) -> Callable[[], object]:
    if op.spec.shape == (0,):
        return lambda: None
    return groups.group(op.ranks, op.spec.device.type).all_reduce(bucket, op.reduction)


def _start_loss_sum(op: StartLossSum, bucket: Tensor) -> Callable[[], object]:
    """In shared memory an all-reduce ends before it returns, while a gather only sends."""
    terms = bucket.new_empty((len(op.ranks), len(bucket)))
    wait = groups.group(op.ranks).all_gather(terms, bucket)

    def finish() -> None:
        wait()
        bucket.copy_(functools.reduce(COMBINE[op.reduction], terms.unbind()))

    return finish


def _finish_transfer(finish: Callable[[], Tensor | None], sent: Tensor | None) -> Tensor | None:
    """`sent` is an argument only so that no op writes over it while it is being sent."""
    return finish()


def _read_region(window: Window, axis_order: Sequence[int] | None, shard: Tensor) -> Tensor:
    return dense_in_order(window.read(shard), axis_order)


def _update(updates: StepUpdates, number: int, flag: Tensor | None, *tensors: Tensor) -> None:
    if flag is None or updates.is_finite(flag):
        half = len(tensors) // 2
        updates[number](tensors[:half], tensors[half:])


def _accumulate(
    total: Tensor | None, term: Tensor, spec: TensorSpec, weight: float, start: Tensor | None
) -> Tensor:
    if (total := start if total is None else total) is None:
        return dense_in_order(term.to(spec.dtype) * weight, spec.axis_order)
    return total.add_(term, alpha=weight)


def _append(parts: list[Tensor] | None, part: Tensor) -> list[Tensor]:
    return [*(parts or ()), part]


def _empty(spec: TensorSpec) -> Tensor:
    return torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)


def _restride(x: Tensor, spec: TensorSpec) -> Tensor:
    """`as_strided` addresses memory, so its operand must lie there as it did when recorded."""
    if x.stride() == spec.stride and x.storage_offset() == spec.offset:
        return x
    return x.new_zeros(spec.reach).as_strided(spec.shape, spec.stride, spec.offset).copy_(x)


_BUILTINS: dict[Builtin, Function] = {
    Builtin.ACCUMULATE: _accumulate,
    Builtin.ADOPT_PIECE: adopt_piece,
    Builtin.APPEND: _append,
    Builtin.ARRIVED: arrived,
    Builtin.BUCKET_PART: torch.as_strided,
    Builtin.CLONE: torch.clone,
    Builtin.CONTIGUOUS: Tensor.contiguous,
    Builtin.COPY: Tensor.copy_,
    Builtin.DERIVED_SEED: derived_seed,
    Builtin.EMPTY: _empty,
    Builtin.FINISH_TRANSFER: _finish_transfer,
    Builtin.IN_ORDER: dense_in_order,
    Builtin.LIST: list,
    Builtin.NEW_BUCKET: _empty,
    Builtin.OWN_SHARE: torch.narrow,
    Builtin.RESTRIDE: _restride,
    Builtin.SELECT: operator.getitem,
    Builtin.SHARED_SEED: shared_seed,
    Builtin.STACK: torch.stack,
    Builtin.UPDATE: _update,
    Builtin.WAIT: operator.call,
}
