"""OneFlow's `*_initializer` functions, which return `InitializerConf` messages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from braidflow._base.errors import ArgumentError, ArgumentTypeError
from braidflow._tensor.initializers import fans

if TYPE_CHECKING:
    from google.protobuf.message import Message

__all__ = [
    "constant_initializer", "empty_initializer", "glorot_normal_initializer",
    "glorot_uniform_initializer", "kaiming_initializer", "ones_initializer",
    "random_normal_initializer", "random_uniform_initializer", "truncated_normal",
    "truncated_normal_initializer", "variance_scaling_initializer", "xavier_normal_initializer",
    "xavier_uniform_initializer", "zeros_initializer",
]  # fmt: skip

# In the order of their enums.
_MODES = ("fan_in", "fan_out", "fan_avg")
_DISTRIBUTIONS = ("random_uniform", "random_normal", "truncated_normal")
_FORMATS = {"": "NCHW", "channels_first": "NCHW", "channels_last": "NHWC"}
# Of a standard normal that is truncated at two standard deviations.
_MASS_WITHIN_CUT = math.erf(math.sqrt(2))
_STD_AFTER_CUT = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / _MASS_WITHIN_CUT)


def empty_initializer(dtype: torch.dtype = torch.float32) -> Message:
    """Leave a tensor of any dtype unfilled."""
    return _conf("empty_conf")


def constant_initializer(value: float = 0, dtype: torch.dtype = torch.float32) -> Message:
    """Fill with one value."""
    if dtype.is_floating_point or dtype.is_complex:
        return _conf("constant_conf", value=float(value))
    return _conf("constant_int_conf", value=int(value))


def zeros_initializer(dtype: torch.dtype = torch.float32) -> Message:
    """Fill with zeros."""
    return constant_initializer(0, dtype)


def ones_initializer(dtype: torch.dtype = torch.float32) -> Message:
    """Fill with ones."""
    return constant_initializer(1, dtype)


def random_uniform_initializer(
    minval: float = 0, maxval: float = 1, dtype: torch.dtype = torch.float32
) -> Message:
    """Draw from `minval` up to, and not including, `maxval`."""
    if minval > maxval:
        raise ArgumentError(f"minval must not exceed maxval, got {minval} and {maxval}")
    if dtype.is_floating_point or dtype.is_complex:
        return _conf("random_uniform_conf", min=float(minval), max=float(maxval))
    return _conf("random_uniform_int_conf", min=int(minval), max=int(maxval))


def random_normal_initializer(
    mean: float = 0, stddev: float = 1, seed: None = None, dtype: torch.dtype | None = None
) -> Message:
    """Draw normally. The message holds no seed: use `manual_seed`."""
    if seed is not None:
        raise ArgumentError("an initializer holds no seed: use manual_seed() or random_seed=")
    if dtype is not None and not dtype.is_floating_point:
        raise ArgumentError(f"normal draws need a floating-point dtype, not {dtype}")
    return _conf("random_normal_conf", mean=mean, std=_not_negative("stddev", stddev))


def truncated_normal_initializer(mean: float = 0, stddev: float = 1) -> Message:
    """Draw normally, within two standard deviations of the mean."""
    return _conf("truncated_normal_conf", mean=mean, std=_not_negative("stddev", stddev))


def truncated_normal(stddev: float = 1) -> Message:
    """`truncated_normal_initializer` with a mean of 0."""
    return truncated_normal_initializer(0, stddev)


def variance_scaling_initializer(
    scale: float = 1,
    mode: str = "fan_in",
    distribution: str = "truncated_normal",
    data_format: str = "",
) -> Message:
    """Draw with variance `scale / fan`."""
    if data_format not in _FORMATS:
        fans((1, 1), data_format)  # Checks the format.
        data_format = "channels_first" if data_format.startswith("NC") else "channels_last"
    return _conf(
        "variance_scaling_conf",
        scale=_not_negative("scale", scale),
        variance_norm=_index("mode", mode, _MODES),
        distribution=_index("distribution", distribution, _DISTRIBUTIONS),
        data_format=data_format,
    )


def xavier_uniform_initializer(data_format: str = "") -> Message:
    """Draw uniformly, with variance `2 / (fan_in + fan_out)`."""
    return variance_scaling_initializer(1, "fan_avg", "random_uniform", data_format)


def xavier_normal_initializer(data_format: str = "") -> Message:
    """Draw normally, with variance `2 / (fan_in + fan_out)`."""
    return variance_scaling_initializer(1, "fan_avg", "random_normal", data_format)


glorot_uniform_initializer = xavier_uniform_initializer
glorot_normal_initializer = xavier_normal_initializer


def kaiming_initializer(
    shape: Sequence[int],
    distribution: str = "random_normal",
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    negative_slope: float = 0,
    data_format: str = "NCHW",
) -> Message:
    """Draw with standard deviation `gain / √fan`, for a weight of `shape`."""
    gain = torch.nn.init.calculate_gain(nonlinearity, negative_slope)  # type: ignore[arg-type]
    std = gain / math.sqrt(_fan(shape, _index("mode", mode, _MODES), data_format))
    if _index("distribution", distribution, _DISTRIBUTIONS[:2]):
        return random_normal_initializer(0, std)
    return random_uniform_initializer(-math.sqrt(3) * std, math.sqrt(3) * std)


def require_initializer(conf: object) -> None:
    """Raise unless `conf` is an `InitializerConf` that has been filled in."""
    from braidflow._oneflow.proto.messages import InitializerConf

    if not isinstance(conf, InitializerConf) or conf.WhichOneof("type") is None:
        raise ArgumentTypeError(
            f"expected an initializer such as flow.ones_initializer(), not {conf!r}"
        )


def initialize(tensor: torch.Tensor, conf: Any, generator: torch.Generator | None = None) -> None:
    """Fill a tensor of any kind as an `InitializerConf` says."""
    require_initializer(conf)
    kind = conf.WhichOneof("type")
    fields = getattr(conf, kind)
    with torch.no_grad():
        if kind in ("constant_conf", "constant_int_conf"):
            tensor.fill_(fields.value)
        elif kind == "random_uniform_int_conf":
            tensor.random_(fields.min, fields.max, generator=generator)
        elif kind != "empty_conf" and not tensor.is_floating_point():
            raise ArgumentError(f"{kind} needs a floating-point tensor, not one of {tensor.dtype}")
        elif kind == "random_uniform_conf":
            tensor.uniform_(fields.min, fields.max, generator=generator)
        elif kind == "random_normal_conf":
            tensor.normal_(fields.mean, fields.std, generator=generator)
        elif kind == "truncated_normal_conf":
            _fill_truncated_normal(tensor, fields.mean, fields.std, generator)
        elif kind == "variance_scaling_conf":
            _fill_variance_scaled(tensor, fields, generator)


def _fill_variance_scaled(
    tensor: torch.Tensor, fields: Any, generator: torch.Generator | None
) -> None:
    shape = (*tensor.shape, 1, 1)[: max(tensor.ndim, 2)]
    std = math.sqrt(fields.scale / _fan(shape, fields.variance_norm, fields.data_format))
    if (distribution := _DISTRIBUTIONS[fields.distribution]) == "random_uniform":
        tensor.uniform_(-math.sqrt(3) * std, math.sqrt(3) * std, generator=generator)
    elif distribution == "random_normal":
        tensor.normal_(0, std, generator=generator)
    else:
        _fill_truncated_normal(tensor, 0, std / _STD_AFTER_CUT, generator)


def _fill_truncated_normal(
    tensor: torch.Tensor, mean: float, std: float, generator: torch.Generator | None
) -> None:
    tensor.uniform_(-_MASS_WITHIN_CUT, _MASS_WITHIN_CUT, generator=generator).erfinv_()
    tensor.mul_(std * math.sqrt(2)).clamp_(-2 * std, 2 * std).add_(mean)


def _fan(shape: Sequence[int], mode: int, data_format: str) -> float:
    fan_in, fan_out = fans(shape, _FORMATS.get(data_format, data_format)).values()
    return (fan_in, fan_out, (fan_in + fan_out) / 2)[mode]


def _conf(kind: str, **fields: object) -> Message:
    from braidflow._oneflow.proto.messages import InitializerConf

    return InitializerConf(**{kind: fields})


def _index(name: str, choice: str, choices: Sequence[str]) -> int:
    if choice not in choices:
        raise ArgumentError(f"{name} must be one of {choices}, not {choice!r}")
    return choices.index(choice)


def _not_negative(name: str, value: float) -> float:
    if value < 0:
        raise ArgumentError(f"{name} must not be negative, got {value}")
    return value
