"""Blocks behave as their modules do, and leave them unchanged."""

import copy
import functools

import pytest
import torch
from devices import on_every_device
from graph_helpers import Infer, assert_runs_like_pytorch, mlp, rows, squared
from torch import nn
from torch.testing import assert_close
from training import assert_trains_like_pytorch

import braidflow as flow
from braidflow.nn.graph import GraphModule, GraphTensor

pytestmark = on_every_device


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.named = nn.ModuleDict({"first": nn.Linear(4, 4), "again": self.layers[0]})
        self.scales = nn.ParameterList(torch.randn(4) for _ in range(3))
        self.shifts = nn.ParameterDict({"up": nn.Parameter(torch.randn(4))})

    def forward(self, x):
        for layer in [*self.layers[1:], self.layers[-1], *self.named.values()]:
            assert isinstance(layer, nn.Linear)
            x = layer(x).tanh()
        for scale in [*self.scales, self.scales[0], *self.scales[1:]]:
            x = x + scale / len(self.scales)
        return x + self.shifts["up"] + sum(self.shifts.values()) * ("first" in self.named)


class Derived(nn.Linear):
    gain = 1

    def __init__(self):
        super().__init__(4, 4)
        self.gain, self.seen, self.stored = 2, {}, self.helper
        self.partial = functools.partial(self.helper)

    @property
    def doubled(self):
        return self.bias * self.gain

    @functools.cached_property
    def offsets(self):
        return torch.arange(4.0)

    def helper(self, x):
        return x @ self.weight

    def forward(self, x):
        self.last = self.seen["last"] = super().forward(x).detach()
        return self.stored(super().forward(x)) + self.partial(x) + self.doubled + self.offsets


@pytest.mark.parametrize("kind", [Containers, Derived])
def test_python_features_of_modules(kind):
    assert_trains_like_pytorch(kind(), squared, rows(5, 3, 5))


def test_the_module_is_not_altered():
    model, x = Derived(), torch.randn(2, 4)
    before = dict(vars(model))
    found = Infer(model)(x)
    assert vars(model).keys() == before.keys() and model.seen == {}
    assert_close(found, model(x))


def test_a_cache_filled_through_the_real_module_keeps_no_lazy_tensor():
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.lookup = None, lambda: self.filled()

        def filled(self):
            if self.table is None:
                self.table = torch.arange(4.0)
            return self.table

        def forward(self, x):
            return x + self.lookup()

    model = Caching()
    graph = Infer(model)
    for (x,) in rows(2, 3):
        assert_close(graph(x), x + torch.arange(4.0))
    assert_close(model(x), x + torch.arange(4.0))


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda m: m.register_forward_pre_hook(lambda module, args: (args[0] * 2,)),
        lambda m: m.register_forward_hook(lambda module, args, y: y + module.bias),
        lambda m: m.register_forward_hook(lambda module, args, kwargs, y: -y, with_kwargs=True),
        lambda m: m.register_full_backward_hook(lambda module, ins, outs: (ins[0] * 3,)),
        lambda m: m.register_full_backward_pre_hook(lambda module, outs: (outs[0] * 3,)),
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.spectral_norm,
    ],
)
def test_hooks_and_parametrizations(add_hook):
    model = mlp()
    add_hook(model[2])
    assert_trains_like_pytorch(model, squared, rows(5, 3, 5))


def test_a_hook_that_cannot_run_is_refused():
    model = mlp()
    model[0].bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(RuntimeError, match=r"model\.0\.bias has a post-accumulate-grad hook"):
        Infer(model)(torch.ones(1, 4))


def test_a_forward_replaced_on_the_instance_is_used():
    model = mlp()
    model[1].forward = lambda x: x * 2
    assert_runs_like_pytorch(model, rows(2))


def test_blocks_outside_build():
    model = flow.nn.Sequential(flow.nn.Linear(4, 2, bias=False))
    block = Infer(model).model
    weight = block[0].weight
    assert block.to(flow.nn.Module) is block.origin is model and block[0].bias is None
    assert weight.to(flow.Tensor) is weight.origin is model[0].weight
    settings = weight.to(GraphTensor)
    assert (settings.name_prefix, settings.name, settings.type) == (
        "model.0.",
        "weight",
        "PARAMETER",
    )
    assert block.to(GraphModule) is block.config and block.config.type == "MODULE"
    assert list(block.modules()) == [block, block[0]]
    assert [parameter.origin for parameter in block.parameters()] == [model[0].weight]
    with pytest.raises(AttributeError, match=r"'model\.0' has no attribute 'missing'"):
        _ = block[0].missing


def test_the_mode_of_a_block_leaves_its_module_alone():
    model, x = nn.Sequential(nn.Dropout(0.5)), torch.ones(50)
    graph = Infer(model)
    graph.model.eval()
    assert_close(graph(x), x)
    assert model.training


def test_an_optimizer_takes_parameter_blocks():
    class Own(flow.nn.Graph):
        def __init__(self, model):
            super().__init__()
            self.model = model
            self.add_optimizer(flow.optim.SGD(self.model.parameters(), lr=1.0))

        def build(self, x):
            self.model(x).sum().backward()

    model = nn.Linear(4, 1)
    before = copy.deepcopy(model)
    assert Own(model)(torch.ones(1, 4)) is None
    assert_close(model.weight, before.weight - 1)
