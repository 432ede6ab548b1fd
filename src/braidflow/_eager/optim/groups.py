"""Parameter groups: PyTorch's dicts, with OneFlow's attributes."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from braidflow._base.errors import ArgumentError, ArgumentTypeError

__all__ = ["ParamGroup", "clip_settings", "parse_group", "refuse_misspelt_options"]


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

    def __setitem__(self, key: str, value: Any) -> None:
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
    return float(largest), 2.0 if order is None else float(order)


def refuse_misspelt_options(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """A group may hold keys of the program's own, but none that is an option but for a letter."""
    known = [*defaults, "params", "clip_grad_max_norm", "clip_grad_norm_type"]
    for key in (key for key in group if isinstance(key, str) and key not in known):
        alike = [name for name in known if abs(len(name) - len(key)) < 2 and name not in key]
        if near := difflib.get_close_matches(key, alike, 1, 0.84):
            raise ArgumentError(f"a parameter group has no option {key!r}: write {near[0]!r}")
    if "clip_grad_norm_type" in group and "clip_grad_max_norm" not in group:
        raise ArgumentError("clip_grad_norm_type clips nothing without clip_grad_max_norm")


def parse_group(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> ParamGroup:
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


def _unwrap(entry: Any) -> Any:
    """A graph's block stands for its `origin`."""
    return entry if isinstance(entry, Tensor) else getattr(entry, "origin", entry)


def _parameter(entry: Any) -> Tensor:
    if isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[0], str):
        entry = entry[1]  # from named_parameters()
    param = _unwrap(entry)
    if not isinstance(param, Tensor):
        raise ArgumentTypeError(f"an optimizer updates tensors, not {type(param).__name__}")
    if not param.is_leaf:
        raise ArgumentError("an optimizer updates leaf tensors, not the results of other ops")
    return param
