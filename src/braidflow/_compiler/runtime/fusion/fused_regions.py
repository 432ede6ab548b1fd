"""Kernel fusion: find the regions of small ops in a plan, and run each as one compiled kernel.

A region ends at a collective, at a large matmul, and at any other op that cannot be fused. Large
matmuls thus keep the faster library, and identical layers share their kernels. A region with
symbolic sizes has one kernel for all their values.
"""

from __future__ import annotations

import copy
import functools
import itertools
import struct
import weakref
from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from braidflow._base.sizes import PerSize, Real, Substitution, estimate, symbols_in
from braidflow._base.torch_internals import OpOverload
from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.job import Job, Origin, Update
from braidflow._compiler.ir.plan import Builtin, FusedPlan, Instruction, Plan, Register, spec_of
from braidflow._compiler.runtime import matmul
from braidflow._compiler.runtime.binding import bind
from braidflow._compiler.runtime.codegen import PlanFunction, Source, for_any_sizes
from braidflow._compiler.runtime.fusion import inductor, native
from braidflow._compiler.runtime.fusion.region_sizes import RegionSizes, packing
from braidflow._compiler.runtime.fusion.row_glue import row_glue
from braidflow._compiler.runtime.memory import overlap
from braidflow._eager.optim.updates import (
    COEFFICIENT_COUNT,
    FORMULAS,
    GroupUpdate,
    Slots,
    count_steps,
)
from braidflow._tensor.layout.calls import TensorSpec, filled, flattened
from braidflow._tensor.layout.rules.layers import MEAN
from braidflow._tensor.layout.signatures import base_name

aten = torch.ops.aten

LONGEST_REGION = 256
"""Inductor's time grows faster than the number of ops."""
MOST_UPDATED = 32
"""For more variables, PyTorch's multi-tensor kernel is as quick, and needs no compiling."""
MOST_SCORES = 1 << 14
"""A fused class loss reads all scores, where ATen's looks up one for each label."""

_VIEWS = """
    alias detach expand permute select slice split split_with_sizes squeeze t transpose unbind
    unsqueeze view _unsafe_view
"""
# Beside the pointwise ops. Lookups by index are left out: Inductor would wrap a negative index
# round, and abort on a large one.
_COMPUTATIONS = """
    sum mean amax amin var var_mean linalg_vector_norm _softmax _log_softmax _softmax_backward_data
    _log_softmax_backward_data nll_loss_backward mse_loss mse_loss_backward native_layer_norm
    native_layer_norm_backward gelu gelu_backward silu silu_backward threshold_backward
    native_dropout_backward masked_fill where cat stack clone copy _to_copy constant_pad_nd
    slice_backward select_backward slice_scatter select_scatter ones_like zeros_like full_like
"""
_VIEW_NAMES, _COMPUTATION_NAMES = set(_VIEWS.split()), set(_COMPUTATIONS.split())
_CLASS_LOSS = aten.nll_loss_forward.default
_MATMULS = ("mm", "addmm", "bmm")
# In a compiled kernel, dividing an integer by zero would end the process.
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
_FULL_PRECISION = (torch.float32, torch.float64)
_DTYPES = (*_FULL_PRECISION, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.bool)
_HOLD_SIZES = {*_FULL_PRECISION, torch.int64, torch.bool}

_stride, _address = Tensor.stride, Tensor.data_ptr
_dtype = attrgetter("dtype")


def fuser(job: Job) -> Callable[[Plan], Plan]:
    """Return the rewrite that fuses a job's plan, or a section of it."""
    if not inductor.is_usable():
        return lambda plan: plan
    updates = [op.action for op in job.ops if isinstance(op.action, Update)]
    numbers = {update.number for update in updates if update.algorithm in FORMULAS}
    return functools.partial(_fuse, fusable_updates=numbers)


