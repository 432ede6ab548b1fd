"""The public face of a hand-built job: build it, call it, write it as a message and load it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from braidflow._base.errors import JobError
from braidflow._compiler.graph.graph import checked_trainer
from braidflow._compiler.graph.scaling import LossScale
from braidflow._compiler.graph.training import Trainer
from braidflow._compiler.ir import job as ir
from braidflow._compiler.ir.scope import entered, job_scope
from braidflow._compiler.trace.recorder import current_recorder, open_recorder
from braidflow._oneflow.handbuilt.recorder import HandRecorder, micro_batches
from braidflow._oneflow.handbuilt.running import Runner, require_bindable
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.cfg import as_message
from braidflow._oneflow.proto.reading import NAMESPACES, job_from_message, output_names
from braidflow._oneflow.proto.writing import job_to_message
from braidflow._oneflow.scopes import lazy_mode
from braidflow._oneflow.scopes.session import default_session


class Job:
    """Comes from `build`, `current` or `load`. Once closed, call it with its inputs by name."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._recorder: HandRecorder | None = None
        self._recorded: ir.Job | None = None
        self._conf: Any = None
        self._output_names: list[str] = []
        self._tensors: dict[str, torch.Tensor] = {}
        self._trainers: list[Trainer] = []
        self._runner: Runner | None = None
        self._loss_scale: LossScale | None = None
        self._is_private_to_rank = False
        self._blobs: dict[str, ir.Value] = {}
        """In a global function's job, the value of each logical blob name that was read."""

    @property
    def name(self) -> str:
        return self._name

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The variables, and the other real tensors that the ops read, by name."""
        self._finished()
        return dict(self._tensors)

    def input(self, name: str, example: torch.Tensor) -> torch.Tensor:
        """Declare an input with the shape, the dtype and the device or layout of `example`."""
        return self._open().add_input(name, example)

    def variable(
        self, name: str, tensor: torch.Tensor, *, l1: float = 0, l2: float = 0
    ) -> torch.Tensor:
        """Bind a variable to `tensor`. Its gradient gains `l1 * sign(w) + l2 * w`."""
        return self._open().add_variable(name, tensor, l1, l2)

    def output(self, name: str, tensor: torch.Tensor) -> None:
        """Have every call return what `tensor` holds at this point."""
        self._open().add_output(name, tensor)

    def add_optimizer(self, optim: torch.optim.Optimizer, *, lr_sch: Any = None) -> None:
        """Have every call end with one step of the optimizer, and then of its scheduler."""
        if self._runner is not None:
            raise JobError(f"add_optimizer must come before the first call of {self.name}")
        self._trainers.append(checked_trainer(optim, lr_sch))

    def to_message(self) -> Any:
        """Return the job as a protobuf message, without the values of its `tensors`."""
        if (recorder := self._recorder) is None:
            return job_to_message(self._finished(), self._conf, self._output_names)
        return job_to_message(self._so_far(), recorder.conf, list(recorder.outputs))

    def __call__(self, /, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        job = self._finished()
        if (other := current_recorder() if self._runner else open_recorder()) is not None:
            raise JobError(f"cannot call {self.name} while {other.name} is being built")
        if self._runner is None:
            self._runner = Runner(
                job,
                self._tensors,
                self._trainers,
                micro_batches(self._conf),
                self._loss_scale,
                self._is_private_to_rank,
            )
        return dict(zip(self._output_names, self._runner.run(inputs), strict=True))

    def __str__(self) -> str:
        return str(self._so_far())

    def _so_far(self) -> ir.Job:
        if (recorder := self._recorder) is None:
            return self._finished()
        return recorder.completed or recorder.job([t._value for t in recorder.outputs.values()])

    def _open(self) -> HandRecorder:
        if self._recorder is None or self._recorder is not open_recorder():
            raise JobError(f"job {self.name} is not open in this thread")
        return self._recorder

    def _finished(self) -> ir.Job:
        if self._recorded is None:
            state = "is still open" if self._recorder else "was closed before it was whole"
            raise JobError(f"job {self.name} {state}")
        return self._recorded


def open_job(name: str, kind: type[HandRecorder] = HandRecorder) -> Job:
    if (other := open_recorder()) is not None:
        raise JobError(f"cannot open job {name} while {other.name} is being built")
    default_session()._claim_job_name(name)
    job = Job(name)
    job._recorder = kind(name).__enter__()
    job._recorder.owner = job
    return job


def close_job(complete: bool = True) -> None:
    """Do nothing if no job is open."""
    if open_recorder() is None:
        return
    job = current()
    recorder, job._recorder = job._open(), None
    try:
        if complete and recorder.conf is not None:
            job._recorded, job._conf = recorder.complete(), recorder.conf
            job._output_names = list(recorder.outputs)
            bound = recorder.bound
            job._tensors = {f.name: bound[f.value] for f in recorder.feeds if f.value in bound}
    finally:
        recorder.owner = None
        recorder.__exit__()


def current() -> Job:
    """Return the hand-built job that is open in this thread."""
    if (recorder := open_recorder()) is None:
        raise JobError("no job is open")
    if not isinstance(recorder, HandRecorder):
        raise JobError(f"the open job, {recorder.name}, is a graph's and not hand-built")
    return recorder.owner


@contextlib.contextmanager
def build(name: str, *, train: bool = False, config: Any = None) -> Iterator[Job]:
    """Record the block's tensor ops into a new job. `config` is a `JobConfigProto`."""
    conf = as_message(messages.JobConfigProto, "" if config is None else config)
    (conf.train_conf if train or conf.HasField("train_conf") else conf.predict_conf).SetInParent()
    job = open_job(name)
    try:
        conf.job_name = name
        job._open().configure(conf)
        with lazy_mode.guard(True), entered(job_scope(conf)):
            yield job
            close_job()
    except BaseException:
        close_job(complete=False)
        default_session()._free_job_name(name)
        raise


def load(
    message: Any, tensors: Mapping[str, torch.Tensor], *, op_namespaces: Iterable[str] = ()
) -> Job:
    """Make a job from what `to_message` gave, or its bytes or text, and bind it to `tensors`.

    `op_namespaces` names the libraries of custom ops that the job may use.
    """
    message = as_message(messages.Job, message)
    recorded = job_from_message(message, (*NAMESPACES, *op_namespaces))
    require_bindable(recorded, tensors)
    job = Job(recorded.name)
    job._recorded, job._conf, job._tensors = recorded, message.job_conf, dict(tensors)
    job._output_names = output_names(message)
    return job
