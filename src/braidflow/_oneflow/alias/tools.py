"""OneFlow's small helpers that have no counterpart in braidflow's own API."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from braidflow._base.errors import ArgumentError

_open_ranges: list[Any] = []


def script(obj: Any, *_: Any, **__: Any) -> Any:
    """Return `obj`, as OneFlow does: only `nn.Graph` compiles."""
    return obj


def ignore(drop: Any = False, **_: Any) -> Callable[..., Any]:
    return drop if callable(drop) else script


def string_to_bool(env_var: str) -> bool:
    return env_var.lower() in ("1", "true", "yes", "on", "y")


def parse_boolean_from_env(env_var: str, defalut_value: bool) -> bool:  # OneFlow's spelling.
    text = os.environ.get(env_var)
    return defalut_value if text is None else string_to_bool(text)


def synchronize() -> None:
    """Wait for this rank's ops. Those on a CPU have finished when their calls return."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def profile(
    activities: Iterable[Any] | None = None,
    record_shapes: bool = False,
    record_bandwidth_for_cuda: bool = False,
) -> torch.profiler.profile:
    if record_bandwidth_for_cuda:
        raise ArgumentError("PyTorch's profiler records no bandwidth; leave the argument out")
    return torch.profiler.profile(activities=activities, record_shapes=record_shapes)


def range_push(name: str) -> None:
    _open_ranges.append(torch.profiler.record_function(name).__enter__())
    if torch.cuda.is_available():
        torch.cuda.nvtx.range_push(name)


def range_pop() -> None:
    if not _open_ranges:
        raise ArgumentError("range_pop has no range_push before it")
    _open_ranges.pop().__exit__(None, None, None)
    if torch.cuda.is_available():
        torch.cuda.nvtx.range_pop()
