"""An eager loop with PyTorch's `GradScaler` trains a global model like one process."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from training import S, Train, assert_same_state

import braidflow as flow
from braidflow.parallel import Mesh, lay_out, set_stages

OPTIMIZERS = [
    lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9, fused=True),
    lambda weights: torch.optim.AdamW(weights, lr=0.01, fused=True, amsgrad=True),
    lambda weights: torch.optim.Adam(weights, lr=0.01, foreach=True),
    lambda weights: torch.optim.Adagrad(weights, lr=0.1, fused=True),
    lambda weights: torch.optim.RMSprop(weights),
]


def squared(model, x):
    return model(x).square().mean()


def train(model, make_optimizer, clips, place):
    optimizer = make_optimizer(model.parameters())
    scaler, log = torch.amp.GradScaler("cpu", growth_interval=2), []
    for step, x in enumerate(torch.linspace(-1, 2, 80).sin().view(4, 5, 4)):
        x[4, 0] = torch.nan if step == 1 else 0.0
        optimizer.zero_grad()
        scaler.scale(squared(model, place(x))).backward()
        if step == 2:  # Only one rank's shard of one gradient.
            [*model.parameters()][-2].grad[-1, -1] = torch.inf
        if clips:
            scaler.unscale_(optimizer)
            log.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
        scaler.step(optimizer)
        scaler.update()
        log.append(scaler.get_scale())
    return log


class ByHand(nn.Sequential):
    def forward(self, x):
        for layer in self:
            if getattr(layer.weight, "is_global", False):
                x = x.to_global(layer.weight.placement, S(0))
            x = layer(x)
        return x


def laid_out(plain, kind):
    model = copy.deepcopy(plain)
    if kind == "tensor":
        mesh = Mesh("cpu", data=-1, tensor=2)
        return lay_out(model, mesh, {"0.*": S(0), "1.weight": S(1), "1.bias": S(0)}), mesh
    mesh = Mesh("cpu", pipeline=2, data=-1)
    if kind == "by hand":
        for stage, layer in enumerate(model):
            flow.to_global(layer, mesh.stage(stage), flow.sbp.broadcast)
        return ByHand(*model), mesh
    graph = Train(lay_out(model, mesh), torch.optim.SGD(model.parameters(), lr=0), squared)
    graph.config.enable_zero(stage=3, shard_min_size=1)
    set_stages(graph.model, mesh)
    graph(mesh.batch(torch.ones(5, 4)))
    assert model[1].weight.placement == mesh.stage(1) and model[0].weight.sbp in [(S(0),), (S(1),)]
    return model, mesh


def trains_alike(kind, clipping):
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1))
    laid, mesh = laid_out(start, kind)
    for make_optimizer, clips in zip(OPTIMIZERS, clipping, strict=False):
        model, plain = copy.deepcopy(laid), copy.deepcopy(start)
        expected = train(plain, make_optimizer, clips, torch.clone)
        assert_close(
            train(model, make_optimizer, clips, mesh.batch),
            expected,
            equal_nan=True,
            atol=1e-5,
            rtol=1e-5,
        )
        assert_same_state(model, plain)


@pytest.mark.parametrize(
    ("kind", "clipping"),
    [
        ("tensor", [True, False, True, False, True]),
        ("stages with ZeRO", [False, True, True, True, False]),
        ("by hand", [True, False, True]),
    ],
)
def test_every_rank_skips_a_step_that_overflows_on_one(four_ranks, kind, clipping):
    four_ranks(trains_alike, kind, clipping)
