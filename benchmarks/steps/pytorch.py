"""PyTorch's contestants. Each imports only what it uses, since imports cost time and memory."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import models
from benchmarks.steps import Trainer
from benchmarks.workloads import MICRO_BATCHES, Model, Workload

_SLOW_LINK_BUCKET_MB = 2
"""DDP's default of 25 would hold nearly all of these models, and leave nothing to overlap."""


def prepare(workload: Workload, compile_mode: str | None = None, threads: int = 1) -> Trainer:
    torch.set_num_threads(threads)
    model = workload.model
    module = models.build(torch, model).to(model.device)
    if workload.ranks == 1:
        place = functools.partial(torch.as_tensor, device=model.device)
        return Trainer(place, _step(module, model, compile_mode), torch.Tensor.item)
    # A file, because PyTorch's TCP store listens on every interface.
    store = f"file://{os.environ['BENCHMARK_FOLDER']}/store"
    dist.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=workload.ranks)
    if workload.layout == "pp":
        step = _pipeline_step(module.network, model)
        return Trainer(torch.from_numpy, step, _last_stages_mean, dist.destroy_process_group)
    replicated = functools.partial(_replicated, has_slow_link=workload.has_slow_link)
    wrap = {"zero": _fully_sharded, "tp": _columns_then_rows}.get(workload.layout, replicated)
    place = torch.from_numpy if workload.layout == "tp" else _own_rows
    step = _step(wrap(module), model, compile_mode)
    step = _on_own_batch(step) if model.is_padded else step
    return Trainer(place, step, _mean_over_ranks, dist.destroy_process_group)


def _replicated(module: Any, has_slow_link: bool) -> Any:
    return torch.nn.parallel.DistributedDataParallel(
        module,
        static_graph=True,
        gradient_as_bucket_view=True,
        broadcast_buffers=False,
        bucket_cap_mb=_SLOW_LINK_BUCKET_MB if has_slow_link else None,
    )


def _fully_sharded(module: Any) -> Any:
    from torch.distributed.fsdp import fully_shard

    mesh = _mesh()
    *parts, last = module.network
    for part in parts:
        fully_shard(part, mesh=mesh)
    fully_shard(last, mesh=mesh, reshard_after_forward=False)  # Backward needs it at once.
    return fully_shard(module, mesh=mesh)


def _columns_then_rows(module: Any) -> Any:
    from torch.distributed.tensor import parallel

    plan = {"network.*.0": parallel.ColwiseParallel(), "network.*.2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(module, _mesh(), plan)


def _mesh() -> Any:
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


def _optimizer(module: Any, model: Model) -> torch.optim.Optimizer:
    return torch.optim.AdamW(models.trained(module), **model.adamw, fused=True)


def _step(module: Any, model: Model, compile_mode: str | None) -> Any:
    optimizer = _optimizer(module, model)
    dynamic = None if model.is_padded else False  # None frees a size once it has varied.
    forward = torch.compile(module, dynamic=dynamic, mode=compile_mode) if compile_mode else module
    if model.bfloat16:
        forward = torch.autocast(model.device, torch.bfloat16)(forward)

    def step(inputs: Any, labels: torch.Tensor, weight: float | None = None) -> torch.Tensor:
        if compile_mode and model.is_padded:  # Or it would first compile for one length alone.
            for each in (*inputs.values(), labels):
                torch._dynamo.maybe_mark_dynamic(each, 1)
        loss = forward(inputs, labels)
        loss = loss if weight is None else loss * weight
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return loss

    return step


def _on_own_batch(step: Any) -> Any:
    """Pad a rank's rows only to its own longest, as its loader would, and weight its mean loss.

    The ranks have different numbers of labels, so the plain mean would not be one process's loss.
    """

    def weighted(inputs: dict[str, torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
        length = int(inputs["attention_mask"].sum(1).max())
        inputs = {name: each[:, :length].contiguous() for name, each in inputs.items()}
        count = float((labels[:, 1:] >= 0).sum())
        weight = count * dist.get_world_size() / _sum_over_ranks(count)
        return step(inputs, labels[:, :length].contiguous(), weight)

    return weighted


def _pipeline_step(network: Any, model: Model) -> Any:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, cut = dist.get_rank(), models.pipeline_cut(model)
    own = network[cut:] if rank else network[:cut]
    stage = PipelineStage(own, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICRO_BATCHES, functools.partial(models.loss, torch))
    optimizer = _optimizer(own, model)

    def step(inputs: torch.Tensor, labels: torch.Tensor) -> list[torch.Tensor]:
        losses: list[torch.Tensor] = []
        if rank:
            schedule.step(target=labels, losses=losses, return_outputs=False)
        else:
            schedule.step(inputs)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return losses

    return step


def _own_rows(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).chunk(dist.get_world_size())[dist.get_rank()]


def _sum_over_ranks(value: float) -> float:
    total = torch.tensor(value)
    dist.all_reduce(total)
    return total.item()


def _mean_over_ranks(loss: torch.Tensor) -> float:
    return _sum_over_ranks(loss.item()) / dist.get_world_size()


def _last_stages_mean(losses: list[torch.Tensor]) -> float:
    return _sum_over_ranks(sum(loss.item() for loss in losses) / MICRO_BATCHES)
