"""`oneflow.nn.Graph`: braidflow's graph, with the conventions that OneFlow's programs count on."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

from braidflow._base.errors import ArgumentError
from braidflow._compiler.graph.config import Conventions
from braidflow._compiler.graph.graph import Graph as NativeGraph
from braidflow._compiler.runtime.optimizers import Trainer
from braidflow._eager.optim.optimizer import Optimizer
from braidflow._eager.optim.schedulers import LRScheduler


class Graph(NativeGraph):
    """A graph with OneFlow's conventions for modes, accumulation, in-place ops and rates."""

    def __init__(self) -> None:
        super().__init__()
        self.config._conventions = Conventions(
            freezes_modes=True,
            exact_accumulation=False,
            cuts_by_shard=True,
            writes_callers_tensors=False,
            trainer=_OwnRates,
        )


class _OwnRates(Trainer):
    """Updates at the schedule's rate for the count of updates, times each group's `lr_scale`.

    The groups have those rates only during a call. The scheduler is the program's to step, as many
    programs do to log the rate. One that is no pure function of the step, such as PyTorch's, has
    to be stepped by the graph.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._follows_count = (
            isinstance(self.optimizer, Optimizer)
            and getattr(type(self.scheduler), "step", None) is LRScheduler.step
        )
        self._updates_before = 0
        self._rates: list[float] = []
        self._replaced: list[tuple[dict[str, Any], object]] = []
        """Each group whose rate is replaced for now, with the rate to put back."""

    @property
    def _steps_scheduler(self) -> bool:
        return not self._follows_count and super()._steps_scheduler

    def own_schedule_step(self) -> int | None:
        if not self._follows_count:
            return None
        assert isinstance(self.optimizer, Optimizer)
        counted = self.optimizer._steps_done - self.scheduler._earlier_updates
        return max(counted, self.scheduler._resumed_at)

    def begin_call(self) -> None:
        groups = self.optimizer.param_groups
        if (step := self.own_schedule_step()) is not None:
            rates = self.scheduler._rates_at(step)
            assert isinstance(self.optimizer, Optimizer)
            self._updates_before = self.optimizer._steps_done
            self.scheduler._earlier_updates = self._updates_before - step
            self.scheduler._resumed_at = 0
        elif any("lr_scale" in group for group in groups):
            rates = [group["lr"] for group in groups]
        else:
            return
        rates = [rate * _scale(group) for rate, group in zip(rates, groups, strict=True)]
        if rates != self._rates:  # The ranks compare options again only if the objects are new.
            self._rates = rates
        self._replaced = [(group, group["lr"]) for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate

    def end_call(self) -> None:
        while self._replaced:
            group, rate = self._replaced.pop()
            group["lr"] = rate

    def after_update(self) -> None:
        self.end_call()  # PyTorch's schedulers build each rate on the one before.
        if self._follows_count:
            assert isinstance(self.optimizer, Optimizer)
            # A subclass with a `step` of its own may not have counted.
            self.optimizer._steps_done = max(self.optimizer._steps_done, self._updates_before + 1)
        super().after_update()


def _scale(group: dict[str, Any]) -> float:
    scale = group.get("lr_scale", 1.0)
    if not isinstance(scale, (float, Real)) or not 0 <= float(scale) < math.inf:
        raise ArgumentError(f"lr_scale is a number that is not negative, not {scale!r}")
    return float(scale)
