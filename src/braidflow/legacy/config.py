"""`flow.config`: the devices that functions use unless they name their own."""

from __future__ import annotations

import sys
from typing import Any

from braidflow.errors import ArgumentError, SessionError
from braidflow.job.session import default_session
from braidflow.legacy import state

__all__ = ["cpu_device_num", "gpu_device_num", "machine_num"]

_TUNING_GROUPS = ("collective_boxing",)


def machine_num(val: int) -> None:
    """Set the number of machines, before the first call of a global function."""
    _set("machine_num", val, least=1)


def cpu_device_num(val: int) -> None:
    """Set each machine's number of CPU devices. They are used if it has no GPU."""
    _set("cpu_device_num", val, least=1)


def gpu_device_num(val: int) -> None:
    """Set each machine's number of GPUs. With 0, functions run on the CPU devices."""
    _set("gpu_device_num", val, least=0)


def _set(name: str, count: int, least: int) -> None:
    if type(count) is not int or count < least:
        raise ArgumentError(f"{name} is an int from {least}, not {count!r}")
    resource = default_session().resource
    if state.program().has_started and getattr(resource, name) != count:
        raise SessionError(f"set {name} before the first call, or after clear_default_session()")
    setattr(resource, name, count)


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Tunes a part of OneFlow's runtime that braidflow does not have, and changes no result."""


def _init_environment() -> bool:
    """Ranks join at their first collective, so nothing is left to do here."""
    return True


def __getattr__(name: str) -> Any:
    if name in _TUNING_GROUPS:
        return sys.modules[__name__]
    if name.startswith("_"):
        raise AttributeError(f"flow.config has no attribute {name!r}")
    if name.endswith("device_num"):
        raise AttributeError(f"flow.config has cpu_device_num and gpu_device_num, not {name}")
    return _ignore
