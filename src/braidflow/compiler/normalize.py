"""Make a job pure: no op writes in place, and what a step changes is listed in `writes`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from braidflow import _torch
from braidflow.job.ir import Job, Value
from braidflow.sbp.calls import filled, flattened
from braidflow.tensor.recorder import Recorder


def normalize(job: Job) -> Job:
    """Replay the job under PyTorch's functionalization, and record what comes out."""
    if not any(op.call is not None and op.call.written for op in job.ops):
        return job
    recorder = Recorder(job.name)
    with recorder, torch.no_grad(), _torch.no_autocast(), _torch.functionalizing():
        tensors: dict[Value, Any] = {
            feed.value: _torch.to_functional(recorder.feed(feed)) for feed in job.feeds
        }

        def current(value: Value) -> Any:
            return _torch.from_functional(tensors[value])

        for op in job.ops:
            with recorder.at(op.origin):
                if (call := op.call) is not None:
                    operands = [tensors[value] for value in op.inputs]
                    result = call.op(*filled(call.args, operands), **filled(call.kwargs, operands))
                    outputs = flattened(result)
                else:
                    values = [replace(value) for value in op.outputs]
                    recorder.append(op.action, [current(value) for value in op.inputs], values)
                    outputs = [_torch.to_functional(recorder.tensor(value)) for value in values]
                tensors.update(zip(op.outputs, outputs, strict=True))
        with recorder.at(job.ops[-1].origin):
            fed = [feed.value for feed in job.feeds]
            final = {value: current(value)._value for value in (*job.results, *fed)}
    writes = {value: final[value] for value in fed if final[value] is not value}
    return replace(job.rewritten(recorder.ops, final), writes=writes)
