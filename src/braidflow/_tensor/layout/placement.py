"""Where a global tensor lives: a device type and a mesh of ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from braidflow._base import rank_variables
from braidflow._base.errors import LayoutError


class Placement:
    """A mesh of ranks, each with one device of the given type. Immutable; compared by value."""

    __slots__ = ("_coordinates", "_hash", "_members", "_mesh", "_type")

    def __init__(self, type: str, ranks: Any, hierarchy: Sequence[int] | None = None) -> None:
        self._type = "cuda" if type == "gpu" else type
        if self._type not in ("cpu", "cuda"):
            raise LayoutError(f'a placement\'s type is "cpu" or "cuda", not {type!r}')
        mesh = _mesh_of(ranks, hierarchy)
        self._mesh: tuple[int, ...] = mesh.shape
        self._members: tuple[int, ...] = tuple(mesh.ravel().tolist())
        positions = itertools.product(*map(range, self._mesh))
        self._coordinates = dict(zip(self._members, positions, strict=True))
        if len(self._coordinates) != len(self._members):
            raise LayoutError(f"a rank is repeated in the placement {mesh.tolist()}")
        self._hash = hash((self._type, self._mesh, self._members))

    @classmethod
    def all(cls, type: str) -> Placement:
        """Return the placement that holds every rank, in order."""
        return cls(type, range(rank_variables.get_world_size()))

    @property
    def type(self) -> str:
        """`"cpu"` or `"cuda"`."""
        return self._type

    device_type = type

    @property
    def ranks(self) -> np.ndarray:
        """The ranks, as an array of the mesh's shape."""
        return np.array(self._members, dtype=np.int64).reshape(self._mesh)

    @property
    def hierarchy(self) -> torch.Size:
        """The shape of the mesh."""
        return torch.Size(self._mesh)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Placement)
            and (self._members, self._mesh, self._type)
            == (other._members, other._mesh, other._type)
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, (self._type, self.ranks.tolist())

    def __repr__(self) -> str:
        return f'oneflow.placement(type="{self._type}", ranks={self.ranks.tolist()})'


def _mesh_of(ranks: Any, hierarchy: Sequence[int] | None) -> np.ndarray:
    if isinstance(ranks, Mapping):
        per_node = rank_variables.get_world_size() // rank_variables.get_node_size()
        ranks = [
            node * per_node + device
            for node, devices in ranks.items()
            for device in (devices if isinstance(devices, Iterable) else [devices])
        ]
    try:
        mesh = np.asarray(ranks)
    except ValueError:
        raise LayoutError(f"the rows of the placement {ranks} differ in length") from None
    if mesh.ndim == 0 or mesh.size == 0 or mesh.dtype.kind not in "iu" or (mesh < 0).any():
        raise LayoutError(f"a placement's ranks are a non-empty list of ranks, not {ranks!r}")
    if hierarchy is None:
        return mesh
    if np.prod(hierarchy) != mesh.size:
        raise LayoutError(f"the hierarchy {tuple(hierarchy)} does not fit {mesh.size} ranks")
    return mesh.reshape(tuple(hierarchy))
