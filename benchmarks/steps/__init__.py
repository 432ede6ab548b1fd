"""Step functions. Each module but `shared` has `prepare(workload, **options) -> Trainer`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Trainer:
    """One rank's side of a training loop. Only `step` is timed."""

    place: Callable[[np.ndarray], Any]
    """Turn an array of the whole batch into this rank's input."""
    step: Callable[[Any, Any], Any]
    """Do one whole update, and return the loss once it is done."""
    read: Callable[[Any], float | None]
    """Turn what `step` returned into the whole batch's loss. Every rank calls it."""
    close: Callable[[], None] | None = None
