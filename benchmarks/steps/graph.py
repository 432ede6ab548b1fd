"""The contestants that use `nn.Graph`: braidflow and OneFlow, through the same public API."""

from __future__ import annotations

import importlib
from typing import Any

from benchmarks import models
from benchmarks.steps import Trainer
from benchmarks.works import ADAMW, Work


def prepare(work: Work, framework: str = "braidflow") -> Trainer:
    flow = importlib.import_module(framework)
    # braidflow gets the very module that PyTorch's contestants get.
    library = flow if framework == "oneflow" else importlib.import_module("torch")
    library.set_num_threads(1)
    module = models.build(library, work.model)
    place = _LAYOUTS[work.layout](flow, module)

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
    step = _tuned_and_awaited(graph) if framework == "oneflow" else graph
    return Trainer(place, step, lambda loss: float(loss.numpy()))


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


def _one_rank(flow: Any, module: Any) -> Any:
    return flow.tensor


def _data_parallel(flow: Any, module: Any) -> Any:
    placement = flow.placement.all("cpu")
    if flow.__name__ == "oneflow":
        module.to_global(placement, flow.sbp.broadcast)
    else:
        flow.to_global(module, placement, flow.sbp.broadcast)
    return lambda array: flow.tensor(array, placement=placement, sbp=flow.sbp.split(0))


# Each lays the module out, and returns the function that lays a batch out.
_LAYOUTS = {"1": _one_rank, "dp": _data_parallel}