def _fuse(plan: Plan, fusable_updates: Collection[int]) -> Plan:
    views = {r: each for each in plan.instructions if _is_view(each) for r in each.outputs}
    makers = {register: each for each in plan.instructions for register in each.outputs}

    def is_fusable(instruction: Instruction) -> bool:
        if _is_small_class_loss(instruction):  # The labels are checked before the region runs.
            maker = makers.get(instruction.inputs[1])
            return maker is None or not (_is_view(maker) or is_fusable(maker))
        is_update = instruction.op is Builtin.UPDATE
        if is_update and _symbols_of(_with_views([instruction], views, set())):
            return False
        return _is_fusable(instruction, fusable_updates)

    computing = [each for each in plan.instructions if not _is_view(each)]
    fusable = set(filter(is_fusable, computing))
    fusable -= row_glue(plan, fusable)
    # A view costs nothing inside a kernel, so each region repeats those it needs, and returns none.
    runs = [_with_views(run, views, set()) for run in _runs(computing, fusable.__contains__)]
    runs = [part for run in runs for part in _updates_apart(run, views)]
    ending = _views_for(filter(None, plan.outputs), views, set())
    wanted = {*plan.outputs, *(register for each in ending for register in each.inputs)}
    calls: list[Instruction] = []
    for run in reversed(runs):
        own = [each for each in run if not _is_view(each)]
        made = {register for each in run for register in each.outputs}
        feeds = tuple(dict.fromkeys(r for each in run for r in each.inputs if r not in made))
        if len(own) > 1 or (own[0].op is Builtin.UPDATE and is_fusable(own[0])):
            results = tuple(r for each in own for r in each.outputs if r in wanted)
            region = FusedPlan(Plan("fused", plan.rank, feeds, tuple(run), results))
            calls.append(Instruction.calling(region, feeds, results, run[-1].origin, True))
        else:
            calls += own
        wanted.update(feeds)
    placed: set[Instruction] = set()
    instructions = _with_views(reversed(calls), views, placed)
    instructions += _views_for(filter(None, plan.outputs), views, placed)
    return replace(plan, instructions=tuple(instructions))


def _runs(
    instructions: Iterable[Instruction], is_fusable: Callable[[Instruction], bool]
) -> list[list[Instruction]]:
    """Group consecutive fusable instructions. Any other one is a run of its own."""
    runs: list[list[Instruction]] = [[]]
    for instruction in instructions:
        if is_fusable(instruction):
            if len(runs[-1]) == LONGEST_REGION:
                runs.append([])
            runs[-1].append(instruction)
        elif _only_allocates(instruction):
            runs.insert(-1, [instruction])
        else:
            runs += [[instruction], []]
    return list(filter(None, runs))


def _updates_apart(
    run: list[Instruction], views: Mapping[Register, Instruction]
) -> list[list[Instruction]]:
    """Keep updates from symbolic sizes, so that all ranks and all sizes round them alike."""
    if not any(each.op is Builtin.UPDATE for each in run) or not _symbols_of(run):
        return [run]
    own = (each for each in run if not _is_view(each))
    parts = itertools.groupby(own, lambda each: each.op is Builtin.UPDATE)
    return [_with_views(part, views, set()) for _, part in parts]


def _symbols_of(instructions: Sequence[Instruction]) -> Any:
    specs = [r.spec for each in instructions for r in each.inputs + each.outputs]
    return symbols_in((specs, [(each.args, each.kwargs) for each in instructions]))


def _only_allocates(instruction: Instruction) -> bool:
    """A bucket and its parts, for example, can be made ahead of the region that fills them."""
    reads_no_values = not instruction.inputs or instruction.op is Builtin.BUCKET_PART
    return reads_no_values and not instruction.has_effect


def _with_views(
    instructions: Iterable[Instruction],
    views: Mapping[Register, Instruction],
    placed: set[Instruction],
) -> list[Instruction]:
    """Put each view in front of the first instruction that reads it."""
    return [new for old in instructions for new in (*_views_for(old.inputs, views, placed), old)]


def _views_for(
    registers: Iterable[Register], views: Mapping[Register, Instruction], placed: set[Instruction]
) -> list[Instruction]:
    """Return the views that lead to the registers and are not yet in `placed`, and add them."""
    found: list[Instruction] = []
    for register in registers:
        chain = []
        while (view := views.get(register)) is not None and view not in placed:
            placed.add(view)
            chain.append(view)
            (register,) = view.inputs
        found += reversed(chain)
    return found


def _is_view(instruction: Instruction) -> bool:
    op = instruction.op
    is_aten = isinstance(op, OpOverload) and op.namespace == "aten"
    return is_aten and base_name(op) in _VIEW_NAMES and _has_plain_tensors(instruction)


