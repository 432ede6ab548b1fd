"""OneFlow's switches for its communication and kernel libraries.

They never change a result in OneFlow. Those of `flow.boxing` change nothing at all here: plans are
chosen by bytes moved, and graphs bucket their all-reduces by themselves. A bad value is still
refused.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from types import ModuleType

import torch

from braidflow._base.errors import ArgumentError

_NCCL_FLAGS = (
    "allow_fuse_all_gather", "allow_fuse_all_reduce", "allow_fuse_broadcast",
    "allow_fuse_mixed_ops", "allow_fuse_reduce", "allow_fuse_reduce_scatter",
    "disable_group_boxing_by_dst_parallel", "enable_all_to_all",
    "enable_use_buffer_to_fuse_all_reduce", "enable_use_compute_stream",
)  # fmt: skip
_NCCL_AMOUNTS = ("set_fusion_max_ops_num", "set_fusion_threshold_mbytes", "set_stream_num")


def _flag(name: str) -> Callable[..., None]:
    def switch(val: bool = True) -> None:
        if not isinstance(val, bool):
            raise ArgumentError(f"{name} takes True or False, not {val!r}")

    return _named(switch, name)


def _amount(name: str) -> Callable[..., None]:
    def switch(val: int) -> None:
        if isinstance(val, bool) or not isinstance(val, int) or val < 0:
            raise ArgumentError(f"{name} takes a whole number that is not negative, not {val!r}")

    return _named(switch, name)


def _named(switch: Callable[..., None], name: str) -> Callable[..., None]:
    switch.__name__ = switch.__qualname__ = name
    switch.__doc__ = "Accepted for OneFlow programs. It has no effect on results or on speed."
    return switch


enable_fusion = _flag("enable_fusion")
NCCL_SWITCHES = {
    **{name: _flag(name) for name in _NCCL_FLAGS},
    **{name: _amount(name) for name in _NCCL_AMOUNTS},
}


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

    def enable_conv_heuristic_search_algo(self, mode: bool) -> None:
        """Choose convolution kernels by rule, and not by timing them."""
        torch.backends.cudnn.benchmark = not mode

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
