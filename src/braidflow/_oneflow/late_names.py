"""The public names of the `global_function` API, which is imported at their first use."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec, TypeVar

from braidflow._base.context import this_thread
from braidflow._base.namespaces import load
from braidflow._oneflow.scopes.runtime_mode import GLOBAL_MODE, current_mode

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _from(module: str, names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names.split()}


# Each table holds the late names of one public module, with their places as `load` takes them.
TOP_LEVEL = {
    "config": "braidflow._oneflow.global_function.config",
    "data": "braidflow._oneflow.global_function.data",
    "distribute": "braidflow._oneflow.global_function.distribute",
    "image": "braidflow._oneflow.global_function.image",
    "layers": "braidflow._oneflow.global_function.layers",
    "losses": "braidflow._oneflow.global_function.losses",
    "math": "braidflow._oneflow.global_function.math",
    "optimizer": "braidflow._oneflow.global_function.optimizer",
    "quantization": "braidflow._oneflow.global_function.quantization",
    "random": "braidflow._oneflow.global_function.random",
    "regularizers": "braidflow._oneflow.global_function.regularizers",
    "train": "braidflow._oneflow.global_function.train",
    "typing": "braidflow._oneflow.global_function.typing",
    "function_config": "braidflow._oneflow.global_function.function_config:FunctionConfig",
    **_from(
        "braidflow._oneflow.global_function.arrays",
        "amp_white_identity broadcast_to_compatible_with cast_to_current_logical_view "
        "cast_to_static_shape constant constant_like constant_pad2d expand_dims "
        "hierarchical_parallel_cast identity identity_n one_hot parallel_cast reflection_pad2d "
        "replication_pad2d reshape_like zero_pad2d",
    ),
    **_from(
        "braidflow._oneflow.data.buffers",
        "record tensor_buffer tensor_buffer_to_list_of_tensors tensor_buffer_to_tensor "
        "tensor_to_tensor_buffer",
    ),
    **_from("braidflow._oneflow.global_function.effects", "assign watch watch_diff"),
    **_from(
        "braidflow._oneflow.global_function.indexing",
        "dim_gather reverse slice_v2 tensor_scatter_nd_add unsorted_segment_sum "
        "unsorted_segment_sum_like",
    ),
    **_from("braidflow._oneflow.global_function.nn", "combined_margin_loss smooth_l1_loss"),
    **_from("braidflow._oneflow.global_function.checkpoints", "get_all_variables load_variables"),
    **_from("braidflow._oneflow.global_function.function", "global_function"),
    **_from("braidflow._oneflow.global_function.function_config", "FunctionConfig"),
    **_from(
        "braidflow._oneflow.global_function.math",
        "clip_by_value count_not_finite multi_count_not_finite",
    ),
    **_from(
        "braidflow._oneflow.global_function.state",
        "clear_default_session eager_execution_enabled sync_default_session",
    ),
    **_from("braidflow._oneflow.global_function.typing", "FixedTensorDef MirroredTensorDef"),
    **_from("braidflow._oneflow.global_function.variables", "get_variable"),
}
CHECKPOINT = _from("braidflow._oneflow.global_function.checkpoints", "get save")
ENV = {
    "ctrl_port": "braidflow._oneflow.global_function.config:_ctrl_port",
    "init": "braidflow._oneflow.global_function.config:_init_environment",
    "log_dir": "braidflow._oneflow.global_function.config:_log_dir",
    "machine": "braidflow._oneflow.global_function.config:_machine",
}
NN = {
    "PixelShufflev2": "braidflow._oneflow.global_function.layer_functions:pixel_shuffle",
    **_from("braidflow._oneflow.global_function.math", "fused_scale_tril_softmax_dropout moments"),
    **_from(
        "braidflow._oneflow.global_function.nn",
        "avg_pool2d batch_normalization bias_add compat_conv2d conv2d conv2d_transpose "
        "distributed_sparse_softmax_cross_entropy_with_logits dropout elu fused_bias_add_dropout "
        "fused_bias_add_gelu fused_self_attention_query_mul_key_and_value hardsigmoid hardswish "
        "hardtanh layer_norm leaky_relu logsoftmax max_pool2d mish random_mask_like relu relu6 "
        "sigmoid_cross_entropy_with_logits softmax softmax_cross_entropy_with_logits "
        "sparse_cross_entropy sparse_softmax_cross_entropy_with_logits swish",
    ),
}
NN |= {
    "AllReduce": "braidflow._oneflow.all_reduce:AllReduce",
    "qat": "braidflow._oneflow.qat",
    **_from("braidflow._oneflow.qat.conv", "QatConv1d QatConv2d QatConv3d"),
    **_from(
        "braidflow._oneflow.qat.layers",
        "FakeQuantization MinMaxObserver MovingAverageMinMaxObserver Quantization",
    ),
}
NN |= {
    "image": "braidflow._oneflow.data.images",
    "OfrecordRawDecoder": "braidflow._oneflow.data.ofrecord:OFRecordRawDecoder",
    "OfrecordReader": "braidflow._oneflow.data.ofrecord:OFRecordReader",
    **_from("braidflow._oneflow.data.coco", "COCOReader"),
    **_from(
        "braidflow._oneflow.data.images",
        "CropMirrorNormalize OFRecordImageDecoder OFRecordImageDecoderRandomCrop "
        "OFRecordImageGpuDecoderRandomCropResize",
    ),
    **_from(
        "braidflow._oneflow.data.ofrecord", "OFRecordBytesDecoder OFRecordRawDecoder OFRecordReader"
    ),
    **_from("braidflow._oneflow.data.readers", "CoinFlip GPTIndexedBinDataReader RawReader"),
}
_QUANTIZING = "fake_quantization min_max_observer moving_average_min_max_observer quantization"
NN_MODULES = dict.fromkeys(_QUANTIZING.split(), "braidflow._oneflow.qat.layers")
RAW_OPS = {
    "local_all_reduce": "braidflow._oneflow.all_reduce:local_all_reduce",
    **_from("braidflow._oneflow.qat.ops", _QUANTIZING),
}
EXPERIMENTAL = {
    "logical_slice": "braidflow._oneflow.global_function.indexing:slice_v2",
    **_from(
        "braidflow._oneflow.global_function.checkpoints",
        "get_interface_blob_value set_interface_blob_value",
    ),
    **_from(
        "braidflow._oneflow.global_function.indexing",
        "indexed_slices_reduce_sum logical_slice_assign unique_with_counts",
    ),
    **_from("braidflow._oneflow.global_function.math", "square_sum"),
}
"""Only `oneflow` has this module."""

# These top-level ops are eager ones too, but take other arguments inside a global function.
_ALSO_EAGER = {
    "range": "braidflow._oneflow.global_function.arrays:arange",
    **_from(
        "braidflow._oneflow.global_function.arrays",
        "broadcast_like cast concat flatten gather matmul ones ones_like pad reshape slice squeeze "
        "stack transpose where zeros zeros_like",
    ),
    **_from(
        "braidflow._oneflow.global_function.indexing",
        "argsort gather_nd scatter_nd slice_update sort tensor_scatter_nd_update",
    ),
}


def ops_of_both_apis(eager: Mapping[str, Callable[..., _R]]) -> dict[str, Callable[..., _R]]:
    """Return the top-level ops that choose, at each call, between `eager`'s and the late one."""
    return {name: _by_mode(name, eager[name]) for name in _ALSO_EAGER if name in eager}


def fits(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> bool:
    """Return whether `function` has parameters for these arguments."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _by_mode(name: str, eager: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(eager, assigned=("__doc__",))
    def op(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if this_thread.lazy_mode and current_mode() == GLOBAL_MODE:
            late = load(_ALSO_EAGER[name])
            if "name" in kwargs or fits(late, args, kwargs):
                return late(*args, **kwargs)
        return eager(*args, **kwargs)

    op.__module__, op.__name__, op.__qualname__ = "braidflow", name, name
    return op
