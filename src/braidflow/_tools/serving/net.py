"""The job that a saved model holds: pure, on one device, and made of known ATen ops.

`Net` reads and writes it as OneFlow's list of ops. `replay` records it again, to infer its shapes
and strides for other sizes or another device.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import SavedModelError
from braidflow._compiler.ir.analysis import ancestors, producers
from braidflow._compiler.ir.job import (
    Feed,
    FromLocal,
    HostCall,
    Job,
    Op,
    Origin,
    ToLayout,
    ToLocal,
    Value,
    op_type,
)
from braidflow._compiler.ir.scope import ROOT
from braidflow._compiler.passes.normalize import normalize
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._compiler.trace.recorder import Recorder
from braidflow._oneflow.proto.jobs import job_from_ops, job_to_message
from braidflow._tensor.layout.calls import Call, TensorSpec, filled, flattened
from braidflow._tensor.layout.layout import B

# Marks the blob that holds a variable's next value.
_UPDATE = "update:"
aten = torch.ops.aten
ADDRESSING = (aten.as_strided.default, aten.as_strided_scatter.default)
CPU = torch.device("cpu")
CallArguments = tuple[Sequence[Any], dict[str, Any]]
Arguments = Callable[[Op, Sequence[TensorSpec]], CallArguments]
"""Gives an op's positional and keyword arguments, from the new specs of its operands."""
# Shape inference shares one fake mode and its caches among all threads.
inferring = threading.RLock()
# A saved model may hold the ops that PyTorch tags as core, pointwise or view, and these.
_NAMES = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _assert_async _assert_tensor_metadata _cdist_forward
    _embedding_bag _embedding_bag_forward_only _euclidean_dist _fft_c2c _fft_c2r _fft_r2c
    _fused_rms_norm _linalg_check_errors _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex
    _linalg_svd _native_batch_norm_legit_functional _prelu_kernel _safe_softmax
    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _thnn_fused_gru_cell _thnn_fused_lstm_cell _trilinear _unsafe_view _upsample_bicubic2d_aa
    _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d _weight_norm_interface adaptive_max_pool2d adaptive_max_pool3d addbmm
    addmv addr affine_grid_generator all amax amin aminmax any arange argmax argmin
    as_strided_scatter baddbmm bernoulli binary_cross_entropy binary_cross_entropy_with_logits
    block_diag bucketize celu channel_shuffle complex copy count_nonzero cummax cummin cumprod
    diag_embed diagonal_copy diagonal_scatter dot elu empty_like expand_copy exponential eye fill
    floor_divide full_like gelu glu grid_sampler_3d hardshrink hardsigmoid hardswish histc
    huber_loss im2col index_add index_copy index_fill isin kthvalue linalg_cholesky_ex linalg_cross
    linalg_inv_ex linalg_qr linalg_solve_triangular linalg_vector_norm linspace log_sigmoid_forward
    logcumsumexp logspace logsumexp masked_fill masked_scatter max max_unpool2d mean median min mish
    mse_loss multinomial mv nansum native_batch_norm new_empty new_empty_strided new_full new_ones
    new_zeros nll_loss2d_forward nll_loss_forward normal normal_functional ones ones_like
    permute_copy pixel_shuffle pixel_unshuffle polar prod rand_like randint randint_like randn_like
    renorm replication_pad1d roll rot90 scatter scatter_reduce searchsorted select_backward silu
    slice_backward smooth_l1_loss softplus softshrink sort squeeze_copy stack std std_mean sum take
    t_copy threshold trace transpose_copy tril tril_indices triu triu_indices uniform unsafe_split
    unsafe_split_with_sizes unsqueeze_copy upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d var var_mean vdot
    view_copy zero zeros zeros_like
