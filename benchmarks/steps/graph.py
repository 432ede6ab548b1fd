"""braidflow's contestants. They get the very module that PyTorch's get, and no tuning."""

from __future__ import annotations

import functools
from typing import Any

import torch

import braidflow as flow
from benchmarks import models
from benchmarks.steps import Trainer
from benchmarks.steps.shared import SPLIT_AXES, mean_loss, training_graph
from benchmarks.workloads import Workload

_MESH_AXES = {"dp": "data", "zero": "data", "tp": "tensor", "pp": "pipeline", "cp": "context"}
_MESH_AXES["ep"] = "expert"


def prepare(workload: Workload, fused: bool = False) -> Trainer:
    torch.set_num_threads(1)
    module = models.build(torch, workload.model).to(workload.model.device)
    if workload.ranks == 1:
        place = functools.partial(flow.tensor, device=workload.model.device)
        graph = training_graph(flow, module, workload)
    else:
        mesh = flow.parallel.Mesh("cpu", **{_MESH_AXES[workload.layout]: -1})
        flow.parallel.lay_out(module, mesh, _patterns() if workload.layout == "tp" else None)
        place, graph = mesh.batch, training_graph(flow, module, workload, mesh.stage)
    if workload.model.bfloat16:
        graph.config.enable_amp(dtype=torch.bfloat16)
    if fused:
        graph.config.enable_kernel_fusion(True)
    share = functools.partial(_expert_share, graph) if workload.layout == "ep" else None
    return Trainer(place, graph, functools.partial(mean_loss, flow), expert_share=share)


def _expert_share(graph: Any) -> float:
    """The graph's state has the optimizer's tensors by name, beside the module's own state."""
    state = graph.state_dict()
    named = {**state.pop("module"), **state}
    held = [tensor for name, tensor in named.items() if ".experts." in name and tensor.ndim]
    return sum(each.to_local().nbytes for each in held) / sum(each.nbytes for each in held)


def _patterns() -> dict[str, Any]:
    return {f"network.*.{name}": flow.sbp.split(axis) for name, axis in SPLIT_AXES.items()}
