"""Formulas: immutable descriptions of a tensor's values, of which any region can be computed.

A deferred tensor holds one in place of its values, so that each rank can compute its shard alone.
`formula_of` derives the formula of an op's result, and `evaluate` computes a region.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.regions import Region, Shape, Window
from braidflow._tensor.random_ops import draw_seed, noise, standard_normal

aten = torch.ops.aten

SeedSource = Callable[[torch.Generator | None], int]

FILLS = frozenset(
    {aten.normal_.default, aten.uniform_.default, aten.fill_.Scalar, aten.zero_.default}
)
_BLOCK = 1 << 19  # How many elements are computed at a time.
_MAX_DEPTH = 48  # Evaluation recurses.
_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Formula:
    """The values of a whole tensor. Subclasses say how to compute them."""

    shape: Shape
    dtype: torch.dtype

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        """Return a region that is not empty, on the CPU. Callers never write to the result."""
        raise NotImplementedError

    @property
    def operands(self) -> list[Formula]:
        leaves = torch_internals.tree_flatten(
            [getattr(self, field.name) for field in fields(self)]
        )[0]
        return [leaf for leaf in leaves if isinstance(leaf, Formula)]

    @cached_property
    def depth(self) -> int:
        return 1 + max((operand.depth for operand in self.operands), default=0)

    @cached_property
    def seeds(self) -> tuple[int, ...]:
        """The seeds of the random draws in the formula, in a fixed order."""
        return tuple(dict.fromkeys(seed for operand in self.operands for seed in operand.seeds))

    @cached_property
    def digest(self) -> str:
        """A hash of everything but the seeds, for the ranks to compare."""
        values = [getattr(self, field.name) for field in fields(self) if field.name != "seed"]
        digest = hashlib.sha256(type(self).__name__.encode())
        for leaf in torch_internals.tree_flatten(values)[0]:
            if isinstance(leaf, torch.Tensor):
                with torch_internals.real_tensors():
                    digest.update(leaf.flatten().view(torch.uint8).numpy().data)
            else:
                digest.update(repr(leaf.digest if isinstance(leaf, Formula) else leaf).encode())
        return digest.hexdigest()


class Reading:
    """One evaluation, in which a formula that is used twice is computed once."""

    def __init__(self, seeds: Mapping[int, int] | None = None) -> None:
        self.seeds = seeds or {}
        self._known: dict[tuple[Formula, Region], torch.Tensor] = {}

    def __call__(self, formula: Formula, region: Region) -> torch.Tensor:
        if (formula, region) not in self._known:
            self._known[formula, region] = formula.compute(region, self)
        return self._known[formula, region]


@dataclass(frozen=True, eq=False)
class Filled(Formula):
    """One number everywhere."""

    value: complex = 0

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        one = torch.empty((), dtype=self.dtype, device=_CPU).fill_(self.value)
        return one.expand(regions.shape_of(region))


@dataclass(frozen=True, eq=False)
class Data(Formula):
    """Values that are already in memory."""

    values: torch.Tensor

    @classmethod
    def copied(cls, tensor: torch.Tensor) -> Data:
        with torch_internals.real_tensors():
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
            return cls(tuple(values.shape), values.dtype, values.copy_(tensor.detach()))

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        return Window(everything(self.shape), region).read(self.values)


@dataclass(frozen=True, eq=False)
class Drawn(Formula):
    """Uniform (low, high), normal (mean, std) or truncated (mean, std, low, high) numbers."""

    seed: int
    distribution: str
    parameters: tuple[float, ...]

    @cached_property
    def seeds(self) -> tuple[int, ...]:
        return (self.seed,)

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        seed = reading.seeds.get(self.seed, self.seed)
        return noise(seed, self.shape, region, self._transform, self.dtype, _CPU)

    def _transform(self, uniform: torch.Tensor) -> torch.Tensor:
        if self.distribution == "uniform":
            low, high = self.parameters
            return uniform.clamp_(max=1 - torch.finfo(self.dtype).eps / 2) * (high - low) + low
        mean, std, *bounds = self.parameters
        if not bounds:
            return standard_normal(uniform).mul_(std).add_(mean)
        # The lower tail's probabilities keep their precision, so an upper tail is mirrored.
        std = -std if bounds[0] > mean else std
        low, high = (math.erfc((mean - bound) / std / math.sqrt(2)) / 2 for bound in bounds)
        return (torch.special.ndtri(uniform * (high - low) + low) * std + mean).clamp_(*bounds)


@dataclass(frozen=True, eq=False)
class Reseeded(Formula):
    """Another formula, drawn with other seeds."""

    inner: Formula
    seed: tuple[int, ...]
    """One in place of each of `inner.seeds`."""

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        return Reading(dict(zip(self.inner.seeds, self.seed, strict=True)))(self.inner, region)


@dataclass(frozen=True, eq=False)
class Cast(Formula):
    """Another formula, broadcast to this shape and converted to this dtype."""

    inner: Formula

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        values = reading(self.inner, _operand_region(self.inner, region))
        return values.to(self.dtype).expand(regions.shape_of(region))


@dataclass(frozen=True, eq=False)
class Pointwise(Formula):
    """The result of an elementwise op, whose tensor arguments are formulas."""

    op: torch_internals.OpOverload
    args: Sequence[object]
    kwargs: Mapping[str, object]

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        def read(leaf: object) -> object:
            if isinstance(leaf, Formula):
                return reading(leaf, _operand_region(leaf, region))
            return leaf

        (first, *rest), kwargs = torch_internals.tree_map(read, (self.args, self.kwargs))
        if torch_internals.schema(self.op).is_mutable:
            first = first.clone(memory_format=torch.contiguous_format)
        return self.op(first, *rest, **kwargs)


@dataclass(frozen=True, eq=False)
class Block:
    """A box within a tensor, seen as a tensor of `shape`, which may lack or add axes of size 1."""

    box: Region
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.box}{self.shape}"

    def outer(self, region: Region) -> Region:
        """Translate a region of the box into one of the tensor around it."""
        result = list(self.box)
        for inner, outer in self._axes():
            result[outer] = _shifted(region[inner], self.box[outer][0][0])
        return tuple(result)

    def inner(self, region: Region) -> Region:
        """Undo `outer`."""
        result = list(everything(self.shape))
        for inner, outer in self._axes():
            result[inner] = _shifted(region[outer], -self.box[outer][0][0])
        return tuple(result)

    def _axes(self) -> Iterator[tuple[int, int]]:
        inner = [axis for axis, size in enumerate(self.shape) if size > 1]
        outer = [axis for axis, size in enumerate(regions.shape_of(self.box)) if size > 1]
        return zip(inner, outer, strict=True)


@dataclass(frozen=True, eq=False)
class Part(Formula):
    """A block of another formula."""

    base: Formula
    block: Block

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        return reading(self.base, self.block.outer(region)).reshape(regions.shape_of(region))


@dataclass(frozen=True, eq=False)
class Patched(Formula):
    """Another formula, with one block replaced."""

    base: Formula
    block: Block
    patch: Formula

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        values, shared = reading(self.base, region), regions.overlap(region, self.block.box)
        if regions.size_of(shared):
            values = values.clone(memory_format=torch.contiguous_format)
            patch = reading(self.patch, self.block.inner(shared))
            Window(region, shared).write(values, patch.reshape(regions.shape_of(shared)))
        return values


def everything(shape: Sequence[int]) -> Region:
    """Return the region that is a whole tensor."""
    return tuple(map(regions.whole, shape))


def evaluate(formula: Formula, region: Region, device: torch.device) -> torch.Tensor:
    """Return a region as a new plain tensor."""
    with torch_internals.real_tensors(), torch.inference_mode(False):
        result = torch.empty(regions.shape_of(region), dtype=formula.dtype, device=device)
    evaluate_into(result, formula, region)
    return result


def evaluate_into(target: torch.Tensor, formula: Formula, region: Region) -> None:
    """Compute a block at a time, so that intermediates add nothing to the peak."""
    with torch_internals.real_tensors(), torch_internals.no_autocast(), torch.no_grad():
        for block in blocks(region):
            Window(region, block).write(target, Reading()(formula, block))


def blocks(region: Region) -> Iterator[Region]:
    """Cut a region into parts that are small enough to compute at once."""
    if (size := regions.size_of(region)) <= _BLOCK:
        yield from [region] if size else []
        return
    axis = next(axis for axis, length in enumerate(regions.shape_of(region)) if length > 1)
    step = max(1, _BLOCK * regions.shape_of(region)[axis] // size)
    for start, stop in region[axis]:
        for low in range(start, stop, step):
            yield from blocks(
                (*region[:axis], ((low, min(low + step, stop)),), *region[axis + 1 :])
            )


def own_seed(generator: torch.Generator | None) -> int:
    """Draw a seed from this rank's generator."""
    with torch_internals.real_tensors():
        return int(draw_seed(generator))


