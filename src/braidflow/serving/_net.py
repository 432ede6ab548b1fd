"""A net: a pure job on one device whose outputs are named blobs, and its list of ops."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from braidflow import _torch
from braidflow.compiler.normalize import normalize
from braidflow.errors import SavedModelError
from braidflow.job.flow import ancestors
from braidflow.job.ir import Feed, Job, Op, Value
from braidflow.job.reading import job_from_ops
from braidflow.job.writing import job_to_message
from braidflow.serving._known_ops import is_known
from braidflow.serving._replay import described, replay
from braidflow.tensor.deferred.deferred_tensor import prepare_feeds
from braidflow.tensor.global_tensor import GlobalTensor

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
        made = {value for op in ancestors(pure.ops, named.values()) for value in op.outputs}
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
        made = {value for op in job.ops for value in op.outputs}
        for name, value in zip(self.names, self.job.outputs, strict=True):
            if name.startswith(_UPDATE) and value in made:
                variable = name.removeprefix(_UPDATE)
                raise SavedModelError(f"the outputs need an op that changes {variable}")
        return job


class Tensors:
    """The real tensors of the jobs that are being saved, whole and by name."""

    def __init__(self) -> None:
        self._whole: dict[str, torch.Tensor] = {}
        self._sources: dict[str, torch.Tensor] = {}

    def adopt(self, net: Net, bound: Mapping[str, torch.Tensor]) -> Net:
        """Name constants by their content, so that recordings which hold equal ones are equal."""
        feeds: dict[str, Feed] = {}
        merged = {}
        for feed in net.job.feeds:
            if feed.kind == "variable":
                if self._sources.setdefault(feed.name, bound[feed.name]) is not bound[feed.name]:
                    raise SavedModelError(f"two different variables are called {feed.name!r}")
                if feed.name not in self._whole:
                    self._whole[feed.name] = _whole(bound[feed.name])
            elif feed.kind != "input":
                value = _whole(bound[feed.name])
                digest = hashlib.sha256(repr(feed.value.spec).encode())
                digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
                feed = Feed(f"constant-{digest.hexdigest()[:32]}", "constant", feed.value)
                self._whole.setdefault(feed.name, value)
            merged[feed.value] = feeds.setdefault(feed.name, feed).value
        job = replace(net.job, feeds=tuple(feeds.values())).with_feeds(merged)
        return Net(job, net.names)

    def used_by(self, nets: Iterable[Net]) -> dict[str, torch.Tensor]:
        feeds = (feed for net in nets for feed in net.job.feeds if feed.kind != "input")
        return {feed.name: self._whole[feed.name] for feed in feeds}


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    prepare_feeds([tensor])
    whole = tensor._whole() if isinstance(tensor, GlobalTensor) else tensor
    with _torch.no_torch_functions():
        if whole.is_meta:
            raise SavedModelError("a tensor on the meta device has no values to save")
        # A copy, since safetensors refuses tensors that share memory.
        return torch.empty(whole.shape, dtype=whole.dtype, device="cpu").copy_(whole.detach())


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
