"""The stand-in for a parameter or a buffer, and the table that gives these while building."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._compiler.graph.block_base import FROM_SETTINGS, Block
from braidflow._compiler.graph.settings import GraphTensor
from braidflow._compiler.trace.capture import Recorder
from braidflow._compiler.trace.lazy_tensor import summary
from braidflow._compiler.trace.recorder import current_recorder


class TensorBlock(Block):
    """What `graph.model.weight` is. It acts as the tensor, and knows its name and scope."""

    def __init__(self, tensor: torch.Tensor, settings: GraphTensor) -> None:
        self._block_origin, self._block_settings = tensor, settings

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `functional_call` puts back what it took from `_parameters` only if that is a tensor.
        # No one else may be told so: PyTorch's C++ would read a block as a tensor, and crash.
        return torch.Tensor if torch_internals.caller_swaps_parameters() else TensorBlock

    @property
    def _tensor(self) -> torch.Tensor:
        recorder = current_recorder()
        if recorder is None:
            return self._block_origin
        if isinstance(recorder, Recorder) and recorder.has_captured(self._block_origin):
            return recorder.lazy(self._block_origin)
        with self._block_settings.scope_context():
            return recorder.lazy(self._block_origin)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        found = self._block_as(args)
        return self._tensor.to(*args, **kwargs) if found is None else found

    def __getattr__(self, name: str) -> Any:
        if name in ("origin", "config", *FROM_SETTINGS):
            return self._block_attribute(name)
        if name.startswith(("_block_", "__")):
            raise AttributeError(name)
        return self._block_settings.type if name == "type" else getattr(self._tensor, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_block_"):
            vars(self)[name] = value
        else:
            setattr(self._tensor, name, value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def unwrapped(x: Any) -> Any:
            if type(x) in (list, tuple):
                return type(x)(map(unwrapped, x))
            return x._tensor if isinstance(x, TensorBlock) else x

        return func(*unwrapped(args), **{k: unwrapped(v) for k, v in (kwargs or {}).items()})

    def __repr__(self) -> str:
        settings = self._block_settings
        return f"({settings.type}:{settings.name_prefix}{settings.name}:{summary(self.origin)})"


def _on_tensor(name: str) -> Callable[..., Any]:
    return lambda block, *args: operator.methodcaller(name, *args)(block._tensor)


for _name in ("add", "sub", "mul", "truediv", "matmul", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(TensorBlock, _method, _on_tensor(_method))
for _method in ("__neg__", "__getitem__"):
    setattr(TensorBlock, _method, _on_tensor(_method))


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