def formula_of(
    op: torch_internals.OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    seed: SeedSource = own_seed,
) -> Formula | None:
    """Return the formula of an op's result, or None. Its tensors are given as formulas."""
    leaves = torch_internals.tree_flatten((args, kwargs))[0]
    operands = [leaf for leaf in leaves if isinstance(leaf, Formula)]
    if any(operand.depth > _MAX_DEPTH for operand in operands):
        return None
    if op in FILLS:
        return _fill(op, args[0], args[1:], kwargs.get("generator"), seed)
    try:
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError:
        return None  # The op itself has the better message.
    if torch_internals.schema(op).is_mutable and shape != args[0].shape:
        return None
    if op in (aten.copy_.default, aten.fill_.Tensor):
        is_valid = op is aten.copy_.default or not args[1].shape
        return Cast(shape, args[0].dtype, args[1]) if is_valid else None
    # A trial on single elements checks the arguments, and gives the dtype.
    trial_args, trial_kwargs = torch_internals.tree_map(_sample, (args, kwargs))
    return Pointwise(shape, op(*trial_args, **trial_kwargs).dtype, op, tuple(args), kwargs)


def has_formula(op: torch_internals.OpOverload) -> bool:
    """Whether the op's result can be computed region by region."""
    if op in FILLS or op in (aten.copy_.default, aten.fill_.Tensor):
        return True
    schema = torch_internals.schema(op)
    return (
        torch.Tag.pointwise in op.tags
        and torch.Tag.nondeterministic_seeded not in op.tags
        and [str(result.type) for result in schema.returns] == ["Tensor"]
        and not any(argument.is_out for argument in schema.arguments)
    )


