"""OneFlow's switches for its communication and kernel libraries.

They never change a result in OneFlow. Each is checked, and kept in the session's `resource`. Only
the choice of convolution kernels has an effect here: plans are chosen by bytes moved, and graphs
bucket their all-reduces by themselves.
"""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from braidflow._base.errors import ArgumentError, UnsupportedError
from braidflow._oneflow.proto import messages
from braidflow._oneflow.scopes.session import default_session

Switch = Callable[..., None]

API: dict[str, Switch] = {}
"""The switches by their names in `framework.config_util`."""
api_attrs_and_type: dict[Switch, tuple[list[str], type]] = {}
"""Where each switch keeps its value in the session's `resource`, and that value's type."""

_HEURISTIC = "cudnn_conv_heuristic_search_algo"
_NCCL_FIELDS = {
    "allow_fuse_all_gather": "nccl_fusion_all_gather",
    "allow_fuse_all_reduce": "nccl_fusion_all_reduce",
    "allow_fuse_broadcast": "nccl_fusion_broadcast",
    "allow_fuse_mixed_ops": "nccl_enable_mixed_fusion",
    "allow_fuse_reduce": "nccl_fusion_reduce",
    "allow_fuse_reduce_scatter": "nccl_fusion_reduce_scatter",
    "disable_group_boxing_by_dst_parallel": "disable_group_boxing_by_dst_parallel",
    "enable_all_to_all": "nccl_enable_all_to_all",
    "enable_use_buffer_to_fuse_all_reduce": "nccl_fusion_all_reduce_use_buffer",
    "enable_use_compute_stream": "nccl_use_compute_stream",
    "set_fusion_max_ops_num": "nccl_fusion_max_ops",
    "set_fusion_threshold_mbytes": "nccl_fusion_threshold_mb",
    "set_stream_num": "nccl_num_streams",
}


def get_nested_attribute(owning_object: object, attrs_chain: str | Sequence[str]) -> Any:
    names = [attrs_chain] if isinstance(attrs_chain, str) else attrs_chain
    return functools.reduce(getattr, names, owning_object)


def _switch(name: str, field: str, api_name: str | None = None) -> Switch:
    """Make the function that sets a field of the resource, or of one of its two parts."""
    paths = ([field], ["collective_boxing_conf", field], ["cudnn_conf", field])
    blank = messages.Resource()
    path = next(p for p in paths if hasattr(get_nested_attribute(blank, p[:-1]), field))
    kind = type(get_nested_attribute(blank, path))

    def switch(val: int = True) -> None:
        if type(val) is not kind or not 0 <= val < 2**63:
            wanted = "True or False" if kind is bool else "a whole number that is not negative"
            raise ArgumentError(f"{name} takes {wanted}, not {val!r}")
        setattr(get_nested_attribute(default_session().resource, path[:-1]), field, val)
        if field == _HEURISTIC:
            torch.backends.cudnn.benchmark = not val

    switch.__name__ = switch.__qualname__ = name
    switch.__doc__ = "Accepted for OneFlow programs. It has no effect on results."
    API[api_name or f"api_{field}"], api_attrs_and_type[switch] = switch, (path, kind)
    return switch


enable_fusion = _switch("enable_fusion", "enable_fusion")
NCCL_SWITCHES = {name: _switch(name, field) for name, field in _NCCL_FIELDS.items()}


def load_library(val: str | os.PathLike[str]) -> None:
    """Load a shared library of ops that are registered with PyTorch. An empty path loads none."""
    if not os.fspath(val):
        return
    try:
        torch.ops.load_library(val)
    except OSError as error:
        raise UnsupportedError(
            f"cannot load {val}: {error.__cause__ or error}. A library for OneFlow's C++ API does "
            "not load: write the op with torch.library, and give it a rule with sbp.register_rule"
        ) from error


def init_rdma() -> None:
    """Warn that there is no RDMA transport to select, as OneFlow does on a host without one."""
    warnings.warn(
        "init_rdma() selects nothing: NCCL finds InfiniBand by itself for cuda placements, and "
        "cpu placements do not use it",
        stacklevel=2,
    )


def rdma_is_initialized() -> bool:
    """Return False, since `init_rdma` starts no transport."""
    return False


def destory_rdma() -> None:
    """Undo `init_rdma`, which leaves nothing to undo. The spelling is OneFlow's."""


class _Cudnn(ModuleType):
    """Reads and sets PyTorch's own switches, and adds OneFlow's without changing `torch`."""

    set_reserved_mem_mbytes = staticmethod(
        _switch("set_reserved_mem_mbytes", "reserved_device_mem_mbyte")
    )
    enable_fused_normalization_add_relu = staticmethod(
        _switch("enable_fused_normalization_add_relu", "enable_cudnn_fused_normalization_add_relu")
    )
    enable_conv_heuristic_search_algo = staticmethod(
        _switch("enable_conv_heuristic_search_algo", _HEURISTIC, f"api_enable_{_HEURISTIC}")
    )

    def __getattr__(self, name: str) -> object:
        return getattr(torch.backends.cudnn, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__"):  # Importing it under another name sets these.
            super().__setattr__(name, value)
        elif hasattr(torch.backends.cudnn, name):
            setattr(torch.backends.cudnn, name, value)
        else:
            raise AttributeError(f"backends.cudnn has no switch {name!r}")


cudnn = _Cudnn("torch.backends.cudnn")
