"""Hand-built jobs: a program names the inputs, variables and outputs, and calls the result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import torch

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder, this_thread
from braidflow._base.errors import ArgumentError, ArgumentTypeError, JobError
from braidflow._checkpoint.snapshots import DTYPE_OF_NUMBER
from braidflow._compiler.graph.config import GraphConfig
from braidflow._compiler.ir import job as ir
from braidflow._compiler.ir.scope import current_scope, entered
from braidflow._compiler.runtime.executable import Executable, variable_traits
from braidflow._compiler.runtime.optimizers import (
    LossScale,
    Trainer,
    checked_trainer,
    require_own_parameters,
)
from braidflow._compiler.trace.capture import Capture
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._compiler.trace.micro_batches import MicroBatches
from braidflow._compiler.trace.recorder import Recorder, open_recorder
from braidflow._compiler.trace.supplies import Sources, Supplier, Supplies
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.jobs import NAMESPACES, job_from_message, job_to_message, output_names
from braidflow._oneflow.proto.messages import as_message
from braidflow._oneflow.scopes.scope_symbols import job_scope
from braidflow._oneflow.scopes.session import default_session
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.relayout import align_gradient
from braidflow._tensor.wrapper import layout_of, spec_of


class Job:
    """Comes from `build`, `current` or `load`. Once closed, call it with its inputs by name."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._config = GraphConfig()
        self._builder: JobBuilder | None = None
        self._recorded: ir.Job | None = None
        self._conf: messages.JobConfigProto | None = None
        self._output_names: list[str] = []
        self._tensors: dict[str, torch.Tensor] = {}
        self._trainers: list[Trainer] = []
        self._executable: Executable | None = None
        self._compiled_traits: object = None
        self._supplier: Supplier | None = None
        self._supplied: list[str] = []
        """The inputs that the job's readers give."""
        # Global functions set these.
        self._sources = Sources()
        self._loss_scale: LossScale | None = None
        """The job's ops apply and undo it. The executable only reports overflows to it."""
        self._is_private_to_rank = False

    @property
    def name(self) -> str:
        return self._name

    @property
    def config(self) -> GraphConfig:
        """A graph's settings, such as ZeRO and kernel fusion, for the job's first call."""
        return self._config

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

    def add_optimizer(self, optim: torch.optim.Optimizer, *, lr_sch: object = None) -> None:
        """Have every call end with one step of the optimizer, and then of its scheduler."""
        if self._executable is not None:
            raise JobError(f"add_optimizer must come before the first call of {self.name}")
        self._trainers.append(checked_trainer(optim, lr_sch))
        self._config._training = True

    def to_message(self) -> messages.Job:
        """Return the job as a protobuf message, without the values of its `tensors`."""
        if (builder := self._builder) is None:
            return job_to_message(self._finished(), self._conf, self._output_names)
        return job_to_message(builder.so_far(), builder.conf, list(builder.outputs))

    def __call__(self, /, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        job = self._finished()
        # Compiling opens recorders of its own, so even a paused job is in the way of a first call.
        if (other := active_recorder() if self._executable else open_recorder()) is not None:
            raise JobError(f"cannot call {self.name} while {other.name} is being built")
        executable = self._executable or self._compile(job)
        names = {feed.name for feed in job.feeds if feed.kind == "input"} - {*self._supplied}
        if inputs.keys() != names:
            raise JobError(f"{self.name} takes the inputs {sorted(names)}, not {sorted(inputs)}")
        if self._traits() != self._compiled_traits:
            raise JobError(
                f"a variable or an optimizer has changed form since {self.name} was compiled"
            )
        if self._supplier is not None:
            inputs.update(zip(self._supplied, self._supplier(), strict=True))
        feeds = [
            _checked_feed(feed, inputs[feed.name]) if bound is None else bound
            for feed, bound in zip(job.feeds, executable.bound, strict=True)
        ]
        return dict(zip(self._output_names, executable.run(feeds), strict=True))

    def __str__(self) -> str:
        return str(self._builder.so_far() if self._builder else self._finished())

    def _compile(self, job: ir.Job) -> Executable:
        config, tensors = self._config, self._tensors
        default_session().TryInit()
        if job.gradients and not self._trainers:
            raise JobError(f"{job.name} calls backward() but has no optimizer: add_optimizer()")
        if self._trainers and not job.gradients:
            raise JobError(f"{job.name} has an optimizer, but no variable gets a gradient")
        if config._amp_dtype is not None or config._options.micro_batches > 1:
            raise JobError(
                "mixed precision and accumulation act while a job is recorded: set them in the "
                f"message given to build(config=...), and not on the config of {job.name}"
            )
        _require_bindable(job, tensors)
        variables = {id(tensors[f.name]): f.name for f in job.feeds if f.kind == "variable"}
        require_own_parameters(self._trainers, variables, job.name)
        trained = frozenset(feed.name for feed in job.feeds if feed.value in job.gradients)
        executable = Executable(
            job,
            [None if feed.kind == "input" else tensors[feed.name] for feed in job.feeds],
            replace(config._options, micro_batches=_micro_batches(self._conf), parameters=trained),
            trainers=self._trainers,
            loss_scale=self._loss_scale,
            preparations=[config._automatic.lay_out] if config._automatic else [],
        )
        executable.load(is_private=self._is_private_to_rank)
        executable.warn_of_unused_zero()
        for tensor in tensors.values():
            # Its first eager use would add this hook, and pass for a change of form.
            if (
                isinstance(tensor, GlobalTensor)
                and tensor.requires_grad
                and not tensor._aligns_gradient
            ):
                align_gradient(tensor)
        self._executable, self._compiled_traits = executable, self._traits()
        config._compiled = True
        return executable

    def _traits(self) -> object:
        with torch_internals.no_torch_functions():
            return variable_traits(self._tensors.values()), [t.traits() for t in self._trainers]

    def _open(self) -> JobBuilder:
        if self._builder is None or self._builder.recorder is not open_recorder():
            raise JobError(f"job {self.name} is not open in this thread")
        return self._builder

    def _finished(self) -> ir.Job:
        if self._recorded is None:
            state = "is still open" if self._builder else "was closed before it was whole"
            raise JobError(f"job {self.name} {state}")
        return self._recorded


class JobBuilder:
    """A job while it is open: its recorder, its config message, and the names that it has used."""

    def __init__(self, job: Job) -> None:
        self.job, self.name = job, job.name
        self.conf: messages.JobConfigProto | None = None
        self.outputs: dict[str, LazyTensor] = {}
        self._completed: ir.Job | None = None
        self._variable_names: dict[int, str] = {}
        self._op_names: set[str] = set()
        self._inputs: dict[str, torch.Tensor] = {}
        self._batches: MicroBatches | None = None
        self._regularized: dict[LazyTensor, tuple[float, float]] = {}
        self.recorder = Recorder(job.name, variables=self._variable_names)
        self.recorder.front_end = self
        self.recorder.refusal = f"job {self.name} needs its config before any op"
        self.capture = Capture(self.recorder, declares_variables=True)

    def configure(self, job_conf: object) -> None:
        conf = as_message(messages.JobConfigProto, job_conf)
        if self.conf is not None:
            raise JobError(f"job {self.name} has its config already")
        if conf.job_name != self.name:
            raise JobError(f"the config is for {conf.job_name!r}, not for {self.name!r}")
        if conf.num_gradient_accumulation_steps < 0:
            raise JobError("num_gradient_accumulation_steps cannot be negative")
        if conf.enable_auto_mixed_precision:
            dtype = DTYPE_OF_NUMBER.get(conf.mixed_precision_data_type)
            if dtype not in (torch.float16, torch.bfloat16):
                raise JobError(f"mixed precision is float16 or bfloat16, not {dtype}")
            self.capture.autocast_until_closed(dtype)
        if not conf.HasField("train_conf"):
            refusal = f"backward() needs a train job, and {self.name} only predicts"
            self.capture.backward_refusal = refusal
        self.conf, self.recorder.refusal = conf, None
        count = _micro_batches(conf)
        self.supplies = Supplies(self.recorder, self.job._sources, {}, count, self.note_own_batch)

    def add_input(self, name: str, example: torch.Tensor) -> torch.Tensor:
        with self._naming(name, example):
            if (count := _micro_batches(self.conf)) == 1:
                return self.capture.feed_input(name, example)
            batches = MicroBatches(self.recorder, count, {**self._inputs, name: example})
            if self._batches is not None and self._batches.shards != batches.shards:
                raise JobError(f"{name} would be cut unlike the inputs before it: feed it first")
            self._batches, self._inputs[name] = batches, example
            return batches.cut(self.capture.feed_input(name, example))

    def add_variable(
        self, name: str, tensor: torch.Tensor, l1: float = 0, l2: float = 0
    ) -> torch.Tensor:
        with self._naming(name, tensor):
            if isinstance(tensor, LazyTensor):
                advice = "make its tensor before the job opens, or with lazy mode off"
                raise JobError(f"the variable {name} needs real values: {advice}")
            if self.recorder.has_captured(tensor):
                advice = "feed a variable once, before its first use"
                raise JobError(f"the tensor of {name} is in the job already: {advice}")
            if not all(isinstance(weight, (int, float)) and weight >= 0 for weight in (l1, l2)):
                raise ArgumentError(f"l1 and l2 are numbers from 0, not {l1!r} and {l2!r}")
            self._variable_names[id(tensor)] = name
            lazy = self.recorder.lazy(tensor)
        if l1 or l2:
            self._regularized[lazy] = l1, l2
        return lazy

    def add_output(self, name: str, tensor: torch.Tensor) -> LazyTensor:
        with self._naming(name, tensor), torch.no_grad():
            # A copy, since later ops may change the tensor in place.
            output = self.recorder.lazy(tensor).clone()
            output = self._batches.join(output) if self._batches else output
            self.outputs[name] = self.recorder.lazy(output)
        return self.outputs[name]

    def complete(self) -> ir.Job:
        """Return the whole job. No op may follow."""
        if self._completed is None:
            with this_thread.using(lazy_mode=True):
                self.recorder.require_recording()
                self._completed = self._finish()
            self.recorder.refusal = f"job {self.name} is complete, and no op may follow"
        return self._completed

    def so_far(self) -> ir.Job:
        return self._completed or self.recorder.job([t._value for t in self.outputs.values()])

    def note_own_batch(self) -> MicroBatches | None:
        """Say that the job makes its own data, so that results are joined even with no input."""
        if self._batches is None and (count := _micro_batches(self.conf)) > 1:
            self._batches = MicroBatches(self.recorder, count, {})
        return self._batches

    def _finish(self) -> ir.Job:
        recorder = self.recorder
        job = self.capture.finish(list(self.outputs.values()))
        gradients = dict(job.gradients)
        for feed in job.feeds:
            lazy = recorder.fed[feed.value]
            if lazy in self._regularized and feed.value in gradients:
                (l1, l2), total = self._regularized[lazy], recorder.tensor(gradients[feed.value])
                origin = ir.Origin(feed.scope or current_scope(), phase="backward")
                with recorder.at(origin), torch.no_grad():
                    with_l2 = total.add(lazy, alpha=l2) if l2 else total
                    with_both = with_l2.add(lazy.sign(), alpha=l1) if l1 else with_l2
                gradients[feed.value] = recorder.value(with_both)
        feeds = sorted(job.feeds, key=lambda feed: feed.kind != "input")
        return replace(job, feeds=tuple(feeds), ops=tuple(recorder.ops), gradients=gradients)

    @contextlib.contextmanager
    def _naming(self, name: str, tensor: object) -> Iterator[None]:
        """Check a new input, variable or output, and take its name if the block succeeds."""
        self.recorder.require_recording()
        if not isinstance(name, str) or not name:
            raise JobError(f"an op's name is a string that is not empty, not {name!r}")
        if name in self._op_names:
            raise JobError(f"job {self.name} already has an op called {name!r}")
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentTypeError(f"{name} takes a tensor, not {type(tensor).__name__}")
        if isinstance(tensor, LazyTensor):
            self.recorder.lazy(tensor)
        yield
        self._op_names.add(name)


def open_job(name: str, kind: type[JobBuilder] = JobBuilder) -> Job:
    if (other := open_recorder()) is not None:
        raise JobError(f"cannot open job {name} while {other.name} is being built")
    default_session()._claim_job_name(name)
    job = Job(name)
    job._builder = kind(job)
    job._builder.capture.__enter__()
    return job


def close_job(complete: bool = True) -> None:
    """Close this thread's open job, if there is one."""
    if open_recorder() is None:
        return
    job = current()
    builder, job._builder = job._open(), None
    try:
        if complete and builder.conf is not None:
            job._recorded, job._conf = builder.complete(), builder.conf
            job._output_names = list(builder.outputs)
            job._supplier, job._supplied = builder.supplies.supplier, builder.supplies.feeds
            feeds, bound = builder.recorder.feeds, builder.recorder.bound
            job._tensors = {feed.name: bound[feed.value] for feed in feeds if feed.value in bound}
    finally:
        builder.capture.__exit__()
        del builder.job  # A lazy tensor that is still in use must not keep the job alive.


def current() -> Job:
    """Return the hand-built job that is open in this thread."""
    if (recorder := open_recorder()) is None:
        raise JobError("no job is open")
    if not isinstance(recorder.front_end, JobBuilder):
        raise JobError(f"the open job, {recorder.name}, is a graph's and not hand-built")
    return recorder.front_end.job


@contextlib.contextmanager
def build(name: str, *, train: bool = False, config: object = None) -> Iterator[Job]:
    """Record the block's tensor ops into a new job. `config` is a `JobConfigProto`."""
    conf = as_message(messages.JobConfigProto, "" if config is None else config)
    (conf.train_conf if train or conf.HasField("train_conf") else conf.predict_conf).SetInParent()
    job = open_job(name)
    try:
        conf.job_name = name
        job._open().configure(conf)
        with this_thread.using(lazy_mode=True), entered(job_scope(conf)):
            yield job
            close_job()
    except BaseException:
        close_job(complete=False)
        default_session()._free_job_name(name)
        raise


def load(
    message: object, tensors: Mapping[str, torch.Tensor], *, op_namespaces: Iterable[str] = ()
) -> Job:
    """Make a job from what `to_message` gave, or its bytes or text, and bind it to `tensors`.

    `op_namespaces` names the libraries of custom ops that the job may use.
    """
    parsed = as_message(messages.Job, message)
    recorded = job_from_message(parsed, (*NAMESPACES, *op_namespaces))
    _require_bindable(recorded, tensors)
    job = Job(recorded.name)
    job._recorded, job._conf, job._tensors = recorded, parsed.job_conf, dict(tensors)
    job._output_names = output_names(parsed)
    return job


def _micro_batches(conf: messages.JobConfigProto | None) -> int:
    if conf is None or not conf.HasField("train_conf"):
        return 1
    return max(conf.num_gradient_accumulation_steps, 1)


def _require_bindable(job: ir.Job, tensors: Mapping[str, torch.Tensor]) -> None:
    feeds = {feed.name: feed for feed in job.feeds if feed.kind != "input"}
    if tensors.keys() != feeds.keys():
        missing, extra = sorted(feeds.keys() - tensors), sorted(tensors.keys() - feeds)
        raise JobError(f"of the tensors of {job.name}, {missing} are missing and {extra} unknown")
    for name, feed in feeds.items():
        found, spec = spec_of(_checked_feed(feed, tensors[name])), feed.value.spec
        steps = zip(spec.shape, found.stride, spec.stride, strict=True)
        if any(size > 1 and step != expected for size, step, expected in steps):
            raise JobError(f"{name} must have the strides {spec.stride}, not {found.stride}")


def _checked_feed(feed: ir.Feed, tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or isinstance(tensor, LazyTensor):
        raise JobError(f"{feed.name} must be a real tensor, not a {type(tensor).__name__}")
    found, wanted = (
        (spec.shape, spec.dtype, layout or spec.device)
        for spec, layout in (
            (spec_of(tensor), layout_of(tensor)),
            (feed.value.spec, feed.stored or feed.value.layout),
        )
    )
    if found != wanted:
        raise JobError(
            f"{feed.name} must be {feed.value.spec} on {wanted[2]}, "
            f"not {spec_of(tensor)} on {found[2]}"
        )
    return tensor
