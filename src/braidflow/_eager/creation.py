"""Functions that make tensors, and the dtypes, devices and typed constructors that go with them.

With `placement` and `sbp`, a function makes a global tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.types import Device

from braidflow._base.errors import UnsupportedError
from braidflow._tensor.creation import (
    create,
    current_global_mode,
    global_mode,
    read_data,
    with_mode_layout,
)
from braidflow._tensor.layout.layout import Placement, Sbp
from braidflow._tensor.local import Tensor, tag

__all__ = [
    "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor", "HalfTensor",
    "IntTensor", "LongTensor", "arange", "as_tensor", "bartlett_window", "blackman_window",
    "convert_numpy_dtype_to_oneflow_dtype",
    "convert_oneflow_dtype_to_numpy_dtype", "device", "dtypes", "empty", "empty_like",
    "empty_strided", "eye", "from_dlpack", "from_numpy", "frombuffer", "full", "full_like",
    "hamming_window", "hann_window", "kaiser_window", "linspace", "logspace", "normal", "ones",
    "ones_like", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "randperm",
    "scalar_tensor", "set_default_tensor_type", "tensor", "tril_indices", "triu_indices", "zeros",
    "zeros_like",
]  # fmt: skip

_SHARE_MEMORY = (torch.frombuffer, torch.from_dlpack)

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


def tensor(
    data: object,
    dtype: torch.dtype | None = None,
    device: Device = None,
    *,
    requires_grad: bool = False,
    pin_memory: bool = False,
    placement: Placement | None = None,
    sbp: Sbp | Sequence[Sbp] | None = None,
) -> Tensor:
    """A copy of `data`. Arrays and tensors keep their dtype; other floats become float32."""
    if not getattr(data, "is_global", False):
        target = with_mode_layout({"device": device, "placement": placement, "sbp": sbp})
        device, placement, sbp = target["device"], target["placement"], target["sbp"]
    if isinstance(data, torch.Tensor) and placement is None and sbp is None:
        copy = data.detach().to(device=device, dtype=dtype, copy=True)
        return tag((copy.pin_memory() if pin_memory else copy).requires_grad_(requires_grad))  # type: ignore[return-value]
    data, dtype = read_data(data, dtype)
    options = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
    if pin_memory:
        options["pin_memory"] = True
    return tag(create(torch.tensor, (data,), options, placement, sbp))


def as_tensor(
    data: object, dtype: torch.dtype | None = None, device: Device = None
) -> torch.Tensor:
    """As `tensor`, but shares memory and autograd history with `data` where it can."""
    if current_global_mode().is_enabled and not isinstance(data, torch.Tensor):
        return tensor(data, dtype, device)
    data, dtype = read_data(data, dtype)
    result = torch.as_tensor(data, dtype=dtype, device=device)
    if result is data and not isinstance(data, Tensor):
        result = result.view_as(result)  # The caller's object keeps its class.
    return tag(result)


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A tensor that shares memory with `array`."""
    return tag(torch.from_numpy(array))


def normal(
    mean: float | torch.Tensor,
    std: float | torch.Tensor = 1.0,
    size: int | Sequence[int] | None = None,
    *,
    placement: Placement | None = None,
    sbp: Sbp | Sequence[Sbp] | None = None,
    **options: object,
) -> Tensor:
    """Normal draws, shaped by `size` or else by whichever of `mean` and `std` is a tensor."""
    args = (mean, std) if size is None else (mean, std, (size,) if isinstance(size, int) else size)
    if size is None and placement is None and sbp is None:
        with global_mode(False):  # The result is of the same kind as the tensors given.
            return _create(torch.normal, args, options, None, None)
    return _create(torch.normal, args, options, placement, sbp)


def _create(
    factory: Callable[..., torch.Tensor],
    args: tuple[object, ...],
    options: dict[str, Any],
    placement: Placement | None,
    sbp: Sbp | Sequence[Sbp] | None,
) -> Tensor:
    if factory not in _SHARE_MEMORY:
        options = with_mode_layout({**options, "placement": placement, "sbp": sbp})
        placement, sbp = options.pop("placement"), options.pop("sbp")
    result = create(factory, args, options, placement, sbp)
    return tag(result) if options.get("out") is None else result


