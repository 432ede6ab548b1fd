"""The state of schedulers and parameter groups as plain data, which loads without running code.

A scheduler's `state_dict()` is usually all its attributes, so it may hold functions, an optimizer
or objects of the program's own classes. A resumed program makes those again. Only their data is
saved, and it is loaded into the live objects.
"""

from __future__ import annotations

import copy
import enum
import functools
import inspect
import io
import logging
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import data

from braidflow._base.errors import UnsuitableCheckpointError
from braidflow._checkpoint import random_state
from braidflow._tensor.global_tensor import GlobalTensor

_LEFT_OUT = "<made by the program>"
_OBJECT, _GENERATOR, _MEMBER = "<state of an object>", "<state of a generator>", "<enum value>"
_NO_STATE = (
    type, functools.partial, io.IOBase, logging.Logger, torch.optim.Optimizer, torch.nn.Module,
    torch.nn.Parameter, data.DataLoader, data.Dataset,
)  # fmt: skip
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", "braidflow"}


def scheduler_state(scheduler: object) -> object:
    """Return a copy of the state, which later steps do not change."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", [])
    return _plain(_live_state(scheduler), {id(each): each for each in (scheduler, groups, *groups)})


def load_scheduler(scheduler: object, saved: object) -> None:
    state = from_plain(saved, _live_state(scheduler))
    getattr(scheduler, "load_state_dict", vars(scheduler).update)(state)


def plain(value: object) -> Any:
    """Return a copy of the data in a value, with a marker in place of functions and handles."""
    return _plain(value, {})


def _plain(value: object, saved_elsewhere: dict[int, object]) -> object:
    if id(value) in saved_elsewhere or inspect.isroutine(value) or isinstance(value, _NO_STATE):
        return _LEFT_OUT
    if isinstance(value, enum.Enum):
        return {_MEMBER: _plain(value.value, saved_elsewhere)}
    if random_state.is_generator(value):
        return {_GENERATOR: random_state.state_of(value)}
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if type(value) is dict or (isinstance(value, Mapping) and not isinstance(value, dict)):
        return {key: _plain(item, saved_elsewhere) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(_plain(item, saved_elsewhere) for item in value)
    if isinstance(value, Sequence) and not isinstance(value, (str, bytes, tuple, deque)):
        return [_plain(item, saved_elsewhere) for item in value]
    if _has_attributes_to_save(value):
        saved_elsewhere[id(value)] = value
        return {_OBJECT: _plain(_live_state(value), saved_elsewhere)}
    try:
        return _LEFT_OUT if callable(value) else copy.deepcopy(value)
    except TypeError:  # A handle, such as a lock or a writer of logs.
        return _LEFT_OUT


def _has_attributes_to_save(value: object) -> bool:
    if hasattr(value, "_plan_load") or not hasattr(value, "__dict__"):  # The first is a graph.
        return False
    is_user_class = type(value).__module__.partition(".")[0] not in _LIBRARIES
    return hasattr(value, "load_state_dict") or (
        is_user_class and not isinstance(value, (dict, int, float, str, tuple))
    )


def from_plain(saved: object, live: object) -> Any:
    """Undo `plain`, taking what it left out from the live value."""
    if type(saved) is str and saved == _LEFT_OUT:
        return live
    if isinstance(saved, GlobalTensor) and not isinstance(live, GlobalTensor):
        saved = saved._whole()
    if isinstance(saved, torch.Tensor) and isinstance(live, torch.Tensor):
        saved = saved.to(live.device, copy=True)
        return saved.as_subclass(torch.Tensor) if type(live) is torch.Tensor else saved
    if type(saved) is dict and saved.keys() & {_OBJECT, _GENERATOR, _MEMBER}:
        return _loaded_into(live, saved)
    if type(saved) is dict:
        known = live if isinstance(live, Mapping) else {}
        return {key: from_plain(item, known.get(key)) for key, item in saved.items()}
    if type(saved) is list or type(saved) is tuple:
        known = dict(enumerate(live)) if isinstance(live, Sequence) else {}
        return type(saved)(from_plain(item, known.get(at)) for at, item in enumerate(saved))
    return copy.deepcopy(saved)


def _loaded_into(live: Any, saved: Mapping[str, object]) -> object:
    if live is None:
        raise UnsuitableCheckpointError(
            "a scheduler or a parameter group held an object that this one lacks: make it before "
            "loading, or give the scheduler a state_dict() of plain values"
        )
    if _MEMBER in saved:
        return type(live)(saved[_MEMBER])
    if _GENERATOR in saved:
        random_state.set_state(live, saved[_GENERATOR])
    else:
        load_scheduler(live, saved[_OBJECT])
    return live


def _live_state(owner: object) -> object:
    return owner.state_dict() if hasattr(owner, "state_dict") else vars(owner)