def _is_fusable(instruction: Instruction, fusable_updates: Collection[int]) -> bool:
    op = instruction.op
    if op is Builtin.UPDATE:
        _, number, flag, *tensors = instruction.arguments
        specs = map(spec_of, tensors)
        is_plain = all(s.device.type == "cpu" and s.dtype in _FULL_PRECISION for s in specs)
        are_few = len(tensors) <= 2 * MOST_UPDATED
        return number in fusable_updates and flag is None and is_plain and are_few
    if op is Builtin.COPY:
        return _has_plain_tensors(instruction)
    if not isinstance(op, OpOverload) or op.namespace != "aten" or instruction.has_effect:
        return False
    if not _has_plain_tensors(instruction):
        return False
    if symbols_in((instruction.args, instruction.kwargs)) and not _takes_sizes(instruction):
        return False
    if (name := base_name(op)) in _MATMULS:
        *_, a, b = map(spec_of, instruction.inputs)
        is_small = estimate(a.numel * b.shape[-1]) < matmul.SMALLEST_MATMUL
        return is_small and not matmul.is_widened(instruction)
    if name in _DIVISIONS:
        return spec_of(instruction.outputs[0]).dtype.is_floating_point
    return name in _COMPUTATION_NAMES or torch.Tag.pointwise in op.tags


def _is_small_class_loss(instruction: Instruction) -> bool:
    if instruction.op is not _CLASS_LOSS or _symbols_of([instruction]):
        return False
    scores, (_, _, weight, reduction, _) = spec_of(instruction.inputs[0]), instruction.args
    is_plain = _has_plain_tensors(instruction) and scores.dtype in _FULL_PRECISION
    is_small = scores.device.type == "cpu" and scores.ndim == 2 and scores.numel <= MOST_SCORES
    return is_plain and is_small and weight is None and bool(reduction)


def _takes_sizes(instruction: Instruction) -> bool:
    """A kernel's variables are integers, which Inductor would round to an operand's precision."""
    arguments = (*instruction.args, *instruction.kwargs.values())
    dtypes = {spec_of(register).dtype for register in instruction.inputs + instruction.outputs}
    is_rounded = torch.Tag.pointwise in instruction.op.tags and not dtypes <= _HOLD_SIZES  # type: ignore[union-attr]
    return not is_rounded and not any(isinstance(argument, Real) for argument in arguments)


def _has_plain_tensors(instruction: Instruction) -> bool:
    """Tell whether all its registers hold non-empty tensors of common dtypes, on one device."""
    specs = [register.spec for register in instruction.inputs + instruction.outputs]
    if not all(spec and all(map(estimate, spec.shape)) and spec.dtype in _DTYPES for spec in specs):
        return False
    return len({spec.device for spec in specs if spec}) == 1


class FusedRegions:
    """Makes the functions that run one plan's regions."""

    def __init__(
        self, job: str, updates: Sequence[GroupUpdate], origins: dict[int, list[Origin]]
    ) -> None:
        """During a step, `updates` must hold that step's. `origins` is `Program`'s, to add to."""
        self.progress, self._updates, self.origins = inductor.Progress(job), updates, origins
        self.sizes: Substitution | None = None
        """The latest values of any symbolic sizes."""
        self._regions: list[weakref.ref[FusedRegion]] = []
        self._symbolic = weakref.WeakValueDictionary[str, PerSize]()

    def function(self, plan: Plan) -> Any:
        self._regions.append(weakref.ref(region := FusedRegion(plan, self)))
        return region.for_any_sizes(self._symbolic)

    def upcoming(self) -> Iterator[inductor.Request]:
        """Yield what the regions will ask for, if their operands have the strides in the plan."""
        for region in filter(None, [reference() for reference in self._regions]):
            if request := region.expected_request(self._updates, self.sizes):
                yield request


