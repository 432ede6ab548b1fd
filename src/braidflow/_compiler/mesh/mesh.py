"""A placement whose axes have names."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from braidflow._base.errors import LayoutError
from braidflow._base.missing_names import FixedAttributes
from braidflow._compiler.mesh.batches import Batches
from braidflow._eager.creation import tensor
from braidflow._tensor.comm import world
from braidflow._tensor.layout.layout import B, Placement, Sbp, Split, checked_layout

DATA, TENSOR, PIPELINE = "data", "tensor", "pipeline"


class Mesh(FixedAttributes):
    """`Mesh("cpu", pipeline=2, data=-1, tensor=2)`. Neighbouring ranks differ in the last axis.

    One size may be -1, for what the others leave. `ranks` defaults to all of them.
    """

    def __init__(self, type: str, ranks: Sequence[int] | None = None, **sizes: int) -> None:
        members = list(range(world.get_world_size()) if ranks is None else ranks)
        valid = all(isinstance(n, int) and (n > 0 or n == -1) for n in sizes.values())
        if not sizes or not valid or list(sizes.values()).count(-1) > 1:
            raise LayoutError(f"a mesh needs named, positive sizes, and at most one -1: {sizes}")
        known = math.prod(size for size in sizes.values() if size > 0)
        self._sizes = {name: n if n > 0 else len(members) // known for name, n in sizes.items()}
        if math.prod(self._sizes.values()) != len(members):
            needs = f"a multiple of {known}" if -1 in sizes.values() else known
            raise LayoutError(
                f"the mesh {sizes} needs {needs} ranks, and has {len(members)}: change its sizes, "
                f"or start with `braidflow run --ranks {known}`"
            )
        self._placement = Placement(type, np.reshape(members, list(self._sizes.values())))

    @property
    def placement(self) -> Placement:
        """The placement of all the mesh's ranks, with one dimension for each axis."""
        return self._placement

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each axis, by name."""
        return dict(self._sizes)

    def sbp(self, **by_axis: Sbp) -> tuple[Sbp, ...]:
        """Return the SBP that is broadcast along every axis but those given."""
        if unknown := by_axis.keys() - self._sizes.keys():
            axis = min(unknown)
            example = f"{repr(self).removesuffix(')')}, {axis}=1)"
            raise LayoutError(f"{self} has no axis {axis!r}; add it, as in {example}")
        return tuple(by_axis.get(name, B) for name in self._sizes)

    def stage(self, stage_id: int) -> Placement:
        """Return a stage's placement. Stages are dealt in turn along the `pipeline` axis."""
        self.sbp(pipeline=B)
        if self._sizes[PIPELINE] == 1:
            return self._placement
        ranks, axis = self._placement.ranks, list(self._sizes).index(PIPELINE)
        part = ranks.take(stage_id % self._sizes[PIPELINE], axis)
        return Placement(self._placement.type, np.atleast_1d(part))

    def batch(self, data: Any) -> Any:
        """Make a global tensor, with its rows split along `data`, of what every rank passes.

        A dict, or a list or tuple of tensors or arrays, gives one of global tensors. A tensor
        with no axes is broadcast. A mesh without a `data` axis may have only `tensor` and
        `pipeline`, and splits no rows.
        """
        if isinstance(data, (list, tuple)) and any(getattr(entry, "ndim", 0) for entry in data):
            entries = map(self.batch, data)
            return type(data)(*entries) if hasattr(data, "_fields") else type(data)(entries)
        if isinstance(data, Mapping):
            return {name: self.batch(entry) for name, entry in data.items()}
        sbp = self.sbp() if getattr(data, "ndim", None) == 0 else self._batch_sbp()
        return tensor(data, placement=self._placement, sbp=sbp)

    def batches(self, loader: Iterable[Any]) -> Batches:
        """Yield a loader's batches as global tensors, with their rows split along `data`.

        Give every rank the loader that one process would use: its `batch_size` is that of all
        ranks together, and it has no `DistributedSampler`. The batches are that process's, in
        its order. Each iteration is an epoch, and `len` is the loader's.
        """
        return Batches(loader, checked_layout(self._placement, self._batch_sbp()))

    def _batch_sbp(self) -> tuple[Sbp, ...]:
        if DATA in self._sizes:
            return self.sbp(data=Split(0))
        if others := [name for name in self._sizes if name not in (TENSOR, PIPELINE)]:
            raise LayoutError(
                f"batches are split along the axis {DATA!r}, which {self} lacks: rename "
                f"{others[0]!r} to {DATA!r}, or add {DATA}=1 to give every rank the whole batch"
            )
        return self.sbp()

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self._sizes.items())
        return f'Mesh("{self._placement.type}", {sizes})'
