"""Load saved state into live objects in two phases, so that a refusal changes nothing.

A `LoadPlan` first checks everything, and then applies it. Tensors, modules, optimizers, schedulers
and generators are known here. A graph adds itself through its method `_plan_load(plan, saved)`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.context import this_thread
from braidflow._base.errors import ArgumentError, UnsuitableCheckpointError
from braidflow._checkpoint import random_state
from braidflow._checkpoint.files import entry_name, listed
from braidflow._checkpoint.plain_state import (
    from_plain,
    load_scheduler,
    plain,
    scheduler_state,
)
from braidflow._checkpoint.tensor_files import SavedTensor
from braidflow._checkpoint.together import Divider
from braidflow._eager.optim.offload import OFFLOADING, slot_home
from braidflow._eager.optim.optimizer import Optimizer, PendingGroups
from braidflow._eager.optim.slots import SCALAR_SLOTS, has_known_slots, laid_out_slot, slot_layout
from braidflow._tensor.deferred import DeferredTensor, deferred_global, overwrite
from braidflow._tensor.formulas import Cast, Data, Formula, everything
from braidflow._tensor.global_tensor import GlobalTensor, from_whole
from braidflow._tensor.layout.layout import Layout, broadcast_on
from braidflow._tensor.local import tag
from braidflow._tensor.moving import laid_out
from braidflow._tensor.wrapper import layout_of

# Slots with the shape of their parameter. Others may have any shape, as Adafactor's do.
_PARAMETER_SHAPED = (
    "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buf", "momentum_buffer", "square_avg",
    "grad_avg", "sum", "square_avgs", "acc_deltas",
)  # fmt: skip
# Added to an optimizer's state: each group's parameters by name, and whether they train.
_GROUPS = "parameters_by_group"


class LoadPlan:
    """Collects and checks what a load has to do. Only `apply` changes anything."""

    def __init__(self, strict: bool = True) -> None:
        self.strict = strict
        self.by_rank: Collection[str] = ()
        """The saved entries in which the ranks differed."""
        self.loaded: set[int] = set()
        """The ids of optimizers and schedulers that a graph loads. Their entries are skipped."""
        self.names: list[str] = []
        """The entries that are read."""
        self.buffers: set[str] = set()
        self.of_first_rank: list[str] = []
        """The entries for which every rank takes rank 0's value."""
        self._calls: list[Callable[[], object]] = []
        self._last_calls: list[Callable[[], object]] = []
        self._writes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._reads: list[tuple[object, Layout | None]] = []
        self._root = ""
        self._parameters: dict[str, torch.Tensor] = {}

    def add(self, targets: object, saved: object) -> None:
        """Plan to load `saved` into `targets`. Graphs go first and optimizers next."""

        def priority(entry: tuple[object, object, str]) -> tuple[bool, bool]:
            target = entry[0]
            return not hasattr(target, "_plan_load"), not isinstance(target, torch.optim.Optimizer)

        entries, self._parameters = _entries(targets, saved, ""), dict(_named_parameters(targets))
        for target, value, name in sorted(entries, key=priority):
            if id(target) in self.loaded:
                continue
            if isinstance(value, _Absent):
                _require_keys(value.owner, value.keys, [])
            follows_first_rank = getattr(target, "_follows_first_rank", False)
            (self.of_first_rank if follows_first_rank else self.names).append(name)
            self._root = f"{name}/" if name and hasattr(target, "_plan_load") else ""
            self._add(target, value, name)

    def _add(self, target: Any, saved: object, name: str) -> None:
        if isinstance(target, torch.Tensor):
            self.tensor(target, saved, name)
        elif isinstance(target, torch.nn.Module):
            self.module(target, saved, name)
        elif isinstance(target, torch.optim.Optimizer):
            self._eager_optimizer(target, dict(_mapping(saved, name)), name)
        elif random_state.is_generator(target):
            random_state.set_state(copy.deepcopy(target), saved)
            self.call(functools.partial(random_state.set_state, target, saved))
        elif hasattr(target, "_plan_load"):
            target._plan_load(self, _mapping(saved, name))
        elif isinstance(target, torch.optim.lr_scheduler.LRScheduler):
            self.call(functools.partial(resume_scheduler, target, self.values(saved)))
        else:
            self.call(functools.partial(target.load_state_dict, self.values(saved)))

    def call(self, action: Callable[[], object], last: bool = False) -> None:
        """Have `apply` call `action`. Calls come before tensors are written."""
        (self._last_calls if last else self._calls).append(action)

    def values(self, saved: object) -> Any:
        """Read the tensors of a value now, whole."""
        return with_tensors(saved, _materialized)

    def tensor(self, target: torch.Tensor, saved: object, name: str) -> None:
        saved = _as_tensor(saved, name)
        if saved.shape != target.shape:
            raise UnsuitableCheckpointError(
                f"{name} has shape {tuple(saved.shape)}, but the model's has {tuple(target.shape)}"
            )
        if target.is_meta:
            raise UnsuitableCheckpointError(f"{name} has no memory: build under deferred()")
        self._writes[id(target)] = target, saved
        self._reads.append((saved, layout_of(target)))

    def module(self, module: torch.nn.Module, saved: object, name: str) -> None:
        saved, targets = _mapping(saved, name), load_targets(module)
        prefix = self._root + (f"{name}/" if name else "")
        self.buffers |= {prefix + key for key, _ in module.named_buffers(remove_duplicate=False)}
        if torch_internals.has_own_loading(module) or any(
            map(torch.nn.parameter.is_lazy, targets.values())
        ):
            return self._through_hooks(module, saved, targets)
        missing = [k for k in targets if k not in saved and not k.endswith("num_batches_tracked")]
        if self.strict:
            _refuse_outer_dict(saved, missing, name)
            _require_keys(name, missing, [key for key in saved if key not in targets])
        for key in filter(saved.__contains__, targets):
            owner, _, last = key.rpartition(".")
            if last == "_extra_state":
                self._extra_state(module.get_submodule(owner), saved[key])
            else:
                self.tensor(targets[key], saved[key], entry_name(name, key))

    def optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        saved: Mapping[str, Any],
        name: str,
        groups: list[list[torch.Tensor]],
        local_slots: Collection[str] = (),
        loads_options: bool = True,
    ) -> None:
        """Plan to load an optimizer, which ends up with the parameters in `groups`."""

        def match_groups() -> None:
            while len(optimizer.param_groups) > len(groups):
                for param in optimizer.param_groups.pop()["params"]:
                    optimizer.state.pop(param, None)
            for params in groups[len(optimizer.param_groups) :]:
                type(optimizer).add_param_group(optimizer, {"params": params})

        self.call(match_groups)
        if missing := [key for key in ("state", "param_groups") if key not in saved]:
            _require_keys(name, [] if _has_own_loading(optimizer) else missing, [])
            return self.call(functools.partial(optimizer.load_state_dict, self.values(saved)))
        theirs = [group["params"] for group in saved["param_groups"]]
        if (counts := list(map(len, theirs))) != (expected := list(map(len, groups))):
            raise UnsuitableCheckpointError(
                f"{name} has groups of {counts} parameters, but the optimizer's have {expected}"
            )
        params = {
            i: p for pair in zip(theirs, groups, strict=True) for i, p in zip(*pair, strict=True)
        }
        makers = {
            index: {
                slot: self.slot(optimizer, value, params[index], slot, key, slot in local_slots)
                for slot, value in slots.items()
                for key in [f"{name}/state/{index}/{slot}"]
            }
            for index, slots in saved["state"].items()
            if index in params
        }
        others = {key: value for key, value in saved["state"].items() if key not in params}
        rest = self.values({**saved, "state": others})

        def load() -> None:
            live = optimizer.state_dict()["param_groups"]
            options = from_plain(rest["param_groups"], live)
            if not loads_options:
                options = [{**g, "params": i} for g, i in zip(live, theirs, strict=True)]
            slots = {i: {slot: make() for slot, make in each.items()} for i, each in makers.items()}
            _load_optimizer(
                optimizer, copy.deepcopy(rest) | {"param_groups": options}, slots, params
            )

        self.call(load)

    def slot(
        self,
        optimizer: torch.optim.Optimizer,
        saved: object,
        param: torch.Tensor,
        slot: object,
        name: str,
        is_local: bool = False,
    ) -> Callable[[], object]:
        """Return the function that makes an optimizer's slot. It may be deferred."""
        if type(saved) is list or type(saved) is tuple or type(saved) is dict:
            items = {
                key: self.slot(optimizer, item, param, key, f"{name}/{key}", is_local)
                for key, item in (saved.items() if type(saved) is dict else enumerate(saved))
            }
            if type(saved) is dict:
                return lambda: {key: make() for key, make in items.items()}
            kind = list if type(saved) is list else tuple
            return lambda: kind(make() for make in items.values())
        if not isinstance(saved, torch.Tensor):
            return lambda: copy.deepcopy(saved)
        is_known = has_known_slots(optimizer)
        if is_known and slot in _PARAMETER_SHAPED and saved.shape != param.shape:
            raise UnsuitableCheckpointError(
                f"{name} has shape {tuple(saved.shape)}, but its parameter has "
                f"{tuple(param.shape)}; was the state saved for another model?"
            )
        is_counter = slot in SCALAR_SLOTS and saved.numel() == 1 and (is_known or slot == "step")
        is_local = is_local or is_counter or name in self.by_rank
        layout = None if is_local else layout_of(param)
        is_parameter_shaped = saved.shape == param.shape and not is_local
        self._reads.append((saved, layout if is_parameter_shaped else None))

        def make() -> torch.Tensor:
            # A program's own optimizer may keep float32 slots for a bfloat16 parameter.
            dtype = param.dtype if is_known and saved.is_floating_point() and not is_local else None
            home = slot_home(optimizer, param)
            if layout is not None and (formula := _formula(saved)) is not None:
                cast = Cast(formula.shape, dtype or saved.dtype, formula)
                return deferred_global(cast, slot_layout(saved, home))
            if is_local:
                return _materialized(_gathered(saved)).detach().clone().as_subclass(torch.Tensor)
            return laid_out_slot(
                _materialized(saved).detach().to(dtype or saved.dtype, copy=True), home
            )

        return make

    def check_files(self) -> None:
        """Check this rank's share of what is about to be read. The shares cover all of it."""
        divider = Divider()
        for saved, layout in self._reads:
            if isinstance(formula := _formula(saved), SavedTensor):
                shape = formula.shape
                region = everything(shape) if layout is None else divider.own_region(shape, layout)
                if region is not None:
                    formula.check(region)

    def apply(self) -> None:
        for action in self._calls + self._last_calls:  # A program's own loader may still refuse.
            action()
        for target, saved in self._writes.values():
            _write(target, saved)

    def _eager_optimizer(
        self, optimizer: torch.optim.Optimizer, saved: dict[str, Any], name: str
    ) -> None:
        """Plan an optimizer outside a graph, and add the groups that the saved run had added."""
        groups = [group["params"] for group in optimizer.param_groups]
        present, later = len(groups), saved.pop(_GROUPS, [])[len(groups) :]
        if all(key in self._parameters for group in later for key, _ in group):
            groups += [[self._parameters[key] for key, _ in group] for group in later]
        self.optimizer(optimizer, saved, name, groups)
        if present < len(groups):
            frozen = [self._parameters[key] for g in later for key, trains in g if not trains]
            self.call(lambda: PendingGroups(optimizer, present, frozen).complete(is_stepping=False))

    def _extra_state(self, module: torch.nn.Module, saved: object) -> None:
        values = self.values(saved)
        self.call(lambda: module.set_extra_state(values))

    def _through_hooks(
        self, module: torch.nn.Module, saved: Mapping[str, object], targets: Mapping[str, Any]
    ) -> None:
        """Plan a module that has its own loading code. If that raises, its tensors are put back."""
        layouts = {k: layout_of(t) for k, t in targets.items() if isinstance(t, torch.Tensor)}
        self._reads += [(value, layouts.get(key)) for key, value in saved.items()]

        def load() -> None:
            fitted = copy.copy(saved) if isinstance(saved, dict) else dict(saved)
            for key, value in saved.items():
                if isinstance(value, torch.Tensor) and not layout_of(value) and layouts.get(key):
                    fitted[key] = from_whole(
                        _materialized(value), broadcast_on(targets[key].placement)
                    )
            lazy = torch.nn.parameter.is_lazy
            before = [
                (targets[k], targets[k].detach().clone()) for k in layouts if not lazy(targets[k])
            ]
            try:
                module.load_state_dict(fitted, strict=self.strict)
            except Exception:
                for target, values in before:
                    _write(target, values)
                raise

        self._calls.insert(0, load)


