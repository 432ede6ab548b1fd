"""What a split mask picks stays on its rank, and gives one PyTorch process's numbers."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from devices import device_type, on_every_device
from layouts import accumulate, recompute, token_batches, token_loss, zero
from mixtures import HIDDEN, TOP, WIDTH, HandWritten, hub_loss, hub_model
from torch import nn
from torch.testing import assert_close
from training import S, Train, assert_same_state, collectives, sgd, train_plain, whole

import braidflow as flow
from braidflow.parallel import Mesh, lay_out


def train(model, loss_of, batches, axes, configure=None, patterns=None):
    reference, mesh = copy.deepcopy(model), Mesh(device_type(), **axes)
    expected = train_plain(reference, sgd(reference.parameters()), loss_of, batches)
    graph = Train(model, sgd(lay_out(model, mesh, patterns).parameters()), loss_of)
    if configure:
        configure(graph)
    losses = [whole(graph(*mesh.batch(batch))).mean() for batch in batches]
    assert_close(losses, expected, rtol=1e-4, atol=1e-4)
    assert_same_state(model, reference, rtol=1e-4, atol=1e-4)
    return graph, mesh


def masks_kept(graph):
    ops = graph._compiled_job.ops
    found = [op.outputs[0] for op in ops if op.call and "nonzero" in str(op.call.op)]
    return {value.layout.picked is not None for value in found}


def looped(name, layers=2):
    torch.manual_seed(0)
    if name == "Mixtral":
        return hub_model(name, 2, num_local_experts=3, experts_implementation="eager"), hub_loss
    return HandWritten(name, layers=layers, count=3), token_loss


def own_tokens(name):
    graph, _ = train(*looped(name), token_batches(5, steps=2), {"data": 2})
    assert set(collectives(graph, floating_only=True)) == {"all_reduce"}
    return masks_kept(graph)


@on_every_device
@pytest.mark.parametrize("name", ["loop", "modules", "Mixtral"])
def test_a_loop_over_experts_sends_no_token(two_ranks, name):
    assert two_ranks(own_tokens, name) == [{True}] * 2


def rows_given_to_experts():
    model, mesh = looped("modules")[0].requires_grad_(False), Mesh("cpu", data=2)
    graph = flow.nn.Graph.trace(lay_out(model, mesh).forward)
    tokens = mesh.batch(token_batches(5, steps=1)[0][0])
    graph(tokens)
    with torch.profiler.profile(record_shapes=True) as profile:
        graph(tokens)
    products = [e.input_shapes for e in profile.events() if e.name == "aten::addmm"]
    rows = sum(x[0] for _, x, weight, *_ in products if weight == [WIDTH, HIDDEN])
    return rows / tokens.to_local().numel()


def test_the_ops_ahead_of_the_step_take_only_a_ranks_own_tokens_too(two_ranks):
    """The step runs both layers, and the first runs once before it, for the second's counts."""
    assert two_ranks(rows_given_to_experts) == [3 * TOP] * 2


SETTINGS = {
    "data and expert": ({"data": 2, "expert": 2}, None, True),
    "context": ({"context": 2}, None, True),
    "zero3": ({"data": 2}, zero(3), True),
    "recompute": ({"data": 2}, recompute, True),
    "accumulate": ({"data": 2}, accumulate, True),
    "pipeline": ({"pipeline": 2, "data": 2}, None, True),
    "search": ({"data": 2}, lambda graph: graph.config.enable_auto_parallel(True), None),
    "tensor": ({"data": 2, "tensor": 2}, None, False),
}


def with_setting(name):
    axes, configure, is_kept = SETTINGS[name]
    patterns = {"*.experts.*.0.weight": S(0)} if name == "tensor" else None
    graph, _ = train(
        *looped("modules", axes.get("pipeline", 1)), token_batches(7, 2), axes, configure, patterns
    )
    assert is_kept is None or masks_kept(graph) == {is_kept}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_loop_composes_with_each_setting(request, name):
    ranks = "two_ranks" if len(SETTINGS[name][0]) == 1 else "four_ranks"
    request.getfixturevalue(ranks)(with_setting, name)


# Each takes a model, rows of shape (batch, length, 4), and a mask of shape (batch, length).


def masked_loss(model, x, mask):
    return F.cross_entropy(model[1](model[0](x)[mask]), x.argmax(-1)[mask])


def masked_mean(model, x, mask):
    return model(x)[mask].square().mean()


def masked_update(model, x, mask):
    hidden = model[0](x)
    y = hidden.clone()
    y[mask] += model[1](hidden[mask]).relu_()
    return y.square().mean()


