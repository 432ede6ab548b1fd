"""Cut a plan into stretches, and put one call in the place of each.

A stretch ends at a collective, at a large matrix product, and at whatever else is not fusable. So
repeated layers make equal stretches, which are compiled once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.job import Job, Update
from braidflow._compiler.ir.plan import Instruction, Plan, Register
from braidflow._compiler.runtime import binding, matmul
from braidflow._compiler.runtime.binding import tune
from braidflow._compiler.runtime.codegen import Source
from braidflow._compiler.runtime.dataflow import spec_of
from braidflow._compiler.runtime.fusion import inductor
from braidflow._compiler.runtime.fusion.inductor import Progress
from braidflow._compiler.runtime.fusion.updates import RULES, FusedUpdate
from braidflow._compiler.runtime.memory import overlap
from braidflow._tensor.layout.calls import Operand, filled, flattened
from braidflow._tensor.layout.rules.layers import MEAN
from braidflow._tensor.layout.signatures import base_name

LONGEST_STRETCH = 256
"""Inductor's time grows faster than the number of ops."""


def fuser(job: Job) -> Callable[[Plan], Plan] | None:
    """Return the function that fuses a job's plan, or each of its sections, if any can be."""
    if not inductor.is_usable():
        return None
    updates = [op.action for op in job.ops if isinstance(op.action, Update)]
    numbers = frozenset(update.number for update in updates if update.algorithm in RULES)
    return functools.partial(_fuse, fusable_updates=numbers, progress=Progress(job.name))


def _fuse(plan: Plan, fusable_updates: frozenset[int], progress: Progress) -> Plan:
    views = {r: each for each in plan.instructions if is_view(each) for r in each.outputs}
    computing = [each for each in plan.instructions if not is_view(each)]
    runs = [
        _with_views(run, views, set())
        for run in _runs(computing, lambda each: is_fusable(each, fusable_updates))
    ]
    # A view costs nothing inside a kernel, so each run has its own. None is ever handed out.
    ending = _views_for(filter(None, plan.outputs), views, set())
    wanted = {*plan.outputs, *(register for each in ending for register in each.inputs)}
    parts: list[Instruction | Plan] = []
    for run in reversed(runs):
        own = [each for each in run if not is_view(each)]
        made = {register for each in run for register in each.outputs}
        feeds = tuple(dict.fromkeys(r for each in run for r in each.inputs if r not in made))
        if len(own) > 1 or _is_fused_update(own[0], fusable_updates):
            results = tuple(r for each in own for r in each.outputs if r in wanted)
            parts.append(Plan(plan.name, feeds, tuple(run), results))
        else:
            parts += own
        wanted.update(feeds)
    placed: set[Instruction] = set()
    calls = [_call(part, progress) if isinstance(part, Plan) else part for part in reversed(parts)]
    instructions = _with_views(calls, views, placed)
    instructions += _views_for(filter(None, plan.outputs), views, placed)
    return replace(plan, instructions=tuple(instructions))


def _runs(
    instructions: list[Instruction], fusable: Callable[[Instruction], bool]
) -> list[list[Instruction]]:
    runs: list[list[Instruction]] = [[]]
    for instruction in instructions:
        if fusable(instruction):
            if len(runs[-1]) == LONGEST_STRETCH:
                runs.append([])
            runs[-1].append(instruction)
        elif _only_makes_room(instruction):
            runs.insert(-1, [instruction])
        else:
            runs += [[instruction], []]
    return list(filter(None, runs))


def _only_makes_room(instruction: Instruction) -> bool:
    """A bucket and its parts can be made ahead of the stretch that fills them."""
    free = not instruction.inputs or instruction.function is torch.as_strided
    return free and not instruction.has_effect


def _is_fused_update(instruction: Instruction, fusable_updates: frozenset[int]) -> bool:
    return instruction.function is binding.update and is_fusable(instruction, fusable_updates)


def _with_views(
    instructions: Iterable[Instruction],
    views: dict[Register, Instruction],
    placed: set[Instruction],
) -> list[Instruction]:
    return [new for old in instructions for new in (*_views_for(old.inputs, views, placed), old)]


def _views_for(
    registers: Iterable[Register], views: dict[Register, Instruction], placed: set[Instruction]
) -> list[Instruction]:
    """Return the views that lead to the registers and are not yet placed, and note them as such."""
    found = []
    for register in registers:
        if (view := views.get(register)) is not None and view not in placed:
            placed.add(view)
            found += [*_views_for(view.inputs, views, placed), view]
    return found


def _call(part: Plan, progress: Progress) -> Instruction:
    last = part.instructions[-1]
    outputs = tuple(filter(None, part.outputs))
    call = Instruction.calling(FusedRegion(part, progress), part.feeds, outputs, last.origin, True)
    return replace(call, returns=[*map(Operand, range(len(outputs)))])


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
    if instruction.function is binding.update:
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


