"""Load saved state into live objects in two phases, so that a refusal changes nothing."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError, UnsuitableCheckpointError
from braidflow._checkpoint import random_state
from braidflow._checkpoint.formats import with_tensors
from braidflow._checkpoint.pieced import Pieced
from braidflow._checkpoint.plain_state import load_scheduler, merged, plain, scheduler_state
from braidflow._checkpoint.shares import Divider
from braidflow._eager.optim.optimizer import LaterGroups, Optimizer
from braidflow._eager.optim.slots import COUNTERS, following, home_of, is_stock
from braidflow._tensor.conversion.moving import laid_out
from braidflow._tensor.deferred.deferred_global import deferred_global
from braidflow._tensor.deferred.deferred_tensor import DeferredTensor
from braidflow._tensor.deferred.formulas import Cast, Data, Formula, everything
from braidflow._tensor.deferred.overwriting import overwrite
from braidflow._tensor.global_tensor import GlobalTensor, from_whole
from braidflow._tensor.layout.layout import Layout, broadcast_on
from braidflow._tensor.local import tag
from braidflow._tensor.wrapper import layout_of

# Other slots may have any shape, as Adafactor's do.
_MIRRORS = (
    "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buf", "momentum_buffer", "square_avg",
    "grad_avg", "sum", "square_avgs", "acc_deltas",
)  # fmt: skip
_GROUPS = "parameters_by_group"  # In an optimizer's state: their names, and whether they train.


class LoadPlan:
    """Collects and checks what a load has to do. Only `apply` changes anything."""

    def __init__(self, strict: bool = True) -> None:
        self.strict = strict
        self.by_rank: Collection[str] = ()
        """The saved entries in which the ranks differed."""
        self.loaded: set[int] = set()
        """The ids of optimizers and schedulers that a graph loads. Their own entries are copies."""
        self.names: list[str] = []
        """The entries that are read."""
        self.buffers: set[str] = set()
        self.of_first_rank: list[str] = []
        """The entries of which only rank 0's matters."""
        self._calls: list[Callable[[], Any]] = []
        self._last_calls: list[Callable[[], Any]] = []
        self._writes: dict[int, tuple[Any, Any]] = {}
        self._reads: list[tuple[Any, Layout | None]] = []
        self._root = ""
        self._parameters: dict[str, torch.Tensor] = {}

    def add(self, targets: Any, saved: Any) -> None:
        """Graphs go first and optimizers next, so the order of a dict does not matter."""

        def turn(entry: tuple[Any, Any, str]) -> tuple[bool, bool]:
            target = entry[0]
            return not hasattr(target, "_plan_load"), not isinstance(target, torch.optim.Optimizer)

        entries, self._parameters = _entries(targets, saved, ""), dict(_named_parameters(targets))
        for target, value, name in sorted(entries, key=turn):
            if id(target) in self.loaded:
                continue
            if isinstance(value, _Absent):
                _require_keys(value.owner, value.keys, [])
            is_first_ranks = getattr(target, "_follows_first_rank", False)
            (self.of_first_rank if is_first_ranks else self.names).append(name)
            self._root = f"{name}/" if name and hasattr(target, "_plan_load") else ""
            self._add(target, value, name)

    def _add(self, target: Any, saved: Any, name: str) -> None:
        if isinstance(target, torch.Tensor):
            self.tensor(target, saved, name)
        elif isinstance(target, torch.nn.Module):
            self.module(target, saved, name)
        elif isinstance(target, torch.optim.Optimizer):
            self._lone_optimizer(target, dict(_mapping(saved, name)), name)
        elif random_state.is_generator(target):
            random_state.set_state(copy.deepcopy(target), saved)
            self.call(functools.partial(random_state.set_state, target, saved))
        elif hasattr(target, "_plan_load"):
            target._plan_load(self, _mapping(saved, name))
        elif isinstance(target, torch.optim.lr_scheduler.LRScheduler):
            self.call(functools.partial(resume_scheduler, target, self.values(saved)))
        else:
            self.call(functools.partial(target.load_state_dict, self.values(saved)))

    def call(self, action: Callable[[], Any], last: bool = False) -> None:
        (self._last_calls if last else self._calls).append(action)

    def values(self, saved: Any) -> Any:
        """Read the tensors of a value now, whole."""
        return with_tensors(saved, _determined)

    def tensor(self, target: torch.Tensor, saved: Any, name: str) -> None:
        saved = _as_tensor(saved, name)
        if saved.shape != target.shape:
            raise UnsuitableCheckpointError(
                f"{name} has shape {tuple(saved.shape)}, but the model's has {tuple(target.shape)}"
            )
        if target.is_meta:
            raise UnsuitableCheckpointError(f"{name} has no memory: build under deferred()")
        self._writes[id(target)] = target, saved
        self._reads.append((saved, layout_of(target)))

    def module(self, module: torch.nn.Module, saved: Any, name: str) -> None:
        saved, targets = _mapping(saved, name), module.state_dict(keep_vars=True)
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
                self.tensor(targets[key], saved[key], f"{name}/{key}" if name else key)

    def optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        saved: Mapping[str, Any],
        name: str,
        groups: list[list[torch.Tensor]],
        local_slots: Collection[str] = (),
        loads_options: bool = True,
    ) -> None:
        """`groups` has the parameters of the groups that the optimizer is to end up with."""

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
            options = merged(rest["param_groups"], live)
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
        saved: Any,
        param: torch.Tensor,
        slot: Any,
        name: str,
        is_local: bool = False,
    ) -> Callable[[], Any]:
        """Return the function that makes an optimizer's slot. It may be deferred."""
        if type(saved) in (list, tuple, dict):
            items = {
                key: self.slot(optimizer, item, param, key, f"{name}/{key}", is_local)
                for key, item in (saved.items() if type(saved) is dict else enumerate(saved))
            }
            if type(saved) is dict:
                return lambda: {key: make() for key, make in items.items()}
            return lambda: type(saved)(make() for make in items.values())
        if not isinstance(saved, torch.Tensor):
            return lambda: copy.deepcopy(saved)
        is_known = is_stock(optimizer)
        if is_known and slot in _MIRRORS and saved.shape != param.shape:
            raise UnsuitableCheckpointError(
                f"{name} has shape {tuple(saved.shape)}, but its parameter has "
                f"{tuple(param.shape)}; was the state saved for another model?"
            )
        is_counter = slot in COUNTERS and saved.numel() == 1 and (is_known or slot == "step")
        is_local = is_local or is_counter or name in self.by_rank
        layout = None if is_local else layout_of(param)
        mirrors = saved.shape == param.shape and not is_local
        self._reads.append((saved, layout if mirrors else None))

        def make() -> Any:
            # A program's own optimizer may keep float32 slots for a bfloat16 parameter.
            dtype = param.dtype if is_known and saved.is_floating_point() and not is_local else None
            if layout is not None and (formula := _formula(saved)) is not None:
                cast = Cast(formula.shape, dtype or saved.dtype, formula)
                return deferred_global(cast, home_of(saved, param))
            if is_local:
                return _determined(_local(saved)).detach().clone().as_subclass(torch.Tensor)
            return following(_determined(saved).detach().to(dtype or saved.dtype, copy=True), param)

        return make

    def check_files(self) -> None:
        """Check this rank's share of what is about to be read. The shares cover all of it."""
        divider = Divider()
        for saved, layout in self._reads:
            if isinstance(formula := _formula(saved), Pieced):
                shape = formula.shape
                region = everything(shape) if layout is None else divider.own(shape, layout)
                if region is not None:
                    formula.check(region)

    def apply(self) -> None:
        for action in self._calls + self._last_calls:  # A program's own loader may still refuse.
            action()
        for target, saved in self._writes.values():
            _write(target, saved)

    def _lone_optimizer(
        self, optimizer: torch.optim.Optimizer, saved: dict[str, Any], name: str
    ) -> None:
        """No graph's call will add the groups that the run had added, so the load does."""
        groups = [group["params"] for group in optimizer.param_groups]
        present, later = len(groups), saved.pop(_GROUPS, [])[len(groups) :]
        if all(key in self._parameters for group in later for key, _ in group):
            groups += [[self._parameters[key] for key, _ in group] for group in later]
        self.optimizer(optimizer, saved, name, groups)
        if present < len(groups):
            frozen = [self._parameters[key] for g in later for key, trains in g if not trains]
            self.call(lambda: LaterGroups(optimizer, present, frozen).complete(is_stepping=False))

    def _extra_state(self, module: torch.nn.Module, saved: Any) -> None:
        values = with_tensors(saved, _determined)
        self.call(lambda: module.set_extra_state(values))

    def _through_hooks(self, module: Any, saved: Mapping[str, Any], targets: Any) -> None:
        """Only the module's own code knows what fits, so it is undone if that code refuses."""
        layouts = {k: layout_of(t) for k, t in targets.items() if isinstance(t, torch.Tensor)}
        self._reads += [(value, layouts.get(key)) for key, value in saved.items()]

        def load() -> None:
            fitted: Any = copy.copy(saved) if isinstance(saved, dict) else dict(saved)
            for key, value in saved.items():
                if isinstance(value, torch.Tensor) and not layout_of(value) and layouts.get(key):
                    fitted[key] = from_whole(
                        _determined(value), broadcast_on(targets[key].placement)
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


Plan = LoadPlan


class _Absent(NamedTuple):
    """Stands for the entries that a saved dict lacks."""

    owner: str
    keys: list[Any]


def _entries(target: Any, saved: Any, name: str) -> Iterator[tuple[Any, Any, str]]:
    if not isinstance(target, Mapping) or isinstance(saved, _Absent):
        yield target, saved, name
        return
    absent = _Absent(name, [key for key in target if key not in _mapping(saved, name)])
    for key, each in target.items():
        yield from _entries(each, saved.get(key, absent), f"{name}/{key}" if name else str(key))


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
    slots: dict[int, dict[Any, Any]],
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


def resume_scheduler(scheduler: Any, saved: Any) -> None:
    """Load it, and again once its optimizer has all saved groups: adding one may change it."""
    load = functools.partial(load_scheduler, scheduler, saved)
    later = LaterGroups.of(scheduler.optimizer) if hasattr(scheduler, "optimizer") else None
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
    return {key: _sharing_tensors(value) for key, value in state.items()}


def _sharing_tensors(value: Any) -> Any:
    if type(value) is dict:
        return {key: _sharing_tensors(item) for key, item in value.items()}
    return type(value)(map(_sharing_tensors, value)) if type(value) in (list, tuple) else value


def state_of(targets: Any) -> Any:
    """Return what `LoadPlan.add` loads back into the targets."""
    return _state_of(targets, {id(param): name for name, param in _named_parameters(targets)})


def _state_of(target: Any, names: Mapping[int, str]) -> Any:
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


def _named_parameters(target: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(target, torch.Tensor):
        yield name, target
    elif isinstance(target, torch.nn.Module):
        yield from target.named_parameters(name)
    elif isinstance(target, Mapping) or hasattr(target, "_origins"):
        for key, each in (target if isinstance(target, Mapping) else target._origins()).items():
            yield from _named_parameters(each, f"{name}/{key}" if name else str(key))


def tensors_in(target: Any) -> Iterator[torch.Tensor]:
    """Yield the variables of whatever a load can fill, and refuse anything else."""
    if isinstance(target, torch.Tensor):
        yield target
    elif isinstance(target, torch.nn.Module):
        yield from (*target.parameters(), *target.buffers())
    elif isinstance(target, torch.optim.Optimizer):
        yield from (param for group in target.param_groups for param in group["params"])
    elif isinstance(target, Mapping) or hasattr(target, "_plan_load"):
        for each in (target if isinstance(target, Mapping) else target._origins()).values():
            yield from tensors_in(each)
    elif not hasattr(target, "load_state_dict") and not random_state.is_generator(target):
        raise ArgumentError(
            f"cannot load into a {type(target).__name__}: it must be a tensor, a random "
            "generator, an object with load_state_dict, or a dict of those. Give a graph or an "
            "optimizer itself, not its state_dict()"
        )


def _write(target: Any, saved: Any) -> None:
    layout = layout_of(target)
    if layout is not None and (layout_of(saved) or layout.partial_axes):
        with torch.no_grad():
            whole = saved if layout_of(saved) else from_whole(_determined(saved), layout)
            target.copy_(laid_out(whole, layout))
        return
    if (formula := _formula(saved)) is None:
        values = _determined(_local(saved))
        with torch_internals.real_tensors():
            formula = Data(tuple(values.shape), values.dtype, values.detach())
        if not getattr(target, "is_determined", True):  # It would keep reading the caller's tensor.
            formula = Data.copied(values)
    overwrite(target, formula)


def _formula(saved: Any) -> Formula | None:
    return saved._own_formula() if isinstance(saved, DeferredTensor) else None


def _determined(saved: Any) -> Any:
    if isinstance(saved, DeferredTensor):
        return tag(saved._values())
    return saved if getattr(saved, "is_determined", True) or layout_of(saved) else saved.clone()


def _local(saved: Any) -> Any:
    return saved._whole() if isinstance(saved, GlobalTensor) else saved


def _as_tensor(saved: Any, name: str) -> torch.Tensor:
    if isinstance(saved, (np.ndarray, np.generic)):
        return torch.from_numpy(np.array(saved))
    if not isinstance(saved, torch.Tensor):
        raise UnsuitableCheckpointError(f"{name or 'it'} is a {type(saved).__name__}, not a tensor")
    return saved


def _mapping(saved: Any, name: str) -> Mapping[Any, Any]:
    if not isinstance(saved, Mapping):
        raise UnsuitableCheckpointError(f"{name or 'it'} is a {type(saved).__name__}, not a dict")
    return saved


def _refuse_outer_dict(saved: Mapping[Any, Any], missing: list[str], name: str) -> None:
    """A graph's state, for one, holds its module's a level further down."""
    for key, inner in saved.items() if missing else ():
        if isinstance(inner, Mapping) and missing[0] in inner:
            raise UnsuitableCheckpointError(
                f"{name or 'it'} lacks {missing[0]!r}, which is under {key!r}: in `into`, put "
                f"{{{key!r}: module}} in the module's place"
            )


def _require_keys(name: str, missing: list[Any], unexpected: list[Any]) -> None:
    faults = [
        f"{verb} {', '.join(map(repr, keys[:5]))}" + f" and {len(keys) - 5} more" * (len(keys) > 5)
        for verb, keys in (("lacks", missing), ("has the unexpected", unexpected))
        if keys
    ]
    if faults:
        raise UnsuitableCheckpointError(f"{name or 'it'} {', and '.join(faults)}")
