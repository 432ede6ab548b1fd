"""A graph's state dict: its modules' state, and its optimizers' and schedulers' own.

Slots that are tensors lie under OneFlow's flat names. An entry for each optimizer has the rest of
its `state_dict()`, and its scheduler's. `flat_state` loads a state without that entry.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from braidflow._base.errors import GraphSetupError, UnsuitableCheckpointError
from braidflow._checkpoint import random_state
from braidflow._checkpoint.loading import with_tensors
from braidflow._checkpoint.plain_state import scheduler_state
from braidflow._checkpoint.restoring import LoadPlan, optimizer_state, resume_scheduler
from braidflow._compiler.graph import flat_state
from braidflow._compiler.graph.flat_state import SAVED_AS, TRAIN_STEP
from braidflow._compiler.runtime.optimizers import LossScale, Trainer, require_own_parameters
from braidflow._eager.optim.optimizer import Optimizer, PendingGroups
from braidflow._eager.optim.schedulers import LRScheduler
from braidflow._eager.optim.slots import SCALAR_SLOTS, follow_parameters
from braidflow._tensor.global_tensor import GlobalTensor, from_whole
from braidflow._tensor.layout.layout import broadcast_on
from braidflow._tensor.local import tag
from braidflow._tensor.wrapper import layout_of

Modules = Mapping[str, torch.nn.Module]

RANDOM_STATE = "System-Train-RandomState"
_SYSTEM = "System-Train-"
_OPTIMIZER = "System-Train-Optimizer-"


def collect(
    modules: Modules, trainers: list[Trainer], scale: LossScale | None, draws: bool
) -> dict[str, Any]:
    state: dict[str, Any] = {name: module.state_dict() for name, module in modules.items()}
    if not trainers:
        return state
    names = _names(modules)
    require_own_parameters(trainers, names, "the graph")
    for later in filter(None, (PendingGroups.of(trainer.optimizer) for trainer in trainers)):
        later.complete(is_stepping=False)
    frozen = [name for name, param in _parameters(modules).items() if not param.requires_grad]
    entries = [_entry(trainer, names, frozen, state) for trainer in trainers]
    counters = scale.state() if scale else {}
    if trainers[0].steps_done() or counters or len(state) > len(modules):
        counters = {TRAIN_STEP: torch.tensor([trainers[0].steps_done()]), **counters}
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
    trainer: Trainer, names: Mapping[int, str], frozen: list[str], flat: dict[str, Any]
) -> dict[str, Any]:
    """Describe an optimizer and its scheduler, and put the slots' tensors into `flat`."""
    optimizer, scheduler = trainer.optimizer, trainer.scheduler
    params = [param for group in optimizer.param_groups for param in group["params"]]
    saved = optimizer_state(optimizer)
    keys: dict[int, dict[Any, str]] = {}
    local: dict[Any, None] = {}
    for index, param in enumerate(params) if "state" in saved else ():
        slots = saved["state"].get(index, {})
        for slot, value in list(slots.items()):
            key = f"{names[id(param)]}-{SAVED_AS.get(slot, slot)}"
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
    }


def plan_load(
    plan: LoadPlan, modules: Modules, trainers: list[Trainer], state: Mapping[str, Any]
) -> None:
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
    unlisted = {k: v for k, v in state.items() if k not in listed and k != TRAIN_STEP}
    for index, trainer in enumerate(trainers):
        groups = [[names.get(id(p)) for p in g["params"]] for g in trainer.optimizer.param_groups]
        if entry := _suitable_entry(entries, trainer, groups, params, plan.strict):
            _plan_entry(plan, trainer, entry, groups, params, state)
            flat_state.plan_slots(plan, trainer, params, unlisted)
        else:
            flat_state.plan_slots(plan, trainer, params, state)
            flat_state.plan_step_count(plan, trainer, state)
            flat_state.plan_plateau(plan, trainer, index, state)
    if trainers and RANDOM_STATE in state:
        plan.call(random_state.restorer(state[RANDOM_STATE]))


def settle(trainers: list[Trainer]) -> None:
    """Once the compiler has placed the parameters, bring loaded slots to them, and read both."""
    for trainer in trainers:
        optimizer = trainer.optimizer
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            for slot, make in trainer.spare_slots.get(id(param), {}).items():
                optimizer.state[param][slot] = make()
        trainer.spare_slots = {}
        follow_parameters(optimizer, adopts_local=not trainer.steps)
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
    """Name the classes. OneFlow's have PyTorch's names, and another form of state."""
    return [
        None if each is None else "flow." * isinstance(each, ours) + type(each).__name__
        for each, ours in ((trainer.optimizer, Optimizer), (trainer.scheduler, LRScheduler))
    ]


def _suitable_entry(
    entries: list[Any],
    trainer: Trainer,
    groups: list[list[Any]],
    params: Mapping[str, torch.Tensor],
    strict: bool,
) -> Any:
    """Find what this optimizer saved. The run may have added groups before or since."""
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
    optimizer, scheduler, present = trainer.optimizer, trainer.scheduler, len(groups)
    count = len(entry["parameters"])
    groups, dropped = groups[:count] + entry["parameters"][present:], groups[count:]
    saved = dict(entry["optimizer"])
    same_schedule = scheduler is None or entry["kinds"][1] == _kinds(trainer)[1]
    if not same_schedule:
        flat_state.plan_step_count(plan, trainer, state)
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

    plan.call(finish)
    plan.loaded |= {id(optimizer)} | ({id(scheduler)} if schedule is not None else set())
