"""Write a traced function's events to its script, and their markers to its job."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._compiler.graph.traced.script import EVENT, RENEWAL, Event, Script
from braidflow._compiler.ir.job import Update, Value
from braidflow._compiler.trace.lazy_floats import LazyFloat
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.global_tensor import GlobalTensor


class Writer:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.script = recorder, Script()
        self._feeds: dict[int, Value] = {}

    def feed_of(self, lazy: torch.Tensor) -> Value:
        return self._known_feeds()[id(lazy)]

    def real_tensor(self, lazy: torch.Tensor) -> torch.Tensor | None:
        """Return the tensor that a lazy one has captured, if it is such a feed."""
        feed = self._known_feeds().get(id(lazy))
        return None if feed is None else self.recorder.bound.get(feed)

    def feeds_among(self, tensors: Iterable[object]) -> frozenset[Value]:
        """Return the feeds of those real tensors that the function has used."""
        ids = set(map(id, tensors))
        return frozenset(feed for feed, real in self.recorder.bound.items() if id(real) in ids)

    def _known_feeds(self) -> dict[int, Value]:
        if len(self._feeds) != len(fed := self.recorder.fed):
            self._feeds = {id(lazy): feed for feed, lazy in fed.items()}
        return self._feeds

    def mark(
        self,
        event: Event,
        reads: Sequence[torch.Tensor] = (),
        gradients: Mapping[Value, LazyTensor] | None = None,
        changed: Sequence[LazyTensor] = (),
    ) -> None:
        """Add an event here. The feeds that it has `changed` have new values from now on."""
        recorder, events, gradients = self.recorder, self.script.events, gradients or {}
        event.reads = tuple(map(recorder.value, reads))
        event.gradients = {variable: grad._value for variable, grad in gradients.items()}
        event.changes |= frozenset(map(self.feed_of, changed))
        recorder.append(Update(EVENT, len(events)), [*reads, *gradients.values()], [])
        if changed:
            renewed = [replace(tensor._value) for tensor in changed]
            recorder.append(Update(RENEWAL, len(events)), changed, renewed)
            for tensor, value in zip(changed, renewed, strict=True):
                tensor._become(value)
            # As in eager code, a backward pass that has saved the old values then fails.
            torch.autograd.graph.increment_version(changed)
        events.append(event)

    def defer(
        self,
        subject: object,
        function: Callable[..., object],
        *args: Any,
        changed: Sequence[LazyTensor] = (),
    ) -> None:
        """Have each call of the graph call a function here, with real values for lazy ones."""
        leaves, structure = torch_internals.tree_flatten(args)
        reads = [x._as_tensor() if type(x) is LazyFloat else x for x in filter(is_lazy, leaves)]
        kinds = [type(x) if is_lazy(x) else None for x in leaves]
        plain = [None if is_lazy(x) else as_number(x) for x in leaves]

        def action(*tensors: torch.Tensor) -> None:
            wholes = (x._whole() if isinstance(x, GlobalTensor) else x for x in tensors)
            real = [
                x if kind is None else next(wholes).item() if kind is LazyFloat else next(wholes)
                for x, kind in zip(plain, kinds, strict=True)
            ]
            function(*structure.unflatten(real))

        with torch.no_grad():
            self.mark(Event(subject, action=action), [x.clone() for x in reads], None, changed)


def is_lazy(value: object) -> bool:
    """Tell whether only the step can give a value, or a part of it."""
    leaves = torch_internals.tree_flatten(value)[0]
    return any(type(x) is LazyFloat or isinstance(x, torch.Tensor) for x in leaves)


def as_number(value: Any) -> Any:
    """Fix a symbolic size, which an event could not work out again."""
    return int(value) if isinstance(value, int) and type(value) not in (int, bool) else value
