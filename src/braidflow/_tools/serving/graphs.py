"""Save an inference `Graph`, with the rule by which its ops follow the batch size."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from braidflow._base.errors import ArgumentTypeError, SavedModelError
from braidflow._compiler.graph.graph import Graph
from braidflow._compiler.ir.job import Job
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import describe_blob
from braidflow._tools.serving import files
from braidflow._tools.serving import slopes as _slopes
from braidflow._tools.serving.net import Net
from braidflow._tools.serving.ports import Port, numpy_dtype
from braidflow._tools.serving.recordings import Recordings
from braidflow._tools.serving.replay import CPU, inferring, replay

LARGEST_BATCH = 1024
# Where slopes start. A batch of one has other strides, so it gets a recording of its own, and a
# size that equals another dimension may spare a copy, so later ones stand by.
_BASES = 2, 5, 11
_MOST_RECORDINGS = 4096


def save(
    graph: Graph,
    path: files.PathLike,
    example: Any,
    *,
    name: str | None = None,
    version: int | None = None,
    max_batch_size: int | None = None,
    batch_sizes: Iterable[int] | None = None,
) -> Path:
    """Write an inference graph to `path/<version>`, by default the next one, and return that.

    `example` is a tensor, a tuple of arguments or a dict of keyword arguments for `build`.
    The saved model takes any batch up to `max_batch_size` (1024), or just `batch_sizes`.
    """
    root = Path(path)
    model = messages.SavedModel(name=root.resolve().name if name is None else name)
    if not model.name:
        raise SavedModelError("a model's name cannot be empty")
    if version is not None:
        model.version = files.checked_version(version)
    definition, tensors = graph_definition(graph, example, max_batch_size, batch_sizes)
    model.graphs[model.name].CopyFrom(definition)
    model.default_graph_name = model.name
    return files.write(root, model, tensors, snapshot=None)


def graph_definition(
    graph: Graph, example: Any, largest: int | None = None, sizes: Iterable[int] | None = None
) -> tuple[Any, dict[str, torch.Tensor]]:
    """Return a `GraphDef` message, and the tensors that its ops read."""
    if not isinstance(graph, Graph):
        raise ArgumentTypeError(
            f"expected a flow.nn.Graph, not {type(graph).__name__}: put a module in a graph "
            "whose build calls it"
        )
    if graph.training:
        raise SavedModelError(f"{graph.name} has an optimizer: save a graph that only predicts")
    if largest is not None and sizes is not None:
        raise SavedModelError("give max_batch_size or batch_sizes, not both")
    listed = None if sizes is None else list(sizes)
    asked = [LARGEST_BATCH if largest is None else largest] if listed is None else listed
    if not asked or any(type(size) is not int or size < 1 for size in asked):
        raise SavedModelError(f"batch sizes are ints from 1, not {asked}")
    recordings = Recordings(graph, example)
    largest = largest or max(LARGEST_BATCH, recordings.size)
    if listed is None and largest <= _BASES[0]:
        listed = list(range(1, largest + 1))
    if not recordings.batched:
        listed = [1]
    rule = messages.BatchRuleConf(input=[f"input:{name}/out" for name in recordings.batched])
    with inferring:
        if listed is None:
            base, exact = _free_batch(recordings, largest, rule)
            default = min(recordings.size, largest) if recordings.size > 1 or exact else 2
        else:
            exact = {size: recordings.at(size) for size in sorted(set(listed))}
            default = recordings.size if recordings.size in exact else min(exact)
            base = exact.pop(default)
    for size, net in exact.items():
        rule.exact[size].op.extend(net.written())
    definition = messages.GraphDef(op_list=base.written(), default_signature_name="default")
    definition.op_list.add(name="batch_rule", batch_rule_conf=rule)
    _sign(definition.signatures["default"], base, recordings.batched, default)
    return definition, recordings.tensors.used_by([base, *exact.values()])


def _free_batch(recordings: Recordings, largest: int, rule: Any) -> tuple[Net, dict[int, Net]]:
    def refusal(size: int, fault: object) -> SavedModelError:
        return SavedModelError(
            f"the batch size of {recordings.graph.name} is not free: at {size} rows {fault}. "
            f"List the sizes to save, such as batch_sizes=[{recordings.size}]"
        )

    def recorded(size: int) -> Net:
        try:
            return recordings.at(size)
        except Exception as error:
            raise refusal(size, f"`build` fails ({error})") from error

    recordings.at(recordings.size)  # A fault at the example's own size is not about the batch.
    for first in [size for size in _BASES if size < largest]:
        base, following = recorded(first), recorded(first + 1)
        slopes = _slopes.fit(base.job, following.job)
        if not (fault := _slopes.difference(base.job, slopes, 1, following.job)):
            break
    else:
        raise refusal(first + 1, fault)
    checked: set[int] = set()

    def check(size: int) -> None:
        if size in checked or not 1 < size <= largest:
            return
        if len(checked) == _MOST_RECORDINGS:
            raise refusal(size, "it still needs a recording for each size: lower max_batch_size")
        job = recorded(size).job
        fault = _slopes.difference(base.job, slopes, size - first, job)
        if fault and not _only_copies_differ(base.job, slopes, size - first, job):
            raise refusal(size, fault)
        checked.add(size)
        recordings.forget(size)

    for size in (2, 3, 4, 7, recordings.size, largest):
        check(size)
    # Two neighbours show how far `build` goes the same way. Where they cannot, that is one row.
    covered: float = 2
    while covered < largest:
        check(size := int(covered) + 1)
        check(size - 1)
        covered = recordings.comparisons.alike_until(size)
    rule.largest = largest
    for number, op in enumerate(base.job.ops):
        for position, per_row in slopes.get(op, {}).items():
            rule.slope.add(op=number, position=position, per_row=per_row)
    try:
        single = recordings.at(1)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return base, {}  # The graph itself takes no single row, so neither does the saved model.
    return base, {1: single}


def _only_copies_differ(base: Job, slopes: _slopes.Slopes, rows: int, recorded: Job) -> bool:
    found = {feed.name: feed.value.spec.shape for feed in recorded.feeds if feed.kind == "input"}
    shapes = {feed.value: found[feed.name] for feed in base.feeds if feed.name in found}
    try:
        predicted = replay(base, CPU, shapes, lambda op, _: _slopes.shifted(op, slopes, rows))
    except SavedModelError:
        return False
    return _slopes.computes_alike(predicted, recorded)


def _sign(signature: Any, net: Net, batched: list[str], size: int) -> None:
    for blob, value in zip(net.names, net.job.outputs, strict=True):
        numpy_dtype(Port.of(value.spec).dtype)
        kind, _, name = blob.removesuffix("/out").partition(":")
        held = (signature.inputs if kind == "input" else signature.outputs)[name]
        held.lbi.op_name, held.lbi.blob_name = f"{kind}:{name}", "out"
        if kind == "input":
            shape = (size, *value.spec.shape[1:]) if name in batched else value.spec.shape
            describe_blob(held.blob_conf, shape, value.spec.dtype)
