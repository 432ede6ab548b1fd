"""Real OneFlow, with the fusions that it leaves off by default."""

from __future__ import annotations

import functools
from typing import Any

import oneflow as flow
from benchmarks import models
from benchmarks.steps import Trainer
from benchmarks.steps.shared import SPLIT_AXES, mean_loss, training_graph
from benchmarks.workloads import Workload


def prepare(workload: Workload) -> Trainer:
    flow.set_num_threads(1)
    module = models.build(flow, workload.model)
    if workload.layout == "pp":
        module = _TwoStages(module.network, models.pipeline_cut(workload.model))
    place = flow.tensor if workload.ranks == 1 else _lay_out(module, workload)
    graph = training_graph(flow, module, workload, _stage)
    graph.config.allow_fuse_model_update_ops(True)
    graph.config.allow_fuse_add_to_output(True)
    graph.config.allow_fuse_cast_scale(True)

    def step(inputs: Any, labels: Any) -> Any:
        loss = graph(inputs, labels)
        # The call returns before the step is done.
        (loss.to_local() if loss.is_global else loss).numpy()
        return loss

    return Trainer(place, step, functools.partial(mean_loss, flow))


def _lay_out(module: Any, workload: Workload) -> Any:
    """Lay the module out, unless it is in stages, and return the function that lays a batch out."""
    everyone, whole = flow.placement.all("cpu"), flow.sbp.broadcast
    if workload.layout == "pp":
        return functools.partial(flow.tensor, placement=_stage(0), sbp=whole)
    module.to_global(everyone, whole)
    if workload.layout != "tp":
        return functools.partial(flow.tensor, placement=everyone, sbp=flow.sbp.split(0))
    for layer in module.network:
        for name, axis in SPLIT_AXES.items():
            index, kind = name.split(".")
            split = getattr(layer[int(index)], kind).detach().to_global(sbp=flow.sbp.split(axis))
            setattr(layer[int(index)], kind, flow.nn.Parameter(split))
    return functools.partial(flow.tensor, placement=everyone, sbp=whole)


class _TwoStages(flow.nn.Module):
    """OneFlow must be told to move tensors between stages."""

    def __init__(self, network: Any, cut: int) -> None:
        super().__init__()
        self.network, self.cut = network, cut
        for index, part in enumerate(network):
            part.to_global(_stage(int(index >= cut)), flow.sbp.broadcast)

    def forward(self, x: Any, labels: Any) -> Any:
        for index, part in enumerate(self.network):
            x = part(x.to_global(_stage(1)) if index == self.cut else x)
        return models.loss(flow, x, labels.to_global(_stage(1)))


def _stage(number: int) -> Any:
    return flow.placement("cpu", [number])
