"""Compare an optimizer's options between the ranks that hold its global parameters.

Each rank updates its own copy of a broadcast parameter, so with different options the copies would
drift apart. A graph compares them as part of its step, and a hook does so for an eager `step()`.
"""

from __future__ import annotations

import functools
import operator
import zlib
from collections.abc import Mapping

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.context import this_thread
from braidflow._base.errors import RankError
from braidflow._base.source_lines import located
from braidflow._tensor.comm import groups, health, world
from braidflow._tensor.comm.transport import TransferTag
from braidflow._tensor.wrapper import layout_of, local_piece

_OPTIONS = TransferTag("an optimizer's options")


class Hyperparameters:
    """The values in one parameter group, as texts that are equal on ranks that agree."""

    def __init__(self, optimizer: torch.optim.Optimizer, index: int, owner: str) -> None:
        self._optimizer, self._index, self._name = optimizer, index, f"group {index} of {owner}"
        self.texts: dict[str, str] = {}
        self._entries: list[object] = []
        self._digest = 0

    def read(self) -> int:
        """Bring the texts up to date, and return their digest."""
        group = self._optimizer.param_groups[self._index]
        entries = [*group, *group.values()]
        if len(entries) != len(self._entries) or not all(map(operator.is_, entries, self._entries)):
            options = {key: value for key, value in group.items() if key != "params"}
            self.texts = {f"{key!r} in {self._name}": _text(v) for key, v in options.items()}
            self._digest = zlib.crc32("".join(map("".join, sorted(self.texts.items()))).encode())
            self._entries = entries if all(map(_is_immutable, options.values())) else []
        return self._digest


def of_global_groups(optimizer: torch.optim.Optimizer, name: str) -> list[Hyperparameters]:
    """Return the groups to compare. A group of local parameters is each rank's own."""
    return [
        Hyperparameters(optimizer, index, name)
        for index, group in enumerate(optimizer.param_groups)
        if any(map(layout_of, group["params"]))
    ]


@functools.cache
def compare_at_every_step() -> None:
    """Add the check to every optimizer. It is called only once a global tensor is trained."""
    torch_internals.add_own_step_hook(_require_agreement)


def _require_agreement(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if this_thread.hyperparameters_compared:
        return
    params = (param for group in optimizer.param_groups for param in group["params"])
    ranks = {rank for layout in set(map(layout_of, params)) if layout for rank in layout.members}
    if len(ranks) < 2 or world.get_rank() not in ranks:
        return
    compared = of_global_groups(optimizer, type(optimizer).__name__)
    digest = sum(group.read() for group in compared)
    with torch_internals.real_tensors(), _OPTIONS:
        bounds = torch.tensor([digest, -digest], device="cpu")
        groups.group([*ranks]).all_reduce(bounds, "max")()
        if bounds.tolist() == [digest, -digest]:
            return
    texts = {name: text for group in compared for name, text in group.texts.items()}
    differences = health.describe_differences(groups.gather_values(texts, [*ranks]))
    fix = "Every rank must give an optimizer of global parameters the same hyperparameters"
    raise RankError(located(f"the ranks are out of step: {differences}\n{fix}"))


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, (int, float, str))


def _text(value: object) -> str:
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    if value is None or isinstance(value, (int, str, torch.dtype)):
        return repr(value)
    if isinstance(value, (list, tuple)):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, Mapping):
        return _text(sorted(value.items(), key=lambda item: str(item[0])))
    if isinstance(value, (np.generic, np.ndarray)):
        return _text(value.tolist())
    if isinstance(value, torch.Tensor) and layout_of(value) is None:
        with torch_internals.real_tensors():
            return _text(local_piece(value).tolist())
    # Other objects print their address, and a global tensor has one value already.
    return getattr(value, "__qualname__", type(value).__qualname__)
