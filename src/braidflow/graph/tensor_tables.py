"""What `self._parameters` and `self._buffers` are in a `forward` that is being recorded."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any

from braidflow.graph.block import TensorBlock


class TensorTable(MutableMapping[str, Any]):
    """A view of a table of tensors, which gives a block for each that has not been rebound."""

    def __init__(self, tensors: dict[str, Any], blocks: dict[str, Any]) -> None:
        self._tensors, self._blocks = tensors, blocks

    def __getitem__(self, name: str) -> Any:
        tensor, block = self._tensors[name], self._blocks.get(name)
        return block if block is not None and block._block_origin is tensor else tensor

    def __setitem__(self, name: str, value: Any) -> None:
        self._tensors[name] = value._block_origin if isinstance(value, TensorBlock) else value

    def __delitem__(self, name: str) -> None:
        del self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def copy(self) -> dict[str, Any]:
        return dict(self)
