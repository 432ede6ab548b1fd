"""Save an inference `Graph`: record it at several batch sizes, and store how its ops follow."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from braidflow.errors import SavedModelError
from braidflow.graph import nest
from braidflow.graph.building import building
from braidflow.graph.graph import Graph
from braidflow.graph.recording import StepRecorder
from braidflow.graph.stages import find_stages
from braidflow.graph.variables import Variables, first_places
from braidflow.job import messages, scope
from braidflow.job.data_types import DATA_TYPES
from braidflow.job.ir import Feed, Job, Value
from braidflow.job.source import user_lines
from braidflow.sbp.calls import TensorSpec
from braidflow.serving import _files, _slopes
from braidflow.serving._comparisons import Comparisons
from braidflow.serving._model import Port, numpy_dtype
from braidflow.serving._net import Net, Tensors
from braidflow.serving._replay import CPU, inferring, replay
from braidflow.tensor.wrapper import layout_of, spec_of

LARGEST_BATCH = 1024
# Where slopes start. A batch of one has other strides, so it gets a recording of its own, and a
# size that equals another dimension may spare a copy, so later ones stand by.
_BASES = 2, 5, 11
_MAX_PROBES = 64


def save(
    graph: Graph,
    path: _files.PathLike,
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
        model.version = _files.checked_version(version)
    definition, tensors = graph_definition(graph, example, max_batch_size, batch_sizes)
    model.graphs[model.name].CopyFrom(definition)
    model.default_graph_name = model.name
    return _files.write(root, model, tensors, snapshot=None)


def graph_definition(
    graph: Graph, example: Any, largest: int | None = None, sizes: Iterable[int] | None = None
) -> tuple[Any, dict[str, torch.Tensor]]:
    """Return a `GraphDef` message, and the tensors that its ops read."""
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a flow.nn.Graph, not {type(graph).__name__}")
    if graph.training:
        raise SavedModelError(f"{graph.name} has an optimizer: save a graph that only predicts")
    if largest is not None and sizes is not None:
        raise SavedModelError("give max_batch_size or batch_sizes, not both")
    listed = None if sizes is None else list(sizes)
    asked = [LARGEST_BATCH if largest is None else largest] if listed is None else listed
    if not asked or any(type(size) is not int or size < 1 for size in asked):
        raise SavedModelError(f"batch sizes are ints from 1, not {asked}")
    recordings = _Recordings(graph, example)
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


def _free_batch(recordings: _Recordings, largest: int, rule: Any) -> tuple[Net, dict[int, Net]]:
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
    probes = {2, 3, 4, 7, recordings.size, largest}
    probes |= recordings.comparisons.turning_points(first, first + 1)
    probes = {size for size in probes if 1 < size <= largest}
    if len(probes) > _MAX_PROBES:
        raise refusal(first, f"it compares the batch size with over {_MAX_PROBES // 3} numbers")
    for size in sorted(probes):
        job = recorded(size).job
        fault = _slopes.difference(base.job, slopes, size - first, job)
        if fault and not _only_copies_differ(base.job, slopes, size - first, job):
            raise refusal(size, fault)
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


class _Recordings:
    def __init__(self, graph: Graph, example: Any) -> None:
        self.graph, self.tensors = graph, Tensors()
        args = () if isinstance(example, Mapping) else example
        args = args if type(args) is tuple else (args,)
        kwargs = dict(example) if isinstance(example, Mapping) else {}
        inputs: list[torch.Tensor] = []
        self._arguments = nest.flatten((args, kwargs), inputs)
        parameters = inspect.signature(graph.build).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        rest = range(len(names), len(args))
        names += ["input"] if len(rest) == 1 else [f"input_{number}" for number in rest]
        self._inputs = _named({**dict(zip(names, args, strict=False)), **kwargs}, "input")
        firsts = {name: spec_of(x).shape[0] for name, x in self._inputs.items() if x.ndim}
        self.size = next(iter(firsts.values()), 1)
        self.batched = [name for name, size in firsts.items() if size == self.size]
        if self.size < 1:
            raise SavedModelError("the example has an empty batch")
        self.comparisons = Comparisons()
        self._nets: dict[int, Net] = {}

    def at(self, size: int) -> Net:
        if size not in self._nets:
            net = self.tensors.adopt(*self._record(size))
            first = next(iter(self._nets.values()), net)
            if net.names != first.names:
                raise SavedModelError("its outputs change with the batch size")
            self._nets[size] = net
        return self._nets[size]

    def _record(self, size: int) -> tuple[Net, dict[str, torch.Tensor]]:
        graph, blobs = self.graph, dict[str, Value]()
        blocks = list(graph._blocks.values())
        variables = Variables({name: block._block_origin for name, block in graph._blocks.items()})
        places = first_places(variables.tensors() or [])
        names = {key: variables.names[place] for key, place in places.items()}
        stages = find_stages(blocks, any(map(layout_of, self._inputs.values())))
        recorder = StepRecorder(graph.name, user_lines, names, stages, None)
        with (
            building(blocks) as build,
            scope.entered(scope.job_scope(graph.config.proto)),
            recorder,
            torch.enable_grad(),
        ):
            fed = []
            for name, example in self._inputs.items():
                shape, _, _, dtype, device = spec_of(example)
                shape = (size, *shape[1:]) if name in self.batched else shape
                value = Value(TensorSpec.dense(shape, dtype, device), layout_of(example))
                fed.append(recorder.feed(Feed(f"input:{name}", "input", value)))
                blobs[f"input:{name}/out"] = value
            args, kwargs = nest.rebuild(self._arguments, iter(fed))
            with recorder.autocasting(graph.config._amp_dtype), self.comparisons.watching(size):
                result = graph.build(*args, **kwargs)
            build.refuse_carried_attributes(recorder)
            changed = [name for _, name, _ in build.rebound_buffers()]
            outputs = _named(result, "output")
            job = recorder.finish(list(outputs.values()))
        if not outputs or job.gradients:
            raise SavedModelError(f"{graph.name} must return a tensor, and not call backward()")
        if changed := changed or _changed_tensors(job):
            raise SavedModelError(
                f"{graph.name} changes {changed[0]}, and a saved model keeps no state: "
                "call eval() on its modules before making the graph"
            )
        blobs |= {f"output:{name}/out": v for name, v in zip(outputs, job.outputs, strict=True)}
        bound = {f.name: recorder.bound[f.value] for f in job.feeds if f.kind != "input"}
        return Net.of(job, blobs), bound


def _changed_tensors(job: Job) -> list[str]:
    owners = {feed.value: feed.name for feed in job.feeds if feed.kind != "input"}
    changed = []
    for op in job.ops:
        if op.call is not None:
            changed += [owners[op.inputs[i]] for i in op.call.written if op.inputs[i] in owners]
            if op.call.op.is_view and op.inputs[0] in owners:
                owners.update(dict.fromkeys(op.outputs, owners[op.inputs[0]]))
    return changed


def _named(values: Any, stem: str) -> dict[str, torch.Tensor]:
    """Name the tensors of a nest by their keys and positions: `logits`, `output_0`, `past_1_0`."""
    tensors: list[torch.Tensor] = []
    leaves = nest.argument_leaves(nest.flatten(((values,), {}), tensors))
    paths = [re.findall(r"[\w-]+", path)[2:] for path, leaf in leaves if leaf is nest.TENSOR]
    # Padded, so that sorting the names keeps the order of a long tuple.
    width = max((len(part) for path in paths for part in path if part.isdigit()), default=0)
    paths = [[part.zfill(width) if part.isdigit() else part for part in path] for path in paths]
    names = ["_".join(p if p and not p[0].isdigit() else [stem, *p]) for p in paths]
    if len(set(names)) < len(names):
        raise SavedModelError(f"the {stem}s would be called {names}, and a name is repeated")
    return dict(zip(names, tensors, strict=True))


def _sign(signature: Any, net: Net, batched: list[str], size: int) -> None:
    for blob, value in zip(net.names, net.job.outputs, strict=True):
        numpy_dtype(Port.of(value.spec).dtype)
        kind, _, name = blob.removesuffix("/out").partition(":")
        held = (signature.inputs if kind == "input" else signature.outputs)[name]
        held.lbi.op_name, held.lbi.blob_name = f"{kind}:{name}", "out"
        if kind == "input":
            shape = value.spec.shape
            held.blob_conf.shape.dim[:] = (size, *shape[1:]) if name in batched else shape
            held.blob_conf.data_type = DATA_TYPES.get(value.spec.dtype, messages.kInvalidDataType)
