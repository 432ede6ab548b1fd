"""The settings of a graph, and those of each of its blocks."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import math
import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from braidflow._base.errors import ArgumentError, GraphAttributeError, GraphSetupError
from braidflow._base.missing_names import FixedAttributes
from braidflow._compiler.ir.options import Options, Zero
from braidflow._compiler.ir.scope import Scope, current_scope, entered
from braidflow._compiler.passes.schedules import SCHEDULES
from braidflow._compiler.runtime.optimizers import Trainer
from braidflow._compiler.trace.recorder import OUTSIDE_ADVICE
from braidflow._tensor.layout.layout import Placement

if TYPE_CHECKING:
    from braidflow._compiler.search.search import AutomaticLayout

_STRAIGHTEN_ALGORITHMS = ("MemoryFirst", "Disable", "SpeedFirst", "OverlapCpuGpu")


@dataclasses.dataclass(frozen=True)
class Conventions:
    """The choices in which a front end may differ from PyTorch, whose own are the defaults."""

    freezes_modes: bool = False
    """Modules keep their train or eval mode of the graph's first call."""
    exact_accumulation: bool = True
    """The default for `exact` in `set_gradient_accumulation_steps`."""
    cuts_by_shard: bool = False
    """With `exact=False`, a micro-batch takes a part of each rank's shard, not adjacent rows."""
    writes_callers_tensors: bool = True
    """In-place ops on inputs and free tensors change the real ones, as those on variables do."""
    takes_first_seed: bool = False
    """`build` may seed the generator before its first draw. Later calls draw on from there."""
    finds_modules: bool = True
    """`Graph.trace` takes the modules that its function reaches, and the steps that it takes."""
    outside_advice: str = OUTSIDE_ADVICE
    """What the warning about a parameter that is in none of the graph's modules goes on to say."""
    trainer: type[Trainer] = Trainer
    """The class that says which rates an update uses, and what becomes of the scheduler."""


class GraphConfig(FixedAttributes):
    """A graph's settings. Most are fixed by its first call."""

    _job_scope: ClassVar[Callable[[GraphConfig], Scope]]
    """Return the scope to record in. It has the job's config, so OneFlow's layer attaches this."""

    def __init__(self) -> None:
        self._training = False
        self._compiled = False
        self._recompile = True
        self._plans = 16
        self._conventions = Conventions()
        self._exact: bool | None = None
        self._names_schedule = False
        self._options = Options()
        self._automatic: AutomaticLayout | None = None
        self._search_settings: dict[str, Any] = {}
        self._amp_dtype: torch.dtype | None = None
        self._job_name = ""
        self._coming_shapes: list[tuple[tuple[int, ...], ...]] = []
        """The inputs' shapes in calls that follow the first, if all ranks know them. Sizes that
        differ are free from the start, which saves a compilation."""

    @property
    def _memory_limit(self) -> float | None:
        return self._search_settings.get("memory_limit")

    @property
    def _is_exact(self) -> bool:
        return self._conventions.exact_accumulation if self._exact is None else self._exact

    @property
    def training(self) -> bool:
        """Whether the graph has an optimizer."""
        return self._training

    def enable_amp(self, mode: bool = True, *, dtype: torch.dtype = torch.float16) -> None:
        """Run matmuls and convolutions in `dtype`. Parameters stay as they are."""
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
        """Choose among "1f1b", "gpipe", "interleaved" and "zero_bubble".

        The default is "1f1b", or "zero_bubble" if that is predicted to be faster and no larger.
        """
        if name not in SCHEDULES:
            raise ArgumentError(f"the pipeline schedule is one of {list(SCHEDULES)}, not {name!r}")
        self._set("set_pipeline_schedule", schedule=name)
        self._names_schedule = True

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

    def set_memory_limit(self, value: float | None) -> None:
        """Fit a step's tensors in this many bytes a rank, by recomputing the cheapest results."""
        self._require_uncompiled("set_memory_limit")
        limit = None if value is None else _above_zero("the memory limit", value)
        self._tune_search(memory_limit=limit)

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
        from braidflow._compiler.search.search import AutomaticLayout, SearchSettings

        self._require_uncompiled("enable_auto_parallel")
        if layout is not None and (memory_limit is not None or stages != 1):
            raise ArgumentError("a saved layout has its own stages and memory: give it alone")
        limit = None if memory_limit is None else _above_zero("memory_limit", memory_limit)
        settings = self._search_settings.copy()
        settings["memory_limit"] = limit or self._memory_limit
        request = SearchSettings(stages=_positive("stages", stages), cluster=cluster, **settings)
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
        if mode not in _STRAIGHTEN_ALGORITHMS:
            raise ArgumentError(
                f"the straighten algorithm is one of {_STRAIGHTEN_ALGORITHMS}, not {mode!r}"
            )

    def _hint(self, mode: bool = True) -> None:
        """A hint to OneFlow's kernels. It never changes results, and has no effect here."""

    allow_fuse_model_update_ops = allow_fuse_add_to_output = allow_fuse_cast_scale = _hint
    enable_multi_tensor_update = enable_fused_model_update_cast = enable_compress_memory = _hint
    enable_cudnn_conv_heuristic_search_algo = _hint
    enable_auto_parallel_trunk_algo = enable_auto_parallel_sbp_collector = _hint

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


class GraphBlockType:
    """What a block stands for, as its `type` says."""

    MODULE = "MODULE"
    PARAMETER = "PARAMETER"
    BUFFER = "BUFFER"