def _with_layout(factory: Callable[..., torch.Tensor]) -> Callable[..., Tensor]:
    def function(
        *args: object,
        placement: Placement | None = None,
        sbp: Sbp | Sequence[Sbp] | None = None,
        **options: object,
    ) -> Tensor:
        return _create(factory, args, options, placement, sbp)

    return _named(function, factory)


def _like_with_layout(
    like: Callable[..., Any], factory: Callable[..., torch.Tensor]
) -> Callable[..., Tensor]:
    def function(
        input: torch.Tensor,
        *args: object,
        placement: Placement | None = None,
        sbp: Sbp | Sequence[Sbp] | None = None,
        **options: object,
    ) -> Tensor:
        if placement is None and sbp is None:
            return tag(like(input, *args, **options))
        options["dtype"] = options.get("dtype") or input.dtype
        sized = (*args, input.shape) if factory is torch.randint else (input.shape, *args)
        return create(factory, sized, options, placement, sbp)

    return _named(function, like)


def _named(
    function: Callable[..., Tensor], original: Callable[..., torch.Tensor]
) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = original.__name__
    function.__doc__ = (
        f"As `torch.{original.__name__}`; with `placement` and `sbp`, a global tensor."
    )
    return function


empty = _with_layout(torch.empty)
empty_strided = _with_layout(torch.empty_strided)
zeros = _with_layout(torch.zeros)
ones = _with_layout(torch.ones)
full = _with_layout(torch.full)
scalar_tensor = _with_layout(torch.scalar_tensor)
arange = _with_layout(torch.arange)
linspace = _with_layout(torch.linspace)
logspace = _with_layout(torch.logspace)
eye = _with_layout(torch.eye)
tril_indices = _with_layout(torch.tril_indices)
triu_indices = _with_layout(torch.triu_indices)
rand = _with_layout(torch.rand)
randn = _with_layout(torch.randn)
randint = _with_layout(torch.randint)
randperm = _with_layout(torch.randperm)
bartlett_window = _with_layout(torch.bartlett_window)
blackman_window = _with_layout(torch.blackman_window)
hamming_window = _with_layout(torch.hamming_window)
hann_window = _with_layout(torch.hann_window)
kaiser_window = _with_layout(torch.kaiser_window)
frombuffer = _with_layout(torch.frombuffer)
from_dlpack = _with_layout(torch.from_dlpack)

empty_like = _like_with_layout(torch.empty_like, torch.empty)
zeros_like = _like_with_layout(torch.zeros_like, torch.zeros)
ones_like = _like_with_layout(torch.ones_like, torch.ones)
full_like = _like_with_layout(torch.full_like, torch.full)
rand_like = _like_with_layout(torch.rand_like, torch.rand)
randn_like = _like_with_layout(torch.randn_like, torch.randn)
randint_like = _like_with_layout(torch.randint_like, torch.randint)


def dtypes() -> list[torch.dtype]:
    """The dtypes that NumPy also has, and bfloat16."""
    return [*_NUMPY_TYPES, torch.bfloat16]


def convert_oneflow_dtype_to_numpy_dtype(oneflow_dtype: torch.dtype) -> type:
    """The NumPy scalar type that holds the same values."""
    if oneflow_dtype not in _NUMPY_TYPES:
        raise UnsupportedError(f"NumPy has no counterpart of {oneflow_dtype!r}")
    return _NUMPY_TYPES[oneflow_dtype]


def convert_numpy_dtype_to_oneflow_dtype(numpy_dtype: type | np.dtype[np.generic]) -> torch.dtype:
    """The dtype that holds the same values as a NumPy type."""
    return torch.from_numpy(np.empty(0, numpy_dtype)).dtype


class _DeviceType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.device)


class device(metaclass=_DeviceType):
    """Makes a `torch.device`. A CPU's index is dropped, since PyTorch's tensors report none."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = torch.device(*args, **kwargs)
        return torch.device("cpu") if made.type == "cpu" else made


class TensorType(type):
    """The class of `FloatTensor` and the like, which fix a dtype and a kind of device."""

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

CUDA_TENSOR_TYPES = {name: tensor_type(name, "cuda") for name in __all__ if name.endswith("Tensor")}
