"""`InferenceSession`: compile saved graphs, load their variables, and run them on NumPy arrays."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import enum
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from braidflow._base.errors import (
    ArgumentTypeError,
    SavedModelError,
    SessionError,
    UnsupportedError,
)
from braidflow._base.missing_names import FixedAttributes
from braidflow._compiler.ir.scope import entered
from braidflow._compiler.trace.recorder import Recorder
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import as_message, unwrapped, wrapped
from braidflow._oneflow.scopes import runtime_mode
from braidflow._oneflow.scopes.scope_symbols import initial_scope
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tools.serving import files
from braidflow._tools.serving.model import Model, Port


class ModelVersionPolicy(enum.Enum):
    """Which version to load, in place of a number."""

    LATEST = 1


@dataclass
class SessionOption(FixedAttributes):
    """Where a session runs. `device_num` is the number of threads for `async_run`."""

    _assignable = ("device_tag", "device_num", "is_mirrored_view", "kernel_fusion")

    device_tag: str = "gpu"
    """Without CUDA, "gpu" means the CPU."""
    device_num: int = 1
    is_mirrored_view: bool = False
    kernel_fusion: bool = False
    """As a graph's `enable_kernel_fusion`. Calls of one job then take turns."""


class InferenceSession:
    """Runs saved models on NumPy arrays: load them, `launch`, `run`, and `close`."""

    class SessionStatus(enum.Enum):
        OPEN = 1
        RUNNING = 2
        CLOSED = 3

    def __init__(self, option: SessionOption | None = None) -> None:
        option = SessionOption() if option is None else option
        if not isinstance(option, SessionOption):
            raise ArgumentTypeError(f"expected a SessionOption, not {type(option).__name__}")
        if option.device_tag not in ("gpu", "cuda", "cpu"):
            raise UnsupportedError(f'device_tag is "gpu" or "cpu", not {option.device_tag!r}')
        if type(option.device_num) is not int or option.device_num < 1:
            raise SessionError(f"device_num is an int from 1, not {option.device_num!r}")
        self.option_, self.is_mirrored_ = option, option.is_mirrored_view
        self.status_ = self.SessionStatus.OPEN
        self.cur_job_name_: str | None = None
        self._device = device_for(option.device_tag)
        self._checkpoint: Path | None = None
        self._saved_variables: dict[str, Path] = {}
        self._confs: dict[str, Any] = {}
        self._batch_sizes: dict[str, int] = {}
        self._models: dict[str, Model] = {}
        self._info_jobs: dict[tuple[str, str], str] = {}
        self._changed = threading.Condition()
        self._running = 0
        self._pool = concurrent.futures.ThreadPoolExecutor(option.device_num, "braidflow-session")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def load_saved_model(
        self,
        saved_model_dir: files.PathLike,
        model_version: int | ModelVersionPolicy = ModelVersionPolicy.LATEST,
        saved_model_meta_file_basename: str = files.BASENAME,
        graph_name: str | None = None,
        signature_name: str | None = None,
    ) -> None:
        """Compile a model's graph as a job. That of `saved_model.save` has the model's name."""
        self._check_status(self.SessionStatus.OPEN)
        latest = model_version is ModelVersionPolicy.LATEST
        version = None if latest else files.checked_version(model_version)
        directory = files.version_directory(Path(saved_model_dir), version)
        model, variables = files.read_model(directory, saved_model_meta_file_basename)
        name, graph = files.chosen(model.graphs, graph_name, model.default_graph_name, "graph")
        _, signature = files.chosen(
            graph.signatures, signature_name, graph.default_signature_name, "signature"
        )
        with self.open(name, signature):
            self.compile(graph.op_list)
            self._saved_variables[name] = variables

    def set_checkpoint_path(self, checkpoint_path: files.PathLike) -> None:
        """Take variables from a saved model's `variables/`, or from one of OneFlow's snapshots."""
        self._check_status(self.SessionStatus.OPEN)
        self._checkpoint = Path(checkpoint_path)

    def set_job_signature(self, job_name: str, signature: object) -> None:
        """Choose a job's inputs and outputs, before it is compiled."""
        self._require_uncompiled(job_name)
        conf = unwrapped(self._get_job_conf(job_name))
        conf.signature.CopyFrom(as_message(messages.JobSignatureDef, signature))
        if job_name in self._batch_sizes:
            self.set_job_batch_size(job_name, self._batch_sizes[job_name])

    def set_job_batch_size(self, job_name: str, batch_size: int) -> None:
        """Have the job take batches of just this size."""
        self._check_status(self.SessionStatus.OPEN)
        if type(batch_size) is not int or batch_size < 1:
            raise SessionError(f"a batch size is an int from 1, not {batch_size!r}")
        if job_name in self._models:
            self._models[job_name].fix_size(batch_size)
        self._batch_sizes[job_name] = batch_size
        for held in unwrapped(self._get_job_conf(job_name)).signature.inputs.values():
            if held.blob_conf.shape.dim:
                held.blob_conf.shape.dim[0] = batch_size

    @contextlib.contextmanager
    def open(
        self, job_name: str, signature: object = None, batch_size: int | None = None
    ) -> Iterator[Self]:
        """Make a job current, for `compile`. `load_saved_model` does both."""
        with self._changed:
            self._require_uncompiled(job_name)
            # Its ops come from `compile`, so the program's own run as usual.
            with Recorder(job_name, variables={}).as_open_job():
                if signature is not None:
                    self.set_job_signature(job_name, signature)
                if isinstance(batch_size, int):
                    self.set_job_batch_size(job_name, batch_size)
                conf = unwrapped(self._get_job_conf(job_name))
                scope = initial_scope(conf, is_mirrored=self.is_mirrored_)
                self.cur_job_name_ = job_name
                try:
                    with runtime_mode.mode_scope(runtime_mode.GLOBAL_MODE), entered(scope):
                        yield self
                finally:
                    self.cur_job_name_ = None

    def compile(self, op_list: Iterable[object]) -> None:
        """Keep the ops between the signature's inputs and outputs, and infer their shapes."""
        self._check_status(self.SessionStatus.OPEN)
        if (name := self.cur_job_name_) is None:
            raise SessionError("compile needs a job: call it inside `with session.open(name)`")
        self._require_uncompiled(name)
        signature = unwrapped(self._confs[name]).signature
        model = Model(name, op_list, signature, self._device, self.option_.kernel_fusion)
        if name in self._batch_sizes:
            model.fix_size(self._batch_sizes[name])
        model.job(model.default_sizes)
        self._models[name] = model

    def launch(self) -> None:
        """Read the variables. From here on jobs run, and none can be added."""
        with self._changed:
            self._check_status(self.SessionStatus.OPEN)
            if self.cur_job_name_ is not None:
                raise SessionError(f"cannot launch while {self.cur_job_name_} is open")
            if self._checkpoint is None and (
                not self._models or self._models.keys() - self._saved_variables
            ):
                raise SessionError("there is no checkpoint: call set_checkpoint_path first")
            shared: dict[Path | None, dict[tuple[str, TensorSpec], torch.Tensor]] = {}
            for name, model in self._models.items():
                own = self._saved_variables.get(name)
                model.bind(self._read(model, own), shared.setdefault(self._checkpoint or own, {}))
            self.status_ = self.SessionStatus.RUNNING

    def list_jobs(self) -> list[str]:
        """Return the names that `run` takes."""
        self._check_status(self.SessionStatus.RUNNING)
        return list(self._models)

    def list_inputs(self) -> tuple[str, ...]:
        """Return the names of all jobs' inputs, sorted."""
        self._check_status(self.SessionStatus.RUNNING)
        return tuple(sorted({name for model in self._models.values() for name in model.inputs}))

    def list_outputs(self) -> tuple[str, ...]:
        """Return the names of all jobs' outputs, sorted."""
        self._check_status(self.SessionStatus.RUNNING)
        return tuple(sorted({name for m in self._models.values() for name in m.output_names}))

    def input_info(self, input_name: str, job_name: str | None = None) -> dict[str, Any]:
        """Return an input's `shape` and `dtype`. The first query for a name needs `job_name`."""
        return self._info("input", input_name, job_name)

    def output_info(self, output_name: str, job_name: str | None = None) -> dict[str, Any]:
        """The same for an output."""
        return self._info("output", output_name, job_name)

    def print_job_set(self) -> None:
        """Print each job's ops."""
        self._check_status(self.SessionStatus.OPEN, self.SessionStatus.RUNNING)
        for model in self._models.values():
            print(model.job(model.default_sizes))

    def run(self, job_name: str, /, **inputs: np.ndarray) -> list[np.ndarray]:
        """Return the job's outputs, sorted by name. Several threads may call this at once."""
        model = self._begin(job_name)
        try:
            return model.run(inputs)
        finally:
            self._end()

    async def async_run(self, job_name: str, /, **inputs: np.ndarray) -> list[np.ndarray]:
        """The same, in one of the session's `device_num` threads."""
        model = self._begin(job_name)
        future = self._pool.submit(model.run, inputs)
        future.add_done_callback(lambda _: self._end())
        return await asyncio.wrap_future(future)

    async def wait_for_all_jobs_finished(self) -> None:
        """Wait for the calls in progress."""
        await asyncio.sleep(0)  # Lets calls that are scheduled already begin.
        await asyncio.to_thread(self._wait)

    def close(self) -> None:
        """Wait for the calls in progress, and free the jobs and their variables."""
        with self._changed:
            self.status_ = self.SessionStatus.CLOSED
            self._wait()
            for model in self._models.values():
                model.release()
            self._models.clear()
        self._pool.shutdown()

    def _check_status(self, *allowed: SessionStatus) -> None:
        if self.status_ not in allowed:
            wanted = " or ".join(status.name for status in allowed)
            fix = ": call launch() first" * (self.status_ is self.SessionStatus.OPEN)
            raise SessionError(
                f"the session is {self.status_.name}, and this call needs {wanted}{fix}"
            )

    def _get_job_conf(self, job_name: str) -> Any:
        if not isinstance(job_name, str) or not job_name:
            raise SessionError(f"a job's name is a string that is not empty, not {job_name!r}")
        conf = messages.JobConfigProto(job_name=job_name, predict_conf={})
        return self._confs.setdefault(job_name, wrapped(conf))

    def _require_uncompiled(self, job_name: str) -> None:
        self._check_status(self.SessionStatus.OPEN)
        if job_name in self._models:
            raise SessionError(f"the session has compiled a job called {job_name!r} already")

    def _read(self, model: Model, own: Path | None) -> dict[str, torch.Tensor]:
        feeds, tensors = model.feeds, dict[str, torch.Tensor]()
        if self._checkpoint is not None:
            tensors = files.read_tensors(self._checkpoint, feeds)
            # A snapshot replaces the variables. Constants belong to the ops.
            feeds = {n: f for n, f in feeds.items() if f.kind != "variable" and n not in tensors}
        return tensors | (files.read_tensors(own, feeds) if own and feeds else {})

    def _model(self, job_name: str) -> Model:
        if job_name not in self._models:
            raise SessionError(f"the session has the jobs {list(self._models)}, not {job_name!r}")
        return self._models[job_name]

    def _info(self, kind: str, name: str, job_name: str | None) -> dict[str, Any]:
        self._check_status(self.SessionStatus.OPEN, self.SessionStatus.RUNNING)
        job_name = job_name or self.cur_job_name_ or self._info_jobs.get((kind, name))
        if job_name is None:
            raise SessionError(f"the first query for the {kind} {name!r} needs a job_name")
        model = self._model(job_name)
        job = model.job(model.default_sizes)
        inputs = {feed.name: Port.of(feed.value.spec) for feed in job.feeds if feed.kind == "input"}
        ports = inputs if kind == "input" else model.outputs(model.default_sizes)
        if name not in ports:
            raise SavedModelError(f"{job_name} has the {kind}s {list(ports)}, not {name!r}")
        self._info_jobs[kind, name] = job_name
        return ports[name]._asdict()

    def _begin(self, job_name: str) -> Model:
        with self._changed:
            self._check_status(self.SessionStatus.RUNNING)
            model = self._model(job_name)
            self._running += 1
            return model

    def _end(self) -> None:
        with self._changed:
            self._running -= 1
            self._changed.notify_all()

    def _wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running)


def device_for(tag: str) -> torch.device:
    if tag == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())
