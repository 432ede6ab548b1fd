"""A graph's state dict: the state of its modules, optimizers and schedulers.

An optimizer's per-parameter tensors, its "slots", are stored under OneFlow's flat names, such as
`model.weight-m`. One entry for each optimizer has the rest of its `state_dict()`, and its
scheduler's. A state that OneFlow wrote has no such entry, and is loaded from the flat names and the
step count alone.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import GraphSetupError, UnsuitableCheckpointError
from braidflow._checkpoint import random_state
from braidflow._checkpoint.plain_state import load_scheduler, plain, scheduler_state
from braidflow._checkpoint.restoring import (
    LoadPlan,
    optimizer_state,
    resume_scheduler,
    with_tensors,
)
from braidflow._compiler.runtime.executable import Executable
from braidflow._compiler.runtime.optimizers import (
    LossScale,
    Trainer,
    needs_metric,
    require_own_parameters,
)
from braidflow._eager.optim.optimizer import Optimizer, PendingGroups
from braidflow._eager.optim.schedulers import LRScheduler
from braidflow._eager.optim.slots import SCALAR_SLOTS, follow_parameters, has_known_slots
from braidflow._tensor.global_tensor import GlobalTensor, from_whole
from braidflow._tensor.layout.layout import broadcast_on
from braidflow._tensor.local import tag
from braidflow._tensor.wrapper import layout_of

Modules = Mapping[str, torch.nn.Module]

RANDOM_STATE = "System-Train-RandomState"
READER_POSITIONS = "System-Train-ReaderPositions"
_SYSTEM = "System-Train-"
_OPTIMIZER = "System-Train-Optimizer-"
_TRAIN_STEP = "System-Train-TrainStep"
_PLATEAU = "System-Train-Scheduler-"
_FLAT_NAMES = {
    "momentum_buf": "momentum",
    "momentum_buffer": "momentum",
    "exp_avg": "m",
    "exp_avg_sq": "v",
    "max_exp_avg_sq": "max_v",
    "square_avg": "mean_square",
    "grad_avg": "mean_gradient",
}
"""OneFlow's names for the slots."""


def state_dict(
    modules: Modules, trainers: list[Trainer], scale: LossScale | None, draws: bool
) -> dict[str, Any]:
    """Collect the state. `draws` says that the graph has random ops, whose state is saved too."""
    state: dict[str, Any] = {name: module.state_dict() for name, module in modules.items()}
    if not trainers:
        return state
    names = _names(modules)
    for trainer in trainers:  # Those of a traced function may share parameters.
        require_own_parameters([trainer], names, "the graph")
    for pending in filter(None, (PendingGroups.of(trainer.optimizer) for trainer in trainers)):
        pending.complete(is_stepping=False)
    frozen = [name for name, param in _parameters(modules).items() if not param.requires_grad]
    entries = [_entry(trainer, names, frozen, state) for trainer in trainers]
    counters = scale.state() if scale else {}
    if trainers[0].steps_done() or counters or len(state) > len(modules):
        counters = {_TRAIN_STEP: torch.tensor([trainers[0].steps_done()]), **counters}
    groups = trainers[0].optimizer.param_groups
    layout = next((layout_of(param) for group in groups for param in group["params"]), None)

    def exported(value: torch.Tensor) -> torch.Tensor:
        if layout is None or layout_of(value):
            return tag(value)
        return from_whole(value, broadcast_on(layout.placement))

    state.update(with_tensors(counters, exported))
    for entry in entries:  # Rates may be tensors.
        with_tensors([entry["optimizer"].get("param_groups"), entry["scheduler"]], exported)
    state.update((f"{_OPTIMIZER}{index}", entry) for index, entry in enumerate(entries))
    if draws:
        state[RANDOM_STATE] = random_state.capture(is_global=layout is not None)
    return state


