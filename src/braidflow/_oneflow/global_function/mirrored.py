"""The mirrored view: a local job runs on each device's own data, and gradients are averaged."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from braidflow._compiler.runtime.optimizers import Trainer
from braidflow._oneflow.global_function import devices, state, variables
from braidflow._oneflow.global_function.function_config import FunctionDesc
from braidflow._oneflow.global_function.recording import Recording, record
from braidflow._oneflow.global_function.typing import Parameters
from braidflow._oneflow.scopes.session import default_session
from braidflow._tensor.comm import world
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout, P, Placement
from braidflow._tensor.relayout import from_pieces, relayout
from braidflow._tensor.wrapper import layout_of

_KEPT_SHAPES = 64


class MirroredStep:
    def __init__(self, desc: FunctionDesc, parameters: Parameters, count: int) -> None:
        self._desc, self._parameters, self._count = desc, parameters, count
        self._variables = state.program().variables
        self._replicas: dict[str, torch.Tensor] = {}
        self._sums: dict[str, torch.Tensor] = {}
        self._recordings: dict[tuple[Any, ...], Recording] = {}
        self._scale = None
        # Every rank records the first device's shapes, so all create the variables together.
        self._first = self._recording_for(tuple(map(self._declared, parameters.placeholders)))
        recorder = self._first.recorder
        self._scale = recorder.loss_scale
        self._optimizers = [each._build(names, in_job=False) for each, names in recorder.minimized]
        self._with_gradients = _with_gradients(self._first)
        self._buffers = [name for name in recorder.variables if name not in recorder.trainable]
        self._ranks = None
        if devices.has_real_ranks():
            self._ranks = devices.placement_of(recorder.root, recorder.device.type)._members

    def recording(self) -> Recording:
        self._refresh_replicas()
        return self._first

    def run(self, arguments: list[Any]) -> Any:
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
            is_finite = all(devices.whole(each.sum()).isfinite() for each in gradients.values())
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
        for name in self._first.recorder.variables:
            if self._replicas[name] is not self._variables[name]:
                self._replicas[name].copy_(devices.whole(self._variables[name]))

    def _recording_for(self, shapes: tuple[Any, ...]) -> Recording:
        if (recording := self._recordings.pop(shapes, None)) is None:
            recording = self._record(shapes)
        self._recordings[shapes] = recording
        if len(self._recordings) > _KEPT_SHAPES:
            del self._recordings[next(iter(self._recordings))]
        return recording

    def _record(self, shapes: tuple[Any, ...]) -> Recording:
        if self._recordings:
            default_session()._free_job_name(self._desc.job_func.__name__)
        recording = record(self._desc, self._parameters, shapes, self._replicas, self._scale)
        recording.job._is_private_to_rank = True
        if trained := {name: self._replicas[name] for name in _with_gradients(recording)}:
            recording.job._trainers = [Trainer(_Collector(trained, self._sums), None)]
        return recording

    def _declared(self, placeholder: Any) -> tuple[int, ...]:
        shape = list(placeholder.shape)
        if not placeholder.is_list and (axis := placeholder.batch_axis) is not None:
            shape[axis] = -(-shape[axis] // self._count)
        return tuple(shape)

    def _shares(self, placeholder: Any, given: Any) -> list[np.ndarray]:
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

    def step(self, closure: Any = None) -> Any:
        for name, replica in self._named.items():
            assert replica.grad is not None
            self._sums[name] = replica.grad + self._sums.get(name, 0)


def _with_gradients(recording: Recording) -> list[str]:
    job = recording.job._finished()
    return [feed.name for feed in job.feeds if feed.value in job.gradients]
