"""`item()` of a float acts as in eager code, and compiles no plan for each value."""

import copy
import math
import types
from unittest import mock

import numpy as np
import pytest
import torch
from graph_helpers import Infer, graph_of, mlp, rows, squared
from torch import nn
from torch.testing import assert_close
from training import Train, assert_same_state, assert_trains_like_pytorch, sgd

from braidflow._compiler.trace.lookahead import Lookahead


def largest(x):
    return x.abs().max().item()


def written(x):
    y = x.clone()
    y[0] = largest(x)
    y[1:] *= largest(y) ** 0.5
    return y.masked_fill(x < 0, largest(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x / largest(x), largest(x) - x, x.sum() * (1 / -largest(x)), largest(x) / x),
        lambda x: (x.long() * largest(x), x.bfloat16() * largest(x), x.double() + largest(x) / 3),
        lambda x: (x.clamp(-largest(x) / 2, 0.5), x > largest(x) / 2, x / max(largest(x), 1e-8)),
        lambda x: (torch.tensor(largest(x)), x.double().new_tensor([largest(x) / 3, 1])),
        lambda x: {"a": [round(largest(x), 2) % 1, (x / 3).tolist()], "b": largest(x) // 0.1},
        lambda x: (isinstance(largest(x), float), int(largest(x) / 100), bool(largest(x))),
        lambda x: (x.sum() / 1000).half() * (largest(x) * 1e5),
        written,
    ],
)
def test_one_plan_has_the_numbers_of_eager_code(function):
    graph = graph_of(function)
    for x in torch.randn(3, 4):
        assert_close(graph(x), function(x), rtol=0, atol=0)
    assert len(graph._cache._steps) == 1


def test_a_float_meets_a_free_size():
    def function(x):
        return largest(x) * x.shape[0], x * (x.shape[0] / largest(x))

    graph = graph_of(function)
    for x in map(torch.randn, (3, 4, 5, 6)):
        assert_close(graph(x), function(x), rtol=0, atol=0)
    assert len(graph._cache._steps) == 2


def test_a_comparison_is_a_guard():
    def loss_of(model, x):
        loss = squared(model, x) + x.mean()
        return loss / loss.item() if loss.item() > 3 else loss

    batches = [(torch.rand(4, 4) + shift,) for shift in (0, 5, 6, 0, 7)]
    assert len(assert_trains_like_pytorch(mlp(), loss_of, batches)._cache._steps) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * math.exp(largest(x)) * float(x.sum()) * np.log(largest(x)),
        lambda x: x + len(f"{largest(x):.3f}".rstrip("01234")),
        lambda x: torch.full((2,), largest(x)) + nn.functional.leaky_relu(x, largest(x)).sum(),
    ],
)
def test_code_that_needs_the_number_gets_it_with_a_warning(function):
    graph = graph_of(function)
    with pytest.warns(UserWarning, match="for each value of a float"):
        for x in torch.randn(3, 4):
            assert_close(graph(x), function(x))


def test_a_check_of_the_exact_type_is_refused():
    with pytest.raises(RuntimeError, match=rf"{__file__}:\d+ may ask for the exact type"):
        graph_of(lambda x: x if type(largest(x)) is float else -x)(torch.ones(2))


def test_plain_numbers_are_logged_although_their_plan_is_reused():
    log = []
    graph = graph_of(lambda x: log.append((float(x.sum()), x.long().sum().item())))
    for _ in range(3):
        graph(torch.ones(2))
    assert log == [(2, 2)] * 3


def test_a_division_by_zero_is_an_error():
    graph = graph_of(lambda x: x * (1 / largest(x)))
    assert graph(torch.ones(1) * 2).item() == 1
    with pytest.raises(RuntimeError, match="float division by zero"):
        graph(torch.zeros(1))


def step(model, log, x):
    loss = squared(model, x)
    loss.backward()
    log.losses.append(loss.item())
    log.rows.append({"norm": sum(p.grad.norm().item() ** 2 for p in model.parameters()) ** 0.5})
    log.total += loss.item() * x.shape[0]
    log.steps += 1
    model.latest = loss.item()
    return loss.item()


class Logging(Train):
    def build(self, x):
        return step(self.model, self.log, x)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_floats_are_returned_and_kept_with_no_second_pass(micro_batches):
    model = mlp()
    plain = copy.deepcopy(model)
    graph, optimizer = Logging(model, sgd(model.parameters()), None), sgd(plain.parameters())
    graph.log, log = (types.SimpleNamespace(losses=[], rows=[], total=0, steps=0) for _ in "ab")
    graph.config.set_gradient_accumulation_steps(micro_batches)
    for (x,) in rows(4, 4, 4, 4):
        optimizer.zero_grad()
        with mock.patch.object(Lookahead, "run", side_effect=AssertionError):
            loss = graph(x)
        assert type(loss) is type(graph.log.losses[-1]) is type(graph.log.total) is float
        assert loss == model.latest == pytest.approx(step(plain, log, x))
        optimizer.step()
    assert_close(vars(graph.log), vars(log), rtol=1e-5, atol=0)
    assert_same_state(model, plain)
    assert len(graph._cache._steps) == 1


class Smoothing(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def forward(self, x):
        self.scale = 0.5 * self.scale + largest(x)
        return x / self.scale


def test_a_float_that_the_next_step_reads_reaches_it():
    graph, plain = Infer(Smoothing()), Smoothing()
    with pytest.warns(UserWarning, match="runs `build` again"):
        for x in torch.randn(3, 4):
            assert_close(graph(x), plain(x))


def test_a_float_that_is_left_beside_a_lazy_tensor_has_no_value():
    left = []
    graph_of(lambda x: left.append((largest(x), x)))(torch.ones(2))
    with pytest.raises(RuntimeError, match="has got from item"):
        float(left[0][0])


def test_a_total_in_a_variable_needs_one_plan():
    total = 0.0

    @graph_of
    def add_up(x):
        nonlocal total
        total += x.sum().item()

    for number in range(4):
        add_up(torch.full((2,), float(number)))
    assert (total, len(add_up._called)) == (12.0, 1)
