"""The layout that creation functions use when they are given none."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from braidflow._base.errors import MissingLayoutError
from braidflow._tensor.layout.kinds import Sbp
from braidflow._tensor.layout.layout import checked_layout
from braidflow._tensor.layout.placement import Placement


class GlobalMode(NamedTuple):
    """The settings of a `global_mode`."""

    is_enabled: bool = False
    placement: Placement | None = None
    sbp: tuple[Sbp, ...] = ()


class _Current(threading.local):
    mode = GlobalMode()


_current = _Current()


def current_global_mode() -> GlobalMode:
    """Return the innermost `global_mode`'s settings."""
    return _current.mode


def global_mode(enabled: bool, placement: Any = None, sbp: Any = None) -> Any:
    """Within this context or decorator, creation functions make tensors of the given layout.

    In eager code, a local constant that is the same on every rank also counts as broadcast.
    """
    if not enabled:
        return _entered(GlobalMode())
    if placement is None or sbp is None:
        raise MissingLayoutError("global_mode(True) needs both a placement and an sbp")
    return _entered(GlobalMode(True, placement, checked_layout(placement, sbp).sbp))


@contextlib.contextmanager
def _entered(mode: GlobalMode) -> Iterator[None]:
    outer, _current.mode = _current.mode, mode
    try:
        yield
    finally:
        _current.mode = outer


def with_mode_layout(options: dict[str, Any]) -> dict[str, Any]:
    """Return a creation function's keywords, with the mode's layout unless they have their own."""
    _, placement, sbp = _current.mode
    if placement is None or any(options.get(n) is not None for n in ("placement", "sbp", "out")):
        return options
    if (device := options.get("device")) is not None:
        if (kind := torch.device(device).type) == "meta":
            return options
        placement = Placement(kind, placement.ranks)
    return {**options, "device": None, "placement": placement, "sbp": sbp}
