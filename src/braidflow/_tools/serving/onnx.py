"""Export a graph or a saved model with PyTorch's ONNX exporter, and check it with onnxruntime."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from braidflow._base.errors import SavedModelError
from braidflow._base.extras import require_extra
from braidflow._checkpoint.together import on_first_rank
from braidflow._compiler.graph.graph import Graph
from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.job import Job, Op, Value
from braidflow._tensor.layout.calls import filled, flattened
from braidflow._tools.serving import files, lone_saves
from braidflow._tools.serving.free_axes import AxisSizes, FreeAxes, SizeOptions
from braidflow._tools.serving.model import Model, numpy_dtype
from braidflow._tools.serving.net import CallArguments, attention_arguments, inferring, is_attention
from braidflow._tools.serving.saving import graph_definition
from braidflow._tools.serving.size_rules import Sizes, named

aten = torch.ops.aten
_Arguments = Callable[[Op, Sequence[Any], Sequence[torch.Tensor]], CallArguments]
"""Gives an op's arguments, from the free sizes and its operands."""
# Relative to the largest magnitude in an output, and at least to 1.
_TOLERANCES = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-6}


def export_onnx(
    model: Graph | files.PathLike,
    path: files.PathLike,
    example: object = None,
    *,
    free_axes: FreeAxes | None = None,
    sizes: AxisSizes | None = None,
) -> Path:
    """Write an ONNX file, once onnxruntime has given the model's answers with it.

    `model` is a saved model's directory, or a graph with the other arguments of `saved_model.save`.
    """
    require_extra("onnx", "ONNX export")
    if isinstance(model, (str, os.PathLike)) != (example is None):
        raise SavedModelError("a graph needs an example, and a saved model takes none")
    move, is_global = lone_saves.replacer(path := Path(path)), False
    if isinstance(model, (str, os.PathLike)):
        if free_axes is not None or sizes is not None:
            raise SavedModelError("a saved model is exported with the axes that it was saved with")
        source = Model.load(files.version_directory(Path(model), None))[1]
    else:
        options = SizeOptions(free_axes=free_axes, sizes=sizes)
        definition, tensors, _, is_global = graph_definition(model, example, options)
        source = Model(model.name, definition.op_list, definition.signatures["default"])
        source.bind(tensors, {})
    if is_global:
        on_first_rank(lambda: _export(source, path, move), SavedModelError)
    else:
        _export(source, path, move)
    return path


