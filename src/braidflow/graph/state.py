"""A graph's state dict: its modules' state, and its optimizers' under OneFlow's flat names."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch

from braidflow import _torch
from braidflow.checkpoint import random_state
from braidflow.checkpoint.restoring import Plan, following
from braidflow.errors import GraphSetupError
from braidflow.graph.block import ModuleBlock
from braidflow.graph.scaling import LossScale
from braidflow.graph.training import Trainer, needs_metric
from braidflow.optim import Optimizer
from braidflow.optim.lr_scheduler.base import LRScheduler
from braidflow.sbp.layout import broadcast_on
from braidflow.tensor.global_tensor import GlobalTensor, from_whole
from braidflow.tensor.local import tag
from braidflow.tensor.wrapper import layout_of

TRAIN_STEP = "System-Train-TrainStep"
RANDOM_STATE = "System-Train-RandomState"
_SCHEDULER = "System-Train-Scheduler-"
_SAVED_AS = {
    "momentum_buf": "momentum",
    "exp_avg": "m",
    "exp_avg_sq": "v",
    "max_exp_avg_sq": "max_v",
    "square_avg": "mean_square",
    "grad_avg": "mean_gradient",
}
_SLOT_OF = {saved: slot for slot, saved in _SAVED_AS.items()}
_TORCH_SLOT_OF = _SLOT_OF | {"momentum": "momentum_buffer"}
_SAVED_AS["momentum_buffer"] = "momentum"


def collect(
    blocks: Mapping[str, ModuleBlock], trainers: list[Trainer], scale: LossScale | None, draws: bool
) -> dict[str, Any]:
    state: dict[str, Any] = {name: b._block_origin.state_dict() for name, b in blocks.items()}
    trained = _trained(blocks, trainers)
    for name, (param, optimizer) in trained.items():
        for slot, value in optimizer.state.get(param, {}).items():
            if value is not None:
                state[f"{name}-{_SAVED_AS.get(slot, slot)}"] = _exported(value, param)
    counters = scale.state() if scale and trainers else {}
    if trainers and (trainers[0].steps_done() or counters or len(state) > len(blocks)):
        counters = {TRAIN_STEP: torch.tensor([trainers[0].steps_done()]), **counters}
    layout = next((layout_of(param) for param, _ in trained.values()), None)
    for name, value in counters.items():
        state[name] = from_whole(value, broadcast_on(layout.placement)) if layout else tag(value)
    for index, trainer in enumerate(trainers):
        if needs_metric(trainer.scheduler):  # The step count does not tell where this one stands.
            rates = [float(group["lr"]) for group in trainer.optimizer.param_groups]
            scheduler = copy.deepcopy(trainer.scheduler.state_dict())
            state[f"{_SCHEDULER}{index}"] = {"state": scheduler, "rates": rates}
    if draws and trainers:
        state[RANDOM_STATE] = random_state.capture(is_global=layout is not None)
    return state


def plan_load(
    plan: Plan, blocks: Mapping[str, ModuleBlock], trainers: list[Trainer], state: Mapping[str, Any]
) -> None:
    if plan.strict and (missing := [name for name in blocks if name not in state]):
        raise GraphSetupError(f"the state lacks the graph's modules {missing}")
    trained = _trained(blocks, trainers)
    steps = int(state[TRAIN_STEP].item()) if trainers and TRAIN_STEP in state else None
    for key, value in state.items():
        name, _, saved = key.rpartition("-")
        if key in blocks:
            plan.module(blocks[key]._block_origin, value, key)
        elif name in trained:
            param, optimizer = trained[name]
            names = _SLOT_OF if isinstance(optimizer, Optimizer) else _TORCH_SLOT_OF
            _plan_slot(plan, optimizer, param, names.get(saved, saved), value, key)
            counts_alone = isinstance(optimizer, (torch.optim.Adam, torch.optim.RMSprop))
            if counts_alone and f"{name}-step" not in state and steps is not None:
                _plan_slot(plan, optimizer, param, "step", torch.tensor(float(steps)), key)
        elif plan.strict and isinstance(value, Mapping) and not key.startswith(_SCHEDULER):
            raise GraphSetupError(f"the state has a module {key!r}, and the graph does not")
    for index, trainer in enumerate(trainers):
        if steps is not None:
            _require_reachable(trainer.scheduler, steps)
            plan.call(functools.partial(_resume, trainer, steps))
        if needs_metric(trainer.scheduler) and (entry := state.get(f"{_SCHEDULER}{index}")):
            entry = copy.deepcopy(entry)
            plan.call(functools.partial(_resume_plateau, trainer, entry["state"], entry["rates"]))
    if trainers and RANDOM_STATE in state:
        plan.call(random_state.restorer(state[RANDOM_STATE]))


def settle(blocks: Mapping[str, ModuleBlock], trainers: list[Trainer]) -> None:
    """Once the compiler has placed the parameters, bring loaded slots to them, and read both."""
    for param, optimizer in _trained(blocks, trainers).values():
        slots = optimizer.state.get(param, {})
        slots.update({name: following(value, param, name) for name, value in slots.items()})
        for tensor in (param, *slots.values()):
            if isinstance(tensor, GlobalTensor) and tensor._formula is not None:
                tensor._materialize()
                tensor._formula = None  # It holds the checkpoint's files open.


def _exported(slot: Any, param: Any) -> torch.Tensor:
    tensor = tag(slot.detach() if isinstance(slot, torch.Tensor) else torch.tensor(slot))
    if layout_of(param) and not layout_of(tensor):
        # A step counter is up to date only on the ranks of its parameter's stage.
        return from_whole(tensor, broadcast_on(param.placement))
    return tensor


def _plan_slot(plan: Plan, optimizer: Any, param: Any, slot: str, saved: Any, key: str) -> None:
    make = plan.slot(saved, param, slot, key)
    plan.call(lambda: optimizer.state[param].update({slot: make()}))


def _trained(blocks: Mapping[str, ModuleBlock], trainers: list[Trainer]) -> dict[str, Any]:
    """Map each trained variable's first name to its parameter and its optimizer."""
    optimizers = {
        id(param): trainer.optimizer
        for trainer in trainers
        for group in trainer.optimizer.param_groups
        for param in group["params"]
    }
    return {
        name: (param, optimizers.pop(id(param)))
        for root, block in blocks.items()
        for name, param in block._block_origin.named_parameters(prefix=root)
        if id(param) in optimizers
    }


def _runs_only_forward(scheduler: Any) -> bool:
    """PyTorch's schedules build each rate on the one before."""
    return not (scheduler is None or isinstance(scheduler, LRScheduler) or needs_metric(scheduler))


def _require_reachable(scheduler: Any, steps: int) -> None:
    if _runs_only_forward(scheduler) and scheduler.last_epoch > steps:
        raise GraphSetupError(f"a PyTorch scheduler cannot go back to step {steps}: use a new one")


def _resume(trainer: Trainer, steps: int) -> None:
    scheduler = trainer.scheduler
    if isinstance(scheduler, LRScheduler):
        scheduler.last_step = steps - 1
        scheduler.step()
    elif _runs_only_forward(scheduler):
        _torch.mark_stepped(trainer.optimizer)
        for _ in range(steps - scheduler.last_epoch):
            scheduler.step()
    trainer.steps = steps
    if isinstance(trainer.optimizer, Optimizer):
        trainer.optimizer._steps_done = steps


def _resume_plateau(trainer: Trainer, state: dict[str, Any], rates: list[float]) -> None:
    trainer.scheduler.load_state_dict(state)
    for group, rate in zip(trainer.optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
