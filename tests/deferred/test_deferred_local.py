"""A deferred tensor behaves as an ordinary one, whatever is done to it."""

import copy
import pickle

import pytest
import torch
from deferred_models import Patterns, built, is_deferred, tensors
from devices import on_every_device
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from training import Train, sgd, train_plain, whole

import braidflow as flow

pytestmark = on_every_device


def test_a_model_larger_than_memory_is_built_cast_and_given_an_optimizer():
    model = built(lambda: torch.nn.Sequential(torch.nn.Embedding(1 << 20, 1 << 20, 0)))
    model.to(torch.bfloat16).requires_grad_(True)
    flow.optim.AdamW(model.parameters()), torch.optim.AdamW(model.parameters())
    assert is_deferred(copy.deepcopy(model)) and is_deferred(model)
    assert model.state_dict()["0.weight"].dtype == torch.bfloat16


def test_common_patterns_stay_deferred_and_give_their_values():
    model = built()
    assert is_deferred(model)
    values = {name: whole(tensor) for name, tensor in tensors(model).items()}
    assert model.head.weight is model.embedding.weight
    assert values["embedding.weight"].any(1).tolist() == [row != 3 for row in range(11)]
    assert_close(values["layers.1.weight"], values["layers.0.weight"] / 2)
    assert (values["layers.1.bias"] == 1).tolist() == [0, 0, 1, 1, 1, 0]
    assert 0.1 < values["layers.2.weight"].abs().max() <= 0.2
    assert_close(values["mask"], Patterns().mask)
    assert_close(values["rates"], Patterns().rates)


@pytest.mark.parametrize(
    "fill",
    [
        torch.nn.init.kaiming_normal_, torch.nn.init.kaiming_uniform_, flow.nn.init.xavier_normal_,
        lambda x: torch.nn.init.trunc_normal_(x, 1, 2, 0, 2),
        lambda x: torch.nn.init.trunc_normal_(x, 0, 1, 4, 5), torch.nn.init.orthogonal_,
    ],
)  # fmt: skip
def test_draws_have_pytorchs_distribution(fill):
    made, expected = built(lambda: fill(torch.empty(300, 200))), fill(torch.empty(300, 200))
    levels = torch.linspace(0.05, 0.95, 10)
    tolerance = 0.05 * expected.std().item()
    assert_close(whole(made).quantile(levels), expected.quantile(levels), atol=tolerance, rtol=0)


VIEWS = [
    lambda x: x, lambda x: x.data, lambda x: x[1], lambda x: x[:, 1:3], lambda x: x[..., ::2],
    lambda x: x.transpose(0, 2), lambda x: x.view(-1)[3:9], lambda x: x[2, 1, 4], lambda x: x[:0],
    lambda x: x[None, 1:, 2], lambda x: x.chunk(2, 2)[1], lambda x: x.view(12, 5)[2:7],
]  # fmt: skip
WRITES = [
    lambda v: v.zero_(), lambda v: v.fill_(2), lambda v: v.mul_(3), lambda v: v.add_(v * v + 1),
    lambda v: v.copy_(torch.arange(v.numel()).view(v.shape)), lambda v: v.clamp_(max=4),
    lambda v: v.copy_(v.double().cumsum(0)), lambda v: v.add_(v.sum()), lambda v: v.tolist(),
    lambda v: torch.neg(v.clone(), out=v), lambda v: v.copy_(torch.ones_like(v)),
    lambda v: v.masked_fill_(v > 2, -1), lambda v: v.sub_(torch.full(v.shape[-1:], 2)),
]  # fmt: skip


@given(st.lists(st.tuples(st.sampled_from(VIEWS), st.sampled_from(WRITES)), max_size=5))
def test_writes_through_views_match_eager(steps):
    def program():
        x = torch.ones(3, 4, 5) * torch.arange(5) + torch.arange(4)[:, None]
        views, copies = [view(x) for view, _ in steps], []
        for view, (_, write) in zip(views, steps, strict=True):
            copies.append(x.clone())
            write(view)
        return [x, *views, *copies]

    made, expected = built(program), program()
    made[0].add_(1), expected[0].add_(1)
    assert_close([whole(x + 0) for x in made], expected)


def test_many_writes_and_changes_of_shape():
    def program():
        x = torch.zeros(600, 2)
        for row in range(600):
            x[row] = row
        y, z = torch.ones(2, 3), torch.zeros(1)
        y.data = torch.full((4,), 2.0, dtype=torch.float64)
        return x, torch.ones(2, 3).t_(), y, torch.add(x, 1, out=z.resize_(0))

    assert_close([whole(x + 0) for x in built(program)], list(program()))


def test_bad_arguments_fail_at_once():
    with flow.deferred():
        for bad in (
            lambda: torch.empty(2).normal_(0, -1),
            lambda: torch.ones(2) + torch.ones(3),
            lambda: torch.ones(2, dtype=torch.int64).mul_(0.5),
            lambda: torch.empty(-1),
        ):
            with pytest.raises(RuntimeError):
                bad()
    assert type(torch.empty(2)) is torch.Tensor


def test_assigning_to_data_shares_values():
    source, first, second = built(lambda: torch.ones(3)), flow.zeros(3), torch.zeros(3)
    first.data = source
    second.data = source.data
    source.add_(1)
    assert first.tolist() == second.tolist() == [2, 2, 2]


def test_a_first_use_inside_an_autograd_function_keeps_the_gradient():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    weight = built(lambda: torch.nn.Parameter(torch.ones(3)))
    Twice.apply(weight).sum().backward()
    (weight * 3).sum().backward()
    assert weight.grad.tolist() == [5, 5, 5] and type(weight) is flow.nn.Parameter


def loss_of(model, tokens):
    return model(tokens).square().mean()


@pytest.mark.parametrize("graph", [False, True])
def test_training_equals_that_of_a_pickled_copy(graph):
    model, reference = built(), pickle.loads(pickle.dumps(built()))
    optimizer, tokens = sgd(model.parameters()), torch.arange(8) % 11
    expected = train_plain(reference, sgd(reference.parameters()), loss_of, [[tokens]] * 3)
    if graph:
        step = Train(model, optimizer, loss_of)
        losses = [step(tokens) for _ in range(3)]
    else:
        with torch.inference_mode():
            model(tokens)
        losses = train_plain(model, optimizer, loss_of, [[tokens]] * 3)
    assert_close([*map(whole, losses)], [*map(whole, expected)])
    assert {type(parameter) for parameter in model.parameters()} == {flow.nn.Parameter}
