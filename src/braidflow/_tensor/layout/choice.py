"""Choose the layouts of an op's operands and results, and the kernel that each rank then runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from braidflow._base import torch_internals
from braidflow._base.sizes import estimate, surely_equal
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.calls import Call, Operand, filled
from braidflow._tensor.layout.layout import (
    B,
    Layout,
    P,
    Partial,
    Placement,
    Sbp,
    SequenceSplit,
    Split,
)
from braidflow._tensor.layout.regions import Shape

# Importing the rules registers them.
from braidflow._tensor.layout.rules import (  # noqa: F401
    arithmetic,
    attention,
    indexing,
    layers,
    views,
)
from braidflow._tensor.layout.signatures import Dims, Kernel, Shard, Signature, base_name, rule_for

NONZERO = "braidflow::nonzero"

# Costs are in bytes sent by one rank. A local step is nearly free, and breaks ties.
_LOCAL_STEP = 1e-3
_PADDING = 1.25
"""A sum that grows by no more is worth passing on, as where CUDA pads an attention mask's rows."""


@dataclass(frozen=True)
class Choice:
    """The layouts that an op's operands are converted to, and those of its results."""

    inputs: tuple[Layout, ...]
    produced: tuple[Layout, ...]
    """The layouts in which the kernel leaves its results."""
    outputs: tuple[Layout, ...]
    """As produced, except that partial maxima and minima are reduced at once."""


@functools.lru_cache(maxsize=1 << 13)
def choose(
    call: Call,
    layouts: tuple[Layout, ...],
    pinned: frozenset[tuple[int, int, Sbp]] = frozenset(),
    fixed: tuple[Placement, int, Signature] | None = None,
) -> Choice:
    """Pick, along each mesh axis, the signature that is cheapest to convert the inputs to.

    `pinned` holds (tensor, mesh axis, SBP) to be kept if possible. Tensors are numbered with the
    operands first, and then the results. `fixed` has the placement, and the signature along one of
    its axes, if those are settled.
    """
    placement, settled = (fixed[0], [fixed[2]]) if fixed else (layouts[0].placement, [])
    chosen: list[Signature] = []
    for axis, ranks in enumerate(placement._mesh):
        if fixed and axis == fixed[1]:
            chosen += settled
            continue
        present = [layout.sbp[axis] for layout in layouts]
        cost = functools.partial(_signature_cost, call, present, max(ranks, 2))
        legal = [s for s in signatures(call, present) if _combines(s, [*chosen, *settled])]
        for index, _, sbp in sorted((p for p in pinned if p[1] == axis), key=lambda p: p[0]):
            legal = [s for s in legal if (*s.inputs, *s.outputs)[index] == sbp] or legal
        chosen.append(min(legal, key=cost))
    inputs = zip(*(signature.inputs for signature in chosen), strict=True)
    outputs = list(zip(*(signature.outputs for signature in chosen), strict=True))
    moved = call.get("device")
    home = placement if moved is None else Placement(moved.type, placement.ranks)
    return Choice(
        tuple(Layout(placement, sbp) for sbp in inputs),
        tuple(Layout(home, sbp) for sbp in outputs),
        tuple(Layout(home, (B if is_partial_max_or_min(s) else s for s in sbp)) for sbp in outputs),
    )


def signatures(call: Call, present: Sequence[Sbp]) -> list[Signature]:
    """List a call's legal signatures along one mesh axis, where its inputs have `present`.

    The first, all broadcast, is right for any op.
    """
    found = [Signature((B,) * len(call.inputs), (B,) * len(call.outputs))]
    rule = rule_for(call.op)
    if rule is not None and call.outputs and (description := rule.describe(call)) is not None:
        for signature in description.signatures(call, present):
            if all(signature.inputs[i] == signature.outputs[0] for i in call.written):
                found.append(signature)
    return found


def row_wise_signature(call: Call, present: Sequence[Sbp]) -> Signature | None:
    """Find the signature by which a call treats its rows alike, and each by itself.

    `present` splits the axis of rows of each operand that has one. The call then commutes with any
    reordering of the rows: a split result is reordered too, and any other stays as it is.
    """
    specs, rule = (*call.inputs, *call.outputs), rule_for(call.op)
    count = next(
        t.shape[s.dim] for s, t in zip(present, specs, strict=False) if isinstance(s, Split)
    )

    def kernel(sbps: Sequence[Sbp], row: int) -> object:
        parts = [list(map(regions.whole, spec.shape)) for spec in specs]
        for part, sbp in zip(parts, sbps, strict=True):
            if isinstance(sbp, Split):
                part[sbp.dim] = ((row, row + 1),)
        held = tuple(map(tuple, parts))
        inputs, outputs = held[: len(present)], held[len(present) :]
        assert rule is not None and rule.localize is not None
        found = rule.localize(call, Shard(inputs, outputs, tuple(map(regions.shape_of, outputs))))
        return found if isinstance(found.function, torch_internals.OpOverload) else object()

    for each in signatures(call, present) if rule and not call.is_random else ():
        sbps = (*each.inputs, *each.outputs)
        fits = [s if isinstance(s, Split) else B for s in each.inputs] == list(present) and all(
            s == Split(s.dim) and surely_equal(spec.shape[s.dim], count)
            for s, spec in zip(sbps, specs, strict=True)
            if isinstance(s, Split)
        )
        if fits and (not (rule and rule.localize) or kernel(sbps, 0) == kernel(sbps, count - 1)):
            return each
    return None


