"""Save an inference `Graph`: record it at enough batch sizes, and gather its tensors."""

from __future__ import annotations

import hashlib
import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentTypeError, SavedModelError
from braidflow._checkpoint.files import MANIFEST
from braidflow._compiler.graph import nest
from braidflow._compiler.graph.debugging import Debug
from braidflow._compiler.graph.graph import Graph
from braidflow._compiler.graph.step import GraphSpec, Variables, first_positions, record
from braidflow._compiler.ir.analysis import ranks_of
from braidflow._compiler.ir.job import Feed, Job, Value
from braidflow._compiler.trace.recorder import Recorder
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import describe_blob
from braidflow._tensor.comm import groups, world
from braidflow._tensor.deferred import prepare_feeds
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.wrapper import layout_of, spec_of
from braidflow._tools.serving import batch_rules, files
from braidflow._tools.serving.batch_rules import SizeUses
from braidflow._tools.serving.model import Port, numpy_dtype
from braidflow._tools.serving.net import CPU, Net, described, inferring, replay

LARGEST_BATCH = 1024
# The batch sizes at which to fit slopes, tried in turn: a size that equals another dimension may
# record other ops. A batch of one has other strides, and always gets a recording of its own.
_BASES = 2, 5, 11
_MOST_RECORDINGS = 4096


