"""Check that a job is well formed, so that a fault is blamed on the pass that made it."""

from __future__ import annotations

from braidflow._base.errors import JobError
from braidflow._compiler.ir.job import Job, Op, Sharded
from braidflow._compiler.ir.text import op_text, value_names


def verify(job: Job) -> None:
    defined = {feed.value for feed in job.feeds}
    for op in job.ops:
        if not defined.issuperset(op.inputs):
            raise _fault(job, op, "reads a value before it is made")
        if not defined.isdisjoint(op.outputs):
            raise _fault(job, op, "makes a value a second time")
        defined.update(op.outputs)
        if (call := op.call) is not None:
            expected = [(spec.shape, spec.dtype) for spec in call.inputs]
            if [(value.spec.shape, value.spec.dtype) for value in op.inputs] != expected:
                raise _fault(job, op, "reads values of another shape or dtype than it was made for")
        if isinstance(op.action, Sharded):
            for value, layout in zip(op.inputs, op.action.choice.inputs, strict=True):
                if value.layout is not layout and not value.uniform:
                    raise _fault(job, op, f"needs {layout} but reads {value.layout}")
    if not defined.issuperset(job.results):
        raise JobError(f"job {job.name} returns a value that no op makes")


def _fault(job: Job, op: Op, what: str) -> JobError:
    return JobError(f"in job {job.name}, `{op_text(op, value_names(job))}` {what}")
