"""OneFlow's containers of a call's arguments: `TensorTuple`, and `ArgsTree` for nested ones."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from braidflow._base.errors import ArgumentError, ArgumentTypeError


class TensorTuple(list[torch.Tensor | None]):
    """A list of tensors, in which `None` may stand for one."""

    def __init__(self, tensors: Iterable[torch.Tensor | None] = ()) -> None:
        super().__init__(map(_checked, tensors))

    def append(self, tensor: torch.Tensor | None) -> None:
        super().append(_checked(tensor))

    def merge_from(self, tensors: Iterable[torch.Tensor | None]) -> None:
        self.extend(TensorTuple(tensors))


def convert_to_tensor_tuple(args: torch.Tensor | Iterable[torch.Tensor] | None) -> TensorTuple:
    if args is None:
        return TensorTuple()
    return TensorTuple([args] if isinstance(args, torch.Tensor) else args)


def _checked(tensor: object) -> torch.Tensor | None:
    if tensor is not None and not isinstance(tensor, torch.Tensor):
        raise ArgumentTypeError(f"a TensorTuple holds tensors, not {type(tensor).__name__}")
    return tensor


class NamedArg:
    """A node of an `ArgsTree`. The value of a container holds the nodes of its items."""

    def __init__(self, prefix: str = "", name: str | None = None, global_index: int = 0) -> None:
        self._prefix, self._index = prefix, global_index
        self._name = str(global_index) if name is None else name
        self._value: object = None

    def prefix(self) -> str:
        """The positions that lead to this node, joined by dots."""
        return self._prefix

    def name(self) -> str:
        """The node's key in a dict, or else its `global_index`."""
        return self._name

    def global_index(self) -> int:
        return self._index

    def value(self) -> object:
        return self._value

    def set_value(self, value: object) -> None:
        self._value = value

    def is_leaf(self) -> bool:
        return not _is_container(self._value)

    def __repr__(self) -> str:
        return f"(name: {self._name}, idx: {self._index}, type: {type(self._value).__name__})"


class ArgsTree:
    """Walks nested tuples, lists and dicts. With `gen_name`, its nodes are `NamedArg`s."""

    def __init__(
        self,
        io_args: object,
        gen_name: bool = False,
        root_prefix: str = "",
        root_name: str | None = None,
    ) -> None:
        self._is_named = gen_name
        self._root = (
            _named(io_args, root_prefix, root_name, itertools.count()) if gen_name else io_args
        )

    def gen_name(self) -> bool:
        return self._is_named

    def iter_nodes(self) -> Iterator[Any]:
        """Yield every node, each container before its items."""
        waiting = [self._root]
        while waiting:
            yield (node := waiting.pop())
            if _is_container(value := _value_of(node)):
                waiting += reversed(value.values() if isinstance(value, dict) else value)

    def iter_named_nodes(self) -> Iterator[tuple[str, NamedArg]]:
        if not self._is_named:
            raise ArgumentError("iter_named_nodes needs a tree that was made with gen_name=True")
        return ((f"{node.prefix()}_{node.name()}", node) for node in self.iter_nodes())

    def map_leaf(self, map_function: Callable[[Any], object]) -> object:
        """Return the nest with `map_function` of each leaf's node in its place."""

        def mapped(node: object) -> object:
            if _is_container(value := _value_of(node)):
                return _with_items(value, lambda _, item: mapped(item))
            return map_function(node)

        return mapped(self._root)


def _named(value: object, prefix: str, name: str | None, numbers: Iterator[int]) -> NamedArg:
    node, positions = NamedArg(prefix, name, next(numbers)), itertools.count()

    def child(key: str | None, item: object) -> NamedArg:
        return _named(item, f"{prefix}.{next(positions)}".removeprefix("."), key, numbers)

    node.set_value(_with_items(value, child) if _is_container(value) else value)
    return node


def _value_of(node: object) -> Any:
    return node.value() if isinstance(node, NamedArg) else node


def _is_container(value: object) -> bool:
    return type(value) in (tuple, list, dict, OrderedDict)  # Their subclasses are leaves.


def _with_items(container: Any, replace: Callable[[str | None, object], object]) -> object:
    """Copy a container with other items. `replace` takes each item's key, if any, and the item."""
    if isinstance(container, dict):
        return type(container)((key, replace(str(key), item)) for key, item in container.items())
    return type(container)(replace(None, item) for item in container)
