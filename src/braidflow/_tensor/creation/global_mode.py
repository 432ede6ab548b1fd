"""The layout that creation functions use when they are given none."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from braidflow._base.context import this_thread
from braidflow._base.errors import MissingLayoutError
from braidflow._tensor.layout.layout import Placement, Sbp, checked_layout


class GlobalMode(NamedTuple):
    """The settings of a `global_mode`."""

    is_enabled: bool = False
    placement: Placement | None = None
    sbp: tuple[Sbp, ...] = ()


_OFF = GlobalMode()


def current_global_mode() -> GlobalMode:
    """Return the innermost `global_mode`'s settings."""
    return this_thread.global_mode or _OFF


def global_mode(enabled: bool, placement: Any = None, sbp: Any = None) -> Any:
    """Within this context or decorator, creation functions make tensors of the given layout.

    In eager code, a local constant that is the same on every rank also counts as broadcast.
    """
    if not enabled:
        return this_thread.using(global_mode=_OFF)
    if placement is None or sbp is None:
        raise MissingLayoutError("global_mode(True) needs both a placement and an sbp")
    mode = GlobalMode(True, placement, checked_layout(placement, sbp).sbp)
    return this_thread.using(global_mode=mode)


def with_mode_layout(options: dict[str, Any]) -> dict[str, Any]:
    """Return a creation function's keywords, with the mode's layout unless they have their own."""
    _, placement, sbp = current_global_mode()
    if placement is None or any(options.get(n) is not None for n in ("placement", "sbp", "out")):
        return options
    if (device := options.get("device")) is not None:
        if (kind := torch.device(device).type) == "meta":
            return options
        placement = Placement(kind, placement.ranks)
    return {**options, "device": None, "placement": placement, "sbp": sbp}
