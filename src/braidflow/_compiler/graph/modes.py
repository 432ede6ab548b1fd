"""Whether a graph follows `train()` and `eval()`, or keeps the modes of its first call."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping

import torch

from braidflow._compiler.graph.block import ModuleBlock

_graphs: weakref.WeakSet[Modes] = weakref.WeakSet()


class Modes:
    """One graph's view of the modes of modules."""

    def __init__(self) -> None:
        self._first: dict[torch.nn.Module, bool] = {}
        self._seen: dict[torch.nn.Module, bool] = {}
        """The same, but with the modes that were given to the graph's own blocks."""
        self._kept: Mapping[torch.nn.Module, bool] = {}

    def of(self, modules: Iterable[torch.nn.Module]) -> list[bool]:
        kept = self._kept
        return [kept.get(m, m.training) for m in modules] if kept else [m.training for m in modules]

    def note_first_call(
        self, modules: Iterable[torch.nn.Module], blocks: Iterable[ModuleBlock], keep: bool
    ) -> None:
        """Two graphs that start with a module in different modes both keep theirs from now on."""
        self._first = {module: module.training for module in modules}
        self._seen = dict(self._first)
        for block in blocks:
            self._seen[block._block_origin] = block.training
            block._block_settings._in_modes = self.applied
        if self._rivals():
            gc.collect()  # A graph that the program has dropped must not count on some ranks only.
        rivals = self._rivals()
        for graph in (self, *rivals) if rivals or keep else ():
            graph._kept = graph._first
        _graphs.add(self)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the modules in the modes that this graph keeps, while `build` runs."""
        present = {module: module.training for module in self._kept}
        try:
            for module, mode in self._kept.items():
                module.training = mode
            yield
        finally:
            for module, mode in present.items():
                module.training = mode

    def _rivals(self) -> list[Modes]:
        own = self._seen.items()
        return [g for g in _graphs if any(g._seen.get(m, mode) != mode for m, mode in own)]
