"""Record an inference graph at any batch size, with names for its inputs and outputs."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch

from braidflow._base.errors import SavedModelError
from braidflow._compiler.graph import nest
from braidflow._compiler.graph.debugging import Debug
from braidflow._compiler.graph.graph import Graph
from braidflow._compiler.graph.step import GraphSpec, Variables, first_positions, record
from braidflow._compiler.ir.job import Job, Value
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.wrapper import layout_of, spec_of
from braidflow._tools.serving.comparisons import Comparisons
from braidflow._tools.serving.net import Net
from braidflow._tools.serving.tensors import Tensors


class Recordings:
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

    def forget(self, size: int) -> None:
        """Free a recording. The first stays, to compare the names of later ones with."""
        if size != next(iter(self._nets)):
            del self._nets[size]

    def _record(self, size: int) -> tuple[Net, dict[str, torch.Tensor]]:
        graph, names = self.graph, list[str]()

        def build(*args: object, **kwargs: object) -> list[torch.Tensor]:
            with self.comparisons.watching(size):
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
        if not names or job.gradients:
            raise SavedModelError(f"{graph.name} must return a tensor, and not call backward()")
        if changed := [name for _, name, _ in recording.rebound] or _changed_tensors(job):
            raise SavedModelError(
                f"{graph.name} changes {changed[0]}, and a saved model keeps no state: "
                "call eval() on its modules before making the graph"
            )
        blobs = {f"{feed.name}/out": feed.value for feed in job.feeds if feed.kind == "input"}
        blobs |= {f"output:{name}/out": v for name, v in zip(names, job.outputs, strict=True)}
        fed = zip(job.feeds, recording.bound, strict=True)
        return Net.of(job, blobs), {feed.name: tensor for feed, tensor in fed if tensor is not None}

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
