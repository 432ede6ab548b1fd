"""Train one architecture in one layout, and compare it with one plain PyTorch process."""

from __future__ import annotations

import traceback
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers.loss.loss_for_object_detection import HungarianMatcher

import braidflow as flow
from compatibility.architectures.catalog import Batch, batches, build, loss_of

LAYOUTS = ("data", "tensor", "pipeline")
TRAINS, WRONG, REFUSED, NO_REFERENCE = "trains", "wrong", "refused", "no reference"
_RATE, _LOSS_TOLERANCE, _CHANGE_TOLERANCE = 0.01, 1e-4, 2e-3

HungarianMatcher.forward = flow.nn.graph.eager_call(HungarianMatcher.forward)  # It calls SciPy.


class Outcome(NamedTuple):
    verdict: str
    cause: str = ""
    takes_any_length: bool = False
    """Whether the last length needed no recording of its own."""


class Train(flow.nn.Graph):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.add_optimizer(torch.optim.SGD(model.parameters(), _RATE))

    def build(self, batch: Batch) -> torch.Tensor:
        loss = loss_of(self.model, batch)
        loss.backward()
        return loss


def check(name: str, layout: str) -> Outcome:
    """Call this on each of two ranks."""
    rows = 4 if layout == "pipeline" else 3  # Uneven shards, but one size of micro-batch.
    try:
        reference = build(name)
        start = {key: value.clone() for key, value in reference.state_dict().items()}
        expected = _train_plain(reference, batches(name, rows))
    except Exception as error:
        return _failure(NO_REFERENCE, error)
    try:
        model, mesh = build(name), flow.parallel.Mesh("cpu", **{layout: 2})
        graph = Train(flow.parallel.lay_out(model, mesh, _patterns(model, layout)))
        # Batch norm takes each micro-batch's own statistics.
        if layout == "pipeline" and not any("running_mean" in key for key in start):
            graph.config.set_gradient_accumulation_steps(2)
        losses, steps = [], []
        for batch in batches(name, rows):
            losses.append(graph(tree_map_only(torch.Tensor, mesh.batch, batch)).mean().item())
            steps.append(graph._latest)
        state = {key: _whole(value) for key, value in model.state_dict().items()}
    except Exception as error:
        return _failure(REFUSED, error)
    if cause := _difference(losses, expected, state, reference.state_dict(), start):
        return Outcome(WRONG, cause)
    return Outcome(TRAINS, takes_any_length=steps[-1] is steps[-2])


def _train_plain(model: nn.Module, data: Iterable[Batch]) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), _RATE), []
    for batch in data:
        optimizer.zero_grad()
        (loss := loss_of(model, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def _patterns(model: nn.Module, layout: str) -> dict[str, flow.sbp.sbp] | None:
    """A model without a `tp_plan` has its layers' weights split by columns and rows in turn."""
    if layout != "tensor" or any(getattr(each, "tp_plan", None) for each in model.modules()):
        return None
    weights = [name for name, weight in model.named_parameters() if weight.ndim > 1]
    layers = [name for name in weights if any(part.isdigit() for part in name.split("."))]
    return {name: flow.sbp.split(at % 2) for at, name in enumerate(layers)}


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return torch.tensor(tensor.tolist(), dtype=tensor.dtype).reshape(tensor.shape)


def _difference(
    losses: list[float],
    expected: list[float],
    state: dict[str, torch.Tensor],
    reference: dict[str, torch.Tensor],
    start: dict[str, torch.Tensor],
) -> str | None:
    """Each tensor's error is measured against how far training has moved it."""
    if not all(
        abs(a - b) <= _LOSS_TOLERANCE * abs(b) for a, b in zip(losses, expected, strict=True)
    ):
        return f"the losses are {losses}, and PyTorch's {expected}"
    for name, right in reference.items():
        right = right.double()
        error, change = (_largest(each[name].double() - right) for each in (state, start))
        rounding = 1e-8 + 4 * torch.finfo(torch.float32).eps * _largest(right)
        if not error <= _CHANGE_TOLERANCE * change + rounding:
            return f"{name} is off by {error:.2g}, and has changed by {change:.2g}"
    return None


def _largest(tensor: torch.Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0


def _failure(verdict: str, error: Exception) -> Outcome:
    cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
    traceback.print_exception(error)
    return Outcome(verdict, cause)
