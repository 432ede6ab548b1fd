"""A graph's settings."""

from __future__ import annotations

import dataclasses
import math
import os
from typing import TYPE_CHECKING, Any

import torch

from braidflow._base.errors import ArgumentError, GraphSetupError
from braidflow._base.missing_names import FixedAttributes
from braidflow._compiler.ir.options import Options, Zero
from braidflow._compiler.ir.scope import ROOT, Scope
from braidflow._compiler.passes.schedules import SCHEDULES

if TYPE_CHECKING:
    from braidflow._compiler.search.search import AutomaticLayout

_ORDERS = ("MemoryFirst", "Disable", "SpeedFirst", "OverlapCpuGpu")


@dataclasses.dataclass(frozen=True)
class Conventions:
    """The choices in which a front end may differ from PyTorch, whose own are the defaults."""

    freezes_modes: bool = False
    """Modules keep their train or eval mode of the graph's first call."""
    exact_accumulation: bool = True
    """The default for `exact` in `set_gradient_accumulation_steps`."""
    cuts_by_shard: bool = False
    """With `exact=False`, a micro-batch takes a part of each rank's shard, not adjacent rows."""


class GraphConfig(FixedAttributes):
    """A graph's settings. Most are fixed by its first call."""

    def __init__(self) -> None:
        self._training = False
        self._compiled = False
        self._recompile = True
        self._plans = 16
        self._conventions = Conventions()
        self._exact: bool | None = None
        self._options = Options()
        self._automatic: AutomaticLayout | None = None
        self._search_settings: dict[str, Any] = {}
        self._amp_dtype: torch.dtype | None = None
        self._job_name = ""

    @property
    def _is_exact(self) -> bool:
        return self._conventions.exact_accumulation if self._exact is None else self._exact

    @_is_exact.setter
    def _is_exact(self, value: bool) -> None:
        self._conventions = dataclasses.replace(self._conventions, exact_accumulation=value)

    @property
    def _freezes_modes(self) -> bool:
        return self._conventions.freezes_modes

    @_freezes_modes.setter
    def _freezes_modes(self, value: bool) -> None:
        self._conventions = dataclasses.replace(self._conventions, freezes_modes=value)

    @property
    def _cuts_by_shard(self) -> bool:
        return self._conventions.cuts_by_shard

    @_cuts_by_shard.setter
    def _cuts_by_shard(self, value: bool) -> None:
        self._conventions = Conventions(self._freezes_modes, not value, value)

    @property
    def training(self) -> bool:
        return self._training

    def enable_amp(self, mode: bool = True, *, dtype: torch.dtype = torch.float16) -> None:
        """Run matrix products and convolutions in `dtype`. Parameters stay as they are."""
        self._require_uncompiled("enable_amp")
        if dtype not in (torch.float16, torch.bfloat16):
            raise ArgumentError(f"mixed precision is float16 or bfloat16, not {dtype}")
        self._amp_dtype = dtype if mode else None

    def enable_kernel_fusion(self, mode: bool = True) -> None:
        """Compile the step's small ops and its update into fused kernels, cached on disk.

        This needs a C++ compiler; without one the graph warns, and runs as it otherwise would.
        """
        self._set("enable_kernel_fusion", fused=bool(mode))

    def set_gradient_accumulation_steps(self, value: int, *, exact: bool | None = None) -> None:
        """Take each call's step in `value` micro-batches, with the whole batch's numbers.

        With `exact=False`, `build` sees one micro-batch, and their gradients are averaged.
        """
        count = _positive("the number of accumulation steps", value)
        self._set("set_gradient_accumulation_steps", micro_batches=count)
        self._exact = None if exact is None else bool(exact)

    def set_pipeline_schedule(self, name: str) -> None:
        """Choose among "1f1b" (the default), "gpipe", "interleaved" and "zero_bubble"."""
        if name not in SCHEDULES:
            raise ArgumentError(f"the pipeline schedule is one of {list(SCHEDULES)}, not {name!r}")
        self._set("set_pipeline_schedule", schedule=name)

    def enable_zero(
        self,
        mode: bool = True,
        *,
        stage: int = 2,
        shard_min_size: int = 1024,
        shard_restore_level: int = 1,
    ) -> None:
        """Split optimizer state (stage 1), gradients too (2) or parameters too (3) among ranks."""
        if stage not in (1, 2, 3):
            raise ArgumentError(f"the ZeRO stage is 1, 2 or 3, not {stage!r}")
        if shard_restore_level not in (0, 1, 2):
            raise ArgumentError(f"shard_restore_level is 0, 1 or 2, not {shard_restore_level!r}")
        zero = Zero(stage, _positive("shard_min_size", shard_min_size), shard_restore_level > 0)
        self._set("enable_zero", zero=zero if mode else None)

    def set_zero_redundancy_optimizer_mode(self, mode: str = "distributed_split") -> None:
        """The older spelling of `enable_zero(stage=1)`."""
        if mode not in ("distributed_split", "non_distributed"):
            raise ArgumentError(
                f'the mode is "distributed_split" or "non_distributed", not {mode!r}'
            )
        self.enable_zero(stage=1)

    def enable_sequence_parallel(self, mode: bool = True, *, dim: int = 1) -> None:
        """Between tensor-parallel layers, split activations along `dim` instead of copying them."""
        if dim not in (0, 1):
            raise ArgumentError(f"the sequence is axis 0 or 1 of an activation, not {dim!r}")
        self._set("enable_sequence_parallel", sequence_axis=dim if mode else None)

    def enable_auto_parallel(
        self,
        mode: bool = True,
        *,
        memory_limit: float | None = None,
        stages: int = 1,
        cluster: str | os.PathLike[str] | None = None,
        layout: str | os.PathLike[str] | None = None,
    ) -> None:
        """Search every op's and variable's SBP for the least predicted time.

        `memory_limit` is in bytes a rank, `stages` asks for a pipeline, and `cluster` is a file
        that describes the machines. `layout` is a file from `save_layout`, used without a search.
        """
        from braidflow._compiler.search.search import AutomaticLayout, Request

        self._require_uncompiled("enable_auto_parallel")
        if layout is not None and (memory_limit is not None or stages != 1):
            raise ArgumentError("a saved layout has its own stages and memory: give it alone")
        limit = None if memory_limit is None else _above_zero("memory_limit", memory_limit)
        request = Request(limit, _positive("stages", stages), cluster, **self._search_settings)
        self._automatic = AutomaticLayout(request, layout) if mode else None

    def enable_auto_parallel_ignore_user_sbp_config(self, mode: bool = True) -> None:
        """Let the search drop the SBPs that `build` gives to `to_global`."""
        self._tune_search(ignores_user_sbp=bool(mode))

    def set_auto_parallel_computation_cost_ratio(self, ratio: float) -> None:
        """Weigh computing against transfers. The default, 0.05, is the cluster as described."""
        self._tune_search(compute_weight=_above_zero("the cost ratio", ratio) / 0.05)

    def set_auto_parallel_wait_time(self, cost: float) -> None:
        """Weigh each transfer's latency. The default, 1.65e4, is the cluster as described."""
        self._tune_search(latency_weight=cost and _above_zero("the wait time", cost) / 1.65e4)

    def _tune_search(self, **settings: Any) -> None:
        self._require_uncompiled("a setting of the search")
        self._search_settings |= settings
        if self._automatic is not None:
            self._automatic.request = dataclasses.replace(self._automatic.request, **settings)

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
    enable_auto_parallel_trunk_algo = enable_auto_parallel_sbp_collector = _hint

    def _job_scope(self) -> Scope:
        """Return the scope to record in. OneFlow's layer replaces this, to add the job's config."""
        return ROOT.child(self._job_name, is_module=True)

    def _set(self, what: str, **options: Any) -> None:
        self._require_uncompiled(what)
        self._options = dataclasses.replace(self._options, **options)

    def _require_uncompiled(self, what: str) -> None:
        if self._compiled:
            raise GraphSetupError(f"{what} must come before the graph's first call")

    def __repr__(self) -> str:
        return f"(CONFIG:config:GraphConfig(training={self._training}, ))"


def _above_zero(what: str, value: float) -> float:
    if not isinstance(value, (int, float)) or not 0 < value < math.inf:
        raise ArgumentError(f"{what} is a positive number, not {value!r}")
    return value


def _positive(what: str, value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise ArgumentError(f"{what} is an int of at least 1, not {value!r}")
    return value