def kernel(call: Call, choice: Choice, rank: int) -> Kernel:
    """Return what a rank of the placement runs on its shards."""
    layouts = (*choice.inputs, *choice.produced)
    if any(layout.picked for layout in layouts):
        operands = tuple(map(Operand, range(len(call.inputs))))
        return Kernel(_on_picks(call, choice, rank), operands, {})
    if not any(layout.split_dims for layout in layouts):
        return Kernel(call.op, call.args, call.kwargs)
    inputs = tuple(a.region(s.shape, rank) for s, a in zip(call.inputs, choice.inputs, strict=True))
    outputs = tuple(
        layout.region(spec.shape, rank)
        for spec, layout in zip(call.outputs, choice.produced, strict=True)
    )
    shapes = tuple(map(regions.shape_of, outputs))
    shard = Shard(inputs, outputs, shapes, layouts)
    rule = rule_for(call.op)
    assert rule is not None
    description = rule.describe(call)
    has_empty_shard = any(
        spec.numel and not regions.size_of(region)
        for spec, region in zip(call.inputs, inputs, strict=True)
    )
    if has_empty_shard and isinstance(description, Dims) and not description.added:
        # Many kernels refuse or crash on empty tensors, and there is nothing to compute.
        return Kernel(
            functools.partial(_identity_results, call, choice, shard.output_shapes), (), {}
        )
    if rule.localize is None:
        return Kernel(call.op, call.args, call.kwargs)
    return rule.localize(call, shard)


def kernel_for_any_rows(
    call: Call, choice: Choice, rank: int, dims: Sequence[int | None]
) -> Callable[[int], Kernel]:
    """Return what a rank runs of a row-wise call, by the number of rows that it turns out to have.

    `dims` has the axis of rows of each operand and each result, or None.
    """
    rule, count = rule_for(call.op), len(call.inputs)
    specs, layouts = (*call.inputs, *call.outputs), (*choice.inputs, *choice.produced)
    held = [layout.region(spec.shape, rank) for spec, layout in zip(specs, layouts, strict=True)]
    assert rule is not None
    description = rule.describe(call)
    is_made_of_rows = isinstance(description, Dims) and not description.added

    @functools.lru_cache(maxsize=256)
    def for_rows(rows: int) -> Kernel:
        parts = tuple(
            tuple(regions.whole(rows) if axis == dim else runs for axis, runs in enumerate(region))
            for region, dim in zip(held, dims, strict=True)
        )
        shapes = tuple(map(regions.shape_of, parts[count:]))
        if not rows and is_made_of_rows:
            return Kernel(functools.partial(_identity_results, call, choice, shapes), (), {})
        if rule.localize is None:
            return Kernel(call.op, call.args, call.kwargs)
        return rule.localize(call, Shard(parts[:count], parts[count:], shapes))

    return for_rows


def _on_picks(call: Call, choice: Choice, rank: int) -> Callable[..., object]:
    """Run a call on what a rank's shard of a mask has picked (`_compiler/trace/picks.py`)."""
    layouts = (*choice.inputs, *choice.produced)
    dims = [layout.picked.dim if layout.picked else None for layout in layouts]
    if base_name(call.op) == NONZERO:
        return lambda mask: mask.nonzero().contiguous()
    if not any(layout.picked for layout in choice.inputs):
        return lambda constant: constant
    # Positions in the mask's shard are also those in a table's, so such a call stays as it is.
    tables = [at for at, a in enumerate(choice.inputs) if a.split_dims and not a.picked]
    for_rows = None if tables else kernel_for_any_rows(call, choice, rank, dims)

    def run(*tensors: torch.Tensor) -> object:
        pairs = list(zip(tensors, dims, strict=False))
        rows = min(x.shape[dim] for x, dim in pairs if dim is not None)
        if len(tables) > 1:  # The second is the mask itself.
            rows = int(tensors[tables[1]].sum())
        # A constant comes whole, and any of its entries will do.
        cut = [x if dim is None else x.narrow(dim, 0, rows) for x, dim in pairs]
        function, args, kwargs = for_rows(rows) if for_rows else (call.op, call.args, call.kwargs)
        return function(*filled(args, cut), **filled(kwargs, cut))

    return run