"""
_PRIVATE_VIEWS = ("_conj", "_neg_view")
_KNOWN = frozenset((*_NAMES.split(), *_PRIVATE_VIEWS))


@dataclass(frozen=True)
class Net:
    """A pure job whose outputs are named blobs. A signature picks its inputs and outputs."""

    job: Job
    names: tuple[str, ...]
    """The logical blob name of each output."""

    @classmethod
    def of(cls, job: Job, blobs: Mapping[str, Value]) -> Net:
        """Keep what the blobs of a recorded job need."""
        pure = normalize(replace(job, outputs=tuple(blobs.values()), gradients={}))
        fed = {feed.value: feed for feed in job.feeds}
        named = {
            name: value if name.startswith("input:") else final
            for (name, value), final in zip(blobs.items(), pure.outputs, strict=True)
        }
        made = producers(ancestors(pure.ops, named.values()))
        for target, value in pure.writes.items():
            if value in made and fed[target].kind != "input":
                named[_UPDATE + fed[target].name] = value
        needed = _needed(pure, [], list(named.values()))
        for op in needed.ops:
            if isinstance(op.action, HostCall):
                raise SavedModelError(
                    f"{described(op)} runs Python code, which a saved model cannot hold: save the "
                    "graph's state_dict(), or a graph that takes this op's result as an input"
                )
        return cls(replay(needed), tuple(named))

    @classmethod
    def read(cls, name: str, ops: Sequence[Any]) -> Net:
        # Reading a call runs it on tensors without data, so this check comes first.
        for conf in (conf for conf in ops if conf.HasField("user_conf")):
            called = [entry.value.op for entry in conf.action.record.entry if entry.key == "op"]
            if conf.action.record.type != "Call" or len(called) != 1 or not is_known(called[0]):
                what = called[-1] if called else conf.user_conf.op_type_name
                raise SavedModelError(f"{what!r} is not among the tensor ops of saved models")
        names = tuple(conf.name for conf in ops if conf.HasField("output_conf"))
        return cls(job_from_ops(name, ops, ["aten"]), names)

    def require_known_ops(self) -> None:
        for op in self.job.ops:
            if op.call is None or not is_known(name := str(op.call.op)):
                raise SavedModelError(f"{name} is not among the tensor ops of saved models")

    def written(self) -> Any:
        """Return the ops as `OperatorConf` messages."""
        self.require_known_ops()
        return job_to_message(self.job, None, self.names).net.op

    def blob(self, name: str) -> Value:
        if name not in self.names:
            raise SavedModelError(f"{self.job.name} has no blob {name!r}, only {list(self.names)}")
        return self.job.outputs[self.names.index(name)]

    def cut(self, inputs: Mapping[str, str], outputs: Iterable[str]) -> Job:
        """Return the part between some blobs. Its first feeds are `inputs`, by their keys."""
        feeds = [Feed(name, "input", self.blob(blob)) for name, blob in inputs.items()]
        if len({feed.value for feed in feeds}) < len(feeds):
            raise SavedModelError(f"two of the inputs {list(inputs)} are the same blob")
        job = _needed(self.job, feeds, list(map(self.blob, outputs)))
        for feed in job.feeds[len(feeds) :]:
            if feed.kind == "input":
                raise SavedModelError(f"the outputs need {feed.name!r}, which the signature lacks")
        made = producers(job.ops)
        for name, value in zip(self.names, self.job.outputs, strict=True):
            if name.startswith(_UPDATE) and value in made:
                variable = name.removeprefix(_UPDATE)
                raise SavedModelError(f"the outputs need an op that changes {variable}")
        return job


def _needed(job: Job, inputs: Sequence[Feed], outputs: Sequence[Value]) -> Job:
    """Return the part of a job that computes `outputs`, with `inputs` fed."""
    given = {feed.value for feed in inputs}
    needed, kept = set(outputs) - given, set[Op]()
    for op in reversed(job.ops):
        if not needed.isdisjoint(op.outputs):
            if not given.isdisjoint(op.outputs):
                raise SavedModelError(f"an input is one result of {described(op)}, which must run")
            kept.add(op)
            needed.update(set(op.inputs) - given)
    known = given | needed | {value for op in kept for value in op.outputs}
    # An op without results is a check, such as that a matrix has an inverse.
    ops = [op for op in job.ops if op in kept or (not op.outputs and known.issuperset(op.inputs))]
    feeds = *inputs, *(feed for feed in job.feeds if feed.value in needed)
    return Job(job.name, feeds, tuple(ops), tuple(outputs))


def replay(
    job: Job,
    device: torch.device = CPU,
    shapes: Mapping[Value, Sequence[int]] | None = None,
    arguments: Arguments | None = None,
) -> Job:
    """Return the job without layouts or scopes, with `shapes` for some of its feeds."""
    # The recorder is called directly and never opened, so another job may be open meanwhile.
    recorder, tensors = Recorder(job.name, is_pure=True), dict[Value, Any]()
    read = {value for op in job.ops for value in op.inputs}.union(job.outputs)
    origin = Origin(ROOT)
    with inferring, torch_internals.real_tensors(), torch_internals.no_autocast(), torch.no_grad():
        for feed in job.feeds:
            old = feed.value.spec
            shape = (shapes or {}).get(feed.value, old.shape)
            spec = TensorSpec.dense(shape, old.dtype, device)
            if feed.kind != "input":
                spec = old.resized(shape)._replace(device=device)
            tensors[feed.value] = recorder.feed(Feed(feed.name, feed.kind, Value(spec)))
        for op in job.ops:
            if not all(value in tensors for value in op.inputs):
                raise SavedModelError(f"{described(op)} reads a part that this size does not have")
            operands = [tensors[value] for value in op.inputs]
            try:
                with recorder.at(origin):
                    results = _apply(recorder, op, operands, device, arguments, read)
            except (RuntimeError, ValueError, IndexError, AssertionError, TypeError) as error:
                raise SavedModelError(f"{described(op)}: {error}") from error
            tensors.update(zip(op.outputs, results, strict=False))
    if not all(value in tensors for value in job.outputs):
        raise SavedModelError("an output is a part that this size does not have")
    return recorder.job([tensors[value]._value for value in job.outputs])


def described(op: Op) -> str:
    return " at ".join([op_type(op), *op.origin.source[:1]])


def is_attention(call: Call) -> bool:
    """Each device has attention kernels of its own, which all compute the same first result."""
    return call.op.name().startswith("aten::_scaled_dot_product_") and "math" not in call.op.name()


def attention_arguments(call: Call) -> CallArguments:
    """Return the arguments of `scaled_dot_product_attention` for one of its kernels' calls."""
    mask = call.get("attn_mask") or call.get("attn_bias")
    grouped = call.spec("query").shape[1] != call.spec("key").shape[1]
    args = *call.args[:3], mask, call["dropout_p"], call["is_causal"]
    return args, {"scale": call["scale"], "enable_gqa": grouped}


