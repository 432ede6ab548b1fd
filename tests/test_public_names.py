"""Names that have been released keep importing, and public modules only gather them."""

import ast
import importlib
import json
import pkgutil
import re
from pathlib import Path

import pytest

import braidflow

PACKAGE = Path(braidflow.__file__).parent

# A path, and the names in it. Add to this list, and remove nothing.
RELEASED = """
braidflow: CheckpointManager FunctionConfig Tensor _C __version__ amp arange as_oneflow batch_gather
    bfloat16 broadcast_like cast checkpoint clear_default_session comm config constant
    constant_initializer convert_oneflow_dtype_to_numpy_dtype current_scope deferred deform_conv2d
    demo device distribute dtypes empty_initializer env equal errors expand_dims eye flatten float16
    gather_nd get_all_variables get_variable global_function global_to_global
    glorot_normal_initializer glorot_uniform_initializer identity in_top_k int32 job
    kaiming_initializer launch layers load load_pretrained load_variables local_to_global
    manual_seed math nms nn one_hot ones ones_initializer optim optimizer parallel placement
    quick_gelu randn random_normal_initializer random_uniform_initializer regularizers roi_align
    save save_pretrained
    saved_model sbp scatter_nd scope serving slice slice_update sync_default_session tensor
    tensor_scatter_nd_update testing to_consistent to_global to_local train
    truncated_normal_initializer typing variance_scaling_initializer xavier_normal_initializer
    xavier_uniform_initializer zeros zeros_initializer
braidflow.amp: GradScaler StaticGradScaler
braidflow.boxing: enable_fusion nccl
braidflow.checkpoint: BackgroundSave get save
braidflow.comm: all_gather all_gather_into_tensor all_reduce all_to_all barrier broadcast gather
    recv reduce reduce_scatter reduce_scatter_tensor scatter send
braidflow.config: cpu_device_num gpu_device_num machine_num
braidflow.demo: byte_gpt
braidflow.demo.byte_gpt: ByteGPT TENSOR_PARALLEL
braidflow.distribute: BroadcastDistribute SplitDistribute broadcast split
braidflow.distributed: launch
braidflow.env: all_device_placement destory_rdma get_local_rank get_node_size get_rank
    get_world_size init init_rdma rdma_is_initialized
braidflow.errors: AnnotationError ArgumentError ArgumentTypeError BackwardError BraidflowError
    CheckpointError CollectiveError FunctionError GraphArgumentError GraphAttributeError
    GraphSetupError InferenceInputError JobError LaunchError LayoutError LazyItemError
    LazyValueError MessageError MissingExtraError MissingLayoutError NoCheckpointError
    OptimizerError PlanningError RankError RecompileError SavedModelError ScopeError SessionError
    ShapeError SimulatedCall SymbolError TensorKindError UnsuitableCheckpointError UnsupportedError
    VariableError
braidflow.job: Job build current load
braidflow.layers: batch_normalization batch_normalization_add_relu batch_normalization_relu conv2d
    dense layer_norm
braidflow.math: abs add add_n argmax divide equal exp gelu greater greater_equal less less_equal log
    maximum minimum multiply not_equal pow reduce_max reduce_mean reduce_min reduce_sum relu rsqrt
    sigmoid sqrt square subtract tanh
braidflow.nn: CombinedMarginLoss CrossEntropyLoss Dropout Embedding FusedBatchNorm1d
    FusedBatchNorm2d FusedBatchNorm3d FusedMLP Graph Linear Module ModuleDict Parameter QuickGELU
    RMSLayerNorm ReLU Sequential avg_pool2d bias_add conv2d dropout functional graph max_pool2d
    parallel relu sigmoid_cross_entropy_with_logits softmax softmax_cross_entropy_with_logits
    sparse_softmax_cross_entropy_with_logits
braidflow.nn.Graph: trace
braidflow.nn.functional: combined_margin_loss mse_loss sparse_softmax_cross_entropy
braidflow.nn.graph: GraphBlockType GraphConfig GraphModule GraphTensor Report
braidflow.nn.parallel: DistributedDataParallel
braidflow.optim: Adadelta Adagrad Adam AdamW LAMB LARS Optimizer RMSprop SGD lr_scheduler
braidflow.optim.lr_scheduler: ChainedScheduler ConstantLR CosineAnnealingLR
    CosineAnnealingWarmRestarts CosineDecayLR ExponentialLR LRScheduler LambdaLR LinearLR
    MultiStepLR PolynomialLR ReduceLROnPlateau SequentialLR StepLR WarmupLR
braidflow.optimizer: Adam AdamW CosineScheduler ExponentialScheduler LAMB LARS
    PiecewiseConstantScheduler PiecewiseScalingScheduler PolynomialScheduler RMSProp SGD SGDW
    grad_clipping loss_scale warmup
braidflow.optimizer.grad_clipping: by_global_norm
braidflow.optimizer.loss_scale: dynamic_loss_scale static_loss_scale
braidflow.optimizer.warmup: constant linear
braidflow.parallel: Mesh lay_out set_layout_independent_random set_stages simulate split_in_units
braidflow.placement: all
braidflow.regularizers: l1 l1_l2 l2
braidflow.saved_model: GraphBuilder ModelBuilder SignatureBuilder save
braidflow.sbp: broadcast explain partial_sum plan register_rule sbp split
braidflow.scope: config consistent_view consistent_view_enabled mirrored_view mirrored_view_enabled
    namespace placement
braidflow.serving: InferenceSession ModelVersionPolicy SessionOption export_onnx
braidflow.testing: assert_close on_ranks
braidflow.train: CheckPoint
braidflow.typing: Bundle Callback ListNumpy Numpy
braidflow.utils: global_view tensor
braidflow.utils.global_view: current_global_mode global_mode to_global to_local
braidflow.utils.tensor: from_torch to_torch
oneflow: FloatTensor FunctionConfig Size Tensor _oneflow_internal
    convert_oneflow_dtype_to_numpy_dtype core current_scope device eager empty_initializer float32
    framework get_variable global_function nn sync_default_session tensor typing
oneflow.Tensor: _construct_determined_tensor_with_numpy _construct_with_data determine is_consistent
    is_cuda is_determined is_lazy is_local shape to
oneflow._C: dispatch_feed_input dispatch_feed_variable dispatch_fetch_output matmul relu
oneflow._oneflow_internal: GetCurrentScope JobBuildAndInferCtx_Close
    JobBuildAndInferCtx_GetCurrentJobName JobBuildAndInferCtx_Open MutableCfgAttrMap Size device
oneflow._oneflow_internal.deprecated: GetProtoDtype4OfDtype LogicalRun PhysicalRun
oneflow._oneflow_internal.deprecated.InstructionsBuilder: BuildInitialScope
    BuildScopeByProtoStrSetter BuildScopeWithNewParallelDesc GetJobConfSymbol GetParallelDescSymbol
    GetScopeSymbol
oneflow._oneflow_internal.distribute: BroadcastDistribute SplitDistribute broadcast
oneflow._oneflow_internal.lazy_mode: guard is_enabled
oneflow._oneflow_internal.one: FeedInputOpExpr FeedVariableOpExpr FetchOutputOpExpr
oneflow._oneflow_internal.oneflow.core.job.job_conf: JobConfigProto
oneflow._oneflow_internal.oneflow.core.job.job_conf.JobConfigProto:
    default_initialize_with_snapshot_path job_name mutable_predict_conf set_job_name
oneflow._oneflow_internal.oneflow.core.job.placement: ParallelConf
oneflow._oneflow_internal.oneflow.core.job.placement.ParallelConf: device_name device_tag
    has_hierarchy hierarchy
oneflow._oneflow_internal.oneflow.core.operator.op_conf: FeedInputOpConf FeedVariableOpConf
    FetchOutputOpConf
oneflow._oneflow_internal.oneflow.core.operator.op_conf.FeedInputOpConf: set_in_0 set_out_0
oneflow.compatible: single_client
oneflow.core.framework.user_op_attr_pb2: AttrValue
oneflow.core.job.initializer_conf_pb2: InitializerConf
oneflow.core.job.job_conf_pb2: JobConfigProto JobSignatureDef
oneflow.core.job.placement_pb2: ParallelConf
oneflow.core.job.regularizer_conf_pb2: RegularizerConf
oneflow.core.job.scope_pb2: ScopeProto
oneflow.core.operator.op_conf_pb2: FeedInputOpConf FeedVariableOpConf FetchOutputOpConf OperatorConf
    VariableOpConf
oneflow.distributed: launch
oneflow.eager.interpreter_callback: AddScopeToStorage MakeScopeSymbol
oneflow.eager.symbol_storage: GetSymbol4Id GetSymbol4SerializedScopeProto HasSymbol4Id
    HasSymbol4SerializedScopeProto SetSymbol4Id SetSymbol4SerializedScopeProto
oneflow.experimental.interface_op_read_and_write: sync_default_session_if_normal
oneflow.framework.attr_util: SetProtoAttrValue
oneflow.framework.c_api_util: CurJobBuildAndInferCtx_SetJobConf JobBuildAndInferCtx_Open
oneflow.framework.check_point_v2: sync_default_session_if_normal
oneflow.framework.compile_context: GetCurJobConfigProto
oneflow.framework.compiler: InterpretScope _JobBuildAndInferCtx
oneflow.framework.distribute: DistributeConsistentStrategy DistributeMirroredStrategy
oneflow.framework.env_util: HasAllMultiClientEnvVars
oneflow.framework.function_util: global_function_or_identity
oneflow.framework.graph_build_util: JobBuildAndInferCtx scope_to_proto
oneflow.framework.graph_build_util.JobBuildAndInferCtx: __enter__
oneflow.framework.graph_build_util.lazy_mode: is_enabled
oneflow.framework.hob: in_device_mode in_global_mode in_normal_mode
oneflow.framework.multi_client_session: MultiClientSession
oneflow.framework.multi_client_session.MultiClientSession: TryInit id resource
    scope_attr_name2default_val
oneflow.framework.placement_context: EmptyPlacementScope GlobalModePlacementScope
oneflow.framework.placement_util: GetDefaultMachineDeviceIds GetGlobalModePlacementScope
    GetNormalModePlacementScope
oneflow.framework.runtime_mode: CurrentMode DEVICE_MODE GLOBAL_MODE ModeScope NORMAL_MODE
oneflow.framework.scope_symbol: BuildInitialScope MakeParallelConf ScopeSymbol
oneflow.framework.scope_symbol.ScopeSymbol: _CloneScopeProto _proto_str data symbol_id
oneflow.framework.scope_util: MakeInitialScope MakeScope ScopeContext current_scope
oneflow.framework.session_context: GetDefaultSession
oneflow.framework.tensor: UndeterminedTensor _default_initializer_for_determining _initialized_job
    _input_args_is_numpy _input_args_is_tuple_or_list _numpy_initializer_for_determining
oneflow.nn: Graph Module functional
oneflow.nn.graph.block: Block BlockType ModuleBlock ProxyModule ProxyTensor TensorBlock
oneflow.nn.graph.block.Block: name name_prefix prev_scope scope
oneflow.nn.graph.graph: Graph
oneflow.nn.graph.graph_config: GraphConfig
oneflow.nn.init: uniform_
oneflow.nn.module: Module
oneflow.nn.optimizer.lr_scheduler: LRScheduler
oneflow.nn.optimizer.optimizer: Optimizer
oneflow.nn.optimizer.sgd: SGD
oneflow.nn.parallel.distributed: DistributedDataParallel
oneflow.nn.utils.clip_grad: clip_grad_norm_
oneflow.ops.get_variable: GenerateVariableOpConf
oneflow.optim.optimizer: Optimizer ParamGroup
oneflow.python.eager.symbol_storage: GetSymbol4Id
oneflow.python.framework.scope_util: MakeInitialScope
oneflow.python.ops.get_variable: GenerateVariableOpConf
oneflow.saved_model: ModelBuilder
oneflow.scope: placement
oneflow.serving: InferenceSession SessionOption
oneflow.serving.InferenceSession: _check_status _get_job_conf open set_job_batch_size
    set_job_signature
oneflow.serving.InferenceSession.SessionStatus: OPEN
oneflow.utils.data.distributed: DistributedSampler
"""
NAMES = [
    f"{path}.{name}"
    for path, names in re.findall(r"^(\S+): (.+(?:\n .+)*)", RELEASED, re.MULTILINE)
    for name in names.split()
]
MODULES = """
    amp as_oneflow autograd autograd.function backends backends.cudnn boxing boxing.nccl checkpoint
    comm cuda demo demo.__main__ demo.byte_gpt distributed.launch env errors job linalg nn
    nn.functional nn.graph nn.init nn.modules nn.modules.batchnorm nn.parallel
    nn.parallel.distributed nn.parameter nn.utils nn.utils.clip_grad nn.utils.rnn optim
    optim.lr_scheduler parallel saved_model sbp scope serving testing unittest unittest.env utils
    utils.checkpoint utils.data utils.data.distributed utils.global_view utils.tensor _C
"""
ONLY_ONEFLOWS = """
    _oneflow_internal _oneflow_internal.distribute compatible.single_client
    compatible.single_client.typing core.job.scope_pb2 eager.symbol_storage
    experimental.interface_op_read_and_write framework.compiler framework.tensor nn.graph.block
    nn.graph.graph nn.graph.graph_config nn.module nn.optimizer.adam nn.optimizer.lr_scheduler
    nn.optimizer.optimizer ops.get_variable optim.optimizer python.ops.get_variable typing
"""
WITH_CODE = ("demo", "distributed/launch.py", "testing.py", "unittest")