def save(
    graph: Graph,
    path: files.PathLike,
    example: object,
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


@dataclass
class _LatestCall:
    """The arguments of a graph's latest call, whose tensors have no data."""

    args: tuple[object, ...]
    kwargs: dict[str, object]


def save_as_called(graph: Graph, path: files.PathLike) -> None:
    """Save a graph for its latest call's arguments, and for other batch sizes if it takes them.

    Of a graph that trains, this saves what `build` returns in eval mode, without the update.
    """
    cache = graph._cache
    if cache is None or cache.latest is None:
        raise SavedModelError(
            f"{graph.name} has no inputs yet: call it first, or use "
            "flow.saved_model.save(graph, path, example). For a checkpoint, save its state_dict()"
        )
    fed = [feed.value for feed in cache.latest.concrete().recorded.feeds if feed.kind == "input"]
    inputs = (Recorder("example").tensor(Value(value.spec, value.layout)) for value in fed)
    call = _LatestCall(*nest.rebuild(cache.latest_arguments(), inputs))
    _require_one_folder(graph, Path(path), bool(ranks_of(cache.latest.job)))
    modules = [*graph._origins().values(), *cache.latest.reached_modules]
    with cache.modes.evaluating(modules) if graph.training else cache.modes.applied():
        try:
            save(graph, path, call)
        except SavedModelError:  # Any other cause than the batch size is raised again.
            save(graph, path, call, batch_sizes=[Recordings(graph, call).size])


def _require_one_folder(graph: Graph, path: Path, is_global: bool) -> None:
    """Rank 0 writes a saved model for all ranks, so they must all mean the same one."""
    if (path / MANIFEST).exists():
        raise SavedModelError(f"{path} holds a checkpoint: save the graph to another folder")
    if world.get_world_size() == 1:
        return
    if not is_global:
        raise SavedModelError(
            f"{graph.name} has only local tensors, so each rank has a model of its own: to save "
            "rank 0's, call flow.saved_model.save(graph, path, example) on every rank"
        )
    if len(paths := set(groups.gather_values(str(path)).values())) > 1:
        raise SavedModelError(f"the ranks must save a graph to one path, not {sorted(paths)}")


def graph_definition(
    graph: Graph, example: object, largest: int | None = None, sizes: Iterable[int] | None = None
) -> tuple[Any, dict[str, torch.Tensor]]:
    """Return a `GraphDef` message, and the tensors that its ops read."""
    if not isinstance(graph, Graph):
        raise ArgumentTypeError(
            f"expected a flow.nn.Graph, not {type(graph).__name__}: put a module in a graph "
            "whose build calls it"
        )
    if graph.training and not isinstance(example, _LatestCall):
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
    """Fill in the rule for all sizes up to `largest`. Return its net, and those of exceptions."""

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
        slopes = batch_rules.fit(base.job, following.job)
        if not (fault := batch_rules.difference(base.job, slopes, 1, following.job)):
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
        fault = batch_rules.difference(base.job, slopes, size - first, job)
        if fault and not _only_copies_differ(base.job, slopes, size - first, job):
            raise refusal(size, fault)
        checked.add(size)
        recordings.forget(size)

    for size in (2, 3, 4, 7, recordings.size, largest):
        check(size)
    # Two neighbouring sizes show up to which size `build` takes the same branches.
    covered: float = 2
    while covered < largest:
        check(size := int(covered) + 1)
        check(size - 1)
        covered = recordings.size_uses.alike_until(size)
    rule.largest = largest
    for number, op in enumerate(base.job.ops):
        for position, per_row in slopes.get(op, {}).items():
            rule.slope.add(op=number, position=position, per_row=per_row)
    try:
        single = recordings.at(1)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return base, {}  # The graph itself takes no single row, so neither does the saved model.
    return base, {1: single}


def _only_copies_differ(base: Job, slopes: batch_rules.Slopes, rows: int, recorded: Job) -> bool:
    found = {feed.name: feed.value.spec.shape for feed in recorded.feeds if feed.kind == "input"}
    shapes = {feed.value: found[feed.name] for feed in base.feeds if feed.name in found}
    try:
        predicted = replay(base, CPU, shapes, lambda op, _: batch_rules.shifted(op, slopes, rows))
    except SavedModelError:
        return False
    return batch_rules.computes_alike(predicted, recorded)


def _sign(signature: Any, net: Net, batched: list[str], size: int) -> None:
    for blob, value in zip(net.names, net.job.outputs, strict=True):
        numpy_dtype(Port.of(value.spec).dtype)
        kind, _, name = blob.removesuffix("/out").partition(":")
        held = (signature.inputs if kind == "input" else signature.outputs)[name]
        held.lbi.op_name, held.lbi.blob_name = f"{kind}:{name}", "out"
        if kind == "input":
            shape = (size, *value.spec.shape[1:]) if name in batched else value.spec.shape
            describe_blob(held.blob_conf, shape, value.spec.dtype)


class Recordings:
    """Records a graph at any batch size, with names for its inputs and outputs."""

    def __init__(self, graph: Graph, example: object) -> None:
        self.graph, self.tensors = graph, Tensors()
        if isinstance(example, _LatestCall):
            args, kwargs = example.args, example.kwargs
        elif isinstance(example, Mapping):
            args, kwargs = (), dict(example)
        else:
            args, kwargs = example if type(example) is tuple else (example,), {}
        inputs: list[torch.Tensor] = []
        self._arguments = nest.flatten_arguments(args, kwargs, inputs)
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
        self.size_uses = SizeUses()
        self._nets: dict[int, Net] = {}

    def at(self, size: int) -> Net:
        if size not in self._nets:
            net = self.tensors.adopt(*self._record(size))
            first = next(iter(self._nets.values()), net)
            if net.names != first.names:
                raise SavedModelError("its outputs change with the batch size")
            self._nets[size] = net
        return self._nets[size]

    def forget(self, size: int) -> None:
        """Free a recording. The first stays, to compare the names of later ones with."""
        if size != next(iter(self._nets)):
            del self._nets[size]

    def _record(self, size: int) -> tuple[Net, dict[str, torch.Tensor]]:
        graph, names = self.graph, list[str]()

        def build(*args: object, **kwargs: object) -> list[torch.Tensor]:
            with self.size_uses.watching(size):
                outputs = _named(graph.build(*args, **kwargs), "output")
            names.extend(outputs)
            return list(outputs.values())

        blocks = list(graph._blocks.values())
        spec = GraphSpec(
            graph.name, build, blocks, [], None, graph.config, Debug("", stack_depth=1)
        )
        variables = Variables(blocks)
        positions = first_positions(variables.tensors() or [])
        recording = record(
            spec,
            self._arguments,
            {f"input:{name}": self._input(name, size) for name in self._inputs},
            {key: variables.names[position] for key, position in positions.items()},
        )
        job = recording.job
        if recording.supplier is not None:
            raise SavedModelError(
                f"{graph.name} reads its own data, and a saved model is given its inputs: save a "
                "graph whose `build` takes them"
            )
        if not names or (job.gradients and not graph.training):
            raise SavedModelError(f"{graph.name} must return a tensor, and not call backward()")
        if changed := [name for _, name, _ in recording.rebound] or _changed_tensors(job):
            raise SavedModelError(
                f"{graph.name} changes {changed[0]}, and a saved model keeps no state: "
                "call eval() on its modules before making the graph"
            )
        blobs = {f"{feed.name}/out": feed.value for feed in job.feeds if feed.kind == "input"}
        blobs |= {f"output:{name}/out": v for name, v in zip(names, job.outputs, strict=True)}
        fed = zip(job.feeds, recording.bound, strict=True)
        net = Net.of(job, blobs)
        if graph.training and (
            draws := [op for op in net.job.ops if op.call and op.call.is_random]
        ):
            raise SavedModelError(
                f"{graph.name} trains, and draws random numbers in eval mode too "
                f"({described(draws[0])}): save a graph that only predicts"
            )
        return net, {feed.name: tensor for feed, tensor in fed if tensor is not None}

    def _input(self, name: str, size: int) -> torch.Tensor:
        """Return a tensor without data that is like the example's, with `size` rows."""
        example = self._inputs[name]
        shape, _, _, dtype, device = spec_of(example)
        shape = (size, *shape[1:]) if name in self.batched else shape
        value = Value(TensorSpec.dense(shape, dtype, device), layout_of(example))
        return Recorder("example").tensor(value)


def _changed_tensors(job: Job) -> list[str]:
    owners = {feed.value: feed.name for feed in job.feeds if feed.kind != "input"}
    changed = []
    for op in job.ops:
        if op.call is not None:
            changed += [owners[op.inputs[i]] for i in op.call.written if op.inputs[i] in owners]
            if op.call.op.is_view and op.inputs[0] in owners:
                owners.update(dict.fromkeys(op.outputs, owners[op.inputs[0]]))
    return changed


def _named(values: object, stem: str) -> dict[str, torch.Tensor]:
    """Name the tensors of a nest by their keys and positions: `logits`, `output_0`, `past_1_0`."""
    tensors: list[torch.Tensor] = []
    leaves = nest.argument_leaves(nest.flatten_arguments((values,), {}, tensors))
    paths = [re.findall(r"[\w-]+", path)[2:] for path, leaf in leaves if leaf is nest.TENSOR]
    # Padded, so that sorting the names keeps the order of a long tuple.
    width = max((len(part) for path in paths for part in path if part.isdigit()), default=0)
    paths = [[part.zfill(width) if part.isdigit() else part for part in path] for path in paths]
    names = ["_".join(p if p and not p[0].isdigit() else [stem, *p]) for p in paths]
    if len(set(names)) < len(names):
        raise SavedModelError(f"the {stem}s would be called {names}, and a name is repeated")
    return dict(zip(names, tensors, strict=True))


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
    with torch_internals.no_torch_functions():
        if whole.is_meta:
            raise SavedModelError("a tensor on the meta device has no values to save")
        # A copy, since safetensors refuses tensors that share memory.
        return torch.empty(whole.shape, dtype=whole.dtype, device="cpu").copy_(whole.detach())
