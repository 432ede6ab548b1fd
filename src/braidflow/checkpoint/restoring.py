"""Load saved state into live objects in two phases, so that a refusal changes nothing."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from braidflow import _torch
from braidflow.checkpoint.formats import with_tensors
from braidflow.checkpoint.pieced import Pieced
from braidflow.checkpoint.shares import Divider
from braidflow.errors import ArgumentError, UnsuitableCheckpointError
from braidflow.optim.slots import laid_out_like
from braidflow.sbp.layout import Layout, broadcast_on
from braidflow.tensor.conversion.moving import laid_out
from braidflow.tensor.deferred.deferred_global import deferred_global
from braidflow.tensor.deferred.deferred_tensor import DeferredTensor
from braidflow.tensor.deferred.formulas import Cast, Data, Formula, everything
from braidflow.tensor.deferred.overwriting import overwrite
from braidflow.tensor.global_tensor import GlobalTensor, from_whole
from braidflow.tensor.local import tag
from braidflow.tensor.wrapper import layout_of

# PyTorch's optimizers keep these as local numbers, whatever the parameter is.
_COUNTERS = ("step", "mu_product", "eta", "mu")
# Other slots may have any shape, as Adafactor's do.
_MIRRORS = (
    "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buf", "momentum_buffer", "square_avg",
    "grad_avg", "sum", "square_avgs", "acc_deltas",
)  # fmt: skip


class Plan:
    """Collects and checks what a load has to do. Only `apply` changes anything."""

    def __init__(self, strict: bool = True) -> None:
        self.strict = strict
        self._calls: list[Callable[[], Any]] = []
        self._writes: dict[int, tuple[Any, Any]] = {}
        self._reads: list[tuple[Any, Layout | None]] = []

    def add(self, target: Any, saved: Any, name: str = "") -> None:
        if isinstance(target, torch.Tensor):
            self.tensor(target, saved, name)
        elif isinstance(target, torch.nn.Module):
            self.module(target, saved, name)
        elif isinstance(target, torch.optim.Optimizer):
            self._optimizer(target, _mapping(saved, name), name)
        elif isinstance(target, np.random.Generator):
            copy.deepcopy(target.bit_generator).state = saved
            self.call(lambda: setattr(target.bit_generator, "state", saved))
        elif hasattr(target, "_plan_load"):
            target._plan_load(self, _mapping(saved, name))
        elif isinstance(target, Mapping):
            _require_keys(name, [key for key in target if key not in _mapping(saved, name)], [])
            for key, each in target.items():
                self.add(each, saved[key], f"{name}/{key}" if name else str(key))
        else:
            values = with_tensors(saved, _determined)
            self.call(lambda: target.load_state_dict(values))

    def call(self, action: Callable[[], Any]) -> None:
        self._calls.append(action)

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
        if _torch.has_own_loading(module) or any(map(torch.nn.parameter.is_lazy, targets.values())):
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

    def slot(self, saved: Any, param: Any, slot: str, name: str) -> Callable[[], Any]:
        """Return the function that makes an optimizer's slot. It may be deferred."""
        if not isinstance(saved, torch.Tensor):
            return lambda: copy.deepcopy(saved)
        if slot in _MIRRORS and saved.shape != param.shape:
            raise UnsuitableCheckpointError(
                f"{name} has shape {tuple(saved.shape)}, but its parameter has "
                f"{tuple(param.shape)}; was the state saved for another model?"
            )
        layout = None if slot in _COUNTERS else layout_of(param)
        self._reads.append((saved, layout if saved.shape == param.shape else None))

        def make() -> Any:
            if slot in _COUNTERS:
                return _local(saved).detach().clone()
            if layout is not None and (formula := _formula(saved)) is not None:
                dtype = param.dtype if saved.shape == param.shape else saved.dtype
                return deferred_global(Cast(formula.shape, dtype, formula), _home(saved, param))
            return following(saved.detach().clone(), param, slot)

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
        for action in self._calls:  # First, since a program's own loader may still refuse.
            action()
        for target, saved in self._writes.values():
            _write(target, saved)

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

    def _optimizer(self, optimizer: Any, saved: Mapping[str, Any], name: str) -> None:
        _require_keys(name, [key for key in ("state", "param_groups") if key not in saved], [])
        theirs, ours = (
            [group["params"] for group in groups]
            for groups in (saved["param_groups"], optimizer.param_groups)
        )
        if (counts := list(map(len, theirs))) != (expected := list(map(len, ours))):
            raise UnsuitableCheckpointError(
                f"{name} has groups of {counts} parameters, but the optimizer's have {expected}"
            )
        makers = {
            index: {
                slot: self.slot(value, param, slot, f"{name}/state/{index}/{slot}")
                for slot, value in saved["state"][index].items()
            }
            for indices, params in zip(theirs, ours, strict=True)
            for index, param in zip(indices, params, strict=True)
            if index in saved["state"]
        }

        def load() -> None:
            made = {i: {slot: make() for slot, make in each.items()} for i, each in makers.items()}
            optimizer.load_state_dict({**saved, "state": {**saved["state"], **made}})

        self.call(load)


def state_of(target: Any) -> Any:
    """Return what `Plan.add` loads back into the target."""
    if isinstance(target, Mapping):
        return {key: state_of(each) for key, each in target.items()}
    if isinstance(target, np.random.Generator):
        return target.bit_generator.state
    return target if isinstance(target, torch.Tensor) else target.state_dict()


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
    elif not hasattr(target, "load_state_dict") and not isinstance(target, np.random.Generator):
        raise ArgumentError(
            f"cannot load into a {type(target).__name__}: it must be a tensor, a NumPy generator, "
            "an object with load_state_dict, or a dict of those"
        )


def following(value: Any, param: Any, slot: str) -> Any:
    """Return a slot in the layout that suits its parameter now."""
    if slot in _COUNTERS or not isinstance(value, torch.Tensor):
        return value
    if value.shape == param.shape:
        return laid_out_like(value, param)
    if layout_of(param) is None:
        return _local(value).to(param.device)
    return laid_out(tag(value), _home(value, param))


def _home(slot: torch.Tensor, param: Any) -> Layout:
    return param._layout if slot.shape == param.shape else broadcast_on(param.placement)


def _write(target: Any, saved: Any) -> None:
    layout = layout_of(target)
    if layout is not None and (layout_of(saved) or layout.partial_axes):
        with torch.no_grad():
            whole = saved if layout_of(saved) else from_whole(_determined(saved), layout)
            target.copy_(laid_out(whole, layout))
        return
    if (formula := _formula(saved)) is None:
        values = _determined(_local(saved))
        with _torch.real_tensors():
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