class _Absent(NamedTuple):
    """Stands for the entries that a saved dict lacks."""

    owner: str
    keys: list[object]


def _entries(target: object, saved: object, name: str) -> Iterator[tuple[object, object, str]]:
    """Pair each object in nested dicts with its saved value and its name."""
    if not isinstance(target, Mapping) or isinstance(saved, _Absent):
        yield target, saved, name
        return
    saved = _mapping(saved, name) if target else {}
    absent = _Absent(name, [key for key in target if key not in saved])
    for key, each in target.items():
        yield from _entries(each, saved.get(key, absent), entry_name(name, key))


def _has_own_loading(optimizer: torch.optim.Optimizer) -> bool:
    hooks = (
        torch_internals.optimizer_hooks(optimizer, f"load_state_dict_{at}")
        for at in ("pre", "post")
    )
    usual = torch.optim.Optimizer.load_state_dict, Optimizer.load_state_dict
    return type(optimizer).load_state_dict not in usual or any(hooks)


def _load_optimizer(
    optimizer: torch.optim.Optimizer,
    saved: dict[str, Any],
    slots: dict[int, dict[object, Any]],
    params: dict[int, torch.Tensor],
) -> None:
    """Call `load_state_dict`, but keep the live containers, and the slots as they were saved.

    PyTorch's casts every tensor to its parameter's dtype, and garbles strings and arrays.
    """
    containers = optimizer.param_groups, optimizer.state
    groups, passed = list(optimizer.param_groups), slots
    if not (is_own := _has_own_loading(optimizer)):
        passed = {
            index: {
                k: v for k, v in each.items() if torch.is_tensor(v) or not isinstance(v, Iterable)
            }
            for index, each in slots.items()
            if not isinstance(optimizer, Optimizer)  # Ours would read deferred slots.
            if optimizer not in OFFLOADING  # PyTorch's would move them to the GPU.
        }
    optimizer.load_state_dict({**saved, "state": {**saved["state"], **passed}})
    for index, each in {} if is_own else slots.items():
        state = optimizer.state[params[index]]
        for slot, value in each.items():
            if slot not in state:
                state[slot] = value
            elif slot != "step" and torch.is_tensor(value) and value.dtype != state[slot].dtype:
                state[slot] = value if layout_of(value) else value.to(state[slot].device)
    for index, (group, loaded) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
        if group is not loaded:
            group.clear()
            group.update(loaded)
            optimizer.param_groups[index] = group
    if not is_own and optimizer.state is not containers[1]:  # A wrapped optimizer may share them.
        containers[1].clear()
        containers[1].update(optimizer.state)
        optimizer.param_groups, optimizer.state = containers