class FusedRegion:
    """Runs a `FusedPlan` as one kernel, which is made for the strides that it gets."""

    __name__ = "fused"

    def __init__(self, plan: Plan, regions: FusedRegions) -> None:
        self._plan, self._regions, self._number = plan, regions, regions.progress.add()
        updates = [each for each in plan.instructions if each.op is Builtin.UPDATE]
        self._updates = {update: _FusedUpdate(update) for update in updates}
        self._groups_at = plan.feeds.index(updates[0].inputs[0]) if updates else None
        """The position of the one feed that is no tensor: the list of the optimizers' updates."""
        self._operands = [feed for feed in plan.feeds if feed.spec is not None]
        self._kernels: dict[tuple[object, ...], native.Kernel | None] = {}
        self._written = self._written_operands()
        self._labels: native.Labels = tuple(
            (self._operands.index(each.inputs[1]), spec_of(each.inputs[0]).shape[1], each.args[-1])
            for each in plan.instructions
            if each.op is _CLASS_LOSS
        )
        self._known_apart: tuple[object, ...] = ()
        """The layouts and addresses with which the operands were last found not to overlap."""
        self._symbols, self._sizes = _symbols_of(plan.instructions), RegionSizes(plan)
        self._free_sizes: dict[str, int] = {}
        self._text = self._described()
        self._on_aten = functools.cache(functools.partial(_on_aten, plan, regions.origins))

    def for_any_sizes(self, made: MutableMapping[str, PerSize]) -> Any:
        """Return the region, or if it has symbolic sizes, what makes it for their values.

        Equal regions share an entry in `made`, so a new size finds its kernel once for all layers.
        """
        if not self._symbols:
            return self
        specs = [
            (self._sizes.shapes[r], spec_of(r).dtype, spec_of(r).device) for r in self._operands
        ]
        key = f"{self._text} {self._sizes.sources} {specs}"
        return made.setdefault(key, PerSize(self._with_sizes, self._symbols, self.__name__))

    def _with_sizes(self, known: Substitution) -> FusedRegion:
        region, symbols = copy.copy(self), self._symbols
        region._kernels, self._regions.sizes = {}, known
        region._free_sizes = dict(zip(symbols.names, known(symbols.sizes), strict=True))
        return region

    def __call__(self, *feeds: Any) -> list[Tensor]:
        tensors, forms = list(feeds), ""
        if self._groups_at is not None:
            forms = self._add_operands(tensors.pop(self._groups_at), tensors)
        layouts = (native.layouts or self._layouts)(tensors, self._written, self._labels)
        if layouts is None:
            # Inductor takes its operands to be separate, and may write one before it reads another.
            # Of a wrong label, ATen says what is wrong.
            return self._unfused(list(feeds))
        try:
            kernel = self._kernels[layouts, forms]
        except KeyError:
            request = self._request(list(map(TensorSpec.of, tensors)), forms)
            kernel = self._compiled(request) if request else None
            layouts = (native.layouts or self._layouts)(tensors, self._written, self._labels)
            self._kernels[layouts, forms] = kernel
        if kernel is None:
            return self._unfused(list(feeds))
        for update in self._updates.values():
            update.set_coefficients()
        return kernel(tensors)

    def expected_request(
        self, groups: Sequence[GroupUpdate], known: Substitution | None
    ) -> inductor.Request | None:
        region, specs, added = self, list(map(spec_of, self._operands)), list[Tensor]()
        if known is not None:
            region, specs = self._with_sizes(known) if self._symbols else self, known(specs)
        forms = self._add_operands(groups, added)
        return region._request([*specs, *map(TensorSpec.of, added)], forms)

    def _add_operands(self, groups: Sequence[GroupUpdate], tensors: list[Tensor]) -> str:
        forms = ""
        for update in self._updates.values():
            forms += update.add_operands(groups, tensors)
        return forms

    def _layouts(
        self, tensors: list[Tensor], written: tuple[int, ...], labels: native.Labels
    ) -> object:
        """Stands in for `native.layouts`, where only GPUs have kernels or none is loaded yet."""
        for position, classes, ignored in labels:
            if not all(0 <= x < classes or x == ignored for x in tensors[position].tolist()):
                return None
        layouts = (*map(_stride, tensors), *map(_dtype, tensors[len(self._operands) :]))
        if written and (memory := (layouts, *map(_address, tensors))) != self._known_apart:
            if overlap(tensors, set(written)) is not None:
                return None
            self._known_apart = memory
        return layouts

    @functools.cached_property
    def _unfused(self) -> PlanFunction:
        if not self._symbols:
            return self._on_aten()
        return self._symbols.substitution(list(self._free_sizes.values()))(self._on_aten())

    def _compiled(self, request: inductor.Request) -> native.Kernel | None:
        kernel = inductor.kernel(request, self._regions.upcoming())
        if not kernel or not (sizes := request.sizes):
            return kernel
        # Small tensors that outlast the step would pin the heap between its large ones.
        return lambda operands: kernel([*map(_of_length, sizes), *operands])

    def _request(self, specs: list[TensorSpec], forms: str) -> inductor.Request | None:
        device = next((s.device for s in specs if s.device.type == "cuda"), torch.device("cpu"))
        announce = functools.partial(self._regions.progress.compiling, self._number)
        if self._symbols:
            request = self._request_for_any_sizes(specs, device)
            return request and request._replace(announce=announce)
        facts = [(s.shape, _plain_strides(s), s.dtype, s.device) for s in specs]

        def examples(_: object) -> list[Tensor]:
            return [torch.empty_strided(*each[:2], dtype=each[2], device=each[3]) for each in facts]

        evaluate, text = functools.partial(self._evaluate, ()), f"{self._text}\n{forms} {facts}"
        return inductor.Request(evaluate, examples, text, device, (), announce)

    def _request_for_any_sizes(
        self, specs: list[TensorSpec], device: torch.device
    ) -> inductor.Request | None:
        """The kernel reads each of its variables from the length of one more operand."""
        sizes = self._sizes
        if (values := sizes.values(self._free_sizes)) is None:
            return None
        shapes = [sizes.shapes[register] for register in self._operands]
        lengths = sizes.evaluate([formula for shape in shapes for formula in shape], values)
        assert lengths == [length for spec in specs for length in spec.shape]
        packings = [packing(spec.shape, spec.stride) for spec in specs]
        values += [s.stride[axis] for s, p in zip(specs, packings, strict=True) for axis in p.loose]
        if 1 in values:  # Windows that overlap, for example.
            return None

        def examples(symbols: Sequence[Any]) -> list[Tensor]:
            made, loose = list(map(_of_length, symbols)), iter(symbols[sizes.count :])
            for spec, formulas, packed in zip(specs, shapes, packings, strict=True):
                shape = sizes.evaluate(formulas, symbols)
                strides = packed.strides(shape, loose)
                made.append(
                    torch.empty_strided(shape, strides, dtype=spec.dtype, device=spec.device)
                )
            return made

        def evaluate(*operands: Tensor) -> list[Tensor]:
            symbols = [operand.shape[0] for operand in operands[: len(values)]]
            return self._evaluate(sizes.evaluate(sizes.numbers, symbols), *operands[len(values) :])

        facts = shapes, list(map(tuple, packings)), [(s.dtype, s.device.type) for s in specs]
        return inductor.Request(evaluate, examples, f"{self._text}\n{facts}", device, values)

    def _written_operands(self) -> tuple[int, ...]:
        written = {each.inputs[0] for each in self._plan.instructions if each.op is Builtin.COPY}
        written.update(r for update in self._updates.values() for r in update.variables)
        return tuple([position for position, r in enumerate(self._operands) if r in written])

    def _evaluate(self, numbers: Sequence[Any], *tensors: Tensor) -> list[Tensor]:
        """The region as ordinary PyTorch code, for Inductor to trace."""
        remaining = iter(tensors)
        values = {register: next(remaining) for register in self._operands}
        for each in self._plan.instructions:
            if each in self._updates:
                self._updates[each].evaluate([values[r] for r in each.inputs[1:]], remaining)
                continue
            operands = [*(values[register] for register in each.inputs), *numbers]
            function = _TRACED_AS.get(each.op, each.op)
            assert callable(function)
            args, kwargs = filled(self._sizes.arguments[each], operands)
            result = function(*args, **kwargs)
            values.update(zip(each.outputs, flattened(result), strict=False))
        # Only Inductor's Python wrappers can return a view, and the library is built without them.
        return [values[register].clone() for register in filter(None, self._plan.outputs)]

    def _described(self) -> str:
        """Return a text that equal regions share, in whichever layer or job they stand."""
        numbers: dict[Register | None, int] = {}

        def numbered(registers: Iterable[Register | None]) -> list[int]:
            return [numbers.setdefault(register, len(numbers)) for register in registers]

        lines: list[object] = [numbered(self._operands), self._sizes.count, self._sizes.numbers]
        for each in self._plan.instructions:
            inputs, outputs = numbered(each.inputs), numbered(each.outputs)
            lines.append((str(each.op), self._sizes.arguments[each], inputs, outputs))
        return "\n".join(map(str, [*lines, numbered(self._plan.outputs)]))


