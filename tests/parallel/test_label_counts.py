"""A small step sends its count of labels with the gradients, where backward is provably linear."""

import pytest
import torch
import torch.nn.functional as F
from devices import on_every_device
from torch import nn
from training import assert_trains_like_pytorch, collectives

from braidflow._compiler.passes import label_counts

ACTIVATIONS = [nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, lambda: nn.Softmax(1)]


class Clamped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.05, 0.05)


def mean(model, x, labels):
    return F.cross_entropy(model(x), labels)


def hooked(model, x, labels):
    (logits := model(x)).register_hook(lambda grad: grad + 0.01)
    return F.cross_entropy(logits, labels)


OTHER_LOSSES = {
    "custom backward": lambda model, x, y: F.cross_entropy(Clamped.apply(model(x)), y),
    "hook": hooked,
    "penalty": lambda model, x, y: mean(model, x, y) + model[0].weight.square().sum(),
    "square": lambda model, x, y: mean(model, x, y).square(),
    "class weights": lambda model, x, y: F.cross_entropy(model(x), y, torch.full((3,), 0.01)),
    "two losses": lambda model, x, y: mean(model, x, y) + mean(model, 2 * x, y.clamp(min=0)),
}


def train(rows, name=None, width=5):
    torch.manual_seed(rows)
    layers = [each for make in ACTIVATIONS for each in (nn.Linear(width, width), make())]
    model = nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, 3))
    batches = [(torch.randn(rows, width), torch.randint(3, (rows,))) for _ in range(3)]
    batches[0][1][1:] = -100  # Only the first rank has a label.
    if name is None:
        batches[1][1][:] = -100  # The loss is NaN, and the gradients are zero.
    loss_of, options = OTHER_LOSSES.get(name, mean), {"equal_nan": True, "rtol": 1e-4, "atol": 1e-5}
    graph = assert_trains_like_pytorch(model, loss_of, batches, parallel=True, **options)
    return len(collectives(graph))


@on_every_device
@pytest.mark.parametrize("rows", [2, 7])
def test_a_mean_loss_takes_one_collective(three_ranks, rows):
    assert three_ranks(train, rows) == [1] * 3


@pytest.mark.parametrize("name", OTHER_LOSSES)
def test_any_other_loss_has_its_count_before_backward(two_ranks, name):
    assert min(two_ranks(train, 7, name)) > 1


def test_so_has_a_large_step(two_ranks):
    assert label_counts.MOST_BYTES < 4 * 7 * 100**2
    assert two_ranks(train, 7, None, 100) == [2] * 2
