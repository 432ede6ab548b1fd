"""`ModelBuilder`: save global functions, with their signatures, as one version of a model."""

from __future__ import annotations

from collections.abc import Container
from pathlib import Path
from typing import Any, Self

from braidflow._base.errors import SavedModelError
from braidflow._base.missing_names import FixedAttributes
from braidflow._oneflow.global_function.function import GlobalFunction
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import describe_blob
from braidflow._tools.serving import files
from braidflow._tools.serving.net import Net, inferring
from braidflow._tools.serving.saving import Tensors


class ModelBuilder(FixedAttributes):
    """Saves global functions as one version of a model under `save_path`. Its calls chain."""

    def __init__(self, save_path: files.PathLike) -> None:
        self._root = Path(save_path)
        self._name: str | None = None
        self._version: int | None = None
        self._graphs: dict[str, GraphBuilder] = {}
        self._default = ""

    def ModelName(self, model_name: str) -> Self:
        """Name the model, which is otherwise called after its directory."""
        self._name = _new_name(model_name, (), "model")
        return self

    def Version(self, version: int) -> Self:
        """Give the version's number, which is required."""
        self._version = files.checked_version(version)
        return self

    def AddFunction(self, func: GlobalFunction) -> GraphBuilder:
        """Add a global function. The first is the default."""
        if not isinstance(func, GlobalFunction):
            raise SavedModelError(
                f"AddFunction takes a global function, not {type(func).__name__}; "
                "for a Graph, call flow.saved_model.save"
            )
        name = _new_name(func.__name__, self._graphs, "function")
        self._graphs[name], self._default = GraphBuilder(self, func), self._default or name
        return self._graphs[name]

    def Save(self) -> None:
        """Write the version, which must not exist yet. Every rank calls this."""
        if self._version is None:
            raise SavedModelError("the model has no version: call Version(n)")
        if not self._graphs:
            raise SavedModelError("the model has no function: call AddFunction(fn)")
        name = self._name or self._root.resolve().name
        model = messages.SavedModel(name=name, version=self._version, format_version=1)
        model.default_graph_name = self._default
        tensors = Tensors()
        nets = [graph._write(model.graphs[key], tensors) for key, graph in self._graphs.items()]
        variables = {f.name for net in nets for f in net.job.feeds if f.kind == "variable"}
        files.write_together(self._root, model, tensors.used_by(nets), snapshot=sorted(variables))


class GraphBuilder:
    """One function of a model. It comes from `ModelBuilder.AddFunction`."""

    def __init__(self, owner: ModelBuilder, func: GlobalFunction) -> None:
        self._owner, self._function = owner, func
        self._signatures: dict[str, SignatureBuilder] = {}
        self._default = ""

    def AddSignature(self, signature_name: str) -> SignatureBuilder:
        """Start a set of inputs and outputs. The first is the default."""
        name = _new_name(signature_name, self._signatures, "signature")
        self._signatures[name], self._default = SignatureBuilder(self, name), self._default or name
        return self._signatures[name]

    def AsDefault(self) -> Self:
        """Make this the function that loads when none is named."""
        self._owner._default = self._function.__name__
        return self

    def _write(self, definition: Any, tensors: Tensors) -> Net:
        recording = self._function._recording()
        job, blobs = recording.job, dict(recording.body.blobs)
        recorded = job._finished()
        named = [lbn for each in self._signatures.values() for lbn in each._blob_names()]
        for lbn in named:
            if lbn not in blobs:
                raise SavedModelError(f"{job.name} has no blob {lbn!r}, only {sorted(blobs)}")
        if recorded.gradients and named:  # Its other blobs may come from the backward pass.
            blobs = {lbn: blobs[lbn] for lbn in named}
        with inferring:
            net = tensors.adopt(Net.of(recorded, blobs), job.tensors)
        definition.op_list.extend(net.written())
        for name, builder in self._signatures.items():
            builder._write(definition.signatures[name], net)
        if self._default:
            definition.default_signature_name = self._default
        return net


class SignatureBuilder:
    """A function's inputs and outputs. It comes from `GraphBuilder.AddSignature`."""

    def __init__(self, owner: GraphBuilder, name: str) -> None:
        self._owner, self._name = owner, name
        self._inputs: dict[str, str] = {}
        self._outputs: dict[str, str] = {}

    def Input(self, input_name: str, lbn: str) -> Self:
        """Feed the blob whose `logical_blob_name` is `lbn`."""
        return self._add(self._inputs, input_name, lbn, "input")

    def Output(self, output_name: str, lbn: str) -> Self:
        """Return the blob whose `logical_blob_name` is `lbn`."""
        return self._add(self._outputs, output_name, lbn, "output")

    def AsDefault(self) -> Self:
        """Make this the signature that loads when none is named."""
        self._owner._default = self._name
        return self

    def _add(self, table: dict[str, str], name: str, lbn: str, what: str) -> Self:
        if not isinstance(lbn, str) or "/" not in lbn:
            raise SavedModelError(f'a logical blob name has the form "op/blob", not {lbn!r}')
        table[_new_name(name, table, what)] = _new_name(lbn, table.values(), "blob")
        return self

    def _blob_names(self) -> list[str]:
        return [*self._inputs.values(), *self._outputs.values()]

    def _write(self, signature: Any, net: Net) -> None:
        for table, held in ((self._inputs, signature.inputs), (self._outputs, signature.outputs)):
            for name, lbn in table.items():
                held[name].lbi.op_name, _, held[name].lbi.blob_name = lbn.rpartition("/")
        for name, lbn in self._inputs.items():
            spec = net.blob(lbn).spec
            describe_blob(signature.inputs[name].blob_conf, spec.shape, spec.dtype)


def _new_name(name: object, taken: Container[str], what: str) -> str:
    if not isinstance(name, str) or not name:
        raise SavedModelError(f"the {what}'s name must be a string that is not empty, not {name!r}")
    if name in taken:
        raise SavedModelError(f"the {what} {name!r} is added twice")
    return name