def _on_aten(plan: Plan, origins: dict[int, list[Origin]]) -> Any:
    function = Source(plan, bind(plan), {}).function("<braidflow fused region>")
    origins[id(function.__code__)] = [each.origin for each in plan.instructions]
    return for_any_sizes(function)


def _plain_strides(spec: TensorSpec) -> tuple[int, ...]:
    """The stride of an axis of length 1 means nothing, and must not call for another kernel."""
    packed = packing(spec.shape, spec.stride)
    return tuple(packed.strides(spec.shape, map(spec.stride.__getitem__, packed.loose)))


def _of_length(length: Any) -> Tensor:
    return torch.empty_strided((length,), (0,), dtype=torch.float32, device="cpu")


class _FusedUpdate:
    """One optimizer update in a fused region: its formula, and the operands that it adds.

    Hyperparameters reach the kernel in a small tensor, so a new learning rate compiles nothing.
    """

    def __init__(self, instruction: Instruction) -> None:
        self._number = instruction.args[1]
        self.variables = instruction.inputs[1 : 1 + len(instruction.inputs) // 2]
        with torch.inference_mode(False):
            dtype = functools.reduce(
                torch.promote_types, (spec_of(v).dtype for v in self.variables)
            )
            self._coefficients = torch.zeros(
                len(self.variables), COEFFICIENT_COUNT, dtype=dtype, device="cpu"
            )
        self._memory = memoryview(self._coefficients.numpy().data).cast("B")
        self._pack = struct.Struct(
            ("f" if dtype == torch.float32 else "d") * COEFFICIENT_COUNT
        ).pack
        self._slots: Slots | None = None

    def add_operands(self, groups: Sequence[GroupUpdate], tensors: list[Tensor]) -> str:
        """Append the coefficients and the slots, and return what else the kernel depends on."""
        group = self._group = groups[self._number]
        if (slots := group.slots) is not self._slots:
            added = [slot for name, column in slots.items() if name != "step" for slot in column]
            self._slots, self._added = slots, [self._coefficients, *added]
            self._form = f"{group.algorithm.name}{list(slots)}"
        tensors += self._added
        return self._form

    def set_coefficients(self) -> None:
        """Count the step, and write its coefficients where the kernel reads them."""
        group = self._group
        if steps := group.slots.get("step"):
            count_steps(steps)
        rows = FORMULAS[group.algorithm.name].coefficients(group.slots, group.options, group.step)
        if len(rows) == 1:
            self._memory[:] = self._pack(*rows[0]) * len(self.variables)
        else:
            self._memory[:] = b"".join(itertools.starmap(self._pack, rows))

    def evaluate(self, operands: Sequence[Tensor], added: Iterator[Tensor]) -> None:
        """Apply the formula, for tracing. `added` yields what `add_operands` appended."""
        count, coefficients = len(self.variables), next(added)
        names = [name for name in self._group.slots if name != "step"]
        columns = {name: [next(added) for _ in range(count)] for name in names}
        for row, (variable, grad) in enumerate(zip(operands, operands[count:], strict=False)):
            slots = {name: column[row] for name, column in columns.items()}
            own = [
                coefficients[row, place].to(variable.dtype) for place in range(COEFFICIENT_COUNT)
            ]
            FORMULAS[self._group.algorithm.name].apply(variable, grad, slots, *own)


def _class_loss(
    x: Tensor, target: Tensor, weight: None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    labels, classes = target.unsqueeze(1), torch.arange(x.shape[1], device=x.device)
    total = torch.where((labels == classes) & (labels != ignored), -x, 0).sum(1).sum()
    count = (target != ignored).to(x.dtype).sum()
    return total / count if reduction == MEAN else total, count


def _class_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    count: Tensor,
) -> Tensor:
    """PyTorch's decomposition scatters, which Inductor does not fuse."""
    if x.ndim != 2 or weight is not None:
        return aten.nll_loss_backward.default(grad, x, target, weight, reduction, ignored, count)
    labels, classes = target.unsqueeze(1), torch.arange(x.shape[1], device=x.device)
    share = grad / count if reduction == MEAN else grad
    return torch.where((labels == classes) & (labels != ignored), -share.reshape(-1, 1), 0)


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    """With float32 weights, ATen's statistics are float32. The decomposition's follow `x`."""
    mixed = any(each is not None and each.dtype != x.dtype for each in (weight, bias))
    result, *statistics = torch.native_layer_norm(
        x.float() if mixed else x, shape, weight, bias, eps
    )
    return result.to(x.dtype), *statistics


_TRACED_AS: dict[object, Callable[..., object]] = {
    **dict.fromkeys(RESHAPES, torch.reshape),
    Builtin.COPY: Tensor.copy_,
    _CLASS_LOSS: _class_loss,
    aten.nll_loss_backward.default: _class_loss_backward,
    aten.native_layer_norm.default: _layer_norm,
}
