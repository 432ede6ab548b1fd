"""What a batch may hold. Its tensors become global, and its outline, the rest, is copied."""

from __future__ import annotations

import copy
import io
import numbers
import pickle
import types
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from braidflow._base.context import active_recorder
from braidflow._base.errors import ArgumentError, LayoutError
from braidflow._eager.creation import tensor
from braidflow._tensor.comm import groups
from braidflow._tensor.creation import read_data
from braidflow._tensor.layout.layout import B, Layout, Split

_ARRAY_KINDS = "biufc"


def outline_of(
    batch: object, describe: Callable[[torch.Tensor], object], kept: list[object] | None = None
) -> bytes:
    """Pickle a batch, with a description in place of each tensor and numeric array.

    If the outline stays in this process, classes and functions go to `kept`, and need no import.
    """

    class Outliner(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            if isinstance(value, np.ndarray) and value.dtype.kind in _ARRAY_KINDS:
                value = torch.from_numpy(value.copy())
            if isinstance(value, torch.Tensor):
                if value.layout != torch.strided:
                    raise ArgumentError("a batch must hold dense tensors: call to_dense()")
                return describe(value)
            if kept is None or not isinstance(value, (type, types.FunctionType)):
                return None
            kept.append(value)
            return len(kept) - 1

    try:
        Outliner(outline := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(batch)
    except (pickle.PicklingError, TypeError) as error:
        raise ArgumentError(f"a batch holds tensors and what can be pickled: {error}") from None
    return outline.getvalue()


def filled(outline: bytes, make: Callable[[Any], object]) -> Any:
    """Build a batch from its outline, with a tensor made from each description."""

    class Filler(pickle.Unpickler):
        def persistent_load(self, description: object) -> object:
            return make(description)

    return Filler(io.BytesIO(outline)).load()


def layout_for(shape: tuple[int, ...], rows: Layout) -> Layout:
    """Return the layout of one of a batch's tensors, which may lack rows or positions to split."""
    positions = 2 if len(shape) == 4 and shape[1] == 1 else 1  # A mask that all heads share.
    sbps = (Split(positions) if sbp == Split(1) else sbp for sbp in rows.sbp)
    return Layout(
        rows.placement, (B if isinstance(s, Split) and s.dim >= len(shape) else s for s in sbps)
    )


def global_batch(batch: object, rows: Layout) -> Any:
    """Make the tensors global in a batch that every rank has."""
    parts, values = list[object](), list[object]()

    def set_aside(whole: torch.Tensor) -> int:
        parts.append(whole)
        return len(parts) - 1

    def made(index: int) -> object:
        if not isinstance(whole := parts[index], torch.Tensor):
            return whole
        return tensor(whole, placement=rows.placement, sbp=layout_for(whole.shape, rows).sbp)

    result = filled(outline_of(_with_tables(batch, values), set_aside, parts), made)
    if values and active_recorder() is None:
        _require_alike(values)
    return result


def _with_tables(data: Any, values: list[object]) -> object:
    """Read each table of numbers as a tensor. The other numbers and the strings go to `values`."""
    if isinstance(data, Mapping):
        result = copy.copy(data) if isinstance(data, (dict, UserDict)) else {}
        for name, entry in data.items():
            result[name] = _with_tables(entry, values)
        return result
    if isinstance(data, range) or (type(data) is not torch.Size and _holds_only_numbers(data)):
        try:
            table, dtype = read_data(data, None)
            return torch.tensor(table, dtype=dtype, device="cpu")
        except ValueError:  # Its rows differ in length.
            if isinstance(data, list):
                values.append(data)
                return data
    if isinstance(data, (list, tuple)):
        entries: list[Any] = [_with_tables(entry, values) for entry in data]
        return type(data)(*entries) if hasattr(data, "_fields") else type(data)(entries)
    if isinstance(data, (numbers.Number, str)):
        values.append(data)
    elif hasattr(data, "__getitem__") and hasattr(data, "to_numpy"):  # As a data frame's column.
        return data.to_numpy()
    return data


def _holds_only_numbers(data: object) -> bool:
    return isinstance(data, (list, tuple)) and all(
        isinstance(entry, (int, float, complex))
        or (getattr(entry, "ndim", None) == 0 and not isinstance(entry, str))
        or _holds_only_numbers(entry)
        for entry in data
    )


def _require_alike(values: list[object]) -> None:
    text = repr(values)
    told = groups.gather_values([xxhash.xxh3_64_hexdigest(text.encode()), text[:200]])
    if (other := next((rank for rank in told if told[rank] != told[0]), None)) is not None:
        raise LayoutError(
            f"the numbers and strings of a batch must be the same on every rank, but rank 0 has "
            f"{told[0][1]}, and rank {other} has {told[other][1]}. Give every rank the whole batch"
        )
