"""Supplied inputs: those that no caller passes, because an object in the job reads them itself.

While the job is recorded, such an object, a file reader for one, declares feeds and names a
supplier. The front end then asks that supplier for their tensors at every call.
"""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol

import torch

from braidflow._compiler.ir.job import Feed, Value
from braidflow._compiler.trace.micro_batches import MicroBatches
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout, shifted

Supplier = Callable[[], list[torch.Tensor]]
"""Returns one call's tensors, in the order in which their feeds were declared."""


class Source(Protocol):
    """A stream of batches, which can be put back to where it was."""

    def tell(self) -> list[int]: ...

    def accepts(self, position: Sequence[int], strict: bool) -> bool:
        """Tell whether it can go on from there. If not, raise with `strict`, and else warn."""

    def seek(self, position: Sequence[int]) -> None: ...


class SourceOwner(Protocol):
    """A module that gives each graph a source of its own."""

    def _new_source(self) -> Source: ...


def owners_in(roots: Mapping[str, torch.nn.Module]) -> dict[str, SourceOwner]:
    named = (each for name, root in roots.items() for each in root.named_modules(prefix=name))
    return {name: module for name, module in named if hasattr(type(module), "_new_source")}


class HostValue(abc.ABC):
    """Something other than a tensor that each call makes, and that a graph may return."""

    @abc.abstractmethod
    def _as_output(self) -> Callable[[], object]:
        """Have every call make it, and return what fetches the latest."""


class Sources:
    """The sources of one graph or function. They outlive its recordings."""

    def __init__(self) -> None:
        self.opened: dict[str, Source] = {}
        """By their names in a saved state. A name passes to the module that replaces another."""
        self._by_owner = weakref.WeakKeyDictionary[SourceOwner, Source]()
        self._unnamed: dict[Hashable, tuple[str, SourceOwner]] = {}
        self._loaded: dict[str, Sequence[int]] = {}
        """The positions of those that are not open yet."""
        self._is_strict = True

    def open(self, name: str, owner: SourceOwner) -> Source:
        if owner not in self._by_owner:
            self._by_owner[owner] = owner._new_source()
        source = self._by_owner[owner]
        if name in self._loaded:
            if source.accepts(self._loaded[name], self._is_strict):
                source.seek(self._loaded[name])
            del self._loaded[name]
        self.opened[name] = source
        return source

    def open_unnamed(self, key: Hashable, owner: SourceOwner) -> Source:
        """Number an owner that is in no module. Those with equal keys count as one."""
        name = f"{type(owner).__name__}-{len(self._unnamed)}"
        return self.open(*self._unnamed.setdefault(key, (name, owner)))

    def tell(self, owners: Mapping[str, SourceOwner]) -> dict[str, list[int]]:
        """Return every position, also those of `owners` that have not been read yet."""
        for name, owner in owners.items():
            self.open(name, owner)
        waiting = {name: list(position) for name, position in self._loaded.items()}
        return waiting | {name: source.tell() for name, source in self.opened.items()}

    def plan_seek(
        self,
        positions: Mapping[str, Sequence[int]],
        owners: Mapping[str, SourceOwner],
        strict: bool,
    ) -> Callable[[], None]:
        """Check saved positions, and return what moves the sources there."""
        for name, owner in owners.items():
            self.open(name, owner)
        known = self.opened.keys() & positions.keys()
        moved = [name for name in known if self.opened[name].accepts(positions[name], strict)]

        def seek() -> None:
            for name in moved:
                self.opened[name].seek(positions[name])
            self._loaded = {name: each for name, each in positions.items() if name not in known}
            self._is_strict = strict

        return seek


class Supplies:
    """The supplied inputs of one recording. Making it enters it in the recorder."""

    def __init__(
        self,
        recorder: Recorder,
        sources: Sources,
        owners: Mapping[str, SourceOwner],
        count: int,
        micro_batches: Callable[[], MicroBatches | None],
    ) -> None:
        """`micro_batches` gives None if the job is recorded on all `count` of them at once."""
        self.sources, self.count = sources, count
        self.names = {id(owner): name for name, owner in owners.items()}
        self.supplier: Supplier | None = None
        self.feeds: list[str] = []
        self._recorder, self._micro_batches = recorder, micro_batches
        recorder.supplies = self

    @property
    def is_stacked(self) -> bool:
        """Whether each supplied tensor has a first axis more, for the micro-batches."""
        return self._micro_batches() is not None

    def feed(self, spec: TensorSpec, layout: Layout | None) -> torch.Tensor:
        """Declare an input, as the recorded code sees it."""
        self.feeds.append(name := f"Supplied-{len(self.feeds)}")
        if (batches := self._micro_batches()) is None:
            return self._recorder.feed(Feed(name, "input", Value(spec, layout)))
        stack = TensorSpec.dense((self.count, *spec.shape), spec.dtype, spec.device)
        value = Value(stack, layout and shifted(layout, 1))
        return batches.take(self._recorder.feed(Feed(name, "input", value)), layout)
