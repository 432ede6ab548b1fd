"""Take an op apart if its final layouts call for that, and its provisional ones did not."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from braidflow._base import torch_internals
from braidflow._compiler.ir.job import Job, Origin, Value
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.decompositions import DECOMPOSITIONS
from braidflow._tensor.layout.calls import Call, filled, flattened


def decomposed(call: Call, operands: Sequence[Value], origin: Origin) -> Job | None:
    """Return the pure ops that stand for a call, such as a softmax over a split axis."""
    if call.op not in DECOMPOSITIONS:
        return None
    recorder = Recorder("decomposition")
    with recorder, recorder.at(origin), torch.no_grad(), torch_internals.no_autocast():
        tensors = [recorder.tensor(value) for value in operands]
        result = DECOMPOSITIONS[call.op](
            *filled(call.args, tensors), **filled(call.kwargs, tensors)
        )
        outputs = [recorder.lazy(tensor)._value for tensor in flattened(result)]
    if result is NotImplemented or any(op.call and op.call.written for op in recorder.ops):
        return None
    return recorder.job(outputs)
