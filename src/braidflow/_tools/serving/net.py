"""A net: a pure job on one device whose outputs are named blobs, and its list of ops."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from braidflow._base.errors import SavedModelError
from braidflow._compiler.ir.analysis import ancestors, producers
from braidflow._compiler.ir.job import Feed, Job, Op, Value
from braidflow._compiler.passes.normalize import normalize
from braidflow._oneflow.proto.jobs import job_from_ops, job_to_message
from braidflow._tools.serving.known_ops import is_known
from braidflow._tools.serving.replay import described, replay

# Marks the blob that holds a variable's next value.
_UPDATE = "update:"


@dataclass(frozen=True)
class Net:
    job: Job
    names: tuple[str, ...]
    """The logical blob name of each output."""

    @classmethod
    def of(cls, job: Job, blobs: Mapping[str, Value]) -> Net:
        """Keep what the blobs of a recorded job need."""
        pure = normalize(replace(job, outputs=tuple(blobs.values()), gradients={}))
        fed = {feed.value: feed for feed in job.feeds}
        named = {
            name: value if name.startswith("input:") else final
            for (name, value), final in zip(blobs.items(), pure.outputs, strict=True)
        }
        made = producers(ancestors(pure.ops, named.values()))
        for target, value in pure.writes.items():
            if value in made and fed[target].kind != "input":
                named[_UPDATE + fed[target].name] = value
        return cls(replay(_needed(pure, [], list(named.values()))), tuple(named))

    @classmethod
    def read(cls, name: str, ops: Sequence[Any]) -> Net:
        # Reading a call runs it on tensors without data, so this check comes first.
        for conf in (conf for conf in ops if conf.HasField("user_conf")):
            called = [entry.value.op for entry in conf.action.record.entry if entry.key == "op"]
            if conf.action.record.type != "Call" or len(called) != 1 or not is_known(called[0]):
                what = called[-1] if called else conf.user_conf.op_type_name
                raise SavedModelError(f"{what!r} is not among the tensor ops of saved models")
        names = tuple(conf.name for conf in ops if conf.HasField("output_conf"))
        return cls(job_from_ops(name, ops, ["aten"]), names)

    def written(self) -> Any:
        for op in self.job.ops:
            if op.call is None or not is_known(name := str(op.call.op)):
                raise SavedModelError(f"{name} is not among the tensor ops of saved models")
        return job_to_message(self.job, None, self.names).net.op

    def blob(self, name: str) -> Value:
        if name not in self.names:
            raise SavedModelError(f"{self.job.name} has no blob {name!r}, only {list(self.names)}")
        return self.job.outputs[self.names.index(name)]

    def cut(self, inputs: Mapping[str, str], outputs: Iterable[str]) -> Job:
        """Return the part between some blobs. Its first feeds are `inputs`, by their keys."""
        feeds = [Feed(name, "input", self.blob(blob)) for name, blob in inputs.items()]
        if len({feed.value for feed in feeds}) < len(feeds):
            raise SavedModelError(f"two of the inputs {list(inputs)} are the same blob")
        job = _needed(self.job, feeds, list(map(self.blob, outputs)))
        for feed in job.feeds[len(feeds) :]:
            if feed.kind == "input":
                raise SavedModelError(f"the outputs need {feed.name!r}, which the signature lacks")
        made = producers(job.ops)
        for name, value in zip(self.names, self.job.outputs, strict=True):
            if name.startswith(_UPDATE) and value in made:
                variable = name.removeprefix(_UPDATE)
                raise SavedModelError(f"the outputs need an op that changes {variable}")
        return job


def _needed(job: Job, inputs: Sequence[Feed], outputs: Sequence[Value]) -> Job:
    given = {feed.value for feed in inputs}
    needed, kept = set(outputs) - given, set[Op]()
    for op in reversed(job.ops):
        if not needed.isdisjoint(op.outputs):
            if not given.isdisjoint(op.outputs):
                raise SavedModelError(f"an input is one result of {described(op)}, which must run")
            kept.add(op)
            needed.update(set(op.inputs) - given)
    known = given | needed | {value for op in kept for value in op.outputs}
    # An op without results is a check, such as that a matrix has an inverse.
    ops = [op for op in job.ops if op in kept or (not op.outputs and known.issuperset(op.inputs))]
    feeds = *inputs, *(feed for feed in job.feeds if feed.value in needed)
    return Job(job.name, feeds, tuple(ops), tuple(outputs))
