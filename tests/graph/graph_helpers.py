"""Small graphs and models that the graph tests share."""

import copy

import torch
from torch import nn
from torch.testing import assert_close
from training import assert_same_state

import braidflow as flow


class Infer(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model, self.builds = model, 0

    def build(self, *args, **kwargs):
        self.builds += 1
        return self.model(*args, **kwargs)


def graph_of(function):
    return flow.nn.Graph.trace(function)


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def rows(*counts):
    """One batch for each count of rows."""
    return [(torch.randn(count, 4),) for count in counts or (5, 5, 5)]


def squared(model, *inputs):
    output = model(*inputs)
    return (output[0] if isinstance(output, tuple) else output).square().mean()


def assert_runs_like_pytorch(model, batches):
    reference, graph = copy.deepcopy(model), Infer(model)
    for batch in batches:
        assert_close(graph(*batch), reference(*batch))
        assert_same_state(model, reference)
    return graph
