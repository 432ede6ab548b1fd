"""The consistent view: one job over whole tensors, which its devices share out."""

from __future__ import annotations

from typing import Any

from braidflow._compiler.runtime.optimizers import Trainer
from braidflow._oneflow.global_function.function_config import FunctionDesc
from braidflow._oneflow.global_function.recording import Recording, record
from braidflow._oneflow.global_function.typing import Parameters


class ConsistentStep:
    def __init__(self, desc: FunctionDesc, parameters: Parameters) -> None:
        shapes = [placeholder.shape for placeholder in parameters.placeholders]
        self._recording = record(desc, parameters, shapes)
        job, recorder = self._recording.job, self._recording.recorder
        job._trainers = [
            Trainer(*each._build(names, in_job=True)) for each, names in recorder.minimized
        ]
        job._loss_scale = recorder.loss_scale

    def recording(self) -> Recording:
        return self._recording

    def run(self, arrays: list[Any]) -> Any:
        return self._recording.form([[array] for array in self._recording.run(arrays)])
