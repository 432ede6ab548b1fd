"""A graph's state dict: its modules' state, and its optimizers' under OneFlow's flat names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from braidflow import _torch
from braidflow.errors import GraphSetupError
from braidflow.graph.block import ModuleBlock
from braidflow.graph.scaling import LossScale
from braidflow.graph.training import Trainer, needs_metric
from braidflow.optim import Optimizer
from braidflow.optim.lr_scheduler.base import LRScheduler
from braidflow.optim.slots import laid_out_like
from braidflow.sbp.layout import broadcast_on
from braidflow.tensor.global_tensor import from_whole
from braidflow.tensor.local import tag
from braidflow.tensor.wrapper import layout_of

TRAIN_STEP = "System-Train-TrainStep"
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
    blocks: Mapping[str, ModuleBlock], trainers: list[Trainer], scale: LossScale | None
) -> dict[str, Any]:
    state = {name: block._block_origin.state_dict() for name, block in blocks.items()}
    trained = _trained(blocks, trainers)
    for name, (param, optimizer) in trained.items():
        for slot, value in optimizer.state.get(param, {}).items():
            if value is not None:
                tensor = value.detach() if isinstance(value, torch.Tensor) else torch.tensor(value)
                state[f"{name}-{_SAVED_AS.get(slot, slot)}"] = tag(tensor)
    counters = scale.state() if scale and trainers else {}
    if trainers and (trainers[0].steps_done() or counters or len(state) > len(blocks)):
        counters = {TRAIN_STEP: torch.tensor([trainers[0].steps_done()]), **counters}
    layout = next((layout_of(param) for param, _ in trained.values()), None)
    for name, value in counters.items():
        state[name] = from_whole(value, broadcast_on(layout.placement)) if layout else tag(value)
    return state


def load(
    blocks: Mapping[str, ModuleBlock],
    trainers: list[Trainer],
    state: Mapping[str, Any],
    strict: bool,
) -> None:
    trained = _trained(blocks, trainers)
    slots = []
    for key, value in state.items():
        name, _, saved = key.rpartition("-")
        if name in trained:
            param, optimizer = trained[name]
            value = value.detach().clone()
            # Slots that are not known here may have any shape, as Adafactor's do.
            if saved in _SLOT_OF or (saved != "step" and value.shape == param.shape):
                value = laid_out_like(value, param)
            names = _SLOT_OF if isinstance(optimizer, Optimizer) else _TORCH_SLOT_OF
            slots.append((optimizer, param, names.get(saved, saved), value))
            counts_alone = isinstance(optimizer, (torch.optim.Adam, torch.optim.RMSprop))
            if counts_alone and f"{name}-step" not in state and TRAIN_STEP in state:
                steps = torch.tensor(float(state[TRAIN_STEP].item()))
                slots.append((optimizer, param, "step", steps))
        elif strict and key not in blocks and isinstance(value, Mapping):
            raise GraphSetupError(f"the state has a module {key!r}, and the graph does not")
    if strict and (missing := [name for name in blocks if name not in state]):
        raise GraphSetupError(f"the state lacks the graph's modules {missing}")
    for name, block in blocks.items():
        if name in state:
            block._block_origin.load_state_dict(state[name], strict=strict)
    for optimizer, param, slot, value in slots:
        optimizer.state[param][slot] = value
    for trainer in trainers if TRAIN_STEP in state else ():
        _resume(trainer, int(state[TRAIN_STEP].item()))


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


def _resume(trainer: Trainer, steps: int) -> None:
    scheduler = trainer.scheduler
    if isinstance(scheduler, LRScheduler):
        scheduler.last_step = steps - 1
        scheduler.step()
    elif scheduler is not None and not needs_metric(scheduler):
        # PyTorch's schedules build each rate on the one before, so they only run forward.
        if scheduler.last_epoch > steps:
            raise GraphSetupError(
                f"a PyTorch scheduler cannot go back to step {steps}: use a new one"
            )
        _torch.mark_stepped(trainer.optimizer)
        for _ in range(steps - scheduler.last_epoch):
            scheduler.step()
    trainer.steps = steps
    if isinstance(trainer.optimizer, Optimizer):
        trainer.optimizer._steps_done = steps