def _entry(
    trainer: Trainer, names: Mapping[int, str], frozen: list[str], flat: dict[str, object]
) -> dict[str, Any]:
    """Describe an optimizer and its scheduler, and put the slots' tensors into `flat`."""
    optimizer, scheduler = trainer.optimizer, trainer.scheduler
    params = [param for group in optimizer.param_groups for param in group["params"]]
    saved = optimizer_state(optimizer)
    keys: dict[int, dict[Hashable, str]] = {}
    local: dict[Hashable, None] = {}
    for index, param in enumerate(params) if "state" in saved else ():
        slots = saved["state"].get(index, {})
        for slot, value in list(slots.items()):
            key = f"{names[id(param)]}-{_FLAT_NAMES.get(slot, slot)}"
            if not isinstance(value, torch.Tensor) or key in flat:
                continue
            value = tag(value.detach())
            if layout_of(param) and not layout_of(value):
                if slot not in SCALAR_SLOTS:
                    local[slot] = None
                    continue
                value = from_whole(value, broadcast_on(param.placement))
            flat[key], keys.setdefault(index, {})[slot] = value, key
            del slots[slot]
    return {
        "kinds": _kinds(trainer),
        "parameters": [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups],
        "frozen": frozen,
        "steps": trainer.steps,
        "optimizer": saved,
        "flat_slots": keys,
        "local_slots": list(local),
        "scheduler": None if scheduler is None else scheduler_state(scheduler),
        "own_schedule_step": trainer.own_schedule_step(),
    }


def plan_load(
    plan: LoadPlan, modules: Modules, trainers: list[Trainer], state: Mapping[str, Any]
) -> None:
    """Check a state against the graph, and add the steps that load it to `plan`."""
    if plan.strict and (missing := [name for name in modules if name not in state]):
        raise GraphSetupError(f"the state lacks the graph's modules {missing}")
    for key, value in state.items():
        if key in modules:
            plan.module(modules[key], value, key)
        elif plan.strict and isinstance(value, Mapping) and not key.startswith(_SYSTEM):
            raise GraphSetupError(f"the state has a module {key!r}, and the graph does not")
    params, names = _parameters(modules), _names(modules)
    entries = [value for key, value in state.items() if key.startswith(_OPTIMIZER)]
    listed = {key for e in entries for keys in e["flat_slots"].values() for key in keys.values()}
    unlisted = {k: v for k, v in state.items() if k not in listed and k != _TRAIN_STEP}
    for index, trainer in enumerate(trainers):
        groups = [[names.get(id(p)) for p in g["params"]] for g in trainer.optimizer.param_groups]
        own_first = entries[index : index + 1] + entries
        if entry := _suitable_entry(own_first, trainer, groups, params, plan.strict):
            _plan_entry(plan, trainer, entry, groups, params, state)
            _plan_flat_slots(plan, trainer, params, unlisted)
        else:
            _plan_flat_slots(plan, trainer, params, state)
            _plan_step_count(plan, trainer, state)
            _plan_plateau(plan, trainer, index, state)
        plan.call(trainer.forget_scheduler_position)
    if trainers and RANDOM_STATE in state:
        plan.call(random_state.restorer(state[RANDOM_STATE]))


def place_loaded_state(trainers: list[Trainer], parts: Sequence[Executable]) -> None:
    """Once the compiler has laid the parameters out, move loaded slots to match, and read both."""
    pairs = (pair for part in parts for pair in zip(part.job.feeds, part.bound, strict=True))
    shares = {id(tensor): feed.share for feed, tensor in pairs if feed.share}
    for trainer in trainers:
        optimizer = trainer.optimizer
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            for slot, make in trainer.spare_slots.get(id(param), {}).items():
                optimizer.state[param][slot] = make()
        trainer.spare_slots = {}
        follow_parameters(optimizer, not trainer.steps, shares)
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            for tensor in (param, *optimizer.state.get(param, {}).values()):
                if isinstance(tensor, GlobalTensor) and tensor._formula is not None:
                    tensor._materialize()
                    tensor._formula = None  # It holds the checkpoint's files open.


