"""Devices, dtypes and the typed constructors such as `FloatTensor`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from braidflow._base.errors import UnsupportedError
from braidflow._tensor.local import Tensor

__all__ = [
    "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor", "HalfTensor",
    "IntTensor", "LongTensor", "convert_oneflow_dtype_to_numpy_dtype", "device", "dtypes",
    "set_default_tensor_type",
]  # fmt: skip

_NUMPY_TYPES = {
    torch.bool: bool,
    torch.uint8: np.uint8,
    torch.int8: np.int8,
    torch.int16: np.int16,
    torch.int32: np.int32,
    torch.int64: np.int64,
    torch.float16: np.float16,
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.complex64: np.complex64,
    torch.complex128: np.complex128,
}


def dtypes() -> list[torch.dtype]:
    """The dtypes that NumPy also has, and bfloat16."""
    return [*_NUMPY_TYPES, torch.bfloat16]


def convert_oneflow_dtype_to_numpy_dtype(oneflow_dtype: torch.dtype) -> type:
    """The NumPy scalar type that holds the same values."""
    if oneflow_dtype not in _NUMPY_TYPES:
        raise UnsupportedError(f"NumPy has no counterpart of {oneflow_dtype!r}")
    return _NUMPY_TYPES[oneflow_dtype]


class _DeviceType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.device)


class device(metaclass=_DeviceType):
    """Makes a `torch.device`. A CPU's index is dropped, since PyTorch's tensors report none."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = torch.device(*args, **kwargs)
        return torch.device("cpu") if made.type == "cpu" else made


class TensorType(type):
    """The class of `FloatTensor` and its kin, which fix a dtype and a kind of device."""

    dtype: torch.dtype
    device_type: str
    torch_name: str

    def __call__(cls, *args: Any, **options: Any) -> Tensor:
        if cls.device_type != "cpu" and "placement" not in options:
            options.setdefault("device", cls.device_type)
        return Tensor(*args, dtype=cls.dtype, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and instance.type() == cls.torch_name


def tensor_type(name: str, device_type: str = "cpu") -> TensorType:
    """The counterpart of PyTorch's typed constructor `name`."""
    package = "" if device_type == "cpu" else f".{device_type}"
    members = {
        "dtype": getattr(torch, name).dtype,
        "device_type": device_type,
        "torch_name": f"torch{package}.{name}",
        "__module__": f"braidflow{package}",
    }
    return TensorType(name, (), members)


def set_default_tensor_type(tensor_type: TensorType | str) -> None:
    """Set the default dtype and device from a typed constructor or its name."""
    name = tensor_type.torch_name if isinstance(tensor_type, TensorType) else tensor_type
    torch.set_default_tensor_type(name.replace("oneflow.", "torch."))


BoolTensor = tensor_type("BoolTensor")
ByteTensor = tensor_type("ByteTensor")
CharTensor = tensor_type("CharTensor")
IntTensor = tensor_type("IntTensor")
LongTensor = tensor_type("LongTensor")
HalfTensor = tensor_type("HalfTensor")
FloatTensor = tensor_type("FloatTensor")
DoubleTensor = tensor_type("DoubleTensor")
