"""Which instructions may be part of a fused kernel."""

from __future__ import annotations

import torch

from braidflow._base import torch_internals
from braidflow._compiler.ir.plan import Instruction, Register
from braidflow._compiler.passes import plan_calls
from braidflow._compiler.runtime import matmul
from braidflow._compiler.runtime.dataflow import spec_of
from braidflow._tensor.layout.signatures import base_name


def _names(text: str) -> set[str]:
    return set(text.split())


_VIEWS = _names("""
    alias detach expand permute select slice split split_with_sizes squeeze t transpose unbind
    unsqueeze view _unsafe_view
""")
# Lookups by index are left out: Inductor would wrap a negative one round, or abort on a large one.
_COMPUTATIONS = _names("""
    sum mean amax amin var var_mean linalg_vector_norm _softmax _log_softmax _softmax_backward_data
    _log_softmax_backward_data nll_loss_backward mse_loss mse_loss_backward native_layer_norm
    native_layer_norm_backward gelu gelu_backward silu silu_backward threshold_backward
    native_dropout_backward masked_fill where cat stack clone copy _to_copy constant_pad_nd
    slice_backward select_backward slice_scatter select_scatter ones_like zeros_like full_like
""")
_PRODUCTS = ("mm", "addmm", "bmm")
# Of integers, by zero, these would end the process.
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
_FULL_PRECISION = (torch.float32, torch.float64)
_DTYPES = (*_FULL_PRECISION, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.bool)
MOST_UPDATED = 32
"""For more variables, PyTorch's multi-tensor kernel is as quick, and needs no compiling."""


def is_view(instruction: Instruction) -> bool:
    return _name(instruction) in _VIEWS and _is_plain(instruction.inputs + instruction.outputs)


def is_fusable(instruction: Instruction, fusable_updates: frozenset[int]) -> bool:
    registers = instruction.inputs + instruction.outputs
    if instruction.function is plan_calls.update:
        _, number, guard, *tensors = instruction.args
        specs = [spec_of(register) for register in registers[1:]]
        plain = all(s.device.type == "cpu" and s.dtype in _FULL_PRECISION for s in specs)
        few = len(tensors) <= 2 * MOST_UPDATED
        return number in fusable_updates and guard is None and plain and few
    if instruction.function is torch.Tensor.copy_:
        return _is_plain(registers)
    name = _name(instruction)
    if name is None or instruction.has_effect or not _is_plain(registers):
        return False
    if name in _PRODUCTS:
        *_, a, b = map(spec_of, instruction.inputs)
        return a.numel * b.shape[-1] < matmul.SMALLEST_PRODUCT
    if name in _DIVISIONS:
        return spec_of(instruction.outputs[0]).dtype.is_floating_point
    return name in _COMPUTATIONS or torch.Tag.pointwise in instruction.function.tags  # type: ignore[attr-defined]


def _name(instruction: Instruction) -> str | None:
    op = instruction.function
    return (
        base_name(op)
        if isinstance(op, torch_internals.OpOverload) and op.namespace == "aten"
        else None
    )


def _is_plain(registers: tuple[Register, ...]) -> bool:
    specs = [register.spec for register in registers]
    if not all(spec and spec.numel and spec.dtype in _DTYPES for spec in specs):
        return False
    return len({spec.device for spec in specs if spec}) == 1
