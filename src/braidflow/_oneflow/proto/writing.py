"""Write a job as a `Job` message, from which `reading` gets it back whole."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from braidflow._base.errors import MessageError
from braidflow._compiler.ir.job import Feed, Job, Op, Value, op_type
from braidflow._compiler.ir.scope import Scope
from braidflow._oneflow.proto import data, messages
from braidflow._oneflow.proto.data_types import describe_blob
from braidflow._oneflow.scopes.symbols import JobConfSymbol, Symbol
from braidflow._tensor.layout.layout import short_name

FORMAT_VERSION = 1
DETAILS = [
    field.name
    for field in dataclasses.fields(Job)
    if field.name not in ("name", "feeds", "ops", "outputs", "gradients", "writes")
]
"""The fields of a job that hold no values."""


def job_to_message(job: Job, job_conf: Any = None, output_names: Sequence[str] = ()) -> Any:
    """Outputs beyond `output_names` are numbered."""
    writer = _Writer()
    message, blobs = writer.message, writer.blobs
    if job_conf is not None:
        message.job_conf.CopyFrom(job_conf)
    message.job_conf.job_name = job.name
    unnamed = range(len(output_names), len(job.outputs))
    output_names = [*output_names, *(f"_{job.name}_output.{number}" for number in unnamed)]
    writer.reserved.update(output_names)
    for feed in job.feeds:
        writer.add_feed(feed)
    for number, op in enumerate(job.ops):
        writer.add_op(number, op)
    for name, value in zip(output_names, job.outputs, strict=True):
        conf = writer.add(name, value, None).output_conf
        setattr(conf, "in", blobs[value])
        conf.out = "out"
        _describe(value, conf.blob_conf)
    for pairs, held in ((job.gradients, message.gradient), (job.writes, message.write)):
        for fed, value in pairs.items():
            held.add(fed=blobs[fed], value=blobs[value])
    writer.write({name: getattr(job, name) for name in DETAILS}, message.details)
    message.format_version = FORMAT_VERSION
    return message


class _Writer:
    def __init__(self) -> None:
        self.message = messages.Job()
        self.blobs: dict[Value, str] = {}
        self.reserved: set[str] = set()
        self._names: set[str] = set()
        self._symbols: set[Symbol] = set()
        self._written: dict[int, Any] = {}

    def write(self, value: Any, datum: Any) -> None:
        data.write(value, datum, self._note)

    def add(self, name: str, value: Value | None, scope: Scope | None) -> Any:
        if name in self._names:
            raise MessageError(f"two ops are called {name!r}")
        self._names.add(name)
        conf = self.message.net.op.add(name=name)
        if value is not None:
            conf.device_tag = value.spec.device.type
        if scope is not None:
            conf.scope_symbol_id = self._note(scope)
        return conf

    def add_feed(self, feed: Feed) -> None:
        conf, layout = self.add(feed.name, feed.value, feed.scope), feed.value.layout
        if feed.kind == "input":
            conf.input_conf.out = "out"
            _describe(feed.value, conf.input_conf.blob_conf)
        else:
            conf.variable_conf.out = "out"
            _describe(feed.value, conf.variable_conf)
            conf.variable_conf.nd_sbp.extend(map(short_name, layout.plain().sbp if layout else ()))
            if feed.kind != "variable":
                conf.variable_conf.trainable = False
        self.write(feed, conf.feed)
        self.blobs[feed.value] = f"{feed.name}/out"

    def add_op(self, number: int, op: Op) -> None:
        kind, scope = op_type(op), op.origin.scope
        name = "-".join(filter(None, (scope.name, kind, str(number))))
        while name in self._names or name in self.reserved:
            name += "_"
        conf = self.add(name, next(iter((*op.outputs, *op.inputs)), None), scope)
        conf.user_conf.op_type_name = kind
        conf.user_conf.input.extend(self.blobs[value] for value in op.inputs)
        for shared, datum in ((op.action, conf.action), (op.origin, conf.origin)):
            if id(shared) in self._written:
                datum.CopyFrom(self._written[id(shared)])
            else:
                self.write(shared, self._written.setdefault(id(shared), datum))
        for index, value in enumerate(op.outputs):
            self.write(value, conf.result.add())
            self.blobs[value] = f"{name}/out_{index}"

    def _note(self, symbol: Any) -> int:
        """List a symbol in the message, after all those that it refers to."""
        if symbol not in self._symbols:
            self._symbols.add(symbol)
            field = "job_conf" if isinstance(symbol, JobConfSymbol) else "parallel_conf"
            if isinstance(symbol, Scope):
                field = "scope"
                descs = symbol.device_parallel_desc_symbol, symbol.host_parallel_desc_symbol
                for linked in filter(None, (symbol.parent, symbol.job_desc_symbol, *descs)):
                    self._note(linked)
            self.message.symbol.add(symbol_id=symbol.symbol_id, **{field: symbol._message})
        return symbol.symbol_id


def _describe(value: Value, conf: Any) -> None:
    describe_blob(conf, value.spec.shape, value.spec.dtype)
