"""A call that fits no plan compiles another, and an old plan never answers for it."""

import gc
import logging
import weakref

import pytest
import torch
from devices import cpu_only, on_every_device
from graph_helpers import Infer, graph_of, mlp, rows
from torch import nn
from torch.testing import assert_close
from training import op_types

import braidflow as flow

pytestmark = on_every_device


@cpu_only
def test_build_runs_once_for_each_shape_and_the_log_says_why(caplog):
    model = mlp()
    graph = Infer(model)
    with caplog.at_level(logging.INFO, "braidflow.graph"):
        for (x,) in rows(5, 3, 5, 3):
            assert_close(graph(x), model(x))
    assert graph.builds == 2
    (message,) = caplog.messages
    assert "args[0] was float32[5,4] on cpu and is now float32[3,4] on cpu" in message


@pytest.mark.parametrize(
    ("first", "second"),
    [(1, 2), (1, 1.0), (1, True), (0.0, -0.0), (torch.tensor(1), torch.tensor(1.0).double())],
)
def test_another_value_or_dtype_gets_its_own_plan(first, second):
    def function(x, factor):
        return x * factor, 1 / (x * factor)

    graph, x = graph_of(function), torch.tensor([True])
    for factor in (first, second, first):
        assert_close(graph(x, factor), function(x, factor))


@cpu_only
def test_recompiling_can_be_forbidden():
    graph = graph_of(lambda x, scale: x * scale)
    graph.config.allow_recompile(False)
    graph(torch.ones(2), scale=float("nan"))
    with pytest.raises(RuntimeError, match=r"float32\[2\] on cpu and is now float32\[3\]"):
        graph(torch.ones(3), scale=float("nan"))
    with pytest.raises(RuntimeError, match=r"kwargs\['scale'\] was nan and is now 3"):
        graph(torch.ones(2), scale=3)
    assert graph(torch.ones(2), scale=float("nan")).isnan().all()


def test_fifty_lengths_keep_a_bounded_number_of_plans():
    model = nn.Linear(4, 2)
    model.register_forward_hook(lambda module, args, result: result * len(result))
    graph, plans = Infer(model), weakref.WeakSet()
    graph.config.set_plan_cache_size(4)
    for (x,) in rows(*range(1, 51)):
        assert_close(graph(x), model(x))
        plans.add(graph._latest)
        graph(x[:1])  # The plan in use is never the one to go.
    gc.collect()
    assert graph.builds == 50 + 2 and len(plans) == 4  # It twice tries a free size.


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(mlp().state_dict()),
        lambda model: model.load_state_dict(mlp().state_dict(), assign=True),
        lambda model: setattr(model[0].weight, "data", torch.randn(4, 6).t()),
        lambda model: setattr(model[0].bias, "data", torch.randn(9)[3:]),
        lambda model: setattr(model[0], "bias", None),
        lambda model: model.__setitem__(1, nn.ReLU()),
        lambda model: model.append(nn.Linear(3, 2)),
        lambda model: model.double(),
    ],
)
def test_changes_to_the_module_are_followed(change):
    model, x = mlp(), torch.randn(2, 4)
    graph = Infer(model)
    graph(x)
    change(model)
    x = x.to(model[0].weight.dtype)
    assert_close(graph(x), model(x))


def test_equal_constants_are_made_once_but_results_stay_apart():
    def build(x):
        shifted = x + torch.arange(3.0).exp() + torch.arange(3.0).exp()
        return shifted, torch.zeros(3), torch.zeros(3).view(1, 3)

    graph = flow.nn.Graph.trace(build)
    shifted, first, second = graph(torch.ones(3))
    first += 1
    assert op_types(graph).count("exp") == 1 and second.tolist() == [[0, 0, 0]]
    assert shifted.tolist() == pytest.approx((1 + 2 * torch.arange(3.0).exp()).tolist())


def test_a_graph_compiles_while_the_backend_flags_are_frozen(monkeypatch):
    monkeypatch.setattr(torch.backends, "flags_frozen", lambda: True)
    assert Infer(nn.ReLU())(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
