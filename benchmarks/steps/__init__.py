"""Step functions. Each module but `shared` has `prepare(workload, **options) -> Trainer`.

For a whole run, it may return any other `Loop`. `hf_trainer` is one for all contestants.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from benchmarks.models import Batch


class Loop(Protocol):
    def run(self, batches: Sequence[Batch], after_step: Callable[[float | None], None]) -> None:
        """Train on each batch in turn, and report the whole batch's loss after each update."""


@dataclass(frozen=True)
class Trainer:
    """One rank's side of a training loop. Only `step` is timed, except in a whole run."""

    place: Callable[[np.ndarray], Any]
    """Turn an array of the whole batch into this rank's input."""
    step: Callable[[Any, Any], Any]
    """Do one whole update, and return the loss once it is done."""
    read: Callable[[Any], float | None]
    """Turn what `step` returned into the whole batch's loss. Every rank calls it."""
    close: Callable[[], None] | None = None
    expert_share: Callable[[], float] | None = None
    """Tell what part of the experts' weights and optimizer state this rank holds."""

    def placed(self, batch: Batch) -> tuple[Any, Any]:
        inputs, labels = batch
        if isinstance(inputs, dict):
            return {name: self.place(each) for name, each in inputs.items()}, self.place(labels)
        return self.place(inputs), self.place(labels)

    def run(self, batches: Sequence[Batch], after_step: Callable[[float | None], None]) -> None:
        for batch in batches:
            after_step(self.read(self.step(*self.placed(batch))))
        if self.close is not None:
            self.close()