def resume_scheduler(scheduler: object, saved: object) -> None:
    """Load a scheduler now, and again once its optimizer has all the saved groups.

    Adding a group may change the scheduler.
    """
    load = functools.partial(load_scheduler, scheduler, saved)
    later = PendingGroups.of(scheduler.optimizer) if hasattr(scheduler, "optimizer") else None
    if later is None or not later.waiting:
        return load()
    later.when_complete[id(scheduler)] = load
    with contextlib.suppress(LookupError, ValueError):  # It may need all its groups.
        load()


def optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return `state_dict()` with containers of its own, and options that are plain data."""
    state = dict(optimizer.state_dict())
    if "param_groups" in state:
        state["param_groups"] = plain(state["param_groups"])
    return {key: _copy_containers(value) for key, value in state.items()}


def _copy_containers(value: object) -> object:
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_copy_containers, value))
    return value


def load_targets(module: torch.nn.Module) -> dict[str, Any]:
    """Return a module's state dict, with its own tensors for a load to fill."""
    with this_thread.using(state_dict_use="targets"):
        return module.state_dict(keep_vars=True)


def state_of(targets: object) -> object:
    """Return what `LoadPlan.add` loads back into the targets."""
    with this_thread.using(state_dict_use="checkpoint"):
        return _state_of(targets, {id(param): name for name, param in _named_parameters(targets)})


