"""Export a graph or a saved model with PyTorch's ONNX exporter, and check it with onnxruntime."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from braidflow._base.errors import SavedModelError
from braidflow._base.extras import require_extra
from braidflow._checkpoint.together import on_first_rank
from braidflow._compiler.graph.graph import Graph
from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.job import Job, Value
from braidflow._tensor.layout.calls import filled, flattened
from braidflow._tools.serving import batch_rules, files
from braidflow._tools.serving.model import Model, numpy_dtype
from braidflow._tools.serving.net import attention_arguments, inferring, is_attention
from braidflow._tools.serving.saving import graph_definition

aten = torch.ops.aten
_TRACED_SIZE = 2
# Relative to the largest magnitude in an output, and at least to 1.
_TOLERANCES = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-6}


def export_onnx(
    model: Graph | files.PathLike, path: files.PathLike, example: object = None
) -> Path:
    """Write an ONNX file, once onnxruntime has given the model's answers with it.

    `model` is a saved model's directory, or a graph with an `example` as for `saved_model.save`.
    """
    require_extra("onnx", "ONNX export")
    if isinstance(model, (str, os.PathLike)) != (example is None):
        raise SavedModelError("a graph needs an example, and a saved model takes none")
    if isinstance(model, (str, os.PathLike)):
        source = Model.load(files.version_directory(Path(model), None))[1]
    else:
        definition, tensors = graph_definition(model, example)
        source = Model(model.name, definition.op_list, definition.signatures["default"])
        source.bind(tensors, {})
    on_first_rank(lambda: _export(source, Path(path)), SavedModelError)
    return Path(path)


def _export(model: Model, path: Path) -> None:
    if repeated := model.inputs.keys() & set(model.output_names):
        raise SavedModelError(f"in ONNX, {min(repeated)!r} cannot name an input and an output")
    free = model.is_uniform()
    if not free and model.is_resizable():
        raise SavedModelError(
            f"{model.name} computes something else for some batch sizes, and an ONNX file has one "
            "program: save it with one size in batch_sizes, and export that"
        )
    size = _TRACED_SIZE if free else model.default_size
    job = model.job(size)
    slopes = batch_rules.fit(job, model.job(size + 1)) if free else {}
    if free and (fault := batch_rules.difference(job, slopes, 1, model.job(size + 1))):
        raise SavedModelError(f"{model.name} has other ops for other batch sizes: {fault}")
    batch = torch.export.Dim("batch")
    axes = [{0: batch} if free and p.is_batched else None for p in model.inputs.values()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as aside, inferring:
        exported = torch.onnx.export(
            _Module(model, job, slopes).eval(),
            tuple(map(torch.from_numpy, _sample(model, size).values())),
            input_names=list(model.inputs),
            output_names=model.output_names,
            dynamic_shapes=(tuple(axes),) if free else None,
            dynamo=True,
            verbose=False,
        )
        assert exported is not None
        exported.save(draft := Path(aside, path.name))
        _check(model, draft, [n for n in (1, 3) if model.allows(n)] if free else [size])
        # Weights over 2 GB lie in a second file, which must be in place first.
        for written in sorted(Path(aside).iterdir(), key=draft.__eq__):
            written.replace(path.with_name(written.name))


class _Module(torch.nn.Module):
    """Calls a job's ops with sizes that are computed from the batch, for the exporter to trace."""

    def __init__(self, model: Model, job: Job, slopes: batch_rules.Slopes) -> None:
        super().__init__()
        self._job, self._slopes = job, slopes
        self._batched = [n for n, port in enumerate(model.inputs.values()) if port.is_batched]
        for number, feed in enumerate(job.feeds):
            if feed.kind != "input":
                self.register_buffer(f"tensor_{number}", model.tensor(feed.name))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rows = inputs[self._batched[0]].shape[0] - _TRACED_SIZE if self._slopes else 0
        values: dict[Value, torch.Tensor] = {
            feed.value: inputs[n].to(feed.value.spec.dtype)
            if feed.kind == "input"
            else getattr(self, f"tensor_{n}")
            for n, feed in enumerate(self._job.feeds)
        }
        for op in self._job.ops:
            assert op.call is not None
            function, arguments = op.call.op, batch_rules.shifted(op, self._slopes, rows)
            if is_attention(op.call):
                function = aten.scaled_dot_product_attention.default
                arguments = attention_arguments(op.call)
            elif function in RESHAPES:
                function = aten.reshape.default
            args, kwargs = filled(arguments, [values[value] for value in op.inputs])
            values.update(zip(op.outputs, flattened(function(*args, **kwargs)), strict=False))
        outputs = [values[value] for value in self._job.outputs]
        return tuple(y.float() if y.dtype is torch.bfloat16 else y for y in outputs)


def _sample(model: Model, size: int) -> dict[str, np.ndarray]:
    """Make up inputs. Integers are 0 or 1, which suits both indices and masks."""
    generator, arrays = np.random.default_rng(size), {}
    for name, port in model.inputs.items():
        shape = [size if length == -1 else length for length in port.shape]
        draws = np.asarray(generator.random(shape))
        values = draws if port.dtype.is_floating_point else draws < 0.8
        arrays[name] = np.asarray(values, numpy_dtype(port.dtype))
    return arrays


def _check(model: Model, path: Path, sizes: list[int]) -> None:
    import onnxruntime  # type: ignore[import-untyped]

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for size in sizes:
        arrays: Mapping[str, np.ndarray] = _sample(model, size)
        found = session.run(None, {each.name: arrays[each.name] for each in session.get_inputs()})
        for name, ours, theirs in zip(model.output_names, model.run(arrays), found, strict=True):
            scale = np.abs(ours[np.isfinite(ours)].astype(float)).max(initial=1)
            tolerance = _TOLERANCES.get(ours.dtype.name, 0) * scale
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, tolerance, True):
                raise SavedModelError(f"onnxruntime gives another {name} for a batch of {size}")