def _fill(
    op: torch_internals.OpOverload,
    old: Formula,
    args: Sequence[float],
    generator: torch.Generator | None,
    seed: SeedSource,
) -> Formula | None:
    op(torch.empty(0, dtype=old.dtype, device="cpu"), *args)  # Checks the arguments.
    if op in (aten.zero_.default, aten.fill_.Scalar):
        return Filled(old.shape, old.dtype, args[0] if args else 0)
    if not old.dtype.is_floating_point:
        return None
    distribution = "normal" if op is aten.normal_.default else "uniform"
    parameters = (*map(float, args), *(0.0, 1.0)[len(args) :])
    return Drawn(old.shape, old.dtype, seed(generator), distribution, parameters)


def _sample(leaf: object) -> object:
    if isinstance(leaf, Data) and not leaf.shape:
        return leaf.values.clone()
    if isinstance(leaf, Formula):
        return torch.ones((1,) * len(leaf.shape), dtype=leaf.dtype, device="cpu")
    return leaf


def _operand_region(operand: Formula, region: Region) -> Region:
    trailing = zip(operand.shape, region[len(region) - len(operand.shape) :], strict=True)
    return tuple(((0, 1),) if size == 1 else runs for size, runs in trailing)


def _shifted(runs: regions.Runs, by: int) -> regions.Runs:
    return tuple((start + by, stop + by) for start, stop in runs)
