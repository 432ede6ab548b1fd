"""The base class of optimizers: groups, gradients and saved state."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError, OptimizerError
from braidflow._eager.optim.groups import ParamGroup, clip_settings, parse_group
from braidflow._eager.optim.slots import laid_out_like
from braidflow._tensor.clipping import beside, clip_coefficient
from braidflow._tensor.local import tag

__all__ = ["Optimizer"]

# OneFlow saves these beside the options, though they follow from the step count.
_DERIVED_OPTIONS = ("bias_correction1", "bias_correction2")


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` with OneFlow's interface. Subclass it and write `step`.

    `parameters` holds parameters or group dicts, and `options` the defaults for every group.
    """

    param_groups: list[ParamGroup]  # type: ignore[assignment]

    def __init__(self, parameters: Iterable[Any], options: dict[str, Any]) -> None:
        self._steps_done = 0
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
        state: dict[Any, Any] = {"step": self._steps_done}
        state.update((index, {}) for index in indices.values())
        for key, value in self.state.items():
            if isinstance(key, Tensor):
                state[indices[id(key)]] = {name: _exported(slot) for name, slot in value.items()}
            else:
                state[key] = value
        groups = [
            {
                "_options": dict(group.options),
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

    def _load_slots(self, slots: dict[str, Any], param: Tensor) -> dict[str, Any]:
        loaded = {}
        for name, slot in slots.items():
            if not isinstance(slot, Tensor):
                loaded[name] = copy.deepcopy(slot)
                continue
            slot = slot.detach().clone()
            mirrors_param = slot.shape == param.shape and slot.is_floating_point()
            loaded[name] = _exported(laid_out_like(slot, param) if mirrors_param else slot)
        return loaded


def _exported(value: Any) -> Any:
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

    def __contains__(self, key: Any) -> bool:
        return _is_step(key) or key in self._optimizer.state

    def __iter__(self) -> Iterator[Any]:
        return iter(["step", *self._optimizer.state])

    def __len__(self) -> int:
        return 1 + len(self._optimizer.state)


def _is_step(key: Any) -> bool:
    return isinstance(key, str) and key == "step"
