"""Gradient accumulation: OneFlow's conventions, and the exact mode."""

import copy

import pytest
import torch
import torch.nn.functional as F
from devices import on_every_device
from layouts import Settings, Transformer, token_batches, token_loss, train_both
from torch import nn
from torch.testing import assert_close
from training import B, S, Train, assert_same_state, collectives, everyone, sgd, spread, whole

import braidflow as flow
from braidflow.errors import GraphSetupError, JobError

pytestmark = on_every_device


class Weight(nn.Module):
    def __init__(self, *shape, dtype=torch.float32):
        super().__init__()
        self.w = nn.Parameter(torch.ones(shape, dtype=dtype))


def accumulating(model, loss_of, count, exact=False, optimizer=None):
    graph = Train(model, optimizer or sgd(model.parameters()), loss_of)
    graph.config.set_gradient_accumulation_steps(count, exact=exact)
    return graph


def test_gradients_are_averaged_and_losses_joined():
    model = Weight(2)
    optimizer = flow.optim.SGD(model.parameters(), lr=1)
    graph = accumulating(model, lambda m, x: (x * m.w).sum(), 2, optimizer=optimizer)
    assert graph(torch.arange(8.0).reshape(4, 2)).tolist() == [6, 22]
    assert model.w.tolist() == [-5, -7]


class Echo(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(sgd(model.parameters()))
        self.config.set_gradient_accumulation_steps(2)

    def build(self, x, tags):
        (x * self.model.w).sum().backward()
        return x.sum(), x + tags, tags


def echo(rows):
    model = flow.to_global(Weight(), everyone(), B)
    x = torch.arange(float(rows))
    return [whole(y).tolist() for y in Echo(model)(spread(x, S(0)), spread(10 * x, B))]


@pytest.mark.parametrize(("rows", "sums"), [(8, [0 + 1 + 4 + 5, 2 + 3 + 6 + 7]), (6, [3, 12])])
def test_shards_are_cut_one_by_one_if_they_can_be_and_rows_keep_their_order(two_ranks, rows, sums):
    expected = [sums, [11.0 * i for i in range(rows)], [10.0 * i for i in range(rows)]]
    assert two_ranks(echo, rows) == [expected] * 2


def test_an_inference_graph_ignores_accumulation():
    graph = flow.nn.Graph.trace(lambda x: x.sum())
    graph.config.set_gradient_accumulation_steps(2)
    assert graph(torch.ones(3)).item() == 3


@pytest.mark.parametrize(("shape", "message"), [((8, 2), r"\[1, 2, 4, 8\]"), ((), "Python number")])
def test_a_batch_that_cannot_be_cut_is_refused(shape, message):
    graph = accumulating(Weight(), lambda m, x: (x * m.w).sum(), 3)
    with pytest.raises(GraphSetupError, match=rf"args\[0\].* 3 micro-batches.*{message}"):
        graph(torch.ones(shape))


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


def smoothed(model, tokens, labels):
    weight = torch.linspace(0.5, 2, 11)
    logits = model(tokens).flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten(), weight, label_smoothing=0.1)


def masked_by_hand(model, tokens, labels):
    each = F.cross_entropy(model(tokens).transpose(1, 2), labels, reduction="none")
    return each.sum() / (labels >= 0).sum().clamp(min=1)


def divided_at_once(model, tokens, labels):
    return (model(tokens)[..., 0] * (labels >= 0)).square().sum() / (labels >= 0).sum()


def two_counts(model, tokens, labels):
    logits = model(tokens).transpose(1, 2)
    even = labels.masked_fill(labels % 2 == 1, -100)
    both = F.cross_entropy(logits, labels) + 0.3 * F.cross_entropy(logits, even)
    return both + 0.01 * logits.square().mean()


def exactly(loss_of, data, pipeline=1):
    torch.manual_seed(1)
    batches = token_batches(rows=9, steps=3)
    batches[0][1][:3] = -100  # A whole micro-batch has no label.
    train_both(
        Settings(data=data, pipeline=pipeline, accumulate=3), batches=batches, loss_of=loss_of
    )


@pytest.mark.parametrize(
    "loss_of", [token_loss, smoothed, masked_by_hand, divided_at_once, two_counts]
)
def test_the_exact_mode_gives_the_whole_batch(two_ranks, loss_of):
    exactly(loss_of, 1)
    two_ranks(exactly, loss_of, 2)
    two_ranks(exactly, loss_of, 1, 2)


def test_the_exact_mode_refuses_labels_from_the_model():
    def distil(model, tokens, labels):
        logits = model(tokens).flatten(0, 1)
        return F.cross_entropy(logits, logits.argmax(1))

    with pytest.raises(GraphSetupError, match=r"test_accumulation.py:\d+: exact accumulation"):
        accumulating(Transformer(), distil, 2, exact=True)(*token_batches()[0])


def reductions_by_phase():
    graph = train_both(Settings(data=2, accumulate=3))
    ops = graph._compiled_job.ops
    large = [op for op in ops if type(op.action).__name__ == "Bucket" and len(op.inputs) > 2]
    return set(collectives(graph)), [op.origin.phase for op in large]


def test_gradients_are_reduced_once_a_step(two_ranks):
    assert two_ranks(reductions_by_phase) == [({"all_reduce"}, ["update"])] * 2