def _parameters(modules: Modules) -> dict[str, torch.Tensor]:
    return {
        name: param
        for root, module in modules.items()
        for name, param in module.named_parameters(prefix=root, remove_duplicate=False)
    }


def _names(modules: Modules) -> dict[int, str]:
    """Map each parameter's id to its first name."""
    return {id(param): name for name, param in reversed(_parameters(modules).items())}


def _kinds(trainer: Trainer) -> list[str | None]:
    """Name the optimizer's and the scheduler's class. Ours are marked, as PyTorch's share names."""
    return [
        None if each is None else "flow." * isinstance(each, ours) + type(each).__name__
        for each, ours in ((trainer.optimizer, Optimizer), (trainer.scheduler, LRScheduler))
    ]


def _suitable_entry(
    entries: list[Mapping[str, Any]],
    trainer: Trainer,
    groups: list[list[Any]],
    params: Mapping[str, torch.Tensor],
    strict: bool,
) -> Mapping[str, Any] | None:
    """Find this optimizer's entry. Either may have groups that were added during training."""
    ours = {name for group in groups for name in group}
    for entry in entries:
        saved = entry["parameters"]
        theirs = {name for group in saved for name in group}
        if entry["kinds"][0] != _kinds(trainer)[0] or ours.isdisjoint(theirs):
            continue
        kept = groups[: len(saved)] if trainer.has_added_groups_after(len(saved)) else groups
        if [*map(set, kept)] == [*map(set, saved[: len(kept)])] and theirs <= params.keys():
            return entry
        if strict:
            raise UnsuitableCheckpointError(
                f"the saved optimizer has other parameter groups, of {[*map(len, saved)]} "
                f"parameters where the graph's have {[*map(len, groups)]}: give it the saved "
                "groups, or load with strict=False to keep the present ones and their options"
            )
    return None


def _plan_entry(
    plan: LoadPlan,
    trainer: Trainer,
    entry: Mapping[str, Any],
    groups: list[list[Any]],
    params: Mapping[str, torch.Tensor],
    state: Mapping[str, Any],
) -> None:
    """Load an optimizer and its scheduler from their entry."""
    optimizer, scheduler, present = trainer.optimizer, trainer.scheduler, len(groups)
    count = len(entry["parameters"])
    groups, dropped = groups[:count] + entry["parameters"][present:], groups[count:]
    saved = dict(entry["optimizer"])
    same_schedule = scheduler is None or entry["kinds"][1] == _kinds(trainer)[1]
    if not same_schedule:
        _plan_step_count(plan, trainer, state)
    if "state" in saved:
        indices = {name: at for at, name in enumerate(n for g in entry["parameters"] for n in g)}
        saved["param_groups"] = [
            {**group, "params": [indices[name] for name in names]}
            for group, names in zip(saved["param_groups"], groups, strict=True)
        ]
        saved["state"] = dict(saved["state"])
        for index, keys in entry["flat_slots"].items():
            found = {slot: state[key] for slot, key in keys.items() if key in state}
            saved["state"][index] = {**saved["state"][index], **found}
    tensors = [[params[name] for name in names] for names in groups]
    plan.optimizer(optimizer, saved, "the optimizer", tensors, entry["local_slots"], same_schedule)
    schedule = plan.values(entry["scheduler"]) if scheduler is not None and same_schedule else None

    def finish() -> None:
        trainer.steps = entry["steps"]
        for name in {name for group in dropped for name in group} & {*entry["frozen"]}:
            params[name].requires_grad_(False)
        if present < count:
            frozen = [params[name] for name in entry["frozen"] if name in params]
            PendingGroups(optimizer, present, frozen)
        elif earlier := PendingGroups.of(optimizer):
            earlier.discard()
        if schedule is not None:
            resume_scheduler(scheduler, schedule)
            step = entry.get("own_schedule_step")
            if step is not None and trainer.own_schedule_step() is None:
                scheduler._move_to(step)  # The graph that saved it did not step it.
            elif step is None and trainer.own_schedule_step() is not None:
                # The graph that saved it did step it, so its position is the one to go on from.
                scheduler._earlier_updates = (
                    getattr(optimizer, "_steps_done", 0) - scheduler.last_step
                )

    plan.call(finish)
    plan.loaded |= {id(optimizer)} | ({id(scheduler)} if schedule is not None else set())


