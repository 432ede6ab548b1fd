"""Call a Python function on real tensors in the middle of a step, eager or recorded."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from braidflow._base import torch_internals
from braidflow._compiler.ir.job import HostCall, Value
from braidflow._compiler.trace.recorder import open_recorder
from braidflow._tensor.deferred import prepare_feeds
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.local import tag


def call_on_host(
    call: HostCall, inputs: Sequence[torch.Tensor], results: Sequence[TensorSpec]
) -> list[torch.Tensor]:
    """Make the call now, or in each step of the job that is being recorded.

    The inputs are local tensors, and `results` describes those that come back. Autograd does not
    see the call: an `autograd.Function` can give it a backward, which may be another such call.
    """
    recorder = open_recorder()
    if recorder is not None and not recorder.is_paused:
        values = list(map(Value, results))
        recorder.append(call, inputs, values)
        return list(map(recorder.tensor, values))
    prepare_feeds(inputs)
    with torch_internals.real_tensors(), torch_internals.no_autocast(), torch.no_grad():
        return list(map(tag, call.function(*inputs)))
