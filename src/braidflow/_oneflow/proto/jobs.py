"""Write a job as a `Job` message, and parse and validate an untrusted one."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import MessageError
from braidflow._compiler.ir.job import (
    Action,
    Feed,
    Job,
    Op,
    Origin,
    Value,
    op_type,
    verify,
)
from braidflow._compiler.ir.scope import ROOT, Scope
from braidflow._oneflow.proto import data, messages
from braidflow._oneflow.proto.data import Reader, fits, hints_of
from braidflow._oneflow.proto.messages import MessageSource, as_message, describe_blob
from braidflow._oneflow.scopes import symbols
from braidflow._oneflow.scopes.scope_symbols import scope_from_message, symbol_of
from braidflow._oneflow.scopes.symbols import Symbol
from braidflow._tensor.layout.calls import Call, abstracted, filled
from braidflow._tensor.layout.layout import short_name

FORMAT_VERSION = 1
_DETAILS = [
    field.name
    for field in dataclasses.fields(Job)
    if field.name not in ("name", "feeds", "ops", "outputs", "gradients", "writes")
]
"""The fields of a job that refer to no `Value`, and are written as one `Datum`."""
NAMESPACES = ("aten", "prims", "braidflow")
"""The libraries whose ops any job may use."""
_LINKS = (
    "job_desc_symbol_id",
    "device_parallel_desc_symbol_id",
    "host_parallel_desc_symbol_id",
    "parent_scope_symbol_id",
)


def job_to_message(
    job: Job, job_conf: messages.JobConfigProto | None = None, output_names: Sequence[str] = ()
) -> messages.Job:
    """Write a job. Outputs beyond `output_names` are numbered."""
    writer = _JobWriter()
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
    writer.write({name: getattr(job, name) for name in _DETAILS}, message.details)
    message.format_version = FORMAT_VERSION
    return message


class _JobWriter:
    """Builds one `Job` message. A blob is OneFlow's name for a value: "op/out_0"."""

    def __init__(self) -> None:
        self.message = messages.Job()
        self.blobs: dict[Value, str] = {}
        self.reserved: set[str] = set()
        self._names: set[str] = set()
        self._symbols: set[Symbol] = set()
        self._written: dict[int, messages.Datum] = {}
        """Actions and origins by id, since many ops share one."""

    def write(self, value: object, datum: messages.Datum) -> None:
        data.write(value, datum, self._scope_id)

    def add(self, name: str, value: Value | None, scope: Scope | None) -> messages.OperatorConf:
        if name in self._names:
            raise MessageError(f"two ops are called {name!r}")
        self._names.add(name)
        conf = self.message.net.op.add(name=name)
        if value is not None:
            conf.device_tag = value.spec.device.type
        if scope is not None:
            conf.scope_symbol_id = self._scope_id(scope)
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

    def _scope_id(self, scope: Scope) -> int:
        """List a scope in the message, after all the symbols that it refers to."""
        symbol = symbol_of(scope)
        if symbol not in self._symbols:
            if scope.parent is not None:
                self._scope_id(scope.parent)
            self._list(symbol.job_desc_symbol, "job_conf")
            self._list(symbol.device_parallel_desc_symbol, "parallel_conf")
            self._list(symbol.host_parallel_desc_symbol, "parallel_conf")
            self._list(symbol, "scope")
        return symbol.symbol_id

    def _list(self, symbol: Symbol | None, field: str) -> None:
        if symbol is not None and symbol not in self._symbols:
            self._symbols.add(symbol)
            self.message.symbol.add(symbol_id=symbol.symbol_id, **{field: symbol._message})


def _describe(value: Value, conf: messages.InterfaceBlobConf | messages.VariableOpConf) -> None:
    describe_blob(conf, value.spec.shape, value.spec.dtype)


def job_from_message(message: MessageSource, namespaces: Collection[str] = NAMESPACES) -> Job:
    """Parse and validate a job. Its ops must be registered in one of `namespaces`."""
    parsed = as_message(messages.Job, message)
    if not parsed.HasField("format_version"):
        raise MessageError("the job is cut short, or was not written by braidflow")
    if parsed.format_version != FORMAT_VERSION:
        raise MessageError(f"the job has format {parsed.format_version}, not {FORMAT_VERSION}")
    return _read(_JobReader(namespaces, {}), parsed)


def job_from_ops(
    name: str, ops: Iterable[messages.OperatorConf], namespaces: Collection[str]
) -> Job:
    """Read `OperatorConf` messages that come without their scopes."""
    message = messages.Job(net={"op": ops}, job_conf={"job_name": name}, details={"record": {}})
    return _read(_JobReader(namespaces, _AnyScope(lambda: ROOT)), message)


class _AnyScope(defaultdict[int, Scope | Symbol]):
    """A table of symbols that has a scope under every id."""

    def __contains__(self, key: object) -> bool:
        return True


def _read(reader: _JobReader, message: messages.Job) -> Job:
    try:
        return reader.job(message)
    except Exception as error:  # Damage may surface in any constructor, as any exception.
        cause = f"nothing is called {error}" if type(error) is KeyError else error
        raise MessageError(f"cannot read {reader.place}: {cause}") from error


