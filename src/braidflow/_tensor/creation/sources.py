"""Read the arguments of tensor constructors, and send the call to the local or global route."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from braidflow._base.errors import ArgumentTypeError


def create(
    factory: Callable[..., torch.Tensor],
    args: Sequence[Any],
    options: dict[str, Any],
    placement: Any,
    sbp: Any,
) -> Any:
    """Call a PyTorch factory, for a global tensor if a layout is given. Does not `tag`."""
    if placement is None and sbp is None:
        return factory(*args, **options)
    from braidflow._tensor.creation.sharded import create_global

    given = {name: value for name, value in options.items() if value is not None}
    return create_global(factory, tuple(args), given, placement, sbp)


def read_data(data: Any, dtype: torch.dtype | None) -> tuple[Any, torch.dtype | None]:
    """Return `data` in a form that `torch.tensor` takes, and the dtype that OneFlow gives it."""
    if isinstance(data, np.ndarray):
        return (data.copy() if any(step < 0 for step in data.strides) else data), dtype
    if isinstance(data, np.floating):
        return float(data), dtype or torch.get_default_dtype()
    if isinstance(data, (list, tuple)):
        try:
            array = np.array(data)
        except (TypeError, RuntimeError):  # Holds tensors that NumPy cannot read.
            return data, dtype
        if array.dtype.kind == "f":
            # Only a whole array keeps its precision; NumPy floats in a list are like Python's.
            return array, dtype or torch.get_default_dtype()
    return data, dtype


def construct(
    args: Sequence[Any],
    *,
    dtype: torch.dtype | None = None,
    device: Any = None,
    requires_grad: bool = False,
    placement: Any = None,
    sbp: Any = None,
) -> Any:
    """Make the fresh tensor that `Tensor(*args)` stands for."""
    source = args[0] if len(args) == 1 else None
    if isinstance(source, torch.Tensor):
        alias = source.to(device=device, dtype=dtype).view_as(source)
        if placement is not None or sbp is not None:
            from braidflow._tensor.conversion.convert import to_global

            alias = to_global(alias, placement, sbp)
        return alias.detach().requires_grad_() if requires_grad else alias

    dtype = dtype or torch.get_default_dtype()
    options = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
    if isinstance(source, torch.Size):
        return create(torch.empty, (source,), options, placement, sbp)
    if isinstance(source, (list, tuple, range, np.ndarray)):
        return create(torch.tensor, read_data(source, dtype)[:1], options, placement, sbp)
    if all(isinstance(size, Integral) for size in args):
        return create(torch.empty, (tuple(args) or (0,),), options, placement, sbp)
    kinds = ", ".join(type(argument).__name__ for argument in args)
    raise ArgumentTypeError(f"Tensor takes sizes, or one list, array or tensor, not ({kinds})")
