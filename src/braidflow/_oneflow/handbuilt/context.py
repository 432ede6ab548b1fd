"""OneFlow's low-level calls on the open job: configure it, feed it, fetch from it and close it."""

from __future__ import annotations

from typing import Any, Self

from braidflow._base.errors import JobError
from braidflow._compiler.ir.scope import current_scope
from braidflow._compiler.trace.recorder import Recorder, open_recorder
from braidflow._oneflow.handbuilt.job import JobBuilder, close_job, current, open_job
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.jobs import job_to_message
from braidflow._oneflow.proto.messages import as_message
from braidflow._oneflow.scopes.scope_symbols import symbol_of


def set_job_conf(job_conf: object) -> None:
    current()._open().configure(job_conf)


def complete_job() -> None:
    current()._open().complete()


def current_job_name() -> str:
    return _recorder().name


def current_job_message() -> Any:
    """Return what the open job holds so far, a graph's too."""
    if isinstance((recorder := _recorder()).front_end, JobBuilder):
        return current().to_message()
    return job_to_message(recorder.job(), symbol_of(current_scope()).job_desc_symbol._message)


class JobBuildAndInferCtx:
    """Opens and configures a job, and closes it on leaving."""

    def __init__(self, job_conf: object) -> None:
        self._conf = as_message(messages.JobConfigProto, job_conf)

    def __enter__(self) -> Self:
        open_job(self._conf.job_name)
        try:
            set_job_conf(self._conf)
        except BaseException:
            close_job(complete=False)
            raise
        return self

    def __exit__(self, kind: object = None, *exception: object) -> None:
        close_job(complete=kind is None)


def _recorder() -> Recorder:
    if (recorder := open_recorder()) is None:
        raise JobError("no job is open")
    return recorder
