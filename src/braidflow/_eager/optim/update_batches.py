"""Hand tensors to PyTorch's fused optimizer kernels only in the form that those can take.

The CPU kernels walk every operand as flat memory and check no strides, so a transposed gradient
updates the wrong elements without any error. The GPU kernels take one device and dtype a call.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from operator import attrgetter

import torch
from torch import Tensor

Columns = list[list[Tensor]]

_is_contiguous = Tensor.is_contiguous
_device, _dtype, _is_cpu = attrgetter("device"), attrgetter("dtype"), attrgetter("is_cpu")
# Fused SGD on the CPU skips most elements of a half-precision tensor, so those get float32 copies.
_CPU_DTYPES = {torch.float32, torch.float64}


def fusable_batches(columns: Columns, steps: list[Tensor]) -> Iterator[Columns]:
    """Yield `[params, grads, *slots, steps]` in batches that are safe for one fused call.

    `columns` is `[params, grads, *slots]`; `steps` holds a scalar for each parameter, or is
    empty. Operands have their parameter's dtype and device.

    An operand in another form is replaced by a copy. Copies of parameters and slots are
    written back once the caller has asked for the next batch, so exhaust the iterator.
    """
    params = columns[0]
    if not params:
        return
    if _ready_together(params) and all(map(_is_contiguous, chain(*columns))):
        yield [*columns, steps]
        return

    rows_by_form: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for row, param in enumerate(params):
        rows_by_form.setdefault(_working_form(param), []).append(row)
    for form, rows in rows_by_form.items():
        originals = [[column[row] for row in rows] for column in columns]
        models = [_dense(param.to(*form)) for param in originals[0]]
        batch = [models, *(list(map(_like, column, models)) for column in originals[1:])]
        yield [*batch, [steps[row] for row in rows] if steps else []]
        del originals[1], batch[1]  # gradients are only read
        for original, used in zip(chain(*originals), chain(*batch), strict=True):
            if used is not original:
                original.copy_(used)


def _ready_together(params: list[Tensor]) -> bool:
    """Whether one call can take all these parameters where they are. This runs on every step."""
    dtypes = set(map(_dtype, params))
    if all(map(_is_cpu, params)):
        return dtypes <= _CPU_DTYPES
    return params[0].is_cuda and len(dtypes) == 1 == len(set(map(_device, params)))


def _working_form(param: Tensor) -> tuple[torch.device, torch.dtype]:
    """The device and dtype in which the fused kernels can be trusted with this parameter."""
    if param.is_cuda:
        return param.device, param.dtype
    return torch.device("cpu"), param.dtype if param.dtype in _CPU_DTYPES else torch.float32


def _dense(tensor: Tensor) -> Tensor:
    """The tensor itself if it covers its memory without gaps, in any axis order, else a copy."""
    if tensor.is_contiguous():
        return tensor
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor if tensor.permute(order).is_contiguous() else tensor.contiguous()


def _like(tensor: Tensor, model: Tensor) -> Tensor:
    if (tensor.stride(), tensor.dtype, tensor.device) == (
        model.stride(),
        model.dtype,
        model.device,
    ):
        return tensor
    return torch.empty_like(model).copy_(tensor)
