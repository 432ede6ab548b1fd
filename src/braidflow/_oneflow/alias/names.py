"""OneFlow's inner modules and what they hold, by path under `oneflow`. To add one, add an entry."""

from __future__ import annotations

import contextlib

import torch

from braidflow._base import torch_internals
from braidflow._compiler.graph.blocks import Block, ModuleBlock, TensorBlock
from braidflow._compiler.graph.config import GraphBlock, GraphBlockType
from braidflow._compiler.ir import scope
from braidflow._oneflow import job_calls, late_names, switches
from braidflow._oneflow.alias import adapters
from braidflow._oneflow.handbuilt import close_job, open_job
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import cfg_class, data_type_of
from braidflow._oneflow.scopes import (
    contexts,
    lazy_mode,
    runtime_mode,
    scope_symbols,
    session,
    symbols,
)
from braidflow._oneflow.undetermined import (
    UndeterminedTensor,
    _default_initializer_for_determining,
    _initialized_job,
    _input_args_is_numpy,
    _input_args_is_tuple_or_list,
    _numpy_initializer_for_determining,
)
from braidflow._tensor.local import Tensor

ONEFLOW_VERSION = "0.9.0"

_SCHEDULERS = (
    "chained_scheduler constant_lr cosine_annealing_lr cosine_annealing_warm_restarts "
    "cosine_decay_lr exponential_lr lambda_lr linear_lr multistep_lr polynomial_lr "
    "reduce_lr_on_plateau sequential_lr step_lr warmup_lr"
)
_OPTIMIZERS = "adadelta adagrad adam adamw lamb lbfgs rmsprop sgd"

# The files in which OneFlow defines public names, and the module that has those names here.
MOVED = {
    **{f"nn.optimizer.{name}": "braidflow.optim.lr_scheduler" for name in _SCHEDULERS.split()},
    **{f"nn.optimizer.{name}": "braidflow.optim" for name in _OPTIMIZERS.split()},
    "nn.optimizer": "braidflow.optim",
    "_oneflow_internal._C": "braidflow._C",
    "nn.module": "braidflow.nn",
    "nn.graph.graph": "braidflow.nn.graph",
    "nn.graph.graph_block": "braidflow.nn.graph",
    "nn.graph.graph_config": "braidflow.nn.graph",
    "amp.autocast_mode": "braidflow.amp",
    "amp.grad_scaler": "braidflow.amp",
    "autograd.autograd": "braidflow.autograd",
    "autograd.autograd_function": "braidflow.autograd",
    "autograd.autograd_mode": "braidflow.autograd",
    "comm.comm_ops": "braidflow.comm",
    "experimental.scope": "braidflow.scope",
    "hub": "braidflow._oneflow.hub",
    "mock_torch": "braidflow._oneflow.mock_torch",
    "framework.dtype": "oneflow",
    "framework.unittest": "braidflow.unittest",
    "test_utils.test_util": "braidflow._oneflow.alias.testing",
    # OneFlow 0.5 keeps the `global_function` API here.
    "compatible.single_client": "oneflow",
    # Up to OneFlow 0.4, the Python sources were under `python`.
    **{f"python.{name}": f"oneflow.{name}" for name in ("eager", "framework", "ops", "serving")},
}

_GRAPH_BUILDING = (
    "BlockScopeContext build_graph_input_arg build_graph_output build_graph_state "
    "graph_build_context make_new_name_scope"
)