# Importing oneflow changes the process, so this runs in another.
PROBE = """
    import importlib, json, pkgutil, sys

    def failures(find, names):
        failed = []
        for name in names:
            try:
                find(name)
            except (AttributeError, ImportError):
                failed.append(name)
        return failed

    modules, names = json.loads(sys.argv[1])
    found = failures(importlib.import_module, modules), failures(pkgutil.resolve_name, names)
    print(json.dumps(found))
"""


def missing(shell, modules, names):
    shell.write("probe.py", PROBE)
    result = shell.python("probe.py", json.dumps([modules, names]))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_released_modules_and_names_import(shell):
    modules = [f"{top}.{path}" for top in ("braidflow", "oneflow") for path in MODULES.split()]
    modules += [f"oneflow.{path}" for path in ONLY_ONEFLOWS.split()]
    assert len(NAMES) > 500
    assert missing(shell, modules, NAMES) == [[], []]


def test_the_alias_hides_private_modules(shell):
    folders = [f"oneflow.{path.parent.name}" for path in PACKAGE.glob("_*/__init__.py")]
    assert "oneflow._compiler" in folders
    modules = [
        *folders,
        "oneflow._eager.ops",
        "oneflow.nn.modules.layers",
        "oneflow.env.late_names",
    ]
    assert missing(shell, modules, folders) == [modules, folders]


def public_files():
    files = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    public = [file for file in files if len(file.parts) == 1 or file.parts[0][0] != "_"]
    return sorted(file.as_posix() for file in public if not file.as_posix().startswith(WITH_CODE))


def test_public_modules_define_no_functions_or_classes():
    definitions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
    trees = {file: ast.parse((PACKAGE / file).read_bytes()) for file in public_files()}
    assert {"__init__.py", "nn/graph.py"} <= trees.keys()
    assert [
        f for f, t in trees.items() if any(isinstance(n, definitions) for n in ast.walk(t))
    ] == []


@pytest.mark.parametrize("path", ["nn", "nn.functional", "sbp", "checkpoint", "optim", "_C"])
def test_a_public_module_lists_what_it_has_and_not_what_it_imports(path):
    module = importlib.import_module(f"braidflow.{path}")
    assert all(hasattr(module, name) for name in dir(module))
    assert "facade" not in dir(module)
    with pytest.raises(AttributeError, match="braidflow does not provide it"):
        pkgutil.resolve_name(f"braidflow.{path}:absent")
