"""Keep TRL's `compute_loss` from being recorded again at every step.

It adds to running metrics, so a step starts from empty ones, which are merged afterwards. It loops
over a `range` of the batch's tokens, which would fix their number. And around the reference model
it turns checkpointing off and on, which leaves another hook each time.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from braidflow._base.context import replaced
from braidflow._base.sizes import SYMBOLIC

_Metrics = dict[str, dict[str, list[float]]]
Gathered = tuple[_Metrics, int]
"""One step's values by mode and name, and its tokens."""

_TOKENS = "_total_train_tokens"
_CHUNKED_LOSS = "trl.kernels.chunked_logprob"


class TrlAdapter:
    """For a trainer that is not TRL's, this does nothing."""

    def __init__(self, trainer: Any) -> None:
        names = [kind.__module__ for kind in type(trainer).__mro__]
        modules = [sys.modules[name] for name in names if name.startswith("trl.")]
        self._trainer = trainer
        modes = getattr(trainer, "_metrics", ()) if modules else ()
        self._metrics: _Metrics = {mode: collections.defaultdict(list) for mode in modes}
        self._blank: dict[str, object] = {"_metrics": self._metrics} if modes else {}
        if modes and hasattr(trainer, _TOKENS):
            self._blank[_TOKENS] = 0
        self._changes: list[tuple[object, dict[str, object]]] = [(trainer, self._blank)]
        for module in modules:
            if hasattr(module, "disable_gradient_checkpointing"):  # It only avoids a warning.
                self._changes.append((module, {"disable_gradient_checkpointing": _unchanged}))
        if modules and _CHUNKED_LOSS in sys.modules:
            self._changes.append((sys.modules[_CHUNKED_LOSS], {"range": _range}))

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Use this around each call of a graph."""
        with contextlib.ExitStack() as stack:
            for owner, attributes in self._changes:
                stack.enter_context(replaced(owner, **attributes))
            yield

    def gather(self, step: Callable[[], object]) -> tuple[object, Gathered]:
        """Within a graph, run a step, and return its result with its metrics."""
        self._take()  # A recording that has failed or started again may have left some.
        return step(), self._take()

    def _take(self) -> Gathered:
        metrics = {mode: dict(named) for mode, named in self._metrics.items()}
        for named in self._metrics.values():
            named.clear()
        if _TOKENS not in self._blank:
            return metrics, 0
        tokens, self._trainer._total_train_tokens = self._trainer._total_train_tokens, 0
        return metrics, tokens

    def merge(self, gathered: Gathered) -> None:
        trainer, (metrics, tokens) = self._trainer, gathered
        if counts_tokens := _TOKENS in self._blank:
            trainer._total_train_tokens += tokens
        for mode, named in metrics.items():
            for name, values in named.items():
                if name == "num_tokens" and counts_tokens:
                    trainer._metrics[mode][name] = [trainer._total_train_tokens]
                else:
                    trainer._metrics[mode][name].extend(values)


def _unchanged(*_: object) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def _range(*bounds: Any) -> Iterable[int]:
    """Up to a free size, this guards the number of turns, and leaves the size free."""
    if len(bounds) == 3 and isinstance(bounds[1], SYMBOLIC) and bounds[2] > 0:
        start, stop, step = bounds
        return list(itertools.takewhile(lambda at: at < stop, itertools.count(start, step)))
    return range(*bounds)