# Names in inner modules that are imported at their first use.
LATE = {
    **{f"experimental.{name}": place for name, place in late_names.EXPERIMENTAL.items()},
    **{
        f"{path}.{name}": f"braidflow._oneflow.alias.{file}:{name}"
        for path, file, held in (
            ("_oneflow_internal", "containers", "TensorTuple"),
            ("framework.tensor", "containers", "TensorTuple"),
            ("framework.tensor_tuple_util", "containers", "TensorTuple convert_to_tensor_tuple"),
            ("framework.args_tree", "containers", "ArgsTree NamedArg"),
            ("nn.graph.util", "containers", "ArgsTree NamedArg"),
            ("nn.graph.optimizer", "graph_building", "VariableConfig"),
            ("framework.graph_build_util", "graph_building", _GRAPH_BUILDING),
        )
        for name in held.split()
    },
    **{
        f"_oneflow_internal.distribute.{name}": (
            f"braidflow._oneflow.global_function.distribute:{name}"
        )
        for name in ("BroadcastDistribute", "SplitDistribute", "broadcast", "split")
    },
    "experimental.interface_op_read_and_write.sync_default_session_if_normal": (
        "braidflow._oneflow.global_function.state:sync_default_session_if_normal"
    ),
    "framework.check_point_v2.sync_default_session_if_normal": (
        "braidflow._oneflow.global_function.state:sync_default_session_if_normal"
    ),
    "framework.compile_context.GetCurJobConfigProto": (
        "braidflow._oneflow.global_function.function:current_job_conf"
    ),
    "framework.compiler.InterpretScope": (
        "braidflow._oneflow.global_function.function:interpret_scope"
    ),
    "framework.compiler._JobBuildAndInferCtx": (
        "braidflow._oneflow.global_function.function:job_context"
    ),
    "framework.function_util.global_function_or_identity": (
        "braidflow._oneflow.global_function.function:global_function_or_identity"
    ),
    "ops.get_variable.GenerateVariableOpConf": (
        "braidflow._oneflow.global_function.variables:variable_op_conf"
    ),
}

_MESSAGES = {
    "common.shape": "ShapeProto",
    "common.data_type": " ".join(["DataType", *messages.DataType.keys()]),
    "framework.user_op_attr": "AttrValue",
    "job.scope": "ScopeProto",
    "job.placement": "ParallelConf",
    "job.job": "Job",
    "job.job_set": "ConfigProto",
    "job.resource": "Resource",
    "job.job_conf": "JobConfigProto TrainConf PredictConf JobSignatureDef JobInputDef JobOutputDef",
    "job.initializer_conf": " ".join(
        [name for name in messages.__all__ if "Initialize" in name]
        + ["VarianceNorm", *messages.VarianceNorm.keys()]
        + ["RandomDistribution", *messages.RandomDistribution.keys()]
    ),
    "job.regularizer_conf": "RegularizerConf L1L2RegularizerConf",
    "operator.op_conf": " ".join(
        ["OperatorConf", *(name for name in messages.__all__ if name.endswith("OpConf"))]
    ),
    "operator.interface_blob_conf": "InterfaceBlobConf",
    "record.record": "OFRecord Feature BytesList FloatList DoubleList Int32List Int64List",
    "register.logical_blob_id": "LogicalBlobId",
    "serving.saved_model": "SavedModel GraphDef",
}

