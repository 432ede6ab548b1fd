"""Accumulation with `exact=False`, where `build` sees one micro-batch, as in OneFlow."""

import copy

import pytest
import torch
import torch.nn.functional as F
from devices import on_every_device
from torch import nn
from torch.testing import assert_close
from training import B, S, Train, assert_same_state, everyone, sgd, spread, whole

import braidflow as flow
from braidflow._compiler.graph.config import Conventions
from braidflow.errors import GraphSetupError, JobError

pytestmark = on_every_device


class Weight(nn.Module):
    def __init__(self, *shape, dtype=torch.float32):
        super().__init__()
        self.w = nn.Parameter(torch.ones(shape, dtype=dtype))


def accumulating(model, loss_of, count, optimizer=None):
    graph = Train(model, optimizer or sgd(model.parameters()), loss_of)
    graph.config.set_gradient_accumulation_steps(count, exact=False)
    return graph


def test_gradients_are_averaged_and_losses_joined():
    model = Weight(2)
    optimizer = flow.optim.SGD(model.parameters(), lr=1)
    graph = accumulating(model, lambda m, x: (x * m.w).sum(), 2, optimizer=optimizer)
    assert graph(torch.arange(8.0).reshape(4, 2)).tolist() == [6, 22]
    assert model.w.tolist() == [-5, -7]


class Echo(flow.nn.Graph):
    def __init__(self, model, by_shard):
        super().__init__()
        self.model, self.config._conventions = model, Conventions(cuts_by_shard=by_shard)
        self.add_optimizer(sgd(model.parameters()))
        self.config.set_gradient_accumulation_steps(2, exact=False)

    def build(self, x, tags):
        (x * self.model.w).sum().backward()
        return x.sum(), x + tags, tags


def echo(rows, by_shard):
    model = flow.to_global(Weight(), everyone(), B)
    x = torch.arange(float(rows))
    return [whole(y).tolist() for y in Echo(model, by_shard)(spread(x, S(0)), spread(10 * x, B))]


@pytest.mark.parametrize(
    ("rows", "by_shard", "sums"),
    [(8, True, [0 + 1 + 4 + 5, 2 + 3 + 6 + 7]), (6, True, [3, 12]), (8, False, [6, 22])],
)
def test_only_oneflow_cuts_shard_by_shard_and_rows_keep_their_order(
    two_ranks, rows, by_shard, sums
):
    expected = [sums, [11.0 * i for i in range(rows)], [10.0 * i for i in range(rows)]]
    assert two_ranks(echo, rows, by_shard) == [expected] * 2


def test_an_inference_graph_ignores_accumulation():
    graph = flow.nn.Graph.trace(lambda x: x.sum())
    graph.config.set_gradient_accumulation_steps(2)
    assert graph(torch.ones(3)).item() == 3


def test_a_batch_that_cannot_be_cut_evenly_is_refused():
    graph = accumulating(Weight(), lambda m, x: (x * m.w).sum(), 3)
    with pytest.raises(GraphSetupError, match=r"args\[0\].* 3 micro-batches.*\[1, 2, 4, 8\]"):
        graph(torch.ones(8, 2))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(3), nn.Linear(3, 1)
        self.register_buffer("average", torch.zeros(3))

    def forward(self, x):
        self.average = 0.5 * self.average + x.mean(0)
        return self.linear(self.norm(x) - self.average).square().mean()


def test_buffers_pass_from_one_micro_batch_to_the_next():
    torch.manual_seed(0)
    model, batches = Counting(), [torch.randn(12, 3), torch.randn(6, 3), torch.randn(12, 3)]
    reference = copy.deepcopy(model)
    graph, optimizer = accumulating(model, lambda m, x: m(x), 3), sgd(reference.parameters())
    for x in batches:
        optimizer.zero_grad()
        losses = torch.stack([reference(part) for part in x.chunk(3)])
        losses.mean().backward()
        optimizer.step()
        assert_close(whole(graph(x)), losses.detach())
    assert_same_state(model, reference)


def test_a_rebound_buffer_must_keep_its_shape():
    def grow(model, x):
        model.average = torch.cat([model.average, x[0]])
        return model.linear(x).sum()

    with pytest.raises(JobError, match=r"'average'.*keep its shape"):
        accumulating(Counting(), grow, 2)(torch.ones(4, 3))


def test_low_precision_gradients_add_up_in_float32():
    model = Weight(1, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    accumulating(model, lambda m, x: (x * m.w).sum(), 512, optimizer=optimizer)(
        torch.full((512, 1), 512, dtype=torch.bfloat16)
    )
    assert model.w.item() == torch.tensor(-511.0).bfloat16().item()


def test_each_micro_batch_and_step_draws_its_own_mask():
    graph = accumulating(Weight(), lambda m, x: F.dropout(x * m.w.detach() / m.w).sum(), 4)
    x = torch.rand(1, 200).expand(4, 200)
    assert len({*graph(x).round(decimals=2).tolist(), *graph(x).round(decimals=2).tolist()}) == 8


def weighted_by_a_scalar(model, x, weight):
    return weight * (x * model.w).sum()


def test_a_scalar_input_reaches_every_micro_batch():
    graph = accumulating(Weight(), weighted_by_a_scalar, 2)
    assert graph(torch.arange(4.0), torch.tensor(10.0)).tolist() == [10, 50]


def test_the_graph_of_oneflow_averages_by_default(shell):
    source = """
        import braidflow, oneflow, oneflow.nn as nn
        from oneflow.nn.graph import Graph
        from oneflow.nn.graph.graph import Graph as InItsFile

        def step(base, **exact):
            class Train(base):
                def __init__(self):
                    super().__init__()
                    self.model = nn.Linear(2, 1, bias=False)
                    nn.init.ones_(self.model.weight)
                    self.add_optimizer(oneflow.optim.SGD(self.model.parameters(), lr=1))
                    self.config.set_gradient_accumulation_steps(2, **exact)

                def build(self, x):
                    loss = self.model(x).sum()
                    loss.backward()
                    return loss

            train = Train()
            losses = train(oneflow.arange(8.0).reshape(4, 2)).tolist()
            return losses, train.state_dict()["model"]["weight"].tolist()

        assert Graph is InItsFile is nn.Graph is oneflow.nn.Graph is not braidflow.nn.Graph
        assert isinstance(Graph.trace(lambda x: x), Graph) and issubclass(Graph, braidflow.nn.Graph)
        assert step(Graph) == step(braidflow.nn.Graph, exact=False) == ([6, 22], [[-5, -7]])
        assert step(Graph, exact=True) == step(braidflow.nn.Graph) == ([12, 44], [[-11, -15]])
    """
    shell.write("conventions.py", source)
    done = shell.run("conventions.py")
    assert done.returncode == 0, done.stderr
