"""Flatten a saved object into a JSON tree and a list of tensors, and unflatten it again."""

from __future__ import annotations

import base64
import collections
import functools
import io
import math
import pickle
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.errors import CheckpointError
from braidflow._checkpoint.files import entry_name
from braidflow._checkpoint.unpickling import Allowed, as_parameter, unpickle
from braidflow._tensor import first_use
from braidflow._tensor.deferred import DeferredTensor
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import dtype_name
from braidflow._tensor.layout.layout import B, Broadcast, Partial, Placement, Split

_BUILDERS: dict[str, Callable[[Any], object]] = {
    "float": float,
    "bytes": base64.b64decode,
    "size": torch.Size,
    "dtype": lambda name: dtype_named(name),
    "device": lambda name: torch.device(str(name)),
    "placement": lambda parts: Placement(*parts),
    "split": lambda factors: Split(*map(int, factors)),
    "broadcast": lambda _: B,
    "partial": lambda reduction: Partial(reduction),
}


@dataclass
class ByRank:
    """A value in which the ranks differ: each one's tree, and the tensors that it refers to."""

    parts: list[tuple[object, list[torch.Tensor]]]


class Flattened:
    """An object as `tree`, JSON that refers to `tensors` by index. Tied tensors are listed once."""

    def __init__(self, value: object) -> None:
        self.tensors: list[torch.Tensor] = []
        self.names: list[str] = []
        self.by_rank: dict[str, int] = {}
        """For each entry in which the ranks differ, the number of ranks."""
        self._indices: dict[Hashable, int] = {}
        try:
            self.tree = self._node(value, "")
        except RecursionError:
            raise CheckpointError("cannot save a container that holds itself") from None

    def _node(self, value: object, name: str) -> object:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if type(value) is float and math.isfinite(value):
            return value
        if type(value) is list or type(value) is tuple:
            items = [self._node(item, entry_name(name, at)) for at, item in enumerate(value)]
            return items if kind is list else {"tuple": items}
        if type(value) is dict or type(value) is collections.OrderedDict:
            pairs = [
                [self._node(k, name), self._node(v, entry_name(name, k))] for k, v in value.items()
            ]
            if kind is dict:
                return {"dict": pairs}
            return {"ordered_dict": [pairs, self._node(vars(value), name)]}
        if type(value) is ByRank:
            self.by_rank[name] = len(value.parts)
            return {
                "by_rank": [
                    [tree, [self._index(tensor, f"{name} of rank {rank}") for tensor in tensors]]
                    for rank, (tree, tensors) in enumerate(value.parts)
                ]
            }
        return self._leaf(value, name) or {"pickle": self._pickled(value, name)}

    def _leaf(self, value: object, name: str) -> dict[str, object] | None:
        match value:
            case torch.Tensor():
                kind = "parameter" if isinstance(value, torch.nn.Parameter) else "tensor"
                return {kind: self._index(value, name)}
            case np.ndarray() if type(value) is np.ndarray and _suits_torch(value.dtype):
                return {"array": self._index(torch.from_numpy(value.copy()), name)}
            case float() if type(value) is float:
                return {"float": repr(value)}
            case bytes() if type(value) is bytes:
                return {"bytes": base64.b64encode(value).decode()}
            case torch.Size():
                return {"size": list(value)}
            case torch.dtype():
                return {"dtype": dtype_name(value)}
            case torch.device():
                return {"device": f"{value.type}:{value.index}".removesuffix(":None")}
            case Placement():
                return {"placement": [value.type, value.ranks.tolist()]}
            case Split():
                return {"split": [value.dim, value.outer, value.inner]}
            case Broadcast():
                return {"broadcast": None}
            case Partial():
                return {"partial": value.reduction}
        return None

    def _index(self, tensor: torch.Tensor, name: str) -> int:
        if getattr(tensor, "is_lazy", False) or torch.nn.parameter.is_lazy(tensor):
            raise CheckpointError(f"cannot save {name or 'the tensor'}: it has no values yet")
        first_use.determine(tensor)
        with torch_internals.no_torch_functions():
            if tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
                raise CheckpointError(
                    f"cannot save {name or 'the tensor'}: it is a meta, sparse or quantized tensor"
                )
            index = self._indices.setdefault(_identity(tensor), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(tensor)
            self.names.append(name)
        return index

    def _pickled(self, value: object, name: str) -> str:
        """Pickle any other object. The tensors and other leaves in it become persistent ids."""

        def persistent_id(part: object) -> object:
            is_plain = isinstance(part, (float, bytes)) or part is value
            leaf = None if is_plain else self._leaf(part, name)
            return leaf and next(iter(leaf.items()))

        pickler: Any = _Pickler(buffer := io.BytesIO(), protocol=4)
        pickler.persistent_id = persistent_id
        try:
            pickler.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise CheckpointError(f"cannot save {name or 'the object'}: {error}") from None
        return base64.b64encode(buffer.getvalue()).decode()


class _Pickler(pickle.Pickler):
    """A subclass, so that `persistent_id` can be assigned."""


def unflatten(
    tree: object,
    tensor_at: Callable[[int], torch.Tensor],
    path: Path,
    allow: Iterable[Allowed],
    array_at: Callable[[int], np.ndarray] | None = None,
    rank: int = 0,
) -> object:
    """Build the object of a tree, calling `tensor_at` once for each tensor.

    Where the ranks differed, it has the value of `rank`. `path` names the file in errors.
    """
    tensor_at = functools.cache(tensor_at)
    parameter_at = functools.cache(lambda index: as_parameter(tensor_at(index)))

    def pairs(items: Iterable[Sequence[object]]) -> list[tuple[object, object]]:
        return [(build(key), build(value)) for key, value in items]

    def ordered_dict(parts: Sequence[Any]) -> object:
        result = collections.OrderedDict(pairs(parts[0]))
        vars(result).update(build(parts[1]))
        return result

    def own_part(parts: Sequence[tuple[object, list[int]]]) -> object:
        own, indices = parts[rank]
        return unflatten(own, lambda index: tensor_at(indices[index]), path, allow)

    builders: dict[str, Callable[[Any], object]] = _BUILDERS | {
        "tuple": lambda items: tuple(map(build, items)),
        "dict": lambda items: dict(pairs(items)),
        "ordered_dict": ordered_dict,
        "by_rank": own_part,
        "tensor": tensor_at,
        "parameter": parameter_at,
        "array": array_at or (lambda index: tensor_at(index).numpy()),
        "pickle": lambda text: unpickle(
            base64.b64decode(text), path, allow, lambda leaf: build(dict([leaf]))
        ),
    }

    def build(node: object) -> Any:
        if isinstance(node, dict):
            [(kind, content)] = node.items()
            return builders[kind](content)
        return list(map(build, node)) if isinstance(node, list) else node

    return build(tree)


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def _suits_torch(dtype: np.dtype) -> bool:
    return dtype.isnative and dtype.char in "?bBhHiIlLefdFD"


def _identity(tensor: torch.Tensor) -> Hashable:
    """Return a key that aliases share, such as the detached copies of a tied weight."""
    if isinstance(tensor, GlobalTensor):
        return id(tensor._writes), tensor._spec, tensor._layout
    if isinstance(tensor, DeferredTensor):
        return id(tensor._memory), tensor._spec
    if torch_internals.is_wrapper(tensor) or not tensor.numel():
        return id(tensor)
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view