MODULES: dict[str, dict[str, object]] = {
    "_oneflow_internal": {
        "Size": torch.Size,
        "Tensor": Tensor,
        "dtype": torch.dtype,
        "CudaGetDeviceCount": torch.cuda.device_count,
        "device": torch.device,
        "lazy_mode": lazy_mode,
        "GetCurrentScope": scope.current_scope,
        "JobBuildAndInferCtx_Open": open_job,
        "JobBuildAndInferCtx_Close": close_job,
        "JobBuildAndInferCtx_GetCurrentJobName": job_calls.current_job_name,
        "CurJobBuildAndInferCtx_Complete": job_calls.complete_job,
        "MutableCfgAttrMap": dict,
        "cpu_broadcast": adapters.broadcast_bytes,
    },
    "_utils": {
        "_flatten_dense_tensors": torch_internals.flatten_dense_tensors,
        "_unflatten_dense_tensors": torch_internals.unflatten_dense_tensors,
    },
    "_oneflow_internal.autograd.Function": {
        "FunctionCtx": torch.autograd.function.BackwardCFunction
    },
    "_oneflow_internal.eager": {"Sync": adapters.synchronize},
    "_oneflow_internal.one": {
        "FeedInputOpExpr": job_calls.FeedInputOpExpr,
        "FeedVariableOpExpr": job_calls.FeedVariableOpExpr,
        "FetchOutputOpExpr": job_calls.FetchOutputOpExpr,
    },
    "_oneflow_internal.deprecated": {
        "GetProtoDtype4OfDtype": data_type_of,
        "LogicalRun": adapters.run_with_builder,
        "PhysicalRun": adapters.run_with_builder,
        "InstructionsBuilder": scope_symbols.InstructionsBuilder,
    },
    "asyncs": {"Thread": adapters.WorkerThread, "thread": contextlib.nullcontext},
    "jit": {
        "script": adapters.script,
        "ignore": adapters.ignore,
        "unused": adapters.script,
        "_script_if_tracing": adapters.script,
        "is_scripting": torch.jit.is_scripting,
        "is_tracing": torch.jit.is_tracing,
    },
    "profiler": {
        "ProfilerActivity": torch.profiler.ProfilerActivity,
        "record_function": torch.profiler.record_function,
        "profile": adapters.profile,
        "range_push": adapters.range_push,
        "range_pop": adapters.range_pop,
        "profiler_start": adapters.profiler_start,
        "profiler_stop": adapters.profiler_stop,
        "nvtx_start": adapters.marked,
        "nvtx_end": adapters.marked,
    },
    "support.env_var_util": {
        "parse_boolean_from_env": adapters.parse_boolean_from_env,
        "string_to_bool": adapters.string_to_bool,
    },
    "sysconfig": {
        "get_cuda_version": adapters.cuda_version,
        "with_cuda": torch.backends.cuda.is_built,
        "with_mlir": lambda: False,
        "with_rdma": lambda: False,
    },
    "version": {"__version__": ONEFLOW_VERSION},
    "nn.graph": {"Proxy": Block, "GraphBlock": GraphBlock},
    "nn.graph.proxy": {"Proxy": Block, "ProxyModule": ModuleBlock, "ProxyTensor": TensorBlock},
    "nn.graph.block": {
        "Block": Block,
        "ModuleBlock": ModuleBlock,
        "TensorBlock": TensorBlock,
        "BlockType": GraphBlockType,
        "ProxyModule": ModuleBlock,
        "ProxyTensor": TensorBlock,
    },
    "eager.interpreter_callback": {
        "AddScopeToStorage": scope_symbols.add_scope,
        "MakeScopeSymbol": adapters.make_scope_symbol,
    },
    "eager.symbol_storage": {
        "HasSymbol4Id": symbols.has_symbol,
        "GetSymbol4Id": symbols.get_symbol,
        "SetSymbol4Id": symbols.set_symbol,
        "HasSymbol4SerializedScopeProto": scope_symbols.has_scope,
        "GetSymbol4SerializedScopeProto": scope_symbols.get_scope,
        "SetSymbol4SerializedScopeProto": scope_symbols.set_scope,
    },
    "framework.attr_util": {
        "SetProtoAttrValue": session.set_attr_value,
        "SetAttrValue": session.set_attr_value,
        "get_nested_attribute": switches.get_nested_attribute,
    },
    "framework.config_util": {
        **switches.API,
        "api_attrs_and_type": switches.api_attrs_and_type,
        "api_load_library": switches.load_library,
    },
    "framework.balanced_splitter": {
        "BalancedPartNums": adapters.balanced_sizes,
        "BalancedRanges": adapters.balanced_ranges,
    },
    "framework.check_point_v2": {"_broadcast_py_object": adapters.broadcast_object},
    "framework.c_api_util": {
        "JobBuildAndInferCtx_Open": open_job,
        "CurJobBuildAndInferCtx_SetJobConf": job_calls.set_job_conf,
        "GetCurrentJob": job_calls.current_job_message,
    },
    "framework.distribute": {
        "DistributeConsistentStrategy": contexts.ConsistentView,
        "DistributeMirroredStrategy": contexts.MirroredView,
    },
    "framework.env_util": {"HasAllMultiClientEnvVars": session.has_whole_environment},
    "framework.graph_build_util": {
        "lazy_mode": lazy_mode,
        "scope_to_proto": adapters.scope_to_proto,
        "JobBuildAndInferCtx": job_calls.JobBuildAndInferCtx,
        "GraphBlockType": GraphBlockType,
    },
    "framework.hob": {
        "in_normal_mode": adapters.mode_test(runtime_mode.NORMAL_MODE),
        "in_global_mode": adapters.mode_test(runtime_mode.GLOBAL_MODE),
        "in_device_mode": adapters.mode_test(runtime_mode.DEVICE_MODE),
    },
    "framework.multi_client_session": {"MultiClientSession": session.MultiClientSession},
    "framework.placement_context": {
        "EmptyPlacementScope": contexts.EmptyPlacementScope,
        "GlobalModePlacementScope": contexts.GlobalModePlacementScope,
    },
    "framework.placement_util": {
        "GetDefaultMachineDeviceIds": symbols.default_devices,
        "GetNormalModePlacementScope": contexts.NormalModePlacementScope,
        "GetGlobalModePlacementScope": adapters.global_mode_placement_scope,
    },
    "framework.runtime_mode": {
        "NORMAL_MODE": runtime_mode.NORMAL_MODE,
        "GLOBAL_MODE": runtime_mode.GLOBAL_MODE,
        "DEVICE_MODE": runtime_mode.DEVICE_MODE,
        "CurrentMode": runtime_mode.current_mode,
        "ModeScope": runtime_mode.mode_scope,
    },
    "framework.scope_symbol": {
        "ScopeSymbol": scope_symbols.ScopeSymbol,
        "BuildInitialScope": adapters.build_initial_scope,
        "MakeParallelConf": adapters.make_parallel_conf,
    },
    "framework.scope_util": {
        "current_scope": scope.current_scope,
        "ScopeContext": scope.entered,
        "MakeScope": adapters.make_scope,
        "MakeInitialScope": adapters.make_initial_scope,
    },
    "framework.session_context": {"GetDefaultSession": session.default_session},
    "framework.tensor": {
        "Tensor": Tensor,
        "UndeterminedTensor": UndeterminedTensor,
        "_default_initializer_for_determining": _default_initializer_for_determining,
        "_initialized_job": _initialized_job,
        "_input_args_is_numpy": _input_args_is_numpy,
        "_input_args_is_tuple_or_list": _input_args_is_tuple_or_list,
        "_numpy_initializer_for_determining": _numpy_initializer_for_determining,
    },
}

for _path, _names in _MESSAGES.items():
    _held = MODULES[f"core.{_path}_pb2"] = {n: getattr(messages, n) for n in _names.split()}
    MODULES[f"_oneflow_internal.oneflow.core.{_path}"] = {
        name: cfg_class(value) if isinstance(value, type) else value
        for name, value in _held.items()
    }

# Programs pass these around as names of activations. No message of ours has such a field.
MODULES["core.operator.op_conf_pb2"].update(kNone=0, kTanH=1, kSigmoid=2, kRelu=3)

# The modules of `MODULES` and `LATE`, and the packages above them that braidflow does not have.
_leaves = [
    *MODULES,
    *(path.rpartition(".")[0] for path in LATE),
    "compatible",
    "python",
    "test_utils",
]
INNER_PATHS = {
    path.rsplit(".", levels)[0] for path in _leaves for levels in range(path.count(".") + 1)
} - {"nn", "nn.graph"}
