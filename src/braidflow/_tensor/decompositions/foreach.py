"""Multi-tensor ops, one tensor at a time, since each has a layout and placement of its own."""

from __future__ import annotations

import functools
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import ShapeError
from braidflow._tensor.decompositions.table import decomposes
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.wrapper import layout_of

aten = torch.ops.aten


_OTHER_NAMES = {"maximum": "clamp_min", "minimum": "clamp_max"}


def _each(op: torch_internals.OpOverload, single: Any, *args: Any, **kwargs: Any) -> Any:
    lists = [argument for argument in args if isinstance(argument, (list, tuple))]
    if not any(layout_of(item) for items in lists for item in items):
        return NotImplemented
    if len(lengths := {len(items) for items in lists}) > 1:
        raise ShapeError(f"{op} needs the same number of tensors in each list: {lengths}")
    schema = torch_internals.schema(op)
    results = []
    for index in range(len(lists[0])):
        own = [a[index] if isinstance(a, (list, tuple)) else a for a in args]
        # These take by keyword what the multi-tensor op takes by position.
        if "addc" in schema.name and len(own) == 4:
            kwargs = {**kwargs, "value": own.pop()}
        elif "norm" in schema.name and len(own) == 3:
            kwargs = {**kwargs, "dtype": own.pop()}
        results.append(single(*own, **kwargs))
    return results if schema.returns else None


def _register(op: torch_internals.OpOverload) -> None:
    schema = torch_internals.schema(op)
    name = base_name(op).removeprefix("_foreach_")
    name = _OTHER_NAMES.get(name, name) + ("" if schema.returns else "_")
    # With a tensor of factors, `addcmul` and `addcdiv` read its values on the host.
    reads_values = name.startswith("addc") and schema.overload_name == "Tensor"
    if hasattr(aten, name) and not reads_values and not any(a.is_out for a in schema.arguments):
        # Not `getattr(aten, name)`, which prints, and so gathers, a tensor that fails an overload.
        single = (
            aten.linalg_vector_norm.default if name == "norm" else torch_internals.binding(name)
        )
        decomposes(op)(functools.partial(_each, op, single))


for _op in torch_internals.foreach_ops():
    _register(_op)