def output_names(message: messages.Job) -> list[str]:
    return [op.name for op in message.net.op if op.HasField("output_conf")]


class _JobReader:
    """Reads one `Job` message. `place` says how far it has come, for errors."""

    def __init__(self, namespaces: Collection[str], symbols: dict[int, Scope | Symbol]) -> None:
        self.place = "the job's scopes"
        self._symbols = symbols
        self._data = Reader(self._symbols, namespaces)
        self._blobs: dict[str, Value] = {}
        self._actions: dict[bytes, Action] = {}

    def job(self, message: messages.Job) -> Job:
        for symbol in message.symbol:
            self._symbols[symbol.symbol_id] = self._symbol(symbol)
        feeds, ops, outputs, names, blobs = [], [], [], set(), self._blobs
        for conf in message.net.op:
            self.place = f"the op {conf.name!r}"
            if conf.name in names:
                raise MessageError("its name is repeated")
            names.add(conf.name)
            if conf.HasField("output_conf"):
                outputs.append(blobs[getattr(conf.output_conf, "in")])
            elif conf.HasField("user_conf"):
                ops.append(self._op(conf))
            else:
                feeds.append(feed := self._data.read(conf.feed, Feed))
                if feed.name != conf.name:
                    raise MessageError(f"it feeds {feed.name!r}")
                blobs[f"{conf.name}/out"] = _checked(feed.value)
        self.place = "the job's results"
        fed = {f"{feed.name}/out": feed.value for feed in feeds}
        gradients, writes = (
            {fed[pair.fed]: blobs[pair.value] for pair in pairs}
            for pairs in (message.gradient, message.write)
        )
        details = self._data.read(message.details, dict)
        for name, value in details.items():
            if name not in _DETAILS or not fits(value, hints_of(Job)[name]):
                raise MessageError(f"a job's {name} cannot be {value!r}")
        parts = tuple(feeds), tuple(ops), tuple(outputs), gradients, writes
        verify(job := Job(message.job_conf.job_name, *parts, **details))
        return job

    def _symbol(self, held: messages.SymbolDef) -> Scope | Symbol:
        if held.HasField("job_conf"):
            return symbols.job_conf_symbol(held.job_conf)
        if held.HasField("parallel_conf"):
            return symbols.parallel_desc_symbol(held.parallel_conf)
        for link in filter(held.scope.HasField, _LINKS):
            # The ids are those of the process that wrote the message.
            linked = self._symbols[getattr(held.scope, link)]
            symbol = symbol_of(linked) if isinstance(linked, Scope) else linked
            setattr(held.scope, link, symbol.symbol_id)
        return scope_from_message(held.scope)

    def _op(self, conf: messages.OperatorConf) -> Op:
        # The compiler's caches go by the identity of a call, so equal ones are read once.
        if (action := self._actions.get(key := conf.action.SerializeToString())) is None:
            action = self._actions[key] = self._data.read(conf.action, Action)
            if isinstance(call := getattr(action, "call", action), Call):
                _check_call(call)
        inputs = tuple(self._blobs[name] for name in conf.user_conf.input)
        outputs = tuple(_checked(self._data.read(result, Value)) for result in conf.result)
        op = Op(action, inputs, outputs, self._data.read(conf.origin, Origin))
        if op.call and [v.spec[::3] for v in outputs] != [s[::3] for s in op.call.outputs]:
            raise MessageError("its results have other shapes or dtypes than its call gives")
        if op_type(op) != conf.user_conf.op_type_name:
            raise MessageError(f"it is a {op_type(op)}, not a {conf.user_conf.op_type_name}")
        self._blobs.update({f"{conf.name}/out_{n}": value for n, value in enumerate(outputs)})
        return op


def _checked(value: Value) -> Value:
    splits = (getattr(sbp, "dim", -1) for sbp in (value.layout.sbp if value.layout else ()))
    if any(dim >= value.spec.ndim for dim in splits):
        raise MessageError(f"{value.spec} cannot be laid out as {value.layout}")
    return value


def _check_call(call: Call) -> None:
    """Run the call on tensors without data, which tests its arguments and its results."""
    # Keywords are the one part of a call that a plan writes as code.
    if unknown := set(call.kwargs) - {a.name for a in torch_internals.schema(call.op).arguments}:
        raise MessageError(f"{call.op} has no argument {min(unknown)!r}")
    results: list[torch.Tensor] = []
    with torch_internals.fake_tensors():
        fakes = [
            torch.empty(s.reach, dtype=s.dtype, device=s.device).as_strided(*s[:3])
            for s in call.inputs
        ]
        result = call.op(*filled(call.args, fakes), **filled(call.kwargs, fakes))
        returns, shapes = abstracted(result, results), [tuple(r.shape) for r in results]
    if returns != call.returns or shapes != [spec.shape for spec in call.outputs]:
        raise MessageError(f"{call.op} gives results of the shapes {shapes}, unlike those stated")