def _state_of(target: Any, names: Mapping[int, str]) -> object:
    if isinstance(target, Mapping):
        return {key: _state_of(each, names) for key, each in target.items()}
    if random_state.is_generator(target):
        return random_state.state_of(target)
    if isinstance(target, torch.optim.Optimizer):
        groups = [
            [[names.get(id(p)), p.requires_grad] for p in g["params"]] for g in target.param_groups
        ]
        return optimizer_state(target) | ({_GROUPS: groups} if len(groups) > 1 else {})
    if isinstance(target, torch.optim.lr_scheduler.LRScheduler):
        return scheduler_state(target)
    return target if isinstance(target, torch.Tensor) else target.state_dict()


def _named_parameters(target: object, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(target, torch.Tensor):
        yield name, target
    elif isinstance(target, torch.nn.Module):
        yield from target.named_parameters(name)
    elif (members := _members(target)) is not None:
        for key, each in members.items():
            yield from _named_parameters(each, entry_name(name, key))


def tensors_in(target: object) -> Iterator[torch.Tensor]:
    """Yield the variables of whatever a load can fill, and refuse anything else."""
    if isinstance(target, torch.Tensor):
        yield target
    elif isinstance(target, torch.nn.Module):
        yield from (*target.parameters(), *target.buffers())
    elif isinstance(target, torch.optim.Optimizer):
        yield from (param for group in target.param_groups for param in group["params"])
    elif (members := _members(target)) is not None:
        for each in members.values():
            yield from tensors_in(each)
    elif not hasattr(target, "load_state_dict") and not random_state.is_generator(target):
        raise ArgumentError(
            f"cannot load into a {type(target).__name__}: it must be a tensor, a random "
            "generator, an object with load_state_dict, or a dict of those. Give a graph or an "
            "optimizer itself, not its state_dict()"
        )


def _members(target: object) -> Mapping[Any, object] | None:
    """Return the entries of a dict, or the modules of a graph."""
    if isinstance(target, Mapping):
        return target
    return target._origins() if hasattr(target, "_origins") else None


def with_tensors(value: object, change: Callable[[torch.Tensor], object]) -> Any:
    """Apply `change` to each tensor in a value. Dicts and lists change in place."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, (dict, list)):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = with_tensors(value[key], change)
    return tuple(with_tensors(item, change) for item in value) if type(value) is tuple else value


def _write(target: torch.Tensor, saved: torch.Tensor) -> None:
    layout = layout_of(target)
    if layout is not None and (layout_of(saved) or layout.partial_axes):
        with torch.no_grad():
            whole = saved if layout_of(saved) else from_whole(_materialized(saved), layout)
            target.copy_(laid_out(whole, layout))
        return
    if (formula := _formula(saved)) is None:
        values = _materialized(_gathered(saved))
        with torch_internals.real_tensors():
            formula = Data(tuple(values.shape), values.dtype, values.detach())
        if not getattr(target, "is_determined", True):  # It would keep reading the caller's tensor.
            formula = Data.copied(values)
    overwrite(target, formula)


def _formula(saved: object) -> Formula | None:
    return saved._own_formula() if isinstance(saved, DeferredTensor) else None


def _materialized(saved: torch.Tensor) -> torch.Tensor:
    """Return a tensor with real values in place of a deferred or undetermined one."""
    if isinstance(saved, DeferredTensor):
        return tag(saved._values())
    return saved if getattr(saved, "is_determined", True) or layout_of(saved) else saved.clone()


def _gathered(saved: torch.Tensor) -> torch.Tensor:
    return saved._whole() if isinstance(saved, GlobalTensor) else saved


def _as_tensor(saved: object, name: str) -> torch.Tensor:
    if isinstance(saved, (np.ndarray, np.generic)):
        return torch.from_numpy(np.array(saved))
    if not isinstance(saved, torch.Tensor):
        raise UnsuitableCheckpointError(f"{name or 'it'} is a {type(saved).__name__}, not a tensor")
    return saved


def _mapping(saved: object, name: str) -> Mapping[Any, object]:
    if not isinstance(saved, Mapping):
        raise UnsuitableCheckpointError(f"{name or 'it'} is a {type(saved).__name__}, not a dict")
    return saved


def _refuse_outer_dict(saved: Mapping[object, object], missing: list[str], name: str) -> None:
    """Give a hint if a module's keys are one level further down, as in a graph's state."""
    for key, inner in saved.items() if missing else ():
        if isinstance(inner, Mapping) and missing[0] in inner:
            raise UnsuitableCheckpointError(
                f"{name or 'it'} lacks {missing[0]!r}, which is under {key!r}: in `into`, put "
                f"{{{key!r}: module}} in the module's place"
            )


def _require_keys(name: str, missing: Sequence[object], unexpected: Sequence[object]) -> None:
    faults = [
        f"{verb} {listed([repr(key) for key in keys])}"
        for verb, keys in (("lacks", missing), ("has the unexpected", unexpected))
        if keys
    ]
    if faults:
        raise UnsuitableCheckpointError(f"{name or 'it'} {', and '.join(faults)}")
