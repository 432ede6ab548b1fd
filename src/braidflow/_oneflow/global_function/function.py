"""The `global_function` decorator: record a function's body as a job, and call it with arrays.

OneFlow has two views of a function. In the consistent view it is one job over whole tensors, which
its devices share. In the mirrored view each device runs a local job on its own data.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from braidflow._base.context import this_thread
from braidflow._base.errors import ArgumentError, FunctionError
from braidflow._compiler.ir.scope import entered
from braidflow._compiler.passes.gradients import all_finite
from braidflow._compiler.runtime.optimizers import LossScale, Trainer
from braidflow._oneflow.global_function import (
    devices,
    effects,
    layer_functions,
    results,
    state,
    variables,
)
from braidflow._oneflow.global_function.body import Blob, Body, is_training
from braidflow._oneflow.global_function.body import body as current_body
from braidflow._oneflow.global_function.function_config import FunctionConfig, FunctionDesc
from braidflow._oneflow.global_function.optimizer.optimizers import minimize_as_configured
from braidflow._oneflow.global_function.typing import BasePlaceholder, Parameters
from braidflow._oneflow.handbuilt import Job, close_job, current, open_job
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import as_message, wrapped
from braidflow._oneflow.scopes import runtime_mode, symbols
from braidflow._oneflow.scopes.scope_symbols import initial_scope
from braidflow._oneflow.scopes.session import MultiClientSession, default_session
from braidflow._tensor.comm import world
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import B, Layout, P, Placement, Split
from braidflow._tensor.relayout import from_pieces, relayout
from braidflow._tensor.wrapper import layout_of

_KEPT_SHAPES = 64
_Shapes = tuple[tuple[int, ...], ...]


class GlobalFunction:
    """A decorated function. All are recorded at the first call of any, in order of definition."""

    __name__: str

    def __init__(self, desc: FunctionDesc) -> None:
        functools.update_wrapper(self, desc.job_func)
        self._desc, self._parameters = desc, Parameters(desc.job_func)
        results.require_known(self._parameters.returns)
        self._step: ConsistentStep | MirroredStep | None = None
        self._devices = 0
        self._program = state.program()
        self._program.unrecorded.append(self._record)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        with state.lock:
            step = self._recorded()
            return step.run(self._parameters.checked(args, kwargs, self._devices))

    def _recording(self) -> Recording:
        """Return the function's job, for saving it."""
        with state.lock:
            return self._recorded().recording()

    def _recorded(self) -> ConsistentStep | MirroredStep:
        state.require_normal_mode(f"a call of {self.__name__}")
        if self._program is not state.program():
            raise FunctionError(f"clear_default_session() has dropped {self.__name__}")
        self._program.record_functions()
        return self._step or self._record()

    def _record(self) -> ConsistentStep | MirroredStep:
        session = default_session()
        session.TryInit()
        self._program.has_started = True
        self._devices = default_devices_of(session, self._desc).parallel_num
        if not devices.has_real_ranks():
            self._program.advise_ranks(self._devices)
        view = self._desc.function_attribute.default_distribute_strategy
        takes_lists = any(each.is_list for each in self._parameters.placeholders)
        if takes_lists and view is not None and not view.is_mirrored and self._devices > 1:
            raise FunctionError(f"{self.__name__} takes a ListNumpy, so its view must be mirrored")
        if takes_lists or (view is not None and view.is_mirrored):
            self._step = MirroredStep(self._desc, self._parameters, self._devices)
        else:
            self._step = ConsistentStep(self._desc, self._parameters)
        return self._step


