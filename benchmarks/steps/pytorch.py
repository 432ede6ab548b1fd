"""PyTorch's contestants."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks import models
from benchmarks.steps import Trainer
from benchmarks.works import ADAMW, Work


def prepare(work: Work, compiled: bool = False) -> Trainer:
    torch.set_num_threads(1)
    if work.ranks > 1:
        # A file, because PyTorch's TCP store listens on every interface.
        store = f"file://{os.environ['BENCHMARK_FOLDER']}/store"
        dist.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=work.ranks)
    return _LAYOUTS[work.layout](models.build(torch, work.model), compiled)


def _one_rank(module: torch.nn.Module, compiled: bool) -> Trainer:
    return Trainer(torch.from_numpy, _step(module, compiled), torch.Tensor.item)


def _data_parallel(module: torch.nn.Module, compiled: bool) -> Trainer:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    module = DistributedDataParallel(
        module, static_graph=True, gradient_as_bucket_view=True, broadcast_buffers=False
    )

    def read(loss: torch.Tensor) -> float:
        total = loss.detach().clone()
        dist.all_reduce(total)
        return total.item() / ranks

    return Trainer(
        lambda array: torch.from_numpy(array).chunk(ranks)[rank],
        _step(module, compiled),
        read,
        dist.destroy_process_group,
    )


def _step(module: torch.nn.Module, compiled: bool) -> Any:
    optimizer = torch.optim.AdamW(
        module.parameters(), ADAMW["lr"], weight_decay=ADAMW["weight_decay"], fused=True
    )
    forward = torch.compile(module, dynamic=False) if compiled else module

    def step(inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = forward(inputs, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return loss

    return step


_LAYOUTS = {"1": _one_rank, "dp": _data_parallel}
