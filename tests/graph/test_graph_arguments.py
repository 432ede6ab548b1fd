"""What a graph takes and returns."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from devices import cpu_only, device_type, on_every_device
from graph_helpers import Infer, graph_of, mlp
from torch.testing import assert_close

import braidflow as flow

pytestmark = on_every_device

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    values: torch.Tensor
    scale: float


@dataclasses.dataclass(slots=True)
class Slotted:
    values: torch.Tensor


class Labelled(dict):
    def __init__(self, label, **items):
        super().__init__(items)
        self.label = label


def test_nested_keyword_and_plain_values():
    def function(x, rest, *, scale, mode, nothing=None):
        total = x + rest["a"][0] * scale - rest["b"].right
        return {"sum": (total,), "pair": Pair(total.relu(), [mode, nothing, len(x)])}

    graph = graph_of(function)
    for _ in range(2):
        args = torch.randn(3), {"a": [torch.randn(3)], "b": Pair(None, torch.randn(3))}
        found, expected = (f(*args, scale=2.5, mode="fast") for f in (graph, function))
        assert type(found["sum"]) is tuple and type(found["pair"]) is Pair
        assert_close(found["sum"], expected["sum"])
        assert_close(found["pair"].left, expected["pair"].left)
        assert found["pair"].right == ["fast", None, 3]


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: Batch(x, 2.0), lambda nest: nest.values * nest.scale),
        (Slotted, lambda nest: nest.values),
        (lambda x: types.SimpleNamespace(a=x), lambda nest: nest.a),
        (lambda x: collections.OrderedDict(a=x), lambda nest: nest["a"]),
        (lambda x: collections.UserDict(a=x), lambda nest: nest["a"]),
        (lambda x: collections.defaultdict(int, a=x), lambda nest: nest["a"] + nest["b"]),
        (lambda x: Labelled(x + 1, a=x), lambda nest: nest["a"] * nest.label),
        (lambda x: x.max(0), lambda nest: nest.values + nest.indices),
        (lambda x: (x, slice(1, None)), lambda nest: nest[0][nest[1]]),
        (lambda x: (x, {1, 2}), lambda nest: nest[0] * sum(nest[1])),
    ],
)
def test_containers_pass_in_both_directions(wrap, unwrap):
    taking, giving = graph_of(lambda nest: unwrap(nest)), graph_of(lambda x: wrap(x))
    for x in torch.randn(2, 3, 2):
        assert_close(taking(wrap(x)), unwrap(wrap(x)))
        assert type(giving(x)) is type(wrap(x))
        assert_close(unwrap(giving(x)), unwrap(wrap(x)))


def test_other_objects_are_refused_by_name():
    graph = graph_of(lambda x: x)
    with pytest.raises(NotImplementedError, match=r"ndarray; use flow\.tensor"):
        graph(np.ones(2))
    with pytest.raises(NotImplementedError, match="generator"):
        graph_of(lambda x: (row for row in x))(torch.ones(2))
    with pytest.raises(NotImplementedError, match="sparse"):
        graph(torch.eye(2).to_sparse())
    loop = []
    loop.append(loop)
    with pytest.raises(NotImplementedError, match="deep"):
        graph(loop)


def test_outputs_are_fresh_and_stay_valid():
    model = mlp()
    graph = Infer(model)
    inputs = torch.randn(3, 5, 4)
    outputs = [graph(x) for x in inputs]
    assert_close(outputs, [model(x) for x in inputs])
    assert all(type(y) is flow.Tensor and not y.requires_grad for y in outputs)


def test_outputs_share_no_memory_with_inputs_variables_or_constants():
    free, x = torch.ones(2), torch.ones(2)
    graph = graph_of(lambda x: (x, x[:1], free, torch.tensor([1.0, 1.0]), torch.ones(2)))
    for _ in range(2):
        for output in graph(x):
            assert output.eq(1).all()
            output.zero_()
    assert x.eq(1).all() and free.eq(1).all()


@cpu_only
@pytest.mark.parametrize(
    "x",
    [
        torch.arange(12.0).reshape(4, 3).t(),
        torch.arange(40.0).reshape(5, 8)[1:4, ::2],
        torch.arange(4.0).expand(3, 4),
        torch.empty(0, 4),
        torch.tensor(2.0),
        torch.arange(4.0, requires_grad=True),
        torch.tensor([1 + 2j, 3j]).conj(),
        torch.tensor([1 + 2j, 3j]).conj().imag,
    ],
)
def test_inputs_of_any_geometry(x):
    assert_close(graph_of(lambda x: x.reshape(-1) * 2)(x), x.reshape(-1) * 2)


def test_an_input_changed_in_place_is_written_back():
    base = torch.zeros(2, 3)
    assert_close(graph_of(lambda x: x.add_(1).sum())(base.t()[1:]), torch.tensor(4.0))
    assert base.tolist() == [[0, 1, 1]] * 2


def test_changing_one_of_two_inputs_that_share_memory_is_refused():
    graph, x = graph_of(lambda a, b: a.add_(1) + b), torch.zeros(3)
    with pytest.raises(RuntimeError, match="share memory"):
        graph(x, x)


def test_draws_are_new_on_each_call_and_follow_the_seed():
    own = torch.Generator(device_type())

    def draw():
        return torch.randn(3), torch.empty(2).uniform_(), torch.rand(2, generator=own)

    runs = []
    for function in (draw, graph_of(draw)):
        torch.manual_seed(1), own.manual_seed(2)
        runs.append([function(), function()])
    assert_close(*runs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_calls_without_autograd(mode):
    model, x = mlp(), torch.randn(2, 4)
    graph = Infer(model)
    with mode():
        assert_close(graph(x * 1), model(x))
    assert_close(graph(x), model(x))
