"""In-place ops in the `build` of OneFlow's graph change neither inputs nor free tensors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from training import B, S, assert_same_state, everyone, sgd, spread, whole

import braidflow as flow
from braidflow._oneflow.alias.graph_conventions import Graph

WRITES = {
    "operator": lambda x: x.__itruediv__(4),
    "item": lambda x: x.__setitem__((0, 1), 5.0),
    "view": lambda x: x.t()[1].mul_(2),
    "chunk": lambda x: x.chunk(2, 1)[1].zero_(),
    "relu": lambda x: F.relu(x, inplace=True),
    "out": lambda x: torch.add(x, 1, out=x),
    "data": lambda x: setattr(x, "data", x * 2),
    "through data": lambda x: x.data.add_(1),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_later_reads_see_a_write_and_the_caller_does_not(write):
    def step(x, free):
        before = x + free
        write(x), write(free)
        return before, x, free * x

    x, free = flow.randn(3, 4), flow.randn(3, 8)[:, ::2]
    graph, kept = Graph.trace(lambda x: step(x, free)), (x.clone(), free.clone())
    for _ in range(2):
        assert_close(graph(x), step(x.clone(), free.clone()))
        assert_close((x, free), kept)


def test_an_augmented_assignment_to_an_attribute_starts_afresh_at_each_call():
    class Summing(nn.Module):
        def forward(self, x):
            self.total += x
            return self.total

    module = Summing()
    module.total = total = torch.ones(1)
    graph = Graph.trace(lambda x: module(x))
    assert [graph(torch.ones(1)).item() for _ in range(3)] == [2, 2, 2]
    assert module.total is total and total == 1


def test_buffers_and_statistics_are_still_updated():
    class Counting(nn.BatchNorm1d):
        def forward(self, x):
            self.num_batches_tracked.add_(10)
            return super().forward(x)

    class Step(Graph):
        def build(self, x):
            return self.own(x.add_(1)), outside(x), F.batch_norm(x, mean, var, training=True)

    outside, mean, var, graph = Counting(2), torch.zeros(2), torch.ones(2), Step()
    graph.own = own = Counting(2)
    with pytest.warns(UserWarning, match="outside"):
        graph(torch.zeros(3, 2))
    assert own.num_batches_tracked == outside.num_batches_tracked == 11
    for statistics in (own.running_mean, outside.running_mean, mean):
        assert_close(statistics, torch.full((2,), 0.1))


def test_a_buffer_that_is_reached_only_through_a_list_is_updated(maybe_freeze):
    norm = nn.BatchNorm1d(2)
    maybe_freeze()
    tensors = [norm.running_mean, torch.zeros(2)]
    graph = Graph.trace(lambda x: [each.add_(x) for each in tensors])
    graph(torch.ones(2)), graph(torch.ones(2))
    assert [each.tolist() for each in tensors] == [[2, 2], [0, 0]]


def train_on_a_batch_that_build_scales(steps, exact):
    class Train(Graph):
        def build(self, x):
            x /= 4
            self.model(x * scale.mul_(3)).square().mean().backward()

    torch.manual_seed(0)
    reference, x, graph = nn.Linear(2, 2), torch.randn(6, 2), Train()
    graph.model = model = flow.to_global(copy.deepcopy(reference), everyone(), B)
    graph.add_optimizer(sgd(model.parameters()))
    graph.config.set_gradient_accumulation_steps(steps, exact=exact)
    batch, scale = spread(x, S(0)), spread(torch.ones(2), B)
    optimizer = sgd(reference.parameters())
    for _ in range(2):
        graph(batch), optimizer.zero_grad()
        reference(x * 0.75).square().mean().backward()
        optimizer.step()
    assert_same_state(model, reference)
    assert_close((whole(batch), whole(scale)), (x, torch.ones(2)))


@pytest.mark.parametrize(("steps", "exact"), [(1, False), (2, False), (2, True)])
def test_training_leaves_a_global_batch_alone(two_ranks, steps, exact):
    two_ranks(train_on_a_batch_that_build_scales, steps, exact)
