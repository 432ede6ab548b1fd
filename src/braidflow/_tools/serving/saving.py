"""Save an inference `Graph`: record it for all its sizes, and gather its tensors."""

from __future__ import annotations

import hashlib
import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentTypeError, SavedModelError
from braidflow._base.sizes import symbols_in
from braidflow._checkpoint.files import MANIFEST
from braidflow._compiler.graph import nest
from braidflow._compiler.graph.debugging import Debug
from braidflow._compiler.graph.free_sizes import Shapes
from braidflow._compiler.graph.graph import Graph
from braidflow._compiler.graph.step import GraphSpec, record
from braidflow._compiler.graph.variables import Variables, first_positions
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
from braidflow._tools.serving import files, lone_saves, size_rules
from braidflow._tools.serving.free_axes import AxisSizes, FreeAxes, SizeOptions, chosen_axes
from braidflow._tools.serving.free_forms import FreeForms
from braidflow._tools.serving.model import Port, numpy_dtype
from braidflow._tools.serving.net import Net, described, inferring
from braidflow._tools.serving.proving import NotFree, Proof
from braidflow._tools.serving.size_rules import Sizes


def save(
    graph: Graph,
    path: files.PathLike,
    example: object,
    *,
    name: str | None = None,
    version: int | None = None,
    max_batch_size: int | None = None,
    batch_sizes: Iterable[int] | None = None,
    free_axes: FreeAxes | None = None,
    sizes: AxisSizes | None = None,
) -> Path:
    """Write an inference graph to `path/<version>`, by default the next one, and return that.

    `example` is a tensor, a tuple of arguments or a dict of keyword arguments for `build`.
    The saved model takes any batch up to `max_batch_size` (1024), or just `batch_sizes`.
    `free_axes={"ids": {1: "length"}}` frees more dimensions, up to `sizes={"length": 512}`.
    """
    root = Path(path)
    model = messages.SavedModel(name=root.resolve().name if name is None else name)
    if not model.name:
        raise SavedModelError("a model's name cannot be empty")
    if version is not None:
        model.version = files.checked_version(version)
    options = SizeOptions(max_batch_size, batch_sizes, free_axes, sizes)
    defined = graph_definition(graph, example, options)
    model.graphs[model.name].CopyFrom(defined.message)
    model.default_graph_name, model.format_version = model.name, defined.format_version
    if defined.is_global:
        return files.write_together(root, model, defined.tensors, snapshot=None)
    return lone_saves.write(root, model, defined.tensors)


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
            save(graph, path, call, batch_sizes=Recordings(graph, call, SizeOptions()).example[:1])


def _require_one_folder(graph: Graph, path: Path, is_global: bool) -> None:
    """Rank 0 writes a global model for all ranks, so they must all mean the same one."""
    if (path / MANIFEST).exists():
        raise SavedModelError(f"{path} holds a checkpoint: save the graph to another folder")
    if world.get_world_size() == 1 or not is_global:
        return
    if len(paths := set(groups.gather_values(str(path)).values())) > 1:
        raise SavedModelError(f"the ranks must save a graph to one path, not {sorted(paths)}")


class Definition(NamedTuple):
    message: Any
    """A `GraphDef`."""
    tensors: dict[str, torch.Tensor]
    """Those that its ops read."""
    format_version: int
    is_global: bool
    """Whether the graph has global tensors, so that every rank is making this."""


