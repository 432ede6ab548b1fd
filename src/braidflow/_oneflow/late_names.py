"""The public names of `legacy/`, which is imported only when a program first asks for one."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from braidflow._base.missing_names import explain_absences
from braidflow._oneflow.scopes.runtime_mode import GLOBAL_MODE, current_mode

_SUBMODULES = "config distribute layers math optimizer regularizers train typing"
_NN = (
    "avg_pool2d bias_add conv2d dropout max_pool2d relu sigmoid_cross_entropy_with_logits softmax "
    "softmax_cross_entropy_with_logits sparse_softmax_cross_entropy_with_logits"
)
_ALSO_EAGER = "cast concat flatten gather matmul pad reshape slice squeeze transpose"


def _from(module: str, names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names.split()}


_NAMES = {
    "braidflow": {
        **{name: name for name in _SUBMODULES.split()},
        **_from("arrays", "constant expand_dims identity one_hot"),
        **_from("checkpoints", "get_all_variables load_variables"),
        **_from("function", "global_function"),
        **_from("function_config", "FunctionConfig"),
        **_from("state", "clear_default_session sync_default_session"),
        **_from("variables", "get_variable"),
        "function_config": "function_config:FunctionConfig",
    },
    "braidflow.checkpoint": _from("checkpoints", "get save"),
    "braidflow.env": {"init": "config:_init_environment"},
    "braidflow.nn": _from("nn", _NN),
}


TOP_LEVEL = tuple(_NAMES["braidflow"])


def install() -> None:
    for module, places in _NAMES.items():
        _look_up_late(vars(sys.modules[module]), places)
    top = vars(sys.modules["braidflow"])
    top.update({name: _by_mode(name, top[name]) for name in _ALSO_EAGER.split()})


def _load(place: str) -> Any:
    path, _, name = place.partition(":")
    module = importlib.import_module(f"braidflow._oneflow.global_function.{path}")
    explain_absences(module)
    return getattr(module, name) if name else module


def _look_up_late(namespace: dict[str, Any], places: dict[str, str]) -> None:
    otherwise = namespace.get("__getattr__")

    def look_up(name: str) -> Any:
        if name in places:
            namespace[name] = _load(places[name])
            return namespace[name]
        if otherwise is not None:
            return otherwise(name)
        raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")

    namespace["__getattr__"] = look_up


def _by_mode(name: str, eager: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(eager, assigned=("__doc__",))
    def op(*args: Any, **kwargs: Any) -> Any:
        if current_mode() == GLOBAL_MODE:
            return _load(f"arrays:{name}")(*args, **kwargs)
        return eager(*args, **kwargs)

    op.__module__, op.__name__, op.__qualname__ = "braidflow", name, name
    return op