def global_function(
    type: str | FunctionConfig = "predict", function_config: FunctionConfig | None = None
) -> Callable[[Callable[..., object]], GlobalFunction]:
    """Make a function a `"train"` or `"predict"` job, which is called with NumPy arrays."""
    state.require_normal_mode("global_function")
    if isinstance(type, FunctionConfig) and function_config is None:
        function_config = type
        type = "train" if type.function_desc.job_config_proto.has_train_conf() else "predict"
    if type not in ("train", "predict"):
        raise ArgumentError(f'write @global_function("train") or ("predict"), not with {type!r}')
    config = FunctionConfig() if function_config is None else function_config
    if not isinstance(config, FunctionConfig):
        raise ArgumentError(f"function_config is a flow.FunctionConfig, not {config!r}")

    def decorate(function: Callable[..., object]) -> GlobalFunction:
        desc = config.function_desc._copy_for(function)
        getattr(desc.job_config_proto, f"mutable_{type}_conf")()
        layer_functions.install()
        return GlobalFunction(desc)

    return decorate


def global_function_or_identity(
    *args: Any, **kwargs: Any
) -> Callable[[Callable[..., object]], Callable[..., object]]:
    if runtime_mode.current_mode() == runtime_mode.GLOBAL_MODE:
        return lambda function: function
    return global_function(*args, **kwargs)


class ConsistentStep:
    """Runs the one job of a function in the consistent view."""

    def __init__(self, desc: FunctionDesc, parameters: Parameters) -> None:
        shapes = [placeholder.shape for placeholder in parameters.placeholders]
        self._recording = record(desc, parameters, shapes)
        job, body = self._recording.job, self._recording.body
        tables = desc.function_attribute.tables
        job._trainers = [
            Trainer(*each._build(names, tables, in_job=True)) for each, names in body.minimized
        ]
        job._loss_scale = body.loss_scale

    def recording(self) -> Recording:
        return self._recording

    def run(self, arrays: list[np.ndarray]) -> object:
        return self._recording.form([[array] for array in self._recording.run(arrays)])