def graph_definition(graph: Graph, example: object, options: SizeOptions) -> Definition:
    if not isinstance(graph, Graph):
        raise ArgumentTypeError(
            f"expected a flow.nn.Graph, not {type(graph).__name__}: put a module in a graph "
            "whose build calls it"
        )
    if graph.training and not isinstance(example, _LatestCall):
        raise SavedModelError(f"{graph.name} has an optimizer: save a graph that only predicts")
    recordings = Recordings(graph, example, options)
    axes, sizes = recordings.axes, recordings.example
    with inferring:
        try:
            cases = Proof(axes, recordings.at, options.batch_sizes is not None).cases(sizes)
        except NotFree as error:
            what = "the batch size" if len(axes) == 1 else "a size"
            listed = {axis.name: [size] for axis, size in zip(axes[1:], sizes[1:], strict=True)}
            raise SavedModelError(
                f"{what} of {graph.name} is not free: {error}. Lower the limit, or list the sizes "
                f"to save, such as batch_sizes=[{sizes[0]}]" + f", sizes={listed}" * bool(listed)
            ) from error
        ops, format_version = size_rules.written(axes, cases)
    message = messages.GraphDef(op_list=ops, default_signature_name="default")
    net = cases[0].net
    _sign(message.signatures["default"], net, size_rules.shapes_at(net, axes, sizes))
    tensors = recordings.tensors.used_by(case.net for case in cases)
    return Definition(message, tensors, format_version, recordings.is_global)


def _sign(signature: Any, net: Net, shapes: Mapping[Value, list[int]]) -> None:
    for blob, value in zip(net.names, net.job.outputs, strict=True):
        numpy_dtype(Port.of(value.spec).dtype)
        kind, _, name = blob.removesuffix("/out").partition(":")
        held = (signature.inputs if kind == "input" else signature.outputs)[name]
        held.lbi.op_name, held.lbi.blob_name = f"{kind}:{name}", "out"
        if kind == "input":
            describe_blob(held.blob_conf, shapes.get(value, value.spec.shape), value.spec.dtype)


class Recordings:
    """Records a graph at any sizes, with names for its inputs and outputs."""

    def __init__(self, graph: Graph, example: object, options: SizeOptions) -> None:
        self.graph, self.tensors, self.is_global = graph, Tensors(), False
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
        self._shapes = {name: spec_of(x).shape for name, x in self._inputs.items()}
        self.axes, self.example = chosen_axes(self._shapes, options)
        self._names: tuple[str, ...] = ()

    def at(self, sizes: Sizes) -> Net:
        """Record `build`. Some of the sizes may be symbolic."""
        shapes = {f"input:{name}/out": list(shape) for name, shape in self._shapes.items()}
        for axis, size in zip(self.axes, sizes, strict=True):
            for blob, dim in axis.places:
                shapes[blob][dim] = size
        net = self.tensors.adopt(*self._record(tuple(map(tuple, shapes.values()))))
        net.require_known_ops()
        self._names = self._names or net.names
        if net.names != self._names:
            raise SavedModelError("its outputs change with the sizes")
        return net

    def _record(self, shapes: Shapes) -> tuple[Net, dict[str, torch.Tensor]]:
        graph, names, symbols = self.graph, list[str](), symbols_in(shapes)
        numbers = symbols.substitution(symbols.hints)(shapes) if symbols else shapes

        def build(*args: object, **kwargs: object) -> list[torch.Tensor]:
            with FreeForms():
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
            {
                f"input:{name}": _like(x, shape)
                for (name, x), shape in zip(self._inputs.items(), numbers, strict=True)
            },
            {key: variables.names[position] for key, position in positions.items()},
            shapes=shapes if symbols else None,
        )
        job = recording.job
        self.is_global |= bool(ranks_of(job))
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


def _like(example: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Return a tensor without data that is like the example, with another shape."""
    spec = spec_of(example)
    value = Value(TensorSpec.dense(shape, spec.dtype, spec.device), layout_of(example))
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
        self._gathered: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Global constants by id, each with its value. Ranks may need different recordings."""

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
                value = self._constant(bound[feed.name])
                digest = hashlib.sha256(repr(feed.value.spec).encode())
                digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
                feed = Feed(f"constant-{digest.hexdigest()[:32]}", "constant", feed.value)
                self._whole.setdefault(feed.name, value)
            merged[feed.value] = feeds.setdefault(feed.name, feed).value
        job = replace(net.job, feeds=tuple(feeds.values())).with_feeds(merged)
        return Net(job, net.names)

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, GlobalTensor):
            return _whole(tensor)
        if id(tensor) not in self._gathered:
            self._gathered[id(tensor)] = tensor, _whole(tensor)
        return self._gathered[id(tensor)][1]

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
