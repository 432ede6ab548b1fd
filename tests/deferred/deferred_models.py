"""Models that use the common ways of initializing."""

import copy

import torch
from torch import nn

import braidflow as flow


class Patterns(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 6, padding_idx=3)
        layer = nn.Linear(6, 6)
        self.layers = nn.ModuleList([layer, copy.deepcopy(layer), flow.nn.Linear(6, 6)])
        self.norm, self.head = nn.LayerNorm(6), nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.shift = nn.Parameter(torch.randn(6) * 0.02)
        self.old = flow.nn.Parameter(flow.Tensor(6, 6))
        nn.init.xavier_uniform_(self.old)
        nn.init.trunc_normal_(self.layers[2].weight, std=0.1, a=-0.2, b=0.2)
        self.embedding.weight.data.normal_(0, 0.5)
        self.embedding.weight.data[3].zero_()
        with torch.no_grad():
            self.layers[1].weight /= 2
            self.layers[1].bias[2:5] = 1
        self.register_buffer("rates", 1 / 10 ** (torch.arange(6) / 6), persistent=False)
        self.register_buffer("mask", torch.ones(6, 6).tril())

    def forward(self, tokens):
        x = self.embedding(tokens) * self.rates + self.shift
        for layer in self.layers:
            x = layer(x).tanh()
        return self.head(self.norm(x @ (self.old * self.mask)))


def built(make=Patterns, seed=0):
    torch.manual_seed(seed)
    with flow.deferred():
        return make()


def tensors(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


def is_deferred(model):
    return not any(parameter.is_determined for parameter in model.parameters())