def _export(model: Model, path: Path, move: Callable[[list[Path]], None]) -> None:
    if repeated := model.inputs.keys() & set(model.output_names):
        raise SavedModelError(f"in ONNX, {min(repeated)!r} cannot name an input and an output")
    job, arguments, checked = _program(model)
    free = [n for n in range(len(model.axes)) if len({sizes[n] for sizes in checked}) > 1]
    dims = {n: torch.export.Dim(model.axes[n].name) for n in free}
    axes = [
        {dim: dims[n] for dim, n in each.items() if n in dims} or None
        for each in model.free_dims.values()
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as aside, inferring:
        exported = torch.onnx.export(
            _Module(model, job, arguments).eval(),
            tuple(map(torch.from_numpy, _sample(model, checked[0]).values())),
            input_names=list(model.inputs),
            output_names=model.output_names,
            dynamic_shapes=(tuple(axes),) if free else None,
            dynamo=True,
            verbose=False,
        )
        assert exported is not None
        exported.save(draft := Path(aside, path.name))
        _check(model, draft, checked)
        # Weights over 2 GB lie in a second file, which must be in place first.
        move(sorted(Path(aside).iterdir(), key=draft.__eq__))


def _program(model: Model) -> tuple[Job, _Arguments, list[Sizes]]:
    """Return the job to export and its arguments, with the sizes to check. The first is traced."""
    general, default = model.general(), model.default_sizes
    if general is None:
        if model.is_resizable():
            raise SavedModelError(
                f"{model.name} computes something else for some batch sizes or lengths, and an "
                "ONNX file has one program: save it with one size for that axis, and export that"
            )
        return model.job(default), lambda op, _, __: _own_arguments(op), [default]
    case, job = general
    if not model.has_rule:
        job, larger = model.job((2,)), model.job((3,))
        pairs = zip(job.ops, larger.ops, strict=True)
        follow = {op for op, other in pairs if _own_arguments(op) != _own_arguments(other)}

        def resized(op: Op, _: object, operands: Sequence[torch.Tensor]) -> CallArguments:
            if op.call is None or op not in follow:
                return _own_arguments(op)
            return op.call.replacing(size=[operands[0].shape[0], *op.call["size"][1:]])

        return job, resized, [(2,), (1,), (3,)]
    # The exporter would fix a size of 1, and take equal sizes for one.
    traced: list[int] = []
    for axis, size in zip(model.axes, default, strict=True):
        near = [n for n in (size, *axis.values[:8]) if n > 1 and n not in traced]
        traced.append(near[0] if near else size)
    checked = [tuple(traced)]
    for n, axis in enumerate(model.axes):
        others = [size for size in axis.values[:3] if size != traced[n]][:2]
        checked += filter(model.allows, [(*traced[:n], size, *traced[n + 1 :]) for size in others])
    return job, lambda op, sizes, _: case.call_arguments(op, sizes), checked


def _own_arguments(op: Op) -> CallArguments:
    assert op.call is not None
    return op.call.args, op.call.kwargs


class _Module(torch.nn.Module):
    """Calls a job's ops with arguments that follow the inputs' sizes, for the exporter to trace."""

    def __init__(self, model: Model, job: Job, arguments: _Arguments) -> None:
        super().__init__()
        self._job, self._arguments = job, arguments
        self._sizes, self._free_dims = model.default_sizes, list(model.free_dims.values())
        for number, feed in enumerate(job.feeds):
            if feed.kind != "input":
                self.register_buffer(f"tensor_{number}", model.tensor(feed.name))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        sizes = list(self._sizes)
        for x, dims in zip(inputs, self._free_dims, strict=True):
            for dim, axis in dims.items():
                sizes[axis] = x.shape[dim]
        values: dict[Value, torch.Tensor] = {
            feed.value: inputs[n].to(feed.value.spec.dtype)
            if feed.kind == "input"
            else getattr(self, f"tensor_{n}")
            for n, feed in enumerate(self._job.feeds)
        }
        for op in self._job.ops:
            assert op.call is not None
            operands = [values[value] for value in op.inputs]
            function, arguments = op.call.op, self._arguments(op, sizes, operands)
            if is_attention(op.call):
                function = aten.scaled_dot_product_attention.default
                arguments = attention_arguments(
                    replace(op.call, args=tuple(arguments[0]), kwargs=arguments[1])
                )
            elif function in RESHAPES:
                function = aten.reshape.default
            args, kwargs = filled(arguments, operands)
            values.update(zip(op.outputs, flattened(function(*args, **kwargs)), strict=False))
        outputs = [values[value] for value in self._job.outputs]
        return tuple(y.float() if y.dtype is torch.bfloat16 else y for y in outputs)


def _sample(model: Model, sizes: Sizes) -> dict[str, np.ndarray]:
    """Make up inputs. Integers are 0 or 1, which suits both indices and masks."""
    generator, arrays = np.random.default_rng(sizes), {}
    for name, port in model.inputs.items():
        draws = np.asarray(generator.random(model.input_shapes(sizes)[name]))
        values = draws if port.dtype.is_floating_point else draws < 0.8
        arrays[name] = np.asarray(values, numpy_dtype(port.dtype))
    return arrays


def _check(model: Model, path: Path, checked: list[Sizes]) -> None:
    import onnxruntime  # type: ignore[import-untyped]

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for sizes in checked:
        arrays: Mapping[str, np.ndarray] = _sample(model, sizes)
        found = session.run(None, {each.name: arrays[each.name] for each in session.get_inputs()})
        for name, ours, theirs in zip(model.output_names, model.run(arrays), found, strict=True):
            scale = np.abs(ours[np.isfinite(ours)].astype(float)).max(initial=1)
            tolerance = _TOLERANCES.get(ours.dtype.name, 0) * scale
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, tolerance, True):
                at = named(model.axes, sizes) or "its inputs"
                raise SavedModelError(f"onnxruntime gives another {name} for {at}")
