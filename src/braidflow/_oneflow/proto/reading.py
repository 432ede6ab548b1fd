"""Read a job from a `Job` message that nobody vouches for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import MessageError
from braidflow._compiler.ir.job import (
    Action,
    Feed,
    Job,
    Op,
    Origin,
    Sharded,
    Value,
    op_type,
    verify,
)
from braidflow._compiler.ir.scope import Scope, scope_symbol
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.cfg import as_message
from braidflow._oneflow.proto.data import Reader, fits, hints_of
from braidflow._oneflow.proto.writing import DETAILS, FORMAT_VERSION
from braidflow._oneflow.scopes import devices, symbols
from braidflow._tensor.layout.calls import Call, abstracted, filled

NAMESPACES = ("aten", "prims", "braidflow")
_LINKS = (
    "job_desc_symbol_id",
    "device_parallel_desc_symbol_id",
    "host_parallel_desc_symbol_id",
    "parent_scope_symbol_id",
)


def job_from_message(message: Any, namespaces: Collection[str] = NAMESPACES) -> Job:
    """Take a message, its bytes or its text. Ops must be registered in one of `namespaces`."""
    message = as_message(messages.Job, message)
    if not message.HasField("format_version"):
        raise MessageError("the job is cut short, or was not written by braidflow")
    if message.format_version != FORMAT_VERSION:
        raise MessageError(f"the job has format {message.format_version}, not {FORMAT_VERSION}")
    return _read(_JobReader(namespaces, {}), message)


def job_from_ops(name: str, ops: Iterable[Any], namespaces: Collection[str]) -> Job:
    """Read `OperatorConf` messages that come without their scopes."""
    message = messages.Job(net={"op": ops}, job_conf={"job_name": name}, details={"record": {}})
    return _read(_JobReader(namespaces, _AnyScope(Scope)), message)


class _AnyScope(defaultdict[int, Any]):
    def __contains__(self, key: object) -> bool:
        return True


def _read(reader: _JobReader, message: Any) -> Job:
    try:
        return reader.job(message)
    except Exception as error:  # Damage may surface in any constructor, as any exception.
        cause = f"nothing is called {error}" if type(error) is KeyError else error
        raise MessageError(f"cannot read {reader.place}: {cause}") from error


def output_names(message: Any) -> list[str]:
    return [op.name for op in message.net.op if op.HasField("output_conf")]


class _JobReader:
    def __init__(self, namespaces: Collection[str], symbols: dict[int, Any]) -> None:
        self.place = "the job's scopes"
        self._symbols = symbols
        self._data = Reader(self._symbols, namespaces)
        self._blobs: dict[str, Value] = {}
        self._actions: dict[bytes, Action] = {}

    def job(self, message: Any) -> Job:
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
            if name not in DETAILS or not fits(value, hints_of(Job)[name]):
                raise MessageError(f"a job's {name} cannot be {value!r}")
        parts = tuple(feeds), tuple(ops), tuple(outputs), gradients, writes
        verify(job := Job(message.job_conf.job_name, *parts, **details))
        return job

    def _symbol(self, held: Any) -> Scope | symbols.Symbol:
        if held.HasField("job_conf"):
            return symbols.job_conf_symbol(held.job_conf)
        if held.HasField("parallel_conf"):
            return devices.parallel_desc_symbol(held.parallel_conf)
        for link in filter(held.scope.HasField, _LINKS):
            setattr(held.scope, link, self._symbols[getattr(held.scope, link)].symbol_id)
        return scope_symbol(held.scope)

    def _op(self, conf: Any) -> Op:
        # The compiler's caches go by the identity of a call, so equal ones are read once.
        if (action := self._actions.get(key := conf.action.SerializeToString())) is None:
            action = self._actions[key] = self._data.read(conf.action, Action)
            if isinstance(call := action.call if isinstance(action, Sharded) else action, Call):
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
