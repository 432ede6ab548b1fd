"""The parameters and buffers of a graph's modules, which every call looks at."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter, is_

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import GraphSetupError
from braidflow._compiler.graph.blocks import ModuleBlock
from braidflow._compiler.runtime.executable import VariableTraits, variable_traits
from braidflow._tensor.global_tensor import GlobalTensor

Assumed = tuple[tuple[VariableTraits | None, ...], tuple[int, ...] | None]
"""The variables' traits, and which of them are one tensor, if any are."""

_spec_and_layout = attrgetter("_spec", "_layout")


class Variables:
    """Every attribute of a graph's modules that holds a parameter or a buffer, in a fixed order."""

    def __init__(self, blocks: Sequence[ModuleBlock]) -> None:
        self.names: list[str] = []
        # Live views of the modules' dicts, which are read at every call.
        self._tables: list[Iterable[torch.Tensor | None]] = []
        self._buffer_tables: list[Iterable[torch.Tensor | None]] = []
        self._structure: list[Iterable[object]] = []
        self._hook_tables: list[Mapping[int, object]] = []
        for block in blocks:
            for prefix, module in block._block_origin.named_modules(
                prefix=block._block_settings.name
            ):
                self._structure += [module._modules.values(), module._parameters.values()]
                self._buffer_tables.append(module._buffers.values())
                self._hook_tables += torch_internals.module_hook_tables(module)
                for table in (module._parameters, module._buffers):
                    self._tables.append(table.values())
                    self.names += [f"{prefix}.{name}" for name in table]
        self._members, self._tensors = [*chain(*self._structure)], [*chain(*self._tables)]
        self._buffers = [*chain(*self._buffer_tables)]
        self._assumed: tuple[Assumed, Callable[[], bool]] | None = None
        """What `assumed` gave last, and a quick test that it would give the same."""
        for name, tensor in zip(self.names, self._tensors, strict=True):
            if tensor is not None and torch.nn.parameter.is_lazy(tensor):
                raise GraphSetupError(f"{name} has no shape yet: call its module once, eagerly")

    def hooks(self) -> tuple[int, ...]:
        """Return the ids of the modules' hooks."""
        return tuple(chain.from_iterable(filter(None, self._hook_tables)))

    def tensors(self) -> list[torch.Tensor | None] | None:
        """Return what each attribute holds now; None if a module or a parameter was replaced."""
        members = [*chain(*self._structure)]
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            return None
        buffers = [*chain(*self._buffer_tables)]
        if len(buffers) != len(self._buffers):
            return None
        if not all(map(is_, buffers, self._buffers)):
            self._buffers, self._tensors, self._assumed = buffers, [*chain(*self._tables)], None
        return self._tensors

    def assumed(self) -> Assumed:
        """Describe what `tensors` gave last. Call with torch functions disabled."""
        if self._assumed is not None and self._assumed[1]():
            return self._assumed[0]
        positions = tuple(first_positions(self._tensors).values())
        ties = None if len(positions) == len(self._tensors) else positions
        found = variable_traits(self._tensors), ties
        has_hooks = any(each and each[2] for each in found[0])
        distinct = [tensor for at in positions if (tensor := self._tensors[at]) is not None]
        self._assumed = None if has_hooks else (found, _unchanged_check(distinct))
        return found


def _unchanged_check(tensors: list[torch.Tensor]) -> Callable[[], bool]:
    check = torch_internals.unchanged_check(tensors)
    if not (shared := [tensor for tensor in tensors if type(tensor) is GlobalTensor]):
        return check
    before = [*map(_spec_and_layout, shared)]
    return lambda: check() and [*map(_spec_and_layout, shared)] == before


def first_positions(tensors: Sequence[torch.Tensor | None]) -> dict[int, int]:
    """Map each tensor's id to its first position in the list. Tied weights have several."""
    return {id(tensor): position for position, tensor in reversed(list(enumerate(tensors)))}