class MirroredStep:
    """Runs a local job for each device and input shape, and then averages the gradients."""

    def __init__(self, desc: FunctionDesc, parameters: Parameters, count: int) -> None:
        self._desc, self._parameters, self._count = desc, parameters, count
        self._variables = state.program().variables
        self._replicas: dict[str, torch.Tensor] = {}
        self._sums: dict[str, torch.Tensor] = {}
        self._recordings: dict[_Shapes, Recording] = {}
        self._scale: LossScale | None = None
        # Every rank records the first device's shapes, so all create the variables together.
        self._first = self._recording_for(tuple(map(self._declared, parameters.placeholders)))
        body = self._first.body
        self._scale = body.loss_scale
        tables = desc.function_attribute.tables
        self._optimizers = [
            each._build(names, tables, in_job=False) for each, names in body.minimized
        ]
        self._with_gradients = _with_gradients(self._first)
        self._buffers = [
            name for name in body.variables if name not in body.trainable or name in body.assigned
        ]
        self._ranks = None
        if devices.has_real_ranks():
            self._ranks = devices.placement_of(body.root, body.device.type)._members

    def recording(self) -> Recording:
        self._refresh_replicas()
        return self._first

    def run(self, arguments: list[Any]) -> object:
        shares = list(map(self._shares, self._parameters.placeholders, arguments))
        self._refresh_replicas()
        self._sums.clear()
        here = {
            device: self._run_device(device, [each[device] for each in shares])
            for device in range(self._count)
            if self._ranks is None or self._ranks[device] == world.get_rank()
        }
        if self._ranks is not None:
            by_rank = devices.gather_arrays(next(iter(here.values()), {}))
            here = {device: by_rank[rank] for device, rank in enumerate(self._ranks)}
        for name in self._buffers:
            if (changed := here[0].get(f"variable {name}")) is not None:
                variables.assign(self._variables[name], devices.as_tensor(changed))
        if self._optimizers:
            self._update()
        outputs = [name for name in here[0] if name.startswith("output")]
        return self._first.form([[arrays[name] for arrays in here.values()] for name in outputs])

    def _run_device(self, device: int, arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Return the outputs. The first device also returns the variables that its body changed."""
        recording = self._recording_for(tuple(array.shape for array in arrays))
        before = {name: self._replicas[name].detach().clone() for name in self._buffers}
        found = {f"output {index}": array for index, array in enumerate(recording.run(arrays))}
        for name, old in before.items():
            if not torch.equal(replica := self._replicas[name].detach(), old):
                if device == 0:
                    found[f"variable {name}"] = devices.as_array(replica)
                replica.copy_(old)
        return found

    @torch.no_grad()
    def _update(self) -> None:
        gradients = {name: self._average(name) for name in self._with_gradients}
        if self._scale is not None and self._scale.is_dynamic:
            is_finite = bool(devices.whole(all_finite(list(gradients.values()))))
            self._scale.after_step(is_finite)
            if not is_finite:
                return
        for name, gradient in gradients.items():
            self._variables[name].grad = gradient
        for optimizer, schedule in self._optimizers:
            optimizer.step()
            schedule.step()
        for name in gradients:
            self._variables[name].grad = None

    def _average(self, name: str) -> torch.Tensor:
        own = self._sums[name] if name in self._sums else torch.zeros_like(self._replicas[name])
        own = (own / self._count).contiguous()
        if (layout := layout_of(self._variables[name])) is None:
            return own
        terms = Layout(Placement.all(own.device.type), [P])
        spec = TensorSpec.dense(own.shape, own.dtype, own.device)
        return relayout(from_pieces(own, terms, spec), layout)

    @torch.no_grad()
    def _refresh_replicas(self) -> None:
        for name in self._first.body.variables:
            if self._replicas[name] is not self._variables[name]:
                self._replicas[name].copy_(devices.whole(self._variables[name]))

    def _recording_for(self, shapes: _Shapes) -> Recording:
        if (recording := self._recordings.pop(shapes, None)) is None:
            recording = self._record(shapes)
        self._recordings[shapes] = recording
        if len(self._recordings) > _KEPT_SHAPES:
            del self._recordings[next(iter(self._recordings))]
        return recording

    def _record(self, shapes: _Shapes) -> Recording:
        if self._recordings:
            default_session()._free_job_name(self._desc.job_func.__name__)
        recording = record(self._desc, self._parameters, shapes, self._replicas, self._scale)
        recording.job._is_private_to_rank = True
        if trained := {name: self._replicas[name] for name in _with_gradients(recording)}:
            recording.job._trainers = [Trainer(_Collector(trained, self._sums), None)]
        return recording

    def _declared(self, placeholder: type[BasePlaceholder]) -> tuple[int, ...]:
        shape = list(placeholder.shape)
        if not placeholder.is_list and (axis := placeholder.batch_axis) is not None:
            shape[axis] = -(-shape[axis] // self._count)
        return tuple(shape)

    def _shares(self, placeholder: type[BasePlaceholder], given: Any) -> list[np.ndarray]:
        if placeholder.is_list:
            return given
        if placeholder.batch_axis is None:
            return [given] * self._count
        return np.array_split(given, self._count, placeholder.batch_axis)


class _Collector(torch.optim.Optimizer):
    """Takes the place of an optimizer in a device's job, and adds up the gradients."""

    def __init__(self, named: dict[str, torch.Tensor], sums: dict[str, torch.Tensor]) -> None:
        super().__init__(list(named.values()), {})
        self._named, self._sums = named, sums

    def step(self, closure: object = None) -> Any:
        for name, replica in self._named.items():
            assert replica.grad is not None
            self._sums[name] = replica.grad + self._sums.get(name, 0)


def _with_gradients(recording: Recording) -> list[str]:
    job = recording.job._finished()
    return [feed.name for feed in job.feeds if feed.value in job.gradients]


@dataclass
class Recording:
    """The job that one run of a body has made."""

    job: Job
    body: Body
    inputs: dict[str, Layout | None]
    form: results.Former

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        tensors = {
            name: devices.spread(devices.as_tensor(array), layout, self.body.device)
            for (name, layout), array in zip(self.inputs.items(), arrays, strict=True)
        }
        return [devices.as_array(output) for output in self.job(**tensors).values()]


def record(
    desc: FunctionDesc,
    parameters: Parameters,
    shapes: Sequence[tuple[int, ...]],
    replicas: dict[str, torch.Tensor] | None = None,
    loss_scale: LossScale | None = None,
) -> Recording:
    """Run a function's body once. If it fails, its name and its variables are dropped."""
    session, variables = default_session(), state.program().variables
    known, job = set(variables), None
    try:
        with interpret_scope(session, desc, session.config_proto) as job, torch.enable_grad():
            body = current_body("recording")
            body.replicas, body.loss_scale = replicas, loss_scale
            blobs = {
                f"Input_{index}": _input(body, f"Input_{index}", *pair)
                for index, pair in enumerate(zip(parameters.placeholders, shapes, strict=True))
            }
            inputs = {name: blob._layout for name, blob in blobs.items()}
            # So that `flow.zeros` and the like make their tensors beside the blobs.
            is_default = body.device.type == torch.get_default_device().type
            with contextlib.nullcontext() if is_default else body.device:
                returned = parameters.call(desc.job_func, list(blobs.values()))
            if is_training():
                minimize_as_configured(body, desc.function_attribute)
            outputs: list[torch.Tensor] = []
            form = results.former(parameters.returns, returned, outputs)
            form = effects.with_watches(body, form, outputs)
            for index, output in enumerate(outputs):
                job.output(f"Return_{index}", output if output.ndim else output.unsqueeze(0))
            effects.write_assigned(body)
    except BaseException:
        if job is not None:
            session._free_job_name(job.name)
        for name in variables.keys() - known:
            del variables[name]
            (replicas or {}).pop(name, None)
        raise
    return Recording(job, body, inputs, form)


def _input(
    body: Body, name: str, placeholder: type[BasePlaceholder], shape: tuple[int, ...]
) -> Blob:
    layout, axis = None, placeholder.batch_axis
    if body.is_global:
        layout = devices.along_all_axes(body.placement(), B if axis is None else Split(axis))
    with this_thread.using(lazy_mode=False):
        empty = torch.empty(shape, dtype=placeholder.dtype, device="cpu")
        example = devices.spread(empty, layout, body.device)
    blob = body.add_input(name, example)
    assert isinstance(blob, Blob)
    blob._op_name, blob._blob_name = name, "out"
    body.name_blob(blob)
    return blob


@contextlib.contextmanager
def job_context(job_name: str) -> Iterator[Job]:
    job = open_job(job_name, Body)
    try:
        yield job
    except BaseException:
        close_job(complete=False)
        raise
    close_job()


@contextlib.contextmanager
def interpret_scope(
    session: MultiClientSession, function_desc: FunctionDesc, config_proto: object
) -> Iterator[Job]:
    """Open a function's job, and enter the modes and the scope in which its body runs."""
    function_desc.job_config_proto.set_job_name(function_desc.job_func.__name__)
    conf = as_message(messages.JobConfigProto, function_desc.job_config_proto)
    named = default_devices_of(session, function_desc).parallel_conf
    view = function_desc.function_attribute.default_distribute_strategy
    root = initial_scope(conf, named, view is not None and view.is_mirrored, session.id)
    with job_context(conf.job_name) as job:
        body = job._open()
        assert isinstance(body, Body)
        body.configure(conf)
        body.start(root)
        with this_thread.using(lazy_mode=True), entered(root):
            with runtime_mode.mode_scope(runtime_mode.GLOBAL_MODE):
                yield job
            body.complete()


def current_job_conf() -> Any:
    return wrapped(current()._open().conf)


def default_devices_of(
    session: MultiClientSession, function_desc: FunctionDesc
) -> symbols.ParallelDescSymbol:
    if (scope := function_desc.function_attribute.default_placement_scope) is None:
        conf = symbols.parallel_conf(*symbols.default_devices(session.resource))
    else:
        conf = symbols.parallel_conf(scope.device_tag, scope.machine_device_ids, scope.hierarchy)
    return symbols.parallel_desc_symbol(conf)
