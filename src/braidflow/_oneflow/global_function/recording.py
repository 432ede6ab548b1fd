"""Run a function's body once, and keep the job that it makes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from braidflow._base.errors import FunctionError
from braidflow._oneflow.global_function import devices, results, state
from braidflow._oneflow.global_function.body import Body, body, is_training
from braidflow._oneflow.global_function.function_config import FunctionDesc
from braidflow._oneflow.global_function.interpreting import interpret_scope
from braidflow._oneflow.global_function.typing import Parameters
from braidflow._oneflow.handbuilt.job import Job
from braidflow._oneflow.scopes import lazy_mode
from braidflow._oneflow.scopes.session import default_session
from braidflow._tensor.layout.layout import B, Layout, Split


@dataclass
class Recording:
    job: Job
    recorder: Body
    inputs: dict[str, Layout | None]
    form: Callable[[Any], Any]

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        tensors = {
            name: devices.spread(devices.as_tensor(array), layout, self.recorder.device)
            for (name, layout), array in zip(self.inputs.items(), arrays, strict=True)
        }
        return [devices.as_array(output) for output in self.job(**tensors).values()]


def record(
    desc: FunctionDesc,
    parameters: Parameters,
    shapes: Sequence[tuple[int, ...]],
    replicas: dict[str, torch.Tensor] | None = None,
    loss_scale: Any = None,
) -> Recording:
    """A body that fails leaves neither its name nor its variables behind."""
    session, variables = default_session(), state.program().variables
    known, job = set(variables), None
    try:
        with interpret_scope(session, desc, session.config_proto) as job, torch.enable_grad():
            recorder = body("recording")
            recorder.replicas, recorder.loss_scale = replicas, loss_scale
            blobs = {
                f"Input_{index}": _input(recorder, f"Input_{index}", *pair)
                for index, pair in enumerate(zip(parameters.placeholders, shapes, strict=True))
            }
            inputs = {name: blob._layout for name, blob in blobs.items()}
            returned = parameters.call(desc.job_func, list(blobs.values()))
            if is_training() and not recorder.minimized:
                raise FunctionError(f"the train function {job.name} must call minimize()")
            outputs: list[torch.Tensor] = []
            form = results.former(parameters.returns, returned, outputs)
            for index, output in enumerate(outputs):
                job.output(f"Return_{index}", output if output.ndim else output.unsqueeze(0))
    except BaseException:
        if job is not None:
            session._free_job_name(job.name)
        for name in variables.keys() - known:
            del variables[name]
            (replicas or {}).pop(name, None)
        raise
    return Recording(job, recorder, inputs, form)


def _input(recorder: Body, name: str, placeholder: Any, shape: tuple[int, ...]) -> Any:
    layout, axis = None, placeholder.batch_axis
    if recorder.is_global:
        layout = devices.along_all_axes(recorder.placement(), B if axis is None else Split(axis))
    with lazy_mode.guard(False):
        empty = torch.empty(shape, dtype=placeholder.dtype, device="cpu")
        example = devices.spread(empty, layout, recorder.device)
    blob: Any = recorder.add_input(name, example)
    blob._op_name, blob._blob_name = name, "out"
    recorder.name_blob(blob)
    return blob