_stride, _address = Tensor.stride, Tensor.data_ptr


class FusedRegion:
    __name__ = "fused"

    def __init__(self, plan: Plan, progress: Progress) -> None:
        self._plan, self._progress, self._number = plan, progress, progress.add()
        updates = [each for each in plan.instructions if each.function is binding.update]
        self._updates = {update: FusedUpdate(update) for update in updates}
        self._groups_at = plan.feeds.index(updates[0].inputs[0]) if updates else None
        self._operands = [feed for feed in plan.feeds if feed.spec is not None]
        self._kernels: dict[tuple[Any, ...], inductor.Kernel | None] = {}
        self._written = self._written_operands()
        self._apart: tuple[Any, ...] = ()

    def __call__(self, *feeds: Any) -> list[Tensor]:
        tensors = list(feeds)
        groups = None if self._groups_at is None else tensors.pop(self._groups_at)
        forms = [update.add_operands(groups, tensors) for update in self._updates.values()]
        key = (*map(_stride, tensors), *forms)
        if self._written and (memory := (key, *map(_address, tensors))) != self._apart:
            # Inductor takes its operands to be separate, and may write one before it reads another.
            if overlap(tensors, self._written) is not None:
                return self._unfused(list(feeds))
            self._apart = memory
        try:
            kernel = self._kernels[key]
        except KeyError:
            kernel = self._kernels[key] = self._compiled(tensors, forms)
        if kernel is None:
            return self._unfused(list(feeds))
        for update in self._updates.values():
            update.set_numbers()
        return kernel(tensors)

    @functools.cached_property
    def _unfused(self) -> Callable[[list[Any]], list[Tensor]]:
        return Source(tune(self._plan)).function("<braidflow stretch>")

    def _compiled(self, tensors: list[Tensor], forms: list[Any]) -> inductor.Kernel | None:
        announce = functools.partial(self._progress.compiling, self._number)
        return inductor.kernel(self._evaluate, tensors, f"{self._text()}\n{forms}", announce)

    def _written_operands(self) -> set[int]:
        copies = [each for each in self._plan.instructions if each.function is Tensor.copy_]
        written = {copy.inputs[0] for copy in copies}
        written.update(r for update in self._updates.values() for r in update.variables)
        return {position for position, r in enumerate(self._operands) if r in written}

    def _evaluate(self, *tensors: Tensor) -> list[Tensor]:
        """The stretch as ordinary PyTorch code, for tracing."""
        remaining = iter(tensors)
        values: dict[Any, Any] = {register: next(remaining) for register in self._operands}
        for each in self._plan.instructions:
            operands = [values.get(register) for register in each.inputs]
            if each in self._updates:
                self._updates[each].evaluate(operands[1:], remaining)
                continue
            function = _TRACED_AS.get(each.function, each.function)
            result = function(*filled(each.args, operands), **filled(each.kwargs, operands))
            values.update(zip(each.outputs, flattened(result), strict=False))
        # Inductor's wrappers would have to make a result that is a view, and these are left out.
        return [values[register].clone() for register in self._plan.outputs]

    def _text(self) -> str:
        """Equal for equal stretches, wherever they stand."""
        numbers: dict[Register | None, int] = {}

        def numbered(registers: Any) -> list[int]:
            return [numbers.setdefault(register, len(numbers)) for register in registers]

        lines: list[object] = [numbered(self._operands)]
        for each in self._plan.instructions:
            name = getattr(each.function, "__name__", "")
            lines += [(name, each.args, each.kwargs, numbered(each.inputs), numbered(each.outputs))]
        return "\n".join(map(str, [*lines, numbered(self._plan.outputs)]))


def _class_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, count: Any
) -> Tensor:
    """PyTorch's decomposition scatters, which Inductor does not fuse."""
    if x.ndim != 2 or weight is not None:
        return _nll_loss_backward(grad, x, target, weight, reduction, ignored, count)
    labels, classes = target.unsqueeze(1), torch.arange(x.shape[1], device=x.device)
    share = grad / count if reduction == MEAN else grad
    return torch.where((labels == classes) & (labels != ignored), -share.reshape(-1, 1), 0)


def _layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    """With float32 weights, ATen's statistics are float32. The decomposition's follow `x`."""
    mixed = any(each is not None and each.dtype != x.dtype for each in (weight, bias))
    result, *statistics = torch.native_layer_norm(
        x.float() if mixed else x, shape, weight, bias, eps
    )
    return result.to(x.dtype), *statistics


_nll_loss_backward = torch.ops.aten.nll_loss_backward.default
_TRACED_AS: dict[Any, Any] = dict.fromkeys(RESHAPES, torch.reshape)
_TRACED_AS[_nll_loss_backward] = _class_loss_backward
_TRACED_AS[torch.ops.aten.native_layer_norm.default] = _layer_norm