def _apply(
    recorder: Recorder,
    op: Op,
    operands: list[LazyTensor],
    device: torch.device,
    arguments: Arguments | None,
    read: set[Value],
) -> Sequence[torch.Tensor]:
    if (call := op.call) is None:
        if not _keeps_whole_value(op):
            raise SavedModelError("its result depends on the ranks, and a saved model has one")
        return [recorder.record(aten.alias.default, operands, {})]
    specs = [operand._spec for operand in operands]
    function = call.op
    args, kwargs = arguments(op, specs) if arguments else (call.args, call.kwargs)
    if function in ADDRESSING:
        before, after = call.inputs[0], call.outputs[0]
        # Pooling restrides axes of size one, or not, as the batch size picks a library.
        is_same = before.shape == after.shape and addresses(before) == addresses(after)
        if is_same and function is aten.as_strided.default:
            return operands
        if before.shape == specs[0].shape and addresses(before) != addresses(specs[0]):
            raise SavedModelError("it addresses memory that a saved model lays out differently")
    has_moved = any(spec.device.type != device.type for spec in call.inputs)
    if has_moved and is_attention(call) and read.isdisjoint(op.outputs[1:]):
        function = aten.scaled_dot_product_attention.default
        args, kwargs = attention_arguments(
            replace(call, args=tuple(args), kwargs=kwargs, inputs=tuple(specs))
        )
    if "device" in kwargs:
        kwargs = {**kwargs, "device": device}
    return flattened(recorder.record(function, filled(args, operands), filled(kwargs, operands)))


def addresses(spec: TensorSpec) -> tuple[int, ...]:
    """Return the offset and the strides that matter: those of axes longer than one."""
    return spec.offset, *(step for size, step in zip(*spec[:2], strict=True) if size > 1)


def _keeps_whole_value(op: Op) -> bool:
    if isinstance(op.action, (FromLocal, ToLocal)):
        layout = op.action.layout if isinstance(op.action, ToLocal) else op.outputs[0].layout
        assert layout is not None
        return len(layout.members) == 1 or all(sbp == B for sbp in layout.sbp)
    return isinstance(op.action, ToLayout)


@functools.lru_cache(maxsize=4096)
def is_known(name: str) -> bool:
    """Tell whether a saved model may hold the op of a name such as "aten.add.Tensor"."""
    parts = name.split(".")
    if len(parts) != 3 or parts[0] != "aten" or not all(map(str.isidentifier, parts)):
        return False
    if (op := torch_internals.dispatched_op(*parts)) is None or torch_internals.schema(
        op
    ).is_mutable:
        return False
    tagged = torch.Tag.core in op.tags or torch.Tag.pointwise in op.tags
    return tagged or parts[1] in _KNOWN or (op.is_view and not parts[1].startswith("_"))