# Loading from the flat names.


def _plan_flat_slots(
    plan: LoadPlan, trainer: Trainer, params: Mapping[str, torch.Tensor], state: Mapping[str, Any]
) -> None:
    """Load each `<parameter>-<slot>`. Those of a parameter in no group wait until it is in one."""
    optimizer = trainer.optimizer
    makers: dict[int, dict[str, Callable[[], object]]] = {}
    for key, value in state.items():
        name = key
        while name and name not in params:  # A slot's name may have dashes too.
            name = name.rpartition("-")[0]
        if not name or name == key:
            continue
        slots = dict.fromkeys(_slots_saved_as(key[len(name) + 1 :], optimizer), value)
        counts = isinstance(optimizer, (torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad))
        if counts and f"{name}-step" not in state and _TRAIN_STEP in state:
            slots["step"] = torch.tensor(float(state[_TRAIN_STEP].item()))
        for slot, saved in slots.items():
            make = plan.slot(optimizer, saved, params[name], slot, key)
            makers.setdefault(id(params[name]), {})[slot] = make
    has_stepped = trainer.steps_done() > 0

    def load() -> None:
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if has_stepped and _TRAIN_STEP in state:
                optimizer.state.pop(param, None)
            for slot, make in makers.pop(id(param), {}).items():
                optimizer.state[param][slot] = make()
        trainer.spare_slots = makers

    plan.call(load, last=True)


def _slots_saved_as(flat: str, optimizer: torch.optim.Optimizer) -> list[str]:
    """Return the slots that a flat name stands for. A custom optimizer gets every candidate."""
    slots = [slot for slot, saved in _FLAT_NAMES.items() if saved == flat]
    if not slots or not has_known_slots(optimizer):
        return [flat, *slots]
    return slots[:1] if isinstance(optimizer, Optimizer) else slots[-1:]


def _plan_step_count(plan: LoadPlan, trainer: Trainer, state: Mapping[str, Any]) -> None:
    """Load the step count, and bring a scheduler that has no saved state to that step."""
    if _TRAIN_STEP not in state:
        return
    steps, scheduler = int(state[_TRAIN_STEP].item()), trainer.scheduler
    # PyTorch's schedules build each rate on the one before.
    replays = not (
        scheduler is None or isinstance(scheduler, LRScheduler) or needs_metric(scheduler)
    )
    done = getattr(scheduler, "last_epoch", trainer.steps)
    if replays and done > steps:
        raise GraphSetupError(f"a PyTorch scheduler cannot go back to step {steps}: use a new one")

    def load() -> None:
        if isinstance(scheduler, LRScheduler):
            vars(scheduler).pop("_earlier_updates", None)
            scheduler._move_to(steps)
        elif replays:
            torch_internals.mark_stepped(trainer.optimizer)
            for _ in range(steps - getattr(scheduler, "last_epoch", trainer.steps)):
                scheduler.step()
        trainer.steps = steps
        if isinstance(trainer.optimizer, Optimizer):
            trainer.optimizer._steps_done = steps

    plan.call(load)


def _plan_plateau(plan: LoadPlan, trainer: Trainer, index: int, state: Mapping[str, Any]) -> None:
    """Load `ReduceLROnPlateau` from its own entry, since no step count tells its state."""
    if not needs_metric(trainer.scheduler) or not (saved := plain(state.get(f"{_PLATEAU}{index}"))):
        return

    def load() -> None:
        load_scheduler(trainer.scheduler, saved["state"])
        for group, rate in zip(trainer.optimizer.param_groups, saved["rates"], strict=True):
            group["lr"] = rate

    plan.call(load)