class GraphBlock:
    """A block's name, scope and settings."""

    name_prefix: str
    name: str
    type: str

    def __init__(self, name_prefix: str, name: str, type: str) -> None:
        vars(self).update(name_prefix=name_prefix, name=name, type=type)

    def __setattr__(self, name: str, value: object) -> None:
        if not (name.startswith("_") or name in vars(self) or hasattr(type(self), name)):
            close = difflib.get_close_matches(name, [n for n in dir(self) if n[0] != "_"], n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise GraphAttributeError(f"{type(self).__name__} has no setting {name!r}{hint}")
        super().__setattr__(name, value)

    @property
    def scope(self) -> Scope:
        raise NotImplementedError

    @property
    def prev_scope(self) -> Scope:
        """The scope around the block's own."""
        parent = self.scope.parent
        assert parent is not None
        return parent

    def scope_context(self) -> contextlib.AbstractContextManager[Scope]:
        return entered(self.scope)


class GraphTensor(GraphBlock):
    """The name and scope of a parameter or a buffer, which `block.to(GraphTensor)` returns."""

    def __init__(self, owner: GraphModule, name: str, type: str) -> None:
        super().__init__(f"{owner.name_prefix}{owner.name}.", name, type)
        self._owner = owner

    @property
    def scope(self) -> Scope:
        """A child of its module's scope."""
        return self._owner._expected_scope().child(self.name_prefix + self.name)


class GraphModule(GraphBlock):
    """A module's settings in a graph, which `block.to(GraphModule)` returns.

    Blocks that are called within this one inherit them.
    """

    def __init__(self, name_prefix: str, name: str, config: GraphConfig) -> None:
        super().__init__(name_prefix, name, GraphBlockType.MODULE)
        self._config = config
        self._parent: GraphModule | None = None
        self._has_forward = True
        self._is_executing_forward = False
        self._scope: Scope | None = None
        self._home: Placement | None = None
        """Where the block runs, if it marks a stage of a pipeline."""
        self._stage_id: int | None = None
        self._stage_placement: Placement | None = None
        self._checkpointing: bool | None = None
        self._in_modes: Callable[[], contextlib.AbstractContextManager[None]] = (
            contextlib.nullcontext
        )
        """Applies the train or eval modes that the graph keeps. Saving a model needs them too."""
        self._inputs: list[str] = []
        self._outputs: list[str] = []
        """Summaries of the tensors of the latest call, for printing."""

    @property
    def scope(self) -> Scope:
        """The block's own scope: a child of the one that was current at its first use."""
        if self._scope is None:
            self._scope = self._derived_from(current_scope())
        return self._scope

    def set_stage(self, stage_id: int | None = None, placement: Placement | None = None) -> None:
        """Name the block's pipeline stage. With a placement, its tensor inputs are moved there."""
        self._config._require_uncompiled("set_stage")
        if stage_id is not None and (not isinstance(stage_id, int) or stage_id < 0):
            raise ArgumentError(f"a stage id is an int from 0, not {stage_id!r}")
        if placement is not None and not isinstance(placement, Placement):
            raise TypeError(f"placement must be a flow.placement, not {placement!r}")
        self._stage_id, self._stage_placement = stage_id, placement

    @property
    def stage_id(self) -> int | None:
        """The pipeline stage that `set_stage` has named."""
        return self._stage_id

    @stage_id.setter
    def stage_id(self, value: int | None) -> None:
        warnings.warn("assigning stage_id is now set_stage(...)", DeprecationWarning, stacklevel=2)
        self.set_stage(value, self._stage_placement)

    @property
    def stage_placement(self) -> Placement | None:
        """Where `set_stage` has put the block."""
        return self._stage_placement

    @property
    def activation_checkpointing(self) -> bool | None:
        """Whether backward recomputes the block's forward, instead of keeping its activations."""
        return self._checkpointing

    @activation_checkpointing.setter
    def activation_checkpointing(self, value: bool | None) -> None:
        self._config._require_uncompiled("activation_checkpointing")
        self._checkpointing = None if value is None else bool(value)

    @property
    def _keeps_mode(self) -> bool:
        return self._config._conventions.freezes_modes and self._config._compiled

    def _expected_scope(self) -> Scope:
        """Return the scope that the block will likely have, without fixing it.

        A weight may be read before its module is called, and from another scope.
        """
        if self._scope is not None:
            return self._scope
        caller = self._parent
        while caller is not None and not caller._has_forward:
            caller = caller._parent
        return self._derived_from(caller._expected_scope() if caller else current_scope())

    def _derived_from(self, outer: Scope) -> Scope:
        """Make the scope, with the settings of the blocks above that have none open.

        A `ModuleList`, for one, is never called, and its members still inherit from it.
        """
        active = set()
        link: Scope | None = outer
        while link is not None:
            active.add(link)
            link = link.parent
        stage = checkpointing = home = None
        block: GraphModule | None = self
        while block is not None and block._scope not in active:
            if stage is None:
                stage, home = block._stage_id, block._home
            if checkpointing is None:
                checkpointing = block._checkpointing
            block = block._parent
        return outer.child(
            self.name_prefix + self.name,
            stage=stage,
            checkpointing=checkpointing,
            placement=home,
            is_module=True,
        )

    def __repr__(self) -> str:
        settings = {"stage_id": self._stage_id, "activation_checkpointing": self._checkpointing}
        shown = "".join(f"{key}={value}, " for key, value in settings.items() if value is not None)
        return f"(GraphModule:{self.name_prefix}{self.name}({shown}))"
