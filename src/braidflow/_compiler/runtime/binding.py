"""Choose the quickest call for each of a plan's ATen ops. The values stay the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.plan import Instruction, Plan, Register
from braidflow._compiler.runtime import matmul
from braidflow._compiler.runtime.codegen import last_uses
from braidflow._tensor.comm.exchange import dense_in_order
from braidflow._tensor.layout.calls import Operand, TensorSpec
from braidflow._tensor.layout.signatures import base_name

aten = torch.ops.aten


def _ops(names: str) -> set[Any]:
    parts = [(*name.split("."), "default") for name in names.split()]
    return {getattr(getattr(aten, name), overload) for name, overload, *_ in parts}


# Ops whose Python binding takes the same arguments, and is called in half the time.
_BOUND = _ops("""
    mm addmm bmm t transpose.int permute expand reshape unsqueeze relu gelu silu tanh sigmoid
    add.Tensor sub.Tensor mul.Tensor div.Tensor neg sum.dim_IntList cat stack _softmax _log_softmax
    native_layer_norm embedding
""")
# Ops that may write their result over their first operand, with the form that does so.
_IN_PLACE = {
    op: getattr(torch.Tensor, f"{base_name(op)}_")
    for op in _ops("""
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
# Smaller tensors stay in cache anyway, and a keyword argument costs more than their allocation.
_WORTH_AN_OUT = 1 << 16


def tune(plan: Plan) -> Plan:
    reusable = _reusable_operands(plan)
    instructions = []
    for instruction in plan.instructions:
        if isinstance(instruction.function, torch_internals.OpOverload):
            instruction = _tuned(instruction, instruction in reusable)
        instructions.append(instruction)
    return replace(plan, instructions=tuple(instructions))


def may_overwrite(op: torch_internals.OpOverload) -> bool:
    """Whether the op's result takes the place of its first operand, if nothing else needs that."""
    return op in _IN_PLACE or op in _OUT_FORMS


def _tuned(instruction: Instruction, is_last_use: bool) -> Instruction:
    op: Any = instruction.function
    function = torch_internals.direct_call(op)
    if is_last_use and op in _OUT_FORMS and _is_large_on_cpu(instruction.inputs[0]):
        return replace(instruction, function=_overwriting(op))
    if is_last_use and op in _IN_PLACE:
        function = _IN_PLACE[op]
    elif op in matmul.PRODUCTS and (library := matmul.library_for(instruction)) is not matmul.ATEN:
        function = getattr(library, base_name(op))
    elif op in RESHAPES:
        # A pure job cannot tell a view from a copy, and `reshape` copes with any strides.
        function = torch.reshape
    elif op in _BOUND and isinstance(instruction.args[0], (Operand, list, tuple)):
        function = torch_internals.binding(base_name(op))
    return replace(instruction, function=function)


@functools.cache
def _overwriting(op: torch_internals.OpOverload) -> Callable[..., torch.Tensor]:
    form, keyword = _OUT_FORMS[op]

    def call(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        # Some kernels fill `out` in row order whatever its strides, which only a run can tell.
        return (
            form(x, *args, **kwargs, **{keyword: x})
            if x.is_contiguous()
            else op(x, *args, **kwargs)
        )

    call.__name__ = f"{base_name(op)}_over"
    return call


def _reusable_operands(plan: Plan) -> set[Instruction]:
    """Find the instructions after which nothing reads the memory of their first operand."""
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
            and first.spec == instruction.outputs[0].spec
            and _covers_its_memory(first)
        ):
            found.add(instruction)
    return found


def _covers_its_memory(register: Register) -> bool:
    """Tell whether no view on the way to the register has expanded or cut its owner."""
    spec, owner = register.spec, register.owner
    if spec is None or owner is None:
        return spec is not None
    return owner.spec is not None and owner.spec.numel == spec.numel and _covers_its_memory(owner)


def _is_large_on_cpu(register: Register) -> bool:
    spec = register.spec
    return spec is not None and spec.device.type == "cpu" and spec.nbytes >= _WORTH_AN_OUT


def update(updates: Sequence[Callable[..., None]], number: int, guard: Any, *tensors: Any) -> None:
    """The tensors are one group's variables, and then their gradients."""
    if guard is None or guard.item():
        half = len(tensors) // 2
        updates[number](tensors[:half], tensors[half:])


def accumulate(
    total: Any, term: torch.Tensor, spec: TensorSpec, weight: float, start: Any
) -> torch.Tensor:
    if (total := start if total is None else total) is None:
        return dense_in_order(term.to(spec.dtype) * weight, spec.axis_order)
    return total.add_(term, alpha=weight)


def append(parts: list[torch.Tensor] | None, part: torch.Tensor) -> list[torch.Tensor]:
    return [*(parts or ()), part]


def restride(x: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """`as_strided` addresses memory, so its operand must lie there as it was recorded."""
    if x.stride() == spec.stride and x.storage_offset() == spec.offset:
        return x
    return x.new_zeros(spec.reach).as_strided(spec.shape, spec.stride, spec.offset).copy_(x)
