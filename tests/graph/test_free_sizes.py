"""A size that has varied is free: one plan takes all its values, and gives eager code's results."""

import copy
import logging
import math
import numbers
import operator
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from devices import cpu_only, on_every_device
from graph_helpers import Infer, graph_of, mlp, rows, squared
from torch import nn
from torch.testing import assert_close
from training import Train, assert_same_state

import braidflow as flow
from braidflow._base.sizes import Symbols, admits, gcd, smaller

pytestmark = on_every_device

LENGTHS = (5, 7, 4, 12, 2, 9, 8, 3, 6, 1, 16)


def plans_for(function, lengths=LENGTHS):
    graph = graph_of(function)
    for length in lengths:
        x = torch.randn(3, length, 4)
        state = torch.get_rng_state()
        expected = function(x.clone())
        torch.set_rng_state(state)
        assert_close(graph(x), expected)
    return len(graph._cache._steps)


def write_rows(x):
    y = x * 2
    y[:, 1:] += x[:, :-1]
    return y.transpose(0, 1).reshape(-1)


FREE = {
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=x.shape[1] > 1),
    "products": lambda x: torch.einsum("bld,bmd->blm", x, x) @ x,
    "scale": lambda x: x.sum(1) / x.shape[1] + x.size(1) ** -0.5 * (1 / x.numel()),
    "mask": lambda x: torch.ones(x.shape[1], x.shape[1]).tril() * torch.arange(x.shape[1]),
    "convolution": lambda x: F.conv1d(x.mT, torch.ones(2, 4, 3), padding=1).flatten(1),
    "views in place": lambda x: (x * 2).unsqueeze_(0).transpose_(1, 2) + 1,
    "returned sizes": lambda x: (x, x.shape[1] * 2, x.shape, x.shape[1] / 4),
    "type checks": lambda x: x * isinstance(x.shape[1], (int, numbers.Integral)),
    "blocks": lambda x: x * math.ceil(x.shape[1] / 4),
    "bool": lambda x: x * ((x.shape[1] > 0) is True),
}


@pytest.mark.parametrize("name", FREE)
def test_one_plan_takes_every_length(name):
    assert plans_for(FREE[name]) == 3  # The first length and the length 1 have their own.


@cpu_only
def test_dropout_draws_as_eager_code_does():
    assert plans_for(lambda x: F.dropout(x, 0.3)) == 3


