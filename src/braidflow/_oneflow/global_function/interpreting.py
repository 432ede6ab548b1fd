"""Open a function's job, and enter the modes and the scope in which its body runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from braidflow._compiler.ir.scope import entered
from braidflow._oneflow.global_function.body import Body
from braidflow._oneflow.handbuilt.job import Job, close_job, current, open_job
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import as_message, wrapped
from braidflow._oneflow.scopes import lazy_mode, runtime_mode, symbols
from braidflow._oneflow.scopes.scope_symbols import initial_scope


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
def interpret_scope(session: Any, function_desc: Any, config_proto: Any) -> Iterator[Job]:
    function_desc.job_config_proto.set_job_name(function_desc.job_func.__name__)
    conf = as_message(messages.JobConfigProto, function_desc.job_config_proto)
    named = default_devices_of(session, function_desc).parallel_conf
    view = function_desc.function_attribute.default_distribute_strategy
    root = initial_scope(conf, named, view is not None and view.is_mirrored, session.id)
    with job_context(conf.job_name) as job:
        recorder: Any = job._open()
        recorder.configure(conf)
        recorder.start(root)
        with lazy_mode.guard(True), entered(root):
            with runtime_mode.mode_scope(runtime_mode.GLOBAL_MODE):
                yield job
            recorder.complete()


def current_job_conf() -> Any:
    return wrapped(current()._open().conf)


def default_devices_of(session: Any, function_desc: Any) -> symbols.ParallelDescSymbol:
    if (scope := function_desc.function_attribute.default_placement_scope) is None:
        conf = symbols.parallel_conf(*symbols.default_devices(session.resource))
    else:
        conf = symbols.parallel_conf(scope.device_tag, scope.machine_device_ids, scope.hierarchy)
    return symbols.parallel_desc_symbol(conf)
