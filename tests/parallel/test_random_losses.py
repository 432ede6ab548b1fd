"""Random programs under accumulation have the losses and gradients of one PyTorch process."""

import contextlib
import copy
import random
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from layouts import Settings
from torch import nn
from torch.testing import assert_close
from training import assert_same_state, at_any_size, sgd, train_plain, whole

from braidflow._compiler.passes import accumulation
from braidflow._compiler.passes.rows import Rows
from braidflow.parallel import lay_out

WIDTH = 4


def written_in_place(h, *_):
    h = h.clone()
    h[:, 1:3] *= h[:, :1].clone()
    h[0] += 1
    return h


# Each takes and gives (rows, WIDTH), given also the input, the labels and a layer.
STEPS = [
    lambda h, x, y, layer: layer(h).tanh(),
    lambda h, x, y, layer: layer(h).relu_() + x,
    lambda h, x, y, layer: (layer.weight @ h.T).T.sin(),
    lambda h, x, y, layer: h * (y > 0)[:, None] + layer.weight[y],
    lambda h, x, y, layer: h + layer.bias.expand(len(h), -1).cumsum(1),
    lambda h, x, y, layer: h + torch.arange(len(h))[:, None] / 5 + h.new_ones(h.shape[0], 1),
    lambda h, x, y, layer: layer(torch.cat([h, x])).view(2, -1, WIDTH).mean(0),
    lambda h, x, y, layer: torch.stack([h, x], 1).flatten(0, 1).softmax(1)[::2],
    lambda h, x, y, layer: F.layer_norm(h.flatten().cos().view_as(h), [WIDTH], eps=0.1),
    lambda h, x, y, layer: h.gather(1, y[:, None]) * h.sort(1).values,
    lambda h, x, y, layer: h + h[torch.arange(len(h)), y][:, None],
    lambda h, x, y, layer: h / (x.std(0, correction=0) + 1) + x.flip(0),
    lambda h, x, y, layer: h - h.mean(0),
    lambda h, x, y, layer: h.softmax(0) + h.amax(0),
    lambda h, x, y, layer: (h @ h.T).softmax(1) @ h,
    lambda h, x, y, layer: h.roll(1, 0) + h[:1],
    lambda h, x, y, layer: h.new_zeros(WIDTH, WIDTH).index_add(0, y, h)[y],
    lambda h, x, y, layer: layer.weight.index_put((y,), h, accumulate=True)[y].tanh(),
    written_in_place,
]
LOSSES = [
    lambda h, x, y: F.cross_entropy(h, y),
    lambda h, x, y: F.cross_entropy(h, y, reduction="sum", ignore_index=0),
    lambda h, x, y: F.cross_entropy(h, x.softmax(1)),
    lambda h, x, y: F.smooth_l1_loss(h, x),
    lambda h, x, y: F.binary_cross_entropy_with_logits(h, x.sigmoid(), reduction="sum") / len(h),
    lambda h, x, y: F.kl_div(h.log_softmax(1), x.softmax(1), reduction="batchmean"),
    lambda h, x, y: torch.where(x > 0, h, 0).sum() / ((x > 0).count_nonzero() + 1),
    lambda h, x, y: 1 - 2 * (h.sigmoid() * x).sum() / (h.sigmoid().sum() + 1),
    lambda h, x, y: (h - x).norm() + h.sum() * h.mean() / 9,
    lambda h, x, y: (h.T @ h).square().mean().log1p(),
    lambda h, x, y: (h + x).flatten().topk(2).values.mean() - (h + x).min(0).values.sum(),
]


def run(seed, settings):
    draw = random.Random(seed)
    steps, losses = (
        draw.choices(STEPS, k=draw.randint(1, 4)),
        draw.sample(LOSSES, draw.randint(1, 2)),
    )
    count = draw.randint(2, 4)

    def loss_of(model, x, y):
        h = model[0](x)
        for number, step in enumerate(steps):
            h = step(h, x, y, model[number % 2])
        return sum(loss(model[1](h), x, y) for loss in losses)

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)).double()
    rows = draw.choice([2, 3, WIDTH, 5, 8, 9, 12])
    batches = [(torch.randn(rows, WIDTH).double(), torch.randint(WIDTH, (rows,))) for _ in range(2)]
    reference, mesh = copy.deepcopy(model), settings.mesh()
    expected = train_plain(reference, sgd(reference.parameters()), loss_of, batches)
    if settings.ranks > 1:
        lay_out(model, mesh)
        batches = [list(map(mesh.batch, batch)) for batch in batches]
    graph = settings.graph(model, sgd(model.parameters()), loss_of, list)
    graph.config.set_gradient_accumulation_steps(count)
    with warnings.catch_warnings(), at_any_size() if seed % 2 else contextlib.nullcontext():
        warnings.filterwarnings("ignore", message=".*exact=False")
        assert_close([whole(graph(*batch)).mean() for batch in batches], expected)
    assert_same_state(model, reference)


@mock.patch.object(Rows, "_small_size", lambda rows, job: 0)
@mock.patch.object(accumulation, "MOST_LEVELS", 8)
def run_with_large_values(seed, settings):
    run(seed, settings)


@pytest.mark.parametrize("seed", range(515, 530))
def test_a_pipeline_in_which_no_value_is_small_enough_to_compute_whole(two_ranks, seed):
    two_ranks(run_with_large_values, seed, Settings(pipeline=2, schedule="zero_bubble"))


def test_a_maximum_over_rows_finds_its_element_again(two_ranks):
    two_ranks(run, 1013, Settings(data=2))


@pytest.mark.parametrize("seed", range(60))
def test_on_one_rank(seed):
    run(seed, Settings())


@pytest.mark.parametrize("seed", range(60, 90))
def test_on_two_ranks(two_ranks, seed):
    layouts = [Settings(data=2), Settings(data=2, zero=2), Settings(pipeline=2, recompute=True)]
    two_ranks(run, seed, layouts[seed % 3])