GUARDED = {
    "branch": lambda x: x * (2 if x.shape[1] > 6 else 3),
    "parity": lambda x: F.pad(x, (0, 0, 0, x.shape[1] % 2)).unflatten(1, (-1, 2)),
    "one length": lambda x: x * (2 if x.shape[1] == 7 else 3),
    "clamped slice": lambda x: x[:, :6] + x[:, -6:],
    "writes": write_rows,
    "minimum": lambda x: x[:, : min(x.shape[1], 4)].sum(1),
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_branch_on_a_size_is_a_guard(name):
    assert plans_for(GUARDED[name]) <= 6


FIXED = {
    "loop": lambda x: sum(x[:, i] * i for i in range(x.shape[1])),
    "key": lambda x: x * {4: 2, 12: 5}.get(x.shape[1], 1),
    "text": lambda x: x * {"4": 2, "12": 5}.get(f"{x.shape[1]}", 1) * len(str(x.shape)),
    "math": lambda x: x / math.sqrt(x.shape[1]),
    "NumPy": lambda x: x * float(np.log(x.shape[1])) * int(np.int64(2) * x.shape[1]),
    "rounded": lambda x: x * math.floor(x.shape[1] * (1 / 3)),
    "exact type": lambda x: x * (type(x.shape[1]) is int),
    "list": lambda x: torch.tensor([1.0] * x.shape[1]) + torch.tensor(x.shape[1]),
}


@pytest.mark.parametrize("name", FIXED)
def test_code_that_needs_the_number_gets_a_plan_for_each(name):
    assert plans_for(FIXED[name], (5, 7, 4, 12)) == 4


def test_a_size_that_stays_fixed_is_tried_twice_and_others_stay_free(caplog):
    graph = graph_of(lambda x: x.sum(1) * len(x))
    with caplog.at_level(logging.INFO, "braidflow.graph"):
        for shape in (2, 3), (3, 4), (4, 5), (5, 6), (5, 7), (3, 9):
            assert graph(torch.ones(shape)).tolist() == [math.prod(shape)] * shape[0]
    reasons = [message for message in caplog.messages if "fixed" in message]
    assert len(reasons) == 2 and f"{__file__}:" in reasons[0]
    assert len(graph._cache._steps) == 4


@pytest.mark.filterwarnings("ignore:.*runs `build` again")
def test_a_module_that_keeps_a_size_gets_the_number():
    class Counting(nn.Module):
        seen = latest = 0

        def forward(self, x):
            self.latest = x.shape[0]
            self.seen += x.shape[0]
            return x

    model = Counting()
    graph = Infer(model)
    for count, batch in zip((5, 8, 12, 14), rows(5, 3, 4, 2), strict=True):
        graph(*batch)
        assert (model.seen, model.latest) == (count, len(batch[0]))
        assert type(model.seen) is type(model.latest) is int


def test_axes_that_were_equal_may_come_apart():
    graph = graph_of(lambda a, b: a[:, None] * b)
    for n, m in (3, 3), (4, 4), (6, 6), (4, 7), (9, 2), (5, 5):
        a, b = torch.randn(n), torch.randn(m)
        assert_close(graph(a, b), a[:, None] * b)
    assert len(graph._cache._steps) == 3


def test_a_size_that_the_model_cannot_take_gives_the_usual_error():
    graph = graph_of(lambda x, y: x + y)
    for n in 3, 4:
        graph(torch.ones(n), torch.ones(n))
    with pytest.raises(flow.errors.ShapeError, match=r"float32\[5\], float32\[6\]"):
        graph(torch.ones(5), torch.ones(6))
    assert graph(torch.ones(7), torch.ones(7)).tolist() == [2] * 7


def test_python_state_is_still_guarded():
    factor = [2]
    graph = graph_of(lambda x: x * factor[0])
    with pytest.warns(UserWarning, match="runs `build` again"):
        for n, factor[0] in (3, 2), (4, 2), (5, 3), (6, 3), (7, 2), (3, 3):
            assert graph(torch.ones(n)).tolist() == factor * n


@pytest.mark.parametrize("exact", [True, False])
def test_batch_norm_trains_in_micro_batches_of_any_length(exact):
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3))
    reference = copy.deepcopy(model)
    graph = Train(model, torch.optim.SGD(model.parameters(), lr=0.1), squared)
    graph.config.set_gradient_accumulation_steps(2, exact=exact)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    for length in 5, 9, 6, 12:
        graph(x := torch.randn(4, 2, length))
        optimizer.zero_grad()
        for part in x.chunk(2):
            (squared(reference, part) / 2).backward()
        optimizer.step()
    assert_same_state(model, reference, rtol=1e-4, atol=1e-5)
    assert len(graph._cache._steps) == 2


@cpu_only
def test_reports_and_files_describe_the_latest_call(tmp_path):
    model = mlp()
    graph = Infer(model)
    for (x,) in rows(5, 3, 9):
        graph(x)
    assert "float32[9,3]" in str(graph._compiled_job) and "OPERATOR" in repr(graph)
    assert str(graph.explain()) == str(graph.explain(x))
    assert_close(graph.profile(tmp_path / "trace.json", x[:7]), model(x[:7]))
    assert graph.builds == 3


@cpu_only
@pytest.mark.parametrize("seed", range(20))
def test_sizes_compute_what_integers_do_wherever_the_guards_hold(seed):
    functions = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    functions += [min, max, smaller, lambda a, b: a // gcd(a, b) * gcd(a, b)]

    def compute(values):
        draw, values = random.Random(seed), [*values, 2, 3]
        for _ in range(5):
            a, b = draw.choice(values), draw.choice(values)
            values.append(draw.choice(functions)(a, b) if a > 0 and b > 0 else a)
        return values

    symbols = Symbols((7, 12))
    results, guards = compute(symbols.sizes), symbols.guards()
    admitted = [(a, b) for a in range(16) for b in range(16) if admits([guards], (a, b))]
    assert (7, 12) in admitted
    for values in admitted:
        assert symbols.substitution(values)(results) == compute(values)
