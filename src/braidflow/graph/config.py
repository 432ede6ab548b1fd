"""A graph's settings."""

from __future__ import annotations

from braidflow.errors import ArgumentError, GraphSetupError

_ORDERS = ("MemoryFirst", "Disable", "SpeedFirst", "OverlapCpuGpu")


class GraphConfig:
    def __init__(self) -> None:
        self._training = False
        self._compiled = False
        self._recompile = True
        self._plans = 16

    @property
    def training(self) -> bool:
        return self._training

    def allow_recompile(self, mode: bool = True) -> None:
        """With False, a call that fits no compiled plan is an error that says what changed."""
        self._recompile = bool(mode)

    def set_plan_cache_size(self, value: int) -> None:
        """Keep at most this many plans, dropping the least recently used."""
        self._plans = _positive("the plan cache size", value)

    def set_outputs_buffer_size(self, value: int = 2) -> None:
        """Has no effect: a call returns when its step has been run."""
        _positive("the outputs buffer size", value)

    def enable_straighten_algorithm(self, mode: str = "MemoryFirst") -> None:
        """Has no effect: ops run in the order in which they were recorded."""
        if mode not in _ORDERS:
            raise ArgumentError(f"the straighten algorithm is one of {_ORDERS}, not {mode!r}")

    def _hint(self, mode: bool = True) -> None:
        """A hint to OneFlow's kernels. It never changes results, and has no effect here."""

    allow_fuse_model_update_ops = allow_fuse_add_to_output = allow_fuse_cast_scale = _hint
    enable_multi_tensor_update = enable_fused_model_update_cast = enable_compress_memory = _hint
    enable_cudnn_conv_heuristic_search_algo = _hint

    def _require_uncompiled(self, what: str) -> None:
        if self._compiled:
            raise GraphSetupError(f"{what} must come before the graph's first call")

    def __repr__(self) -> str:
        return f"(CONFIG:config:GraphConfig(training={self._training}, ))"


def _positive(what: str, value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise ArgumentError(f"{what} is an int of at least 1, not {value!r}")
    return value
