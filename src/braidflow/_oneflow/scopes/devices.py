"""Sets of devices as scopes name them, such as `["0:0-3"]`, and the placements they stand for."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from braidflow._base import rank_variables
from braidflow._base.errors import ScopeError
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.cfg import as_message, wrapped
from braidflow._oneflow.scopes import symbols
from braidflow._tensor.layout.layout import Placement

_NAME = re.compile(r"(@?)([0-9]{1,5}):([0-9]{1,4})(?:-([0-9]{1,4}))?")


class ParallelDescSymbol(symbols.Symbol):
    _devices: tuple[tuple[bool, int, int], ...]
    """For each device: whether a rank names it, that rank or else its machine, and its number."""

    @property
    def device_tag(self) -> str:
        return self._message.device_tag

    @property
    def parallel_conf(self) -> Any:
        return wrapped(self._copy())

    data = parallel_conf

    @property
    def parallel_num(self) -> int:
        return len(self._devices)

    @property
    def hierarchy(self) -> torch.Size:
        return torch.Size(self._message.hierarchy.dim or [self.parallel_num])

    @property
    def machine_id2device_id_list(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for _, machine, device in self._devices:
            found.setdefault(machine, []).append(device)
        return found

    @functools.cached_property
    def placement(self) -> Placement:
        """One rank for each device. The run need not have them all."""
        per_node = rank_variables.get_world_size() // rank_variables.get_node_size()
        per_node = max(per_node, *(device + 1 for *_, device in self._devices))
        ranks = [at if is_rank else at * per_node + n for is_rank, at, n in self._devices]
        return Placement(self.device_tag, ranks, self.hierarchy)


def parallel_conf(device_tag: str, machine_device_ids: Any, hierarchy: Any = None) -> Any:
    """Return a checked `ParallelConf`."""
    _checked_devices(device_tag, machine_device_ids, hierarchy)
    conf = messages.ParallelConf(device_tag=device_tag, device_name=machine_device_ids)
    if hierarchy is not None:
        conf.hierarchy.dim.extend(hierarchy)
    return conf


def conf_of(placement: Placement) -> Any:
    # Each rank has one device, and which one is its own affair.
    names = [f"@{rank}:0" for rank in placement._members]
    return parallel_conf(placement.type, names, placement._mesh)


def parallel_desc_symbol(conf: Any) -> ParallelDescSymbol:
    message = as_message(messages.ParallelConf, conf)
    hierarchy = list(message.hierarchy.dim) or None
    devices = _checked_devices(message.device_tag, list(message.device_name), hierarchy)
    fields = {"_message": message, "_devices": devices}
    return symbols.intern(message, lambda n: ParallelDescSymbol()._fill(symbol_id=n, **fields))


def _checked_devices(tag: str, names: Any, hierarchy: Any) -> tuple[tuple[bool, int, int], ...]:
    if tag not in ("cpu", "gpu", "cuda"):
        raise ScopeError(f'a device tag is "cpu", "gpu" or "cuda", not {tag!r}')
    if not isinstance(names, (list, tuple)) or not names:
        raise ScopeError(f'devices are a list or tuple such as ["0:0-3"], not {names!r}')
    devices = tuple(device for name in names for device in _devices_in(name))
    if len(set(devices)) != len(devices):
        raise ScopeError(f"a device is repeated in {names!r}")
    if hierarchy is not None and not (
        isinstance(hierarchy, Sequence)
        and all(type(size) is int and size > 0 for size in hierarchy)
        and math.prod(hierarchy) == len(devices)
    ):
        raise ScopeError(f"the hierarchy {hierarchy!r} does not fit {len(devices)} device(s)")
    return devices


def _devices_in(name: Any) -> list[tuple[bool, int, int]]:
    parts = _NAME.fullmatch(name) if isinstance(name, str) else None
    if parts is None or int(parts[3]) > (last := int(parts[4] or parts[3])):
        raise ScopeError(
            f'devices are named "machine:device", "machine:first-last" or "@rank:device", '
            f"not {name!r}"
        )
    return [(bool(parts[1]), int(parts[2]), n) for n in range(int(parts[3]), last + 1)]


def default_devices(resource: Any) -> tuple[str, list[str]]:
    """Return the tag and the names of all the devices in a session's `resource`."""
    tag = "gpu" if resource.gpu_device_num > 0 else "cpu"
    if (count := getattr(resource, f"{tag}_device_num")) < 1:
        raise ScopeError("the resource has neither a GPU nor a CPU device")
    return tag, [f"{machine}:0-{count - 1}" for machine in range(resource.machine_num)]
