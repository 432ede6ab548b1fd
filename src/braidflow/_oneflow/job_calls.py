"""OneFlow's low-level calls on the open job: configure it, feed it, fetch from it and close it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from google.protobuf.message import Message

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._compiler.ir.job import Value
from braidflow._compiler.ir.scope import current_scope
from braidflow._compiler.trace.recorder import Recorder, open_recorder
from braidflow._oneflow.handbuilt import JobBuilder, close_job, current, open_job
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.jobs import job_to_message
from braidflow._oneflow.proto.messages import as_message
from braidflow._oneflow.scopes.scope_symbols import symbol_of
from braidflow._tensor.comm import world
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.local import tag

__all__ = ["dispatch_feed_input", "dispatch_feed_variable", "dispatch_fetch_output"]


def set_job_conf(job_conf: object) -> None:
    current()._open().configure(job_conf)


def complete_job() -> None:
    current()._open().complete()


def current_job_name() -> str:
    return _recorder().name


def current_job_message() -> messages.Job:
    """Return what the open job holds so far, a graph's too."""
    if isinstance((recorder := _recorder()).front_end, JobBuilder):
        return current().to_message()
    return job_to_message(recorder.job(), symbol_of(current_scope()).job_desc_symbol._message)


class JobBuildAndInferCtx:
    """Opens and configures a job, and closes it on leaving."""

    def __init__(self, job_conf: object) -> None:
        self._conf = as_message(messages.JobConfigProto, job_conf)

    def __enter__(self) -> Self:
        open_job(self._conf.job_name)
        try:
            set_job_conf(self._conf)
        except BaseException:
            close_job(complete=False)
            raise
        return self

    def __exit__(self, kind: object = None, *exception: object) -> None:
        close_job(complete=kind is None)


def _recorder() -> Recorder:
    if (recorder := open_recorder()) is None:
        raise JobError("no job is open")
    return recorder


class _OpExpr:
    _conf_type: ClassVar[type[Message]]

    def __init__(
        self, op_name: str, conf: object, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        if len(inputs) != 1 or len(outputs) != 1:
            raise JobError(f"{op_name} has one input and one output, not {inputs} and {outputs}")
        self.op_name, self.proto = op_name, as_message(self._conf_type, conf)


class FeedInputOpExpr(_OpExpr):
    _conf_type = messages.FeedInputOpConf


class FeedVariableOpExpr(_OpExpr):
    _conf_type = messages.FeedVariableOpConf


class FetchOutputOpExpr(_OpExpr):
    _conf_type = messages.FetchOutputOpConf


def dispatch_feed_input(op: object, x: torch.Tensor) -> torch.Tensor:
    """Feed `x` to the open job. The op's class decides whether as an input or as a variable."""
    return dispatch_feed_variable(op, x)


def dispatch_feed_variable(op: object, x: torch.Tensor, l2: float = 0) -> torch.Tensor:
    """The same. A variable's gradient gains `l2 * x`."""
    if isinstance(op, FeedVariableOpExpr):
        return current().variable(op.op_name, x, l2=l2)
    if not isinstance(op, FeedInputOpExpr):
        raise JobError(f"a {type(op).__name__} cannot feed a job")
    if l2:
        raise JobError(f"{op.op_name} is an input, which has no gradient for l2 to add to")
    return current().input(op.op_name, x)


def dispatch_fetch_output(op: object, y: torch.Tensor) -> torch.Tensor:
    """Make `y` an output of the open job. The result is a real tensor of its form."""
    if not isinstance(op, FetchOutputOpExpr):
        raise JobError(f"a {type(op).__name__} cannot fetch an output")
    return placeholder(current()._open().add_output(op.op_name, y)._value)


def placeholder(value: Value) -> torch.Tensor:
    """Return real zeros with a value's shape, dtype and device or layout."""
    spec = TensorSpec.dense(value.spec.shape, value.spec.dtype, value.spec.device)
    layout, rank = value.layout and value.layout.plain(), world.get_rank()
    with torch_internals.real_tensors():
        shape = spec.shape if layout is None else layout.local_shape(spec.shape, rank)
        zeros = torch.zeros(shape, dtype=spec.dtype, device=spec.device)
        if layout is None:
            return tag(zeros)
        return GlobalTensor._of(zeros if layout.holds(rank) else None, spec, layout)
