"""What braidflow and OneFlow do through the same public API. `flow` is either package."""

from __future__ import annotations

from typing import Any

from benchmarks import models
from benchmarks.workloads import MICRO_BATCHES, Workload

SPLIT_AXES = {"0.weight": 0, "0.bias": 0, "2.weight": 1}  # in each layer: columns, then rows


def training_graph(
    flow: Any, module: Any, workload: Workload, placement_of_stage: Any = None
) -> Any:
    class Step(flow.nn.Graph):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.module = module
            self.add_optimizer(flow.optim.AdamW(models.trained(module), **workload.model.adamw))

        def build(self, inputs: Any, labels: Any) -> Any:
            loss = self.module(inputs, labels)
            loss.backward()
            return loss

    graph = Step()
    if workload.layout == "zero":
        graph.config.enable_zero(True, stage=3)
    if workload.layout == "pp":
        graph.config.set_gradient_accumulation_steps(MICRO_BATCHES)
        for index, part in enumerate(graph.module.network):
            stage = int(index >= models.pipeline_cut(workload.model))
            part.to(flow.nn.graph.GraphModule).set_stage(stage, placement_of_stage(stage))
    return graph


def mean_loss(flow: Any, loss: Any) -> float:
    """A pipeline returns a loss for each micro-batch, on its last stage."""
    if getattr(loss, "is_global", False):
        loss = loss.to_global(flow.placement.all("cpu"), flow.sbp.broadcast).to_local()
    return loss.mean().item()
