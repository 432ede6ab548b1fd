"""PyTorch's dtypes as values of the `DataType` enum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from braidflow._base.errors import MessageError
from braidflow._oneflow.proto import messages

DATA_TYPES: dict[torch.dtype, int] = {
    torch.float32: messages.kFloat,
    torch.float64: messages.kDouble,
    torch.int8: messages.kInt8,
    torch.int32: messages.kInt32,
    torch.int64: messages.kInt64,
    torch.uint8: messages.kUInt8,
    torch.float16: messages.kFloat16,
    torch.bfloat16: messages.kBFloat16,
    torch.bool: messages.kBool,
    torch.int16: messages.kInt16,
}
DTYPES = {number: dtype for dtype, number in DATA_TYPES.items()} | {messages.kChar: torch.int8}


def data_type_of(dtype: torch.dtype) -> int:
    if dtype not in DATA_TYPES:
        raise MessageError(f"DataType has no value for {dtype!r}")
    return DATA_TYPES[dtype]


def describe_blob(conf: Any, shape: Sequence[int], dtype: torch.dtype) -> None:
    """Fill in a message's `shape` and `data_type`. A dtype that OneFlow lacks is invalid there."""
    conf.shape.SetInParent()
    conf.shape.dim[:] = shape
    conf.data_type = DATA_TYPES.get(dtype, messages.kInvalidDataType)