def by_squeezed_positions(model, x, mask):
    hidden, (positions,) = model[0](x).flatten(0, 1), mask.flatten().nonzero().t()
    y = torch.zeros(hidden.shape, device=x.device)
    y.index_add_(0, positions, model[1](hidden[None, positions].reshape(-1, 4)))
    y[positions] = y[positions].tanh()
    return y.square().mean()


def in_their_order(model, x, mask):
    return model(x)[mask].cumsum(0).square().mean()


def by_arithmetic_on_positions(model, x, mask):
    rows, columns = mask.nonzero().unbind(1)
    return (model(x)[rows, columns] * rows[:, None]).square().mean()


def in_a_longer_table(model, x, mask):
    rows, columns = torch.where(mask)
    return torch.cat([x, model(x)]).flip(0)[rows, columns].square().mean()


def across_two_masks(model, x, mask):
    return (model(x)[mask] * x[mask.flip(0)]).square().mean()


def beside_other_numbers(model, x, mask):
    picks = model(x)[mask]
    ramp = (
        torch.linspace(0, 1, 4, device=x.device)
        + torch.arange(picks.shape[0], device=x.device)[:, None]
    )
    return (picks * picks + picks * ramp).mean()


def with_a_changed_mask(model, x, mask):
    mask, y = mask.clone(), model(x)
    picks = y.detach()[mask]
    mask[:].copy_(mask.flip(0))
    z = y.clone()
    z[mask] = picks
    return z[z.sum(-1) > 0].square().sum() / 20


KEPT = [masked_loss, masked_mean, masked_update, by_squeezed_positions]
GIVEN_UP = [in_their_order, by_arithmetic_on_positions, in_a_longer_table, across_two_masks]
GIVEN_UP += [beside_other_numbers, with_a_changed_mask]


def masked_batches(counts):
    """Five rows lie on three ranks as 2, 2 and 1. A count is that of a row's picks."""
    masks = [torch.arange(3) < torch.tensor(each)[:, None] for each in counts]
    return [(torch.randn(5, 3, 4), mask) for mask in masks]


def on_uneven_masks(loss_of):
    torch.manual_seed(0)
    counts = [(3, 2, 0, 0, 1), (1, 0, 2, 3, 3), (0, 0, 0, 0, 2), (0, 0, 1, 0, 0), (3,) * 5]
    counts.append((2, 1, 3, 0, 1))
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    graph, _ = train(model, loss_of, masked_batches(counts), {"data": 3})
    return masks_kept(graph), set(collectives(graph, floating_only=True))


@pytest.mark.parametrize("loss_of", KEPT)
def test_picks_stay_on_their_ranks(three_ranks, loss_of):
    assert three_ranks(on_uneven_masks, loss_of) == [({True}, {"all_reduce"})] * 3


@pytest.mark.parametrize("loss_of", GIVEN_UP)
def test_a_mask_is_given_up_where_the_whole_batchs_order_matters(three_ranks, loss_of):
    assert all(False in kept for kept, _ in three_ranks(on_uneven_masks, loss_of))


STEPS = [
    lambda model, y: model[1](y),
    lambda model, y: y.softmax(-1),
    lambda model, y: F.layer_norm(y, [4], model[1].bias),
    lambda model, y: y - y.mean(0),
    lambda model, y: y / (1 + y.abs().sum()),
    lambda model, y: torch.cat([y[:, 2:], y[:, :2].sin()], 1),
    lambda model, y: y[:, None].expand(-1, 2, -1).sum(1),
    lambda model, y: y.view(-1, 2, 2).mT.reshape(-1, 4),
    lambda model, y: y * y.new_ones(y.shape) + y[:, 0, None],
    lambda model, y: y.clone().mul_(y.sigmoid()),
    lambda model, y: y.where(y > 0, torch.zeros_like(y)),
    lambda model, y: y.roll(1, 0),
    lambda model, y: (y @ y.t()).softmax(-1) @ y,
    lambda model, y: y + y[:, :1].squeeze().sum(),
]


def random_program(seed):
    rng = random.Random(seed)
    layers = [(rng.sample(STEPS, 2), rng.randrange(3)) for _ in range(2)]

    def loss_of(model, x, mask):
        x = model[0](x)
        for steps, way in layers:
            rows, columns = torch.where(mask)
            y = x[rows, columns] if way else x[mask]
            for step in steps:
                y = step(model, y)
            x = x.index_put((rows, columns) if way else (mask,), y, accumulate=way == 2)
            mask = x.sum(-1) > 0
        return x.square().mean()

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    counts = [[rng.choice([0, 0, 1, 3]) for _ in range(4)] + [1] for _ in range(2)]
    return masks_kept(train(model, loss_of, masked_batches(counts), {"data": 3})[0])


def test_random_programs(three_ranks):
    kept = [three_ranks(random_program, seed)[0] for seed in range(8)]
    assert {True} in kept and any(False in each for each in kept)
