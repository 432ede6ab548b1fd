"""The mode in which random numbers do not depend on the layout."""

import contextlib

import pytest
import torch
from devices import on_every_device
from hypothesis import given
from hypothesis import strategies as st
from layouts import PATTERNS, Settings, Transformer, adamw, token_batches
from torch.testing import assert_close
from training import B, S, everyone, whole

import braidflow as flow
from braidflow._tensor.random_ops import noise, standard_normal
from braidflow.parallel import lay_out, set_layout_independent_random

pytestmark = on_every_device


@contextlib.contextmanager
def same_in_any_layout():
    set_layout_independent_random()
    try:
        yield
    finally:
        set_layout_independent_random(False)


@same_in_any_layout()
def run(settings):
    torch.manual_seed(0)
    model, batches, mesh = Transformer(dropout=0.3), token_batches(steps=1) * 3, settings.mesh()
    lay_out(model, mesh, PATTERNS if settings.tensor > 1 else None)
    for layer in model.layers:
        torch.nn.init.normal_(layer.qkv.weight, std=0.2)
        torch.nn.init.kaiming_uniform_(layer.down.weight)
    graph = settings.graph(model, adamw(model))
    return torch.stack([whole(graph(*map(mesh.batch, batch))).mean() for batch in batches])


@pytest.mark.parametrize(
    "settings",
    [
        Settings(data=2),
        Settings(tensor=2, sequence=True),
        Settings(data=4, zero=3, recompute=True),
        Settings(data=2, pipeline=2, accumulate=2),
        Settings(tensor=2, pipeline=2, accumulate=4, schedule="gpipe"),
    ],
)
def test_a_run_with_dropout_has_the_losses_of_one_rank(request, settings):
    pool = request.getfixturevalue({2: "two_ranks", 4: "four_ranks"}[settings.ranks])
    assert_close(pool(run, settings)[0], run(Settings()), rtol=0, atol=1e-5)


@same_in_any_layout()
def draws(sbp):
    torch.manual_seed(flow.env.get_rank())  # The first rank's seed counts.
    where = {"placement": everyone(), "sbp": sbp}
    ones = flow.ones(5, 7, **where)
    made = [flow.rand(5, 7, **where), flow.randn(5, 7, **where), flow.randint(9, (5, 7), **where)]
    made += [ones.clone().exponential_(), (ones / 2).bernoulli(), ones.clone().uniform_(-3, -2)]
    return [*map(whole, made), whole(torch.native_dropout(ones, 0.5, True)[0])]


@pytest.mark.parametrize("sbp", [B, S(0), S(1)])
def test_eager_draws(three_ranks, sbp):
    expected = draws(B)
    assert_close(three_ranks(draws, sbp)[2], expected, rtol=0, atol=0)
    assert -3 <= expected[5].min() < expected[5].max() < -2
    assert set(expected[6].flatten().tolist()) == {0, 2}


@given(st.integers(0, 2**62), st.lists(st.integers(1, 9), max_size=3), st.data())
def test_any_region_of_noise_is_a_part_of_the_whole(seed, shape, data):
    starts = [data.draw(st.integers(0, size - 1)) for size in shape]
    part, everything = (
        noise(
            seed,
            shape,
            [((a, n),) for a, n in zip(first, shape, strict=True)],
            abs,
            torch.float64,
            torch.get_default_device(),
        )
        for first in (starts, [0] * len(shape))
    )
    assert torch.equal(part, everything[tuple(slice(start, None) for start in starts)])


def test_noise_has_the_moments_of_its_distribution():
    region, device = (((0, 400),), ((0, 500),)), torch.get_default_device()
    x = noise(3, (400, 500), region, standard_normal, torch.float64, device)
    moments = [x.mean(), x.var(), x.pow(4).mean() / 3, (x[1:] * x[:-1]).mean()]
    assert_close(torch.stack(moments), torch.tensor([0.0, 1, 1, 0]).double(), rtol=0, atol=0.02)
