"""The settings of one global function."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from braidflow._base.errors import ArgumentError
from braidflow._base.missing_names import FixedAttributes, absence, explain_absent_members
from braidflow._oneflow.global_function.config import _ignore
from braidflow._oneflow.initializer_confs import require_initializer
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import cfg_class, data_type_of
from braidflow._oneflow.scopes import contexts

_TUNING_PREFIXES = (
    "cudnn_", "enable_cudnn", "enable_fuse_", "enable_inplace", "prune_", "use_xla", "use_tensorrt",
    "use_openvino", "enable_reuse_mem", "use_memory_allocation_", "static_mem_alloc_",
    "all_reduce_", "enable_all_reduce_", "disable_all_reduce_", "concurrency_width",
    "use_boxing_v2",
    "use_nccl_", "enable_nccl", "enable_non_distributed_optimizer", "non_distributed_optimizer_",
    "optimizer_placement_optimization_", "enable_gradients_stats_aggregation",
    "do_parallel_cast_before_widening_type_cast", "enable_keep_header_only",
    "enable_float_compute_for_half_gemm",
)  # fmt: skip


@dataclass(slots=True)
class FunctionAttribute:
    default_placement_scope: (
        contexts.EmptyPlacementScope | contexts.GlobalModePlacementScope | None
    ) = None
    default_distribute_strategy: contexts.View | None = None
    tables: frozenset[str] = frozenset()
    """The variables of which only the rows with a gradient are updated."""
    primary_lr: float | None = None
    model_update_conf: Mapping[str, Mapping[str, float]] | None = None


@dataclass
class FunctionDesc:
    job_func: Any = None
    job_config_proto: Any = field(default_factory=cfg_class(messages.JobConfigProto))
    function_attribute: FunctionAttribute = field(default_factory=FunctionAttribute)

    def _copy_for(self, job_func: Callable[..., object]) -> FunctionDesc:
        conf = self.job_config_proto
        return FunctionDesc(job_func, type(conf)(conf), copy.copy(self.function_attribute))


class FunctionConfig(FixedAttributes):
    """Settings for `global_function`, which copies them when it decorates."""

    _assignable = ("function_desc",)

    def __init__(self) -> None:
        self.function_desc = FunctionDesc()

    @property
    def train(self) -> _TrainConfig:
        """The settings of training."""
        return _TrainConfig(self.function_desc)

    def default_data_type(self, value: torch.dtype) -> None:
        """The dtype of variables and constants that name none."""
        self.function_desc.job_config_proto.set_default_data_type(data_type_of(value))

    def default_logical_view(self, value: object) -> None:
        """`flow.scope.consistent_view()` or `mirrored_view()`."""
        if not isinstance(value, contexts.View):
            raise ArgumentError(f"expected consistent_view() or mirrored_view(), not {value!r}")
        self.function_desc.function_attribute.default_distribute_strategy = value

    default_distribute_strategy = default_logical_view

    def default_placement_scope(self, value: object) -> None:
        """The devices of ops that name none: a `flow.scope.placement(...)`."""
        kinds = contexts.EmptyPlacementScope, contexts.GlobalModePlacementScope
        if not isinstance(value, kinds):
            raise ArgumentError(f"expected flow.scope.placement(...), not {value!r}")
        self.function_desc.function_attribute.default_placement_scope = value

    def default_initializer_conf(self, value: object) -> None:
        """The initializer of variables that name none."""
        require_initializer(value)
        self.function_desc.job_config_proto.set_default_initializer_conf(value)

    def default_initialize_with_snapshot_path(self, value: str | os.PathLike[str]) -> None:
        """Start each new variable from this snapshot, if it is there."""
        conf = self.function_desc.job_config_proto
        conf.set_default_initialize_with_snapshot_path(os.fspath(value))

    def enable_auto_mixed_precision(self, value: bool = True) -> None:
        """Record the body under autocast."""
        self.function_desc.job_config_proto.set_enable_auto_mixed_precision(value)

    def indexed_slices_optimizer_conf(
        self, value: Mapping[str, Mapping[str, Sequence[str]]]
    ) -> None:
        """Update only those rows of these variables that have a gradient, as `LazyAdam` does.

        `value` is `{"include_op_names": {"op_name": names}}`.
        """
        match value:
            case {"include_op_names": {"op_name": [*names]}} if len(value) == 1:
                self.function_desc.function_attribute.tables = frozenset(names)
            case _:
                form = '{"include_op_names": {"op_name": [...]}}'
                raise ArgumentError(f"expected {form}, not {value!r}")

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith(_TUNING_PREFIXES):
            return _ignore
        reason = absence(f"oneflow.FunctionConfig.{name}", dir(self))
        raise AttributeError(f"FunctionConfig has no setter {name!r}: {reason}")


explain_absent_members(FunctionConfig, "FunctionConfig")


class _TrainConfig(FixedAttributes):
    def __init__(self, desc: FunctionDesc) -> None:
        self._desc = desc

    def num_gradient_accumulation_steps(self, value: int) -> None:
        """Cut each call's batch into this many micro-batches."""
        if type(value) is not int or value < 1:
            raise ArgumentError(f"num_gradient_accumulation_steps is an int from 1, not {value!r}")
        self._desc.job_config_proto.set_num_gradient_accumulation_steps(value)

    def primary_lr(self, value: float) -> None:
        """The fixed learning rate for `model_update_conf`."""
        self._desc.job_config_proto.mutable_train_conf()
        self._desc.function_attribute.primary_lr = value

    def model_update_conf(self, value: Mapping[str, Mapping[str, float]]) -> None:
        """The optimizer, such as `{"adam_conf": {}}`, for a body that only calls `add_loss`."""
        self._desc.job_config_proto.mutable_train_conf()
        self._desc.function_attribute.model_update_conf = copy.deepcopy(value)
