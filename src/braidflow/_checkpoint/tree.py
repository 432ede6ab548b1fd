"""Take a saved object apart into JSON and a list of tensors, and put it together again."""

from __future__ import annotations

import base64
import collections
import functools
import io
import math
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.errors import CheckpointError
from braidflow._checkpoint.unpickling import as_parameter, unpickled
from braidflow._oneflow.undetermined import pending
from braidflow._tensor.deferred.deferred_tensor import DeferredTensor
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import dtype_name
from braidflow._tensor.layout.layout import B, Broadcast, Partial, Placement, Split

_BUILDERS: dict[str, Callable[[Any], Any]] = {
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


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


@dataclass
class ByRank:
    """A value in which the ranks differ: each one's tree, and the tensors that it refers to."""

    parts: list[tuple[Any, list[torch.Tensor]]]


class Flattened:
    """`tree` is JSON that refers to `tensors` by index. Tied tensors are listed once."""

    def __init__(self, value: Any) -> None:
        self.tensors: list[Any] = []
        self.names: list[str] = []
        self.by_rank: dict[str, int] = {}
        """For each entry in which the ranks differ, their number."""
        self._indices: dict[Any, int] = {}
        try:
            self.tree = self._node(value, "")
        except RecursionError:
            raise CheckpointError("cannot save a container that holds itself") from None

    def _node(self, value: Any, name: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind in (list, tuple):
            items = [self._node(item, _joined(name, at)) for at, item in enumerate(value)]
            return items if kind is list else {"tuple": items}
        if kind in (dict, collections.OrderedDict):
            pairs = [
                [self._node(k, name), self._node(v, _joined(name, k))] for k, v in value.items()
            ]
            if kind is dict:
                return {"dict": pairs}
            return {"ordered_dict": [pairs, self._node(vars(value), name)]}
        if kind is ByRank:
            self.by_rank[name] = len(value.parts)
            return {
                "by_rank": [
                    [tree, [self._index(tensor, f"{name} of rank {rank}") for tensor in tensors]]
                    for rank, (tree, tensors) in enumerate(value.parts)
                ]
            }
        return self._leaf(value, name) or {"pickle": self._pickled(value, name)}

    def _leaf(self, value: Any, name: str) -> dict[str, Any] | None:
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

    def _index(self, tensor: Any, name: str) -> int:
        if getattr(tensor, "is_lazy", False) or torch.nn.parameter.is_lazy(tensor):
            raise CheckpointError(f"cannot save {name or 'the tensor'}: it has no values yet")
        pending.determine(tensor)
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

    def _pickled(self, value: Any, name: str) -> str:
        def persistent_id(part: Any) -> Any:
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


def rebuilt(
    tree: Any,
    tensor_at: Callable[[int], Any],
    path: Path,
    allow: Iterable[Any],
    array_at: Callable[[int], Any] | None = None,
    rank: int = 0,
) -> Any:
    """`tensor_at` is asked once for each tensor. Where ranks differed, `rank`'s value is built."""
    tensor_at = functools.cache(tensor_at)
    parameter_at = functools.cache(lambda index: as_parameter(tensor_at(index)))

    def pairs(items: Any) -> Any:
        return [(build(key), build(value)) for key, value in items]

    def ordered_dict(parts: Any) -> Any:
        result = collections.OrderedDict(pairs(parts[0]))
        vars(result).update(build(parts[1]))
        return result

    def own_part(parts: Any) -> Any:
        own, indices = parts[rank]
        return rebuilt(own, lambda index: tensor_at(indices[index]), path, allow)

    builders: dict[str, Callable[[Any], Any]] = _BUILDERS | {
        "tuple": lambda items: tuple(map(build, items)),
        "dict": lambda items: dict(pairs(items)),
        "ordered_dict": ordered_dict,
        "by_rank": own_part,
        "tensor": tensor_at,
        "parameter": parameter_at,
        "array": array_at or (lambda index: tensor_at(index).numpy()),
        "pickle": lambda text: unpickled(
            base64.b64decode(text), path, allow, lambda leaf: build(dict([leaf]))
        ),
    }

    def build(node: Any) -> Any:
        if isinstance(node, dict):
            [(kind, content)] = node.items()
            return builders[kind](content)
        return list(map(build, node)) if isinstance(node, list) else node

    return build(tree)


def _joined(name: str, key: Any) -> str:
    return f"{name}/{key}" if name else str(key)


def _suits_torch(dtype: np.dtype) -> bool:
    return dtype.isnative and dtype.char in "?bBhHiIlLefdFD"


def _identity(tensor: Any) -> Any:
    """Equal for aliases, such as the detached tensors of a tied weight in a state dict."""
    if isinstance(tensor, GlobalTensor):
        return id(tensor._writes), tensor._spec, tensor._layout
    if isinstance(tensor, DeferredTensor):
        return id(tensor._memory), tensor._spec
    if torch_internals.is_wrapper(tensor) or not tensor.numel():
        return id(tensor)
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view
