"""Bad graphs get an error that names the cause, and the process carries on."""

import copy

import pytest
import torch
from graph_helpers import Infer, graph_of, mlp, squared
from torch import nn
from torch.testing import assert_close
from training import Train, sgd

import braidflow as flow

X = torch.ones(2, 4)


def test_a_graph_needs_its_base_and_a_build():
    class Early(flow.nn.Graph):
        def __init__(self):
            self.model = mlp()

    with pytest.raises(AttributeError, match=r"super\(\).__init__\(\)"):
        Early()
    with pytest.raises(NotImplementedError, match="build"):
        flow.nn.Graph()()


@pytest.mark.parametrize(
    ("name", "value", "error", "hint"),
    [
        ("weight", X, AttributeError, "module"),
        ("optimizer", sgd(mlp().parameters()), AttributeError, "add_optimizer"),
        *((name, mlp(), KeyError, "name") for name in ("", "a.b", "config", "build")),
    ],
)
def test_bad_attributes(name, value, error, hint):
    with pytest.raises(error, match=hint):
        setattr(flow.nn.Graph(), name, value)


def test_bad_optimizers():
    model = mlp()
    graph, optimizer = Infer(model), sgd(model.parameters())
    stranger = torch.optim.lr_scheduler.StepLR(sgd(model.parameters()), 1)
    with pytest.raises(AssertionError, match="takes an optimizer"):
        graph.add_optimizer(model)
    with pytest.raises(AssertionError, match="scheduler of the optimizer"):
        graph.add_optimizer(optimizer, lr_sch=stranger)
    with pytest.raises(NotImplementedError, match="is_sparse"):
        graph.add_optimizer(optimizer, is_sparse=True)
    with pytest.raises(ValueError, match="closure"):
        graph.add_optimizer(torch.optim.LBFGS(model.parameters()))
    graph.add_optimizer(optimizer)
    with pytest.raises(ValueError, match=r"call loss\.backward"):
        graph(X)
    graph.add_optimizer(stranger.optimizer)
    with pytest.raises(ValueError, match=r"model\.0\.weight is in two optimizers"):
        graph(X)
    with pytest.raises(ValueError, match="none of the graph's modules"):
        Train(mlp(), optimizer, squared)(X)


def test_bad_training_steps():
    class Untrained(Infer):
        def build(self, x):
            self.model(x).sum().backward()

    model = mlp()
    optimizer = sgd(model.parameters())
    with pytest.raises(ValueError, match="has no optimizer"):
        Untrained(model)(X)
    with pytest.raises(RuntimeError, match="scalar"):
        Train(model, optimizer, lambda model, x: model(x))(X)
    with pytest.raises(ValueError, match="must not call step"):
        Train(model, optimizer, lambda model, x: optimizer.step())(X)


def test_settings_that_come_too_late():
    graph = Infer(mlp())
    graph._compile(X)
    with pytest.raises(AssertionError, match="compiled already"):
        graph._compile(X)
    for late in (
        lambda: graph.add_optimizer(sgd(mlp().parameters())),
        lambda: setattr(graph, "other", mlp()),
        lambda: setattr(graph.model.config, "activation_checkpointing", True),
    ):
        with pytest.raises(RuntimeError, match="before the graph's first call"):
            late()


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: x.sum().cfloat().item(), "item"),
        (lambda x: complex(x.sum().cfloat()), "item"),
        (lambda x: x.numpy(), "numpy"),
        (lambda x: x.cfloat().tolist(), "tolist"),
        (lambda x: f"{x.sum():.2f}", "format"),
    ],
)
def test_needing_values_names_the_op_and_the_line(function, op):
    with pytest.raises(RuntimeError, match=op) as caught:
        graph_of(function)(X)
    assert f"{__file__}:{function.__code__.co_firstlineno}: " in str(caught.value)


def test_a_failed_build_leaves_everything_usable(capsys):
    def loss_of(model, x, fail):
        loss = squared(model, x)
        if fail:
            loss.backward()
            float(model[0].weight.grad.sum().item())
        return loss

    model = mlp()
    graph = Train(model, sgd(model.parameters()), loss_of)
    with pytest.raises(RuntimeError, match="item"):
        graph(X, True)
    assert capsys.readouterr() == ("", "")
    graph.debug(0)
    with pytest.raises(RuntimeError, match="item"):
        graph(X, True)
    assert f"[ERROR](GRAPH:{graph.name}:Train) building graph got error." in capsys.readouterr().err
    assert not graph.is_compiled and not torch.compiler.is_compiling()
    assert torch.backends.mkldnn.enabled and model[0].weight.grad is None
    assert_close(Infer(model)(X), model(X))
    assert_close(squared(model, X), graph(X, False))


def test_a_failed_run_names_its_block_and_the_next_call_works():
    model = nn.Embedding(3, 2)
    graph = Infer(model)
    with pytest.raises(IndexError, match="forward part of model"):
        graph(torch.tensor([5]))
    assert_close(graph(torch.tensor([1])), model.weight[1:2])


def test_a_lazy_tensor_is_refused_after_its_build():
    kept = []
    graph_of(lambda x: kept.append(x + 1))(X)
    for use in (lambda: kept[0] + 1, lambda: graph_of(lambda x: x + 1)(kept[0])):
        with pytest.raises(RuntimeError, match="after that job was built"):
            use()


def test_a_graph_cannot_be_called_inside_another():
    inner = graph_of(lambda x: x + 1)
    for _ in range(2):  # Before and after it has a plan.
        with pytest.raises(RuntimeError, match="is being built"):
            graph_of(lambda x: inner(x))(X)
        assert_close(inner(X), X + 1)


def test_a_module_without_its_shapes_is_refused():
    model = nn.LazyLinear(2)
    graph = Infer(model)
    with pytest.raises(ValueError, match=r"model\.weight.*call its module once"):
        graph(X)
    assert_close(model(X), graph(X))


def test_seeding_in_build_is_refused():
    with pytest.raises(RuntimeError, match="seeded or rewound"):
        graph_of(lambda: (torch.manual_seed(3), torch.rand(2)))()


def test_a_parameter_cannot_arrive_as_an_input():
    model = mlp()
    with pytest.raises(TypeError, match=r"model\.0\.weight is passed as an input"):
        Train(model, sgd(model.parameters()), squared)(model[0].weight)


def test_a_block_copies_as_its_module_and_a_graph_does_not_copy():
    graph = Infer(mlp())
    twin = copy.deepcopy(graph.model)
    assert type(twin) is nn.Sequential and twin is not graph.model.origin
    assert_close(twin(X), graph(X))
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(graph)
