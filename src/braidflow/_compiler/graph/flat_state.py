"""Load an optimizer from OneFlow's flat names and the step count, where a state has no more."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import GraphSetupError
from braidflow._checkpoint.plain_state import load_scheduler, plain
from braidflow._checkpoint.restoring import LoadPlan
from braidflow._compiler.runtime.optimizers import Trainer, needs_metric
from braidflow._eager.optim.optimizer import Optimizer
from braidflow._eager.optim.schedulers import LRScheduler
from braidflow._eager.optim.slots import has_known_slots

TRAIN_STEP = "System-Train-TrainStep"
_PLATEAU = "System-Train-Scheduler-"
SAVED_AS = {
    "momentum_buf": "momentum",
    "momentum_buffer": "momentum",
    "exp_avg": "m",
    "exp_avg_sq": "v",
    "max_exp_avg_sq": "max_v",
    "square_avg": "mean_square",
    "grad_avg": "mean_gradient",
}


def plan_slots(
    plan: LoadPlan, trainer: Trainer, params: Mapping[str, torch.Tensor], state: Mapping[str, Any]
) -> None:
    """Load each `<parameter>-<slot>`. Those of a parameter in no group wait until it is in one."""
    optimizer = trainer.optimizer
    makers: dict[int, dict[str, Callable[[], Any]]] = {}
    for key, value in state.items():
        name = key
        while name and name not in params:  # A slot's name may have dashes too.
            name = name.rpartition("-")[0]
        if not name or name == key:
            continue
        slots = dict.fromkeys(_slots_saved_as(key[len(name) + 1 :], optimizer), value)
        counts = isinstance(optimizer, (torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad))
        if counts and f"{name}-step" not in state and TRAIN_STEP in state:
            slots["step"] = torch.tensor(float(state[TRAIN_STEP].item()))
        for slot, saved in slots.items():
            make = plan.slot(optimizer, saved, params[name], slot, key)
            makers.setdefault(id(params[name]), {})[slot] = make
    has_stepped = trainer.steps_done() > 0

    def load() -> None:
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if has_stepped and TRAIN_STEP in state:
                optimizer.state.pop(param, None)
            for slot, make in makers.pop(id(param), {}).items():
                optimizer.state[param][slot] = make()
        trainer.spare_slots = makers

    plan.call(load, last=True)


def _slots_saved_as(flat: str, optimizer: torch.optim.Optimizer) -> list[str]:
    """Of a program's own optimizer, the flat name does not tell which. It gets them all."""
    slots = [slot for slot, saved in SAVED_AS.items() if saved == flat]
    if not slots or not has_known_slots(optimizer):
        return [flat, *slots]
    return slots[:1] if isinstance(optimizer, Optimizer) else slots[-1:]


def plan_step_count(plan: LoadPlan, trainer: Trainer, state: Mapping[str, Any]) -> None:
    """Without its own state, a scheduler is stepped to the saved count."""
    if TRAIN_STEP not in state:
        return
    steps, scheduler = int(state[TRAIN_STEP].item()), trainer.scheduler
    # PyTorch's schedules build each rate on the one before.
    replays = not (
        scheduler is None or isinstance(scheduler, LRScheduler) or needs_metric(scheduler)
    )
    done = getattr(scheduler, "last_epoch", trainer.steps)
    if replays and done > steps:
        raise GraphSetupError(f"a PyTorch scheduler cannot go back to step {steps}: use a new one")

    def load() -> None:
        if isinstance(scheduler, LRScheduler):
            scheduler.last_step = steps - 1
            scheduler.step()
        elif replays:
            torch_internals.mark_stepped(trainer.optimizer)
            for _ in range(steps - getattr(scheduler, "last_epoch", trainer.steps)):
                scheduler.step()
        trainer.steps = steps
        if isinstance(trainer.optimizer, Optimizer):
            trainer.optimizer._steps_done = steps

    plan.call(load)


def plan_plateau(plan: LoadPlan, trainer: Trainer, index: int, state: Mapping[str, Any]) -> None:
    """A step count does not tell where `ReduceLROnPlateau` stands, so it has its own entry."""
    if not needs_metric(trainer.scheduler) or not (saved := plain(state.get(f"{_PLATEAU}{index}"))):
        return

    def load() -> None:
        load_scheduler(trainer.scheduler, saved["state"])
        for group, rate in zip(trainer.optimizer.param_groups, saved["rates"], strict=True):
            group["lr"] = rate

    plan.call(load)
