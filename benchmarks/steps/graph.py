"""The contestants that use `nn.Graph`: braidflow and OneFlow, through the same public API."""

from __future__ import annotations

import importlib
from typing import Any

from benchmarks import models
from benchmarks.steps import Trainer
from benchmarks.works import ADAMW, MICRO_BATCHES, Work

_SPLIT_AXES = {"0.weight": 0, "0.bias": 0, "2.weight": 1}  # in each layer: columns, then rows


def prepare(work: Work, framework: str = "braidflow", fused: bool = False) -> Trainer:
    flow = importlib.import_module(framework)
    # braidflow gets the very module that PyTorch's contestants get.
    library = flow if framework == "oneflow" else importlib.import_module("torch")
    library.set_num_threads(1)
    module = models.build(library, work.model)
    place = _lay_out(flow, module, work)

    class Step(flow.nn.Graph):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.module = module
            self.add_optimizer(flow.optim.AdamW(module.parameters(), **ADAMW))

        def build(self, inputs: Any, labels: Any) -> Any:
            loss = self.module(inputs, labels)
            loss.backward()
            return loss

    graph = Step()
    if work.layout == "zero":
        graph.config.enable_zero(True, stage=3)
    if work.layout == "pp":
        _set_stages(flow, graph, work)
    if fused:
        graph.config.enable_kernel_fusion(True)
    step = _tuned_and_awaited(graph) if framework == "oneflow" else graph
    return Trainer(place, step, lambda loss: _read(flow, loss))


def _lay_out(flow: Any, module: Any, work: Work) -> Any:
    """Lay the module out, and return the function that lays a batch out."""
    if work.ranks == 1:
        return flow.tensor
    axis = {"dp": "data", "zero": "data", "tp": "tensor", "pp": "pipeline"}[work.layout]
    mesh = flow.parallel.Mesh("cpu", **{axis: -1})
    patterns = {f"network.*.{name}": flow.sbp.split(dim) for name, dim in _SPLIT_AXES.items()}
    flow.parallel.lay_out(module, mesh, patterns if work.layout == "tp" else None)
    return mesh.batch


def _set_stages(flow: Any, graph: Any, work: Work) -> None:
    graph.config.set_gradient_accumulation_steps(MICRO_BATCHES)
    mesh, cut = flow.parallel.Mesh("cpu", pipeline=-1), models.pipeline_cut(work.model)
    for index, part in enumerate(graph.module.network):
        stage = int(index >= cut)
        part.to(flow.nn.graph.GraphModule).set_stage(stage, mesh.stage(stage))


def _read(flow: Any, loss: Any) -> float:
    """A pipeline returns a loss for each micro-batch, on its last stage."""
    if getattr(loss, "is_global", False):
        loss = loss.to_global(flow.placement.all("cpu"), flow.sbp.broadcast)
    return float(loss.numpy().mean())


def _tuned_and_awaited(graph: Any) -> Any:
    """OneFlow's fusions are off by default, and its calls return before the step is done."""
    graph.config.allow_fuse_model_update_ops(True)
    graph.config.allow_fuse_add_to_output(True)
    graph.config.allow_fuse_cast_scale(True)

    def step(inputs: Any, labels: Any) -> Any:
        loss = graph(inputs, labels)
        (loss.to_local() if loss.is_global else loss).numpy()
        return loss

    return step
