"""The loss scale of one graph, as it changes from step to step."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from braidflow._checkpoint.restoring import Plan
from braidflow._eager.optim.gradients import GradScaler, StaticGradScaler


class LossScale:
    def __init__(self, settings: GradScaler | StaticGradScaler, graph: str) -> None:
        self._dynamic = settings if isinstance(settings, GradScaler) else None
        start = settings.init_scale if isinstance(settings, GradScaler) else settings.scale_factor
        self.tensor = torch.tensor(float(start), dtype=torch.float32, device="cpu")
        """Plans read it at each step."""
        self._good_steps = 0
        self._prefix = f"System-Train-DynamicLossScale-{graph}"

    @property
    def is_dynamic(self) -> bool:
        return self._dynamic is not None

    def after_step(self, was_finite: bool) -> None:
        assert self._dynamic is not None
        factor, scale = self._dynamic.growth_factor, self.tensor.item()
        self._good_steps = self._good_steps + 1 if was_finite else 0
        if not was_finite:
            self.tensor.fill_(max(scale / factor, 1))
        elif self._good_steps >= self._dynamic.growth_interval:
            self._good_steps = 0
            self.tensor.fill_(min(scale * factor, torch.finfo(torch.float32).max))

    def state(self) -> dict[str, torch.Tensor]:
        if not self.is_dynamic:
            return {}
        return {
            f"{self._prefix}-LossScale": self.tensor.reshape(1).clone(),
            f"{self._prefix}-GoodStepCounter": torch.tensor([self._good_steps]),
        }

    def plan_load(self, plan: Plan, state: Mapping[str, Any]) -> None:
        """The state may come from a graph of another name."""
        for key, value in state.items():
            if self.is_dynamic and key.startswith("System-Train-DynamicLossScale-"):
                if key.endswith("-LossScale"):
                    plan.call(partial(self.tensor.fill_, value.item()))
                elif key.endswith("-GoodStepCounter"):
                    plan.call(partial(setattr, self, "_good_steps", int(value.item())))
