"""Axes of size 1 with strides that PyTorch's CPU kernel for batch norm's gradient misreads."""

import copy

import pytest
import torch
from torch.testing import assert_close

import braidflow as flow

SHAPES = [(1, 4, 3, 5), (2, 4, 3, 1), (2, 4, 1, 3)]
LAYERS = [("BatchNorm2d", True), ("BatchNorm2d", False), ("InstanceNorm2d", True)]


def as_images(tokens, shape):
    """`(n, pixels, channels)` as a view of that shape, with the channels last in memory."""
    images = tokens.transpose(1, 2)
    return images.unsqueeze(3) if shape[3] == 1 else images.view(shape)


class Mixer(flow.nn.Module):
    """Normalizes images, of which the input or the gradient is a view of tokens."""

    def __init__(self, layer, shape, from_tokens):
        super().__init__()
        self.shape, self.from_tokens = shape, from_tokens
        self.tokens = flow.nn.Parameter(flow.randn(shape[0], shape[2] * shape[3], shape[1]))
        self.norm = getattr(flow.nn, layer)(shape[1], affine=True)

    def forward(self, weights):
        images = as_images(self.tokens, self.shape)
        if self.from_tokens:
            return (self.norm(images) * as_images(weights, self.shape).contiguous()).sum()
        images = self.norm(images.contiguous())
        doubled = images.mul_(2) if self.shape[0] > 1 else images * 2
        return (weights * doubled.flatten(2).transpose(1, 2)).sum()


def expected_gradients(model, weights):
    """From plain PyTorch, on contiguous tensors."""
    tokens, weight, bias = leaves = [
        torch.tensor(p.numpy()).requires_grad_() for p in model.parameters()
    ]
    images = tokens.transpose(1, 2).contiguous()
    if isinstance(model.norm, torch.nn.BatchNorm2d):
        statistics = (None, None) if model.training else (torch.zeros(4), torch.ones(4))
        out = torch.nn.functional.batch_norm(images, *statistics, weight, bias, model.training)
    else:
        out = torch.nn.functional.instance_norm(images, weight=weight, bias=bias)
    gradient = torch.tensor(weights.numpy()).transpose(1, 2).contiguous()
    return torch.autograd.grad(out, leaves, gradient * (1 if model.from_tokens else 2))


class Step(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.SGD(model.parameters(), lr=1.0))

    def build(self, weights):
        loss = self.model(weights)
        loss.backward()
        return loss


@pytest.mark.parametrize("mode", ["local", "global", "graph"])
@pytest.mark.parametrize(("layer", "training"), LAYERS)
def test_gradients_do_not_depend_on_the_strides(mode, layer, training):
    flow.manual_seed(0)
    for shape in SHAPES:
        for from_tokens in (False, True):
            model = Mixer(layer, shape, from_tokens).train(training)
            weights = flow.randn(*model.tokens.shape)
            expected = expected_gradients(model, weights)
            if mode == "graph":
                before = copy.deepcopy([*model.parameters()])
                Step(model)(weights)
                found = [old - new for old, new in zip(before, model.parameters(), strict=True)]
            else:
                if mode == "global":
                    layout = flow.placement("cpu", [0]), flow.sbp.broadcast
                    model, weights = model.to_global(*layout), weights.to_global(*layout)
                model(weights).backward()
                found = [parameter.grad for parameter in model.parameters()]
            assert_close(
                [g.numpy() for g in found], [g.numpy() for g in expected], atol=1e-4, rtol=1e-4
            )
