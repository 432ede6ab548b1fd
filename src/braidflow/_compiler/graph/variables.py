"""The parameters and buffers of a graph's modules, which every call looks at."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import GraphSetupError
from braidflow._base.watch import NEVER, Watch, attributes
from braidflow._compiler.graph.blocks import ModuleBlock
from braidflow._compiler.runtime.executable import VariableTraits, variable_traits
from braidflow._tensor.global_tensor import GlobalTensor


class Described(NamedTuple):
    """The variables, and what a step assumes about them and their modules."""

    tensors: list[torch.Tensor | None]
    traits: tuple[VariableTraits | None, ...]
    ties: tuple[int, ...] | None
    """Which of them are one tensor, if any are."""
    hooks: tuple[int, ...]
    """The ids of the modules' hooks."""


class Variables:
    """Every attribute of a graph's modules that holds a parameter or a buffer, in a fixed order."""

    def __init__(self, blocks: Sequence[ModuleBlock]) -> None:
        self.names: list[str] = []
        # The modules' own dicts, which are read at every call.
        self._tables: list[Mapping[str, torch.Tensor | None]] = []
        self._buffer_tables: list[Mapping[str, torch.Tensor | None]] = []
        self._structure: list[Mapping[str, object]] = []
        self._hook_tables: list[Mapping[int, object]] = []
        for block in blocks:
            for prefix, module in block._block_origin.named_modules(
                prefix=block._block_settings.name
            ):
                self._structure += [module._modules, module._parameters]
                self._buffer_tables.append(module._buffers)
                self._hook_tables += torch_internals.module_hook_tables(module)
                for table in (module._parameters, module._buffers):
                    self._tables.append(table)
                    self.names += [f"{prefix}.{name}" for name in table]
        self._members = _values(self._structure)
        self.watch = NEVER
        """Holds while `described` gives what it gave last."""
        for name, tensor in zip(self.names, _values(self._tables), strict=True):
            if tensor is not None and torch.nn.parameter.is_lazy(tensor):
                raise GraphSetupError(f"{name} has no shape yet: call its module once, eagerly")

    def tensors(self) -> list[torch.Tensor | None] | None:
        """Return what each attribute holds now; None if a module or a parameter was replaced."""
        members, tensors = _values(self._structure), _values(self._tables)
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            return None
        return tensors if len(tensors) == len(self.names) else None

    def described(self) -> Described | None:
        """Describe what `tensors` gives. Call with torch functions disabled."""
        if self.watch.holds():
            return self._described
        if (tensors := self.tensors()) is None:
            return None
        positions = tuple(first_positions(tensors).values())
        ties = None if len(positions) == len(tensors) else positions
        hooks = tuple([key for table in self._hook_tables for key in table])
        self._described: Described = Described(tensors, variable_traits(tensors), ties, hooks)
        distinct = [tensor for at in positions if (tensor := tensors[at]) is not None]
        reads, tables = torch_internals.tensors_watch(distinct)
        reads += attributes([x for x in distinct if type(x) is GlobalTensor], "_spec", "_layout")
        tables += self._structure + self._buffer_tables + self._hook_tables
        self.watch = Watch(reads, tables)
        return self._described


def _values(tables: Sequence[Mapping[str, object]]) -> list[Any]:
    return [value for table in tables for value in table.values()]


def first_positions(tensors: Sequence[torch.Tensor | None]) -> dict[int, int]:
    """Map each tensor's id to its first position in the list. Tied weights have several."""
    return {id(tensor): position for position, tensor in reversed(list(enumerate(tensors)))}