def bytes_sent(size: float, source: Sbp, target: Sbp, ranks: int) -> float:
    """Return what one rank sends of a tensor of `size` bytes, if shards are even."""
    if source in (target, B) or target == P:
        return 0.0
    others = size * (ranks - 1) / ranks
    if isinstance(source, Partial):
        return 2 * others if target == B else others
    return others if target == B else others / ranks


@functools.lru_cache(maxsize=1 << 14)
def same_shards(shape: Shape, source: Sbp, target: Sbp, ranks: int) -> bool:
    """Tell whether two SBPs are splits that give each rank the same elements."""
    if not (isinstance(source, Split) and isinstance(target, Split) and source.dim == target.dim):
        return False
    length = shape[source.dim]
    return all(
        source.held(length, [(ranks, i)]) == target.held(length, [(ranks, i)]) for i in range(ranks)
    )


def is_partial_max_or_min(sbp: Sbp) -> bool:
    return isinstance(sbp, Partial) and sbp != P


def conversion_cost(shape: Shape, itemsize: int, source: Sbp, target: Sbp, ranks: int) -> float:
    """Estimate the bytes that one of `ranks` ranks sends to change an SBP."""
    if source == target:
        return 0.0
    shape = tuple(map(estimate, shape))
    source, target = _estimated(source), _estimated(target)
    if source == B or same_shards(shape, source, target, ranks):
        return _LOCAL_STEP * (2 if target == P else 1)
    size = torch.Size(shape).numel() * itemsize
    if target == P:
        # Padding moves nothing now, but leaves a whole tensor to reduce later.
        return 3 * (bytes_sent(size, source, B, ranks) + 10 * _LOCAL_STEP)
    return bytes_sent(size + 10 * _LOCAL_STEP * ranks / (ranks - 1), source, target, ranks)


def _estimated(sbp: Sbp) -> Sbp:
    if not isinstance(sbp, Split):
        return sbp
    sbp = replace(sbp, outer=estimate(sbp.outer), inner=estimate(sbp.inner))
    if isinstance(sbp, SequenceSplit):
        return replace(sbp, margins=(estimate(sbp.margins[0]), estimate(sbp.margins[1])))
    return sbp


def _signature_cost(call: Call, present: Sequence[Sbp], ranks: int, signature: Signature) -> float:
    """Estimate the bytes that a rank sends for a signature, now and for its results later."""
    cost = 0.0
    for index, (spec, source, target) in enumerate(
        zip(call.inputs, present, signature.inputs, strict=True)
    ):
        cost += conversion_cost(spec.shape, spec.dtype.itemsize, source, target, ranks)
        if index in call.written:
            cost += conversion_cost(spec.shape, spec.dtype.itemsize, target, source, ranks)
    splits = any(isinstance(sbp, Split) for sbp in signature.inputs)
    if splits and not any(isinstance(sbp, Split) for sbp in present):
        # A reduce-scatter is half an all-reduce, but a split that we introduce is gathered again.
        return 2 * cost + _LOCAL_STEP
    if P in present and P in signature.outputs and not splits and not call.op.is_view:
        # A sum that is passed on is reduced later. At equal cost, wait: terms may yet be added.
        now, later = (sum(estimate(s.nbytes) for s in each) for each in (call.inputs, call.outputs))
        if call.op is torch.ops.aten.slice_backward.default and later <= _PADDING * now:
            later = now
        cost += 2 * later * (ranks - 1) / ranks
    return cost


def _combines(signature: Signature, chosen: Sequence[Signature]) -> bool:
    """Tell whether one tensor's partial axes would all reduce in the same way."""
    kinds = {o for s in (signature, *chosen) for o in s.outputs if isinstance(o, Partial)}
    return len(kinds) <= 1


def _identity_results(call: Call, choice: Choice, shapes: Sequence[Shape]) -> object:
    """Return the results of an empty shard, which leave any reduction unchanged."""
    results = [
        torch.full(shape, _identity(layout, spec.dtype), dtype=spec.dtype, device=spec.device)
        for spec, layout, shape in zip(call.outputs, choice.produced, shapes, strict=True)
    ]
    return filled(call.returns, results)


def _identity(layout: Layout, dtype: torch.dtype) -> float:
    extreme = next((sbp for sbp in layout.sbp if is_partial_max_or_min(sbp)), None)
    if extreme is None:
        return 0
    highest = extreme == Partial("min")
    if dtype == torch.bool:
        return highest
    if dtype.is_floating_point:
        return torch.inf if highest else -torch.inf
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min
