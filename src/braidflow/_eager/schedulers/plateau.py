"""The one scheduler that follows a metric and not the step count."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch.optim import Optimizer

from braidflow._eager.schedulers.base import announce

# OneFlow's names for two of PyTorch's attributes.
_TORCH_NAMES = {"last_step": "last_epoch", "num_bad_steps": "num_bad_epochs"}


class ReduceLROnPlateau(torch.optim.lr_scheduler.ReduceLROnPlateau):
    """Multiply the rate by `factor` once the metric given to `step` stops improving."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Literal["min", "max"] = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float | list[float] = 0,
        eps: float = 1e-8,
        verbose: bool = False,
    ) -> None:
        settings = (mode, factor, patience, threshold, threshold_mode, cooldown, min_lr, eps)
        super().__init__(optimizer, *settings)
        self.verbose = verbose

    @property
    def last_step(self) -> int:
        return self.last_epoch

    @property
    def num_bad_steps(self) -> int:
        return self.num_bad_epochs

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        before = [float(group["lr"]) for group in self.optimizer.param_groups]
        super().step(metrics.item() if isinstance(metrics, torch.Tensor) else metrics)
        for index, (old, new) in enumerate(zip(before, self.get_last_lr(), strict=True)):
            if self.verbose and new != old:
                announce(self, self.last_step, index, new)

    def state_dict(self) -> dict[str, Any]:
        ours = {theirs: name for name, theirs in _TORCH_NAMES.items()}
        return {ours.get(key, key): value for key, value in super().state_dict().items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({_TORCH_NAMES.get(k, k): v for k, v in state_dict.items()})
