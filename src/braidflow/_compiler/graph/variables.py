"""Follow a graph's parameters and buffers from call to call, so that no plan goes stale."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import GraphSetupError
from braidflow._tensor.global_tensor import GlobalTensor

_local_traits = attrgetter("shape", "dtype", "device", "requires_grad")
_global_traits = attrgetter("_spec.shape", "_spec.dtype", "_layout", "requires_grad")


def traits(tensor: Any) -> tuple[Any, ...]:
    """Return what a plan assumes about an input. Call with torch functions disabled."""
    return _global_traits(tensor) if type(tensor) is GlobalTensor else _local_traits(tensor)


def variable_traits(tensors: Iterable[Any]) -> tuple[Any, ...]:
    """Variables are used as they lie in memory, so their strides count too. So do their hooks."""
    hooks = torch_internals.hook_ids
    return tuple([None if t is None else (traits(t), t.stride(), hooks(t)) for t in tensors])


class Variables:
    """Every place in the modules that holds a parameter or a buffer, in a fixed order."""

    def __init__(self, modules: dict[str, torch.nn.Module]) -> None:
        self.names: list[str] = []
        # Live views of the modules' dicts, which are read at every call.
        self._tables: list[Iterable[Any]] = []
        self._structure: list[Iterable[Any]] = []
        self._hook_tables: list[dict[int, Any]] = []
        for root, top in modules.items():
            for prefix, module in top.named_modules(prefix=root):
                self._structure += [module._modules.values(), module._parameters.values()]
                self._hook_tables += torch_internals.module_hook_tables(module)
                for table in (module._parameters, module._buffers):
                    self._tables.append(table.values())
                    self.names += [f"{prefix}.{name}" for name in table]
        self._members = [*chain(*self._structure)]
        for name, tensor in zip(self.names, chain(*self._tables), strict=True):
            if torch.nn.parameter.is_lazy(tensor):
                raise GraphSetupError(f"{name} has no shape yet: call its module once, eagerly")

    def hooks(self) -> tuple[int, ...]:
        """Return the ids of the modules' hooks."""
        return tuple(chain.from_iterable(filter(None, self._hook_tables)))

    def tensors(self) -> list[Any] | None:
        """Return what each place holds now; None if a module or a parameter was replaced."""
        members, tensors = [*chain(*self._structure)], [*chain(*self._tables)]
        if len(members) != len(self._members) or len(tensors) != len(self.names):
            return None
        return tensors if all(map(is_, members, self._members)) else None


def first_places(tensors: list[Any]) -> dict[int, int]:
    """Map each tensor's id to the first place that holds it."""
    return {id(tensor): place for place, tensor in reversed(list(enumerate(tensors)))}
