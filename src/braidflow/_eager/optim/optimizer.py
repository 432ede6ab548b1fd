"""The base class of optimizers, with its parameter groups and its saved state."""

from __future__ import annotations

import copy
import difflib
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    OptimizerError,
    UnsuitableCheckpointError,
)
from braidflow._eager.optim.slots import laid_out_like
from braidflow._tensor.clipping import beside, clip_coefficient
from braidflow._tensor.local import tag

# OneFlow saves these beside the options, though they follow from the step count.
_DERIVED_OPTIONS = ("bias_correction1", "bias_correction2")
CLIP_OPTIONS = ("clip_grad_max_norm", "clip_grad_norm_type")
"""All that `clip_settings` reads."""

Parameters = Iterable[Tensor] | Iterable[dict[str, Any]]
"""What an optimizer is given: tensors, or groups of them with their options."""


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` with OneFlow's interface. Subclass it and write `step`.

    `parameters` holds parameters or group dicts, and `options` the defaults for every group.
    """

    param_groups: list[ParamGroup]  # type: ignore[assignment]
    _needs_parameters: ClassVar[bool] = True
    """OneFlow's layer clears this, since its programs may give the parameters of any module."""

    def __init__(self, parameters: Parameters, options: dict[str, Any]) -> None:
        self._steps_done = 0
        if not self._needs_parameters and not isinstance(parameters, Tensor):
            parameters = [*parameters] or [{"params": []}]
        super().__init__(parameters, options)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_steps_done": self._steps_done}

    @property
    def _state(self) -> MutableMapping[Any, Any]:
        """Where subclasses written for OneFlow keep their slots and step count."""
        return _StateWithStep(self)

    @property
    def _default_options(self) -> dict[str, Any]:
        return self.defaults

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a dict of `"params"` and the options in which they differ from the defaults."""
        group = parse_group(param_group, self.defaults)
        taken = {id(param) for param in self._all_parameters()}
        if any(id(param) in taken for param in group.parameters):
            raise ArgumentError("a parameter is in more than one group of this optimizer")
        self._check_group(group)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Fill the gradients with zeros, or with `set_to_none` drop them."""
        with torch_internals.no_subclass_functions():
            for param in self._all_parameters():
                grad = param.grad
                if grad is None:
                    continue
                if set_to_none:
                    param.grad = None
                    continue
                if grad.requires_grad:  # left by backward(create_graph=True)
                    param.grad = grad = grad.detach()
                grad.zero_()

    def clip_grad(self, error_if_nonfinite: bool = False) -> None:
        """Clip each group that has `clip_grad_max_norm`, by the norm of its own gradients."""
        if not any(map(clip_settings, self.param_groups)):
            warnings.warn(
                "clip_grad() did nothing: no parameter group has 'clip_grad_max_norm'",
                stacklevel=2,
            )
        with torch.no_grad(), torch_internals.no_subclass_functions():
            for group in self.param_groups:
                settings = clip_settings(group)
                grads = [param.grad for param in group.parameters if param.grad is not None]
                if settings is None or not grads:
                    continue
                dense = [grad.to_dense() if grad.is_sparse else grad for grad in grads]
                norm, coefficient = clip_coefficient(dense, *settings)
                if error_if_nonfinite and not torch.isfinite(norm):
                    raise OptimizerError(
                        "the gradients cannot be clipped: their norm is not finite"
                    )
                for grad in grads:
                    grad.mul_(beside(coefficient, grad))

    def state_dict(self) -> dict[str, Any]:
        """The step count, slots and options in OneFlow's format. Slots are shared, not copied."""
        for hook in torch_internals.optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        indices = {id(param): index for index, param in enumerate(self._all_parameters())}
        state: dict[object, object] = {"step": self._steps_done}
        state.update((index, {}) for index in indices.values())
        for key, value in self.state.items():
            if isinstance(key, Tensor):
                state[indices[id(key)]] = {name: _exported(slot) for name, slot in value.items()}
            else:
                state[key] = value
        groups = [
            {
                "_options": with_builtin_containers(group.options),
                "_enable_clip_grad": clip_settings(group) is not None,
                "params": [indices[id(param)] for param in group.parameters],
            }
            for group in self.param_groups
        ]
        saved = {"state": state, "param_groups": groups}
        for hook in torch_internals.optimizer_hooks(self, "state_dict_post"):
            saved = hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a copy of what `state_dict()` returned. A refused load changes nothing."""
        saved = dict(state_dict)
        for hook in torch_internals.optimizer_hooks(self, "load_state_dict_pre"):
            saved = hook(self, saved) or saved
        params = self._parameters_by_saved_index(saved)
        state: dict[Any, Any] = {}
        for key, value in saved["state"].items():
            if key in params:
                state[params[key]] = self._load_slots(value, params[key])
            else:
                state[key] = copy.deepcopy(value)
        self._steps_done = int(state.pop("step", 0))
        self.state.clear()
        self.state.update(state)
        # Groups change in place, because graphs hold on to them.
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            options = {**self.defaults, **copy.deepcopy(saved_group["_options"])}
            group.options.clear()
            group.update(item for item in options.items() if item[0] not in _DERIVED_OPTIONS)
        for hook in torch_internals.optimizer_hooks(self, "load_state_dict_post"):
            hook(self)

    def _check_group(self, group: ParamGroup) -> None:
        """Refuse bad options. The base class knows the meaning of the clipping ones only."""
        settings = clip_settings(group)
        if settings is not None and not settings[0] >= 0:
            raise ArgumentError(f"clip_grad_max_norm must be at least 0, not {settings[0]}")

    def _all_parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _parameters_by_saved_index(self, saved: dict[str, Any]) -> dict[int, Tensor]:
        groups = saved.get("param_groups")
        if "state" not in saved or groups is None or any("_options" not in g for g in groups):
            raise ArgumentError(
                "this is not the state_dict() of a flow optimizer; "
                "load a torch.optim optimizer's state into a torch.optim optimizer"
            )
        theirs = [len(group["params"]) for group in groups]
        ours = [len(group.parameters) for group in self.param_groups]
        if theirs != ours:
            raise ArgumentError(
                f"the saved groups hold {theirs} parameters, but this optimizer's hold {ours}"
            )
        indices = [index for group in groups for index in group["params"]]
        return dict(zip(indices, self._all_parameters(), strict=True))

    def _load_slots(self, slots: dict[str, Any], param: Tensor) -> dict[str, object]:
        loaded: dict[str, object] = {}
        for name, slot in slots.items():
            if not isinstance(slot, Tensor):
                loaded[name] = copy.deepcopy(slot)
                continue
            slot = slot.detach().clone()
            mirrors_param = slot.shape == param.shape and slot.is_floating_point()
            loaded[name] = _exported(laid_out_like(slot, param) if mirrors_param else slot)
        return loaded


def with_builtin_containers(value: object) -> Any:
    """Turn a configuration library's lists and mappings into Python's, which `load` accepts.

    Subclasses of `dict` and `tuple` stay, since programs read their attributes.
    """
    if type(value) is dict or (isinstance(value, Mapping) and not isinstance(value, dict)):
        return {key: with_builtin_containers(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map(with_builtin_containers, value))
    if isinstance(value, Sequence) and not isinstance(value, (str, bytes, tuple, deque)):
        return list(map(with_builtin_containers, value))
    return value


def _exported(value: object) -> object:
    """Give a plain tensor OneFlow's methods, on the same memory."""
    return tag(value.detach()) if type(value) is Tensor else value


class _StateWithStep(MutableMapping[Any, Any]):
    """`optimizer.state`, plus the key "step".

    The count stays out of `state` itself, where PyTorch's tools expect every value to be a dict.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __getitem__(self, key: Any) -> Any:
        return self._optimizer._steps_done if _is_step(key) else self._optimizer.state[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if _is_step(key):
            self._optimizer._steps_done = value
        else:
            self._optimizer.state[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._optimizer.state[key]

    def __contains__(self, key: object) -> bool:
        return _is_step(key) or key in self._optimizer.state

    def __iter__(self) -> Iterator[object]:
        return iter(["step", *self._optimizer.state])

    def __len__(self) -> int:
        return 1 + len(self._optimizer.state)


def _is_step(key: object) -> bool:
    return isinstance(key, str) and key == "step"


class ParamGroup(dict[str, Any]):
    """Some parameters, under the key `"params"`, and the options that apply to them."""

    @property
    def parameters(self) -> list[Tensor]:
        return self["params"]

    @property
    def options(self) -> MutableMapping[str, Any]:
        """Every entry but the parameters. Writing to it changes the group."""
        return _Options(self)


class _Options(MutableMapping[str, Any]):
    def __init__(self, group: ParamGroup) -> None:
        self._group = group

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            raise KeyError(key)
        return self._group[key]

    def __setitem__(self, key: str, value: object) -> None:
        self._group[key] = value

    def __delitem__(self, key: str) -> None:
        del self._group[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._group if key != "params")

    def __len__(self) -> int:
        return len(self._group) - 1

    def __repr__(self) -> str:
        return repr(dict(self))


def clip_settings(group: Mapping[str, Any]) -> tuple[float, float] | None:
    """The group's `(max_norm, norm_type)`, if it is clipped."""
    if (largest := group.get("clip_grad_max_norm")) is None:
        return None
    order = group.get("clip_grad_norm_type")
    return _number(largest), 2.0 if order is None else _number(order)


def _number(option: Any) -> float:
    """A tuple of one counts too: OneFlow makes an optimizer with it, and programs have such."""
    return float(option[0] if isinstance(option, tuple) and len(option) == 1 else option)


def refuse_misspelt_options(group: Mapping[str, object], defaults: Mapping[str, object]) -> None:
    """Refuse a key that is nearly an option's name. Other unknown keys are the program's own."""
    known = [*defaults, "params", *CLIP_OPTIONS]
    for key in (key for key in group if isinstance(key, str) and key not in known):
        alike = [name for name in known if abs(len(name) - len(key)) < 2 and name not in key]
        if near := difflib.get_close_matches(key, alike, 1, 0.84):
            raise ArgumentError(f"a parameter group has no option {key!r}: write {near[0]!r}")
    if "clip_grad_norm_type" in group and "clip_grad_max_norm" not in group:
        raise ArgumentError("clip_grad_norm_type clips nothing without clip_grad_max_norm")


def parse_group(given: Mapping[str, Any], defaults: Mapping[str, object]) -> ParamGroup:
    """Make a group from the user's dict, which is left as it is."""
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"a parameter group must be a dict, not {type(given).__name__}")
    if "params" not in given:
        raise ArgumentError(f"a parameter group needs the key 'params'; it has {list(given)}")
    refuse_misspelt_options(given, defaults)
    entries = given["params"]
    if isinstance(entries, set | frozenset):
        raise ArgumentTypeError(
            "pass parameters in a list: a set's order differs between runs and ranks"
        )
    entries = [entries] if isinstance(_unwrap(entries), Tensor) else list(entries)
    # A tied weight may be listed twice, and must still be updated once.
    params = {id(param): param for param in map(_parameter, entries)}
    return ParamGroup({**defaults, **given, "params": list(params.values())})


def _unwrap(entry: object) -> object:
    """Return the tensor behind a graph's block, or else the entry itself."""
    return entry if isinstance(entry, Tensor) else getattr(entry, "origin", entry)


def _parameter(entry: object) -> Tensor:
    if isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[0], str):
        entry = entry[1]  # from named_parameters()
    param = _unwrap(entry)
    if not isinstance(param, Tensor):
        raise ArgumentTypeError(f"an optimizer updates tensors, not {type(param).__name__}")
    if not param.is_leaf:
        raise ArgumentError("an optimizer updates leaf tensors, not the results of other ops")
    return param


class PendingGroups:
    """Parameter groups that a checkpoint has, and that the resumed program has not added yet.

    It replaces one optimizer's `add_param_group`, so that a group gets its saved state when it is
    added. A program that added the group at a step that is now past never adds it again, so a
    graph's next step adds what is still missing.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, first: int, frozen: Iterable[torch.Tensor]
    ) -> None:
        """Take the loaded groups from `first` on out of the optimizer."""
        earlier = self.of(optimizer)
        self._optimizer, self._frozen = optimizer, set(map(id, frozen))
        self._groups = optimizer.param_groups[first:]
        del optimizer.param_groups[first:]
        self.waiting = list(self._groups)
        params = [param for group in self._groups for param in group["params"]]
        self._slots = {p: optimizer.state.pop(p) for p in params if p in optimizer.state}
        self._first = first
        self._options = self._current_options()
        self.when_complete: dict[int, Callable[[], None]] = earlier.when_complete if earlier else {}
        """The loads that must wait until all groups exist, by the id of what each loads into."""
        vars(optimizer)["add_param_group"] = self

    @staticmethod
    def of(optimizer: torch.optim.Optimizer) -> PendingGroups | None:
        found = vars(optimizer).get("add_param_group")
        return found if isinstance(found, PendingGroups) else None

    def __call__(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        given = given if isinstance(given, (torch.Tensor, set)) else list(given)
        params = set(map(id, parse_group({"params": given}, {}).parameters))
        for group in self._groups:
            if params == set(map(id, group["params"])):
                self._groups = [other for other in self._groups if other is not group]
                while any(other is group for other in self.waiting):
                    self._add_next()
                return
        if self.waiting:
            raise UnsuitableCheckpointError(
                f"the loaded state has {len(self.waiting)} more parameter groups, and this one "
                "is none of them: add those first"
            )
        type(self._optimizer).add_param_group(self._optimizer, {**param_group, "params": given})

    def complete(self, is_stepping: bool) -> None:
        """Add the groups that the program has not."""
        if is_stepping and self.waiting and self._current_options() != self._options:
            raise UnsuitableCheckpointError(
                "the program has changed the optimizer's options since loading, while the "
                f"saved parameter group {len(self._optimizer.param_groups)} did not exist: "
                "call add_param_group for it first"
            )
        while self.waiting:
            self._add_next()
        while self.when_complete:
            self.when_complete.popitem()[1]()

    def discard(self) -> None:
        del vars(self._optimizer)["add_param_group"]

    def _add_next(self) -> None:
        self._optimizer.param_groups.append(group := self.waiting.pop(0))
        for param in group["params"]:
            param.requires_grad_(id(param) not in self._frozen)
            if param in self._slots:
                self._optimizer.state[param] = self._slots.pop(param)

    def _current_options(self) -> list[str]:
        return [repr({**g, "params": None}) for g in self._optimizer.param_groups[: self._first]]
