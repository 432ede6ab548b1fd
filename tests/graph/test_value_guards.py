"""`build` may read values. Every call then does what eager code does, and nothing twice."""

import pytest
import torch
from graph_helpers import Infer, assert_runs_like_pytorch, graph_of, mlp, squared
from torch import nn
from torch.testing import assert_close
from training import Train, assert_trains_like_pytorch, sgd

from braidflow.nn.graph import eager_call

SIGNS = [1, -1, -1, 1, -1, 1]


def branching(model, x):
    loss = squared(model, x)
    return loss * 2 if x.sum() > 0 else loss + squared(model, x * 3)


def signed(rows=(4,) * 6):
    return [(sign * torch.rand(count, 4),) for sign, count in zip(SIGNS, rows, strict=True)]


@pytest.mark.parametrize(("rows", "plans"), [((4,) * 6, 2), ((4, 5, 6, 7, 8, 9), 3)])
def test_each_branch_gets_one_plan(rows, plans):
    graph = assert_trains_like_pytorch(mlp(), branching, signed(rows))
    assert len(graph._cache._steps) == plans


class Counting(nn.Module):
    """Reads a value after writes, one of them through a view, and after a change in Python."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        first = self.total[0]
        self.total[:1].add_(x.sum().sign())
        y = x * 2 if first > 0 else x - 1
        self.total.mul_(0.5)
        return y


def test_looking_ahead_repeats_no_write_and_no_effect():
    assert_runs_like_pytorch(model := Counting(), signed())
    assert model.calls == len(SIGNS)


def test_layers_are_dropped_as_in_eager_code():
    def loss_of(model, x):
        for layer in model:
            x = nn.functional.dropout(x, 0.3)
            x = x if torch.rand([]) < 0.5 else layer(x)
        scale = torch.rand([])
        return (x * scale if scale > 0.5 else x).sum() + squared(model, x)

    assert_trains_like_pytorch(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), loss_of, signed())


@pytest.mark.parametrize(
    "function",
    [
        lambda h, x: h[: (x > 0).sum(0).max()] * (x > 0).sum().item(),
        lambda h, x: h * sum((x > 0).sum(1).tolist()),
        lambda h, x: h * (2 if torch.equal(x > 9, x > 0) or torch.allclose(h, h + 1) else 3),
        lambda h, x: h * (2 if h.detach().relu().sum() else 3),
        lambda h, x: h[x[:, :3] > 0],
        lambda h, x: h[:, x[0, :3] > 0],
        lambda h, x: h.masked_select(x[:, :1] > 0),
        lambda h, x: h[torch.where(x[:, :3] > 0)],
        lambda h, x: h.masked_scatter(x[:, :3] > 0, h * 2),
        lambda h, x: h.repeat_interleave((x > 0).sum(1), 0),
        lambda h, x: h.sum() * torch.cat([t.flatten() for t in x.round().unique(True, True, True)]),
    ],
)
def test_numbers_and_shapes_that_depend_on_values(function):
    def loss_of(model, x):
        return function(model(x), x).sin().sum()

    x = torch.randn(4, 4)
    assert_trains_like_pytorch(mlp(), loss_of, [(x,), (-x.abs(),), (x.flip(0),)])


def test_a_mask_under_accumulation():
    def loss_of(model, x):
        return model(x)[x[:, 0] > 0].square().sum()

    model, x = mlp(), torch.arange(-8.0, 12).view(5, 4)
    expected, graph = loss_of(model, x), Train(model, sgd(model.parameters()), loss_of)
    graph.config.set_gradient_accumulation_steps(2)
    assert_close(graph(x).mean(), expected)


def test_a_failed_check_raises_the_programs_error_and_changes_nothing():
    def loss_of(model, x):
        torch._check(x.isfinite().all().item(), lambda: "not finite")
        return squared(model, x)

    model, x = mlp(), torch.ones(2, 4)
    graph = Train(model, sgd(model.parameters()), loss_of)
    graph(x)
    expected = squared(model, x)
    with pytest.raises(RuntimeError, match="not finite"):
        graph(x / 0)
    assert_close(graph(x), expected)


def test_a_changed_value_is_named_where_recompiling_is_off():
    graph = graph_of(lambda x: x if x.any() else x + 1)
    graph(torch.ones(2))
    graph.config.allow_recompile(False)
    with pytest.raises(RuntimeError, match=rf"{__file__}:\d+ reads was True and is now False"):
        graph(torch.zeros(2))


def test_accumulation_reads_the_whole_batch_or_refuses():
    model, x = mlp(), torch.tensor([[3.0] * 4, [-1.0] * 4])
    expected = branching(model, x)
    exact, averaged = (Train(model, sgd(model.parameters()), branching) for _ in range(2))
    exact.config.set_gradient_accumulation_steps(2)
    assert_close(exact(x).mean(), expected)
    averaged.config.set_gradient_accumulation_steps(2, exact=False)
    with pytest.raises(RuntimeError, match="exact=False"):
        averaged(x)


@eager_call
def best_rows(scores, *, count):
    return {"rows": torch.from_numpy(scores.numpy().argsort()[:count])}


def test_an_eager_call_runs_at_every_step():
    def loss_of(model, x):
        y = model(x)
        return y[best_rows(y.detach()[:, 0], count=x.shape[0] // 2)["rows"]].sum()

    graph = assert_trains_like_pytorch(mlp(), loss_of, signed((4, 4, 4, 6, 6, 9)))
    assert len(graph._cache._steps) == 3


def test_an_eager_call_refuses_gradients_and_changing_shapes():
    model, positives = mlp(), eager_call(lambda x: x[x > 0])
    with pytest.raises(RuntimeError, match="no gradient passes"):
        Train(model, sgd(model.parameters()), lambda m, x: positives(m(x)).sum())(torch.ones(2, 4))
    graph = graph_of(lambda x: positives(x) * 2)
    assert graph(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="pad the results"):
        graph(torch.zeros(2))


def test_one_plan_has_the_ctc_loss_of_all_lengths():
    def loss_of(model, x, targets, *lengths):
        scores = model(x.transpose(0, 1)).log_softmax(-1)
        return nn.functional.ctc_loss(scores, targets, *lengths, blank=2, zero_infinity=True)

    batches = [
        (torch.randn(2, 6, 4), torch.randint(2, (2, 3)), torch.tensor([6, 2]), torch.tensor(labels))
        for labels in ([2, 1], [1, 3])
    ]
    assert len(assert_trains_like_pytorch(mlp(), loss_of, batches)._cache._steps) == 1


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("costs", torch.tensor([1.0, -1, 2, 0]))
        self.sign = 1

    @eager_call
    def forward(self, x):
        return torch.from_numpy((x * self.costs * self.sign).numpy().argsort())


def test_an_eager_call_may_be_a_method_that_reads_its_module():
    model, x = Matcher(), torch.ones(4)
    graph = Infer(model)
    assert graph(x).tolist() == [1, 3, 0, 2]
    model.sign = -1
    assert graph(x).tolist() == [2, 0, 3, 1]
    model.costs = -model.costs
    assert graph(x).tolist() == [1, 3, 0, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.tensor([x.sum(), x.max()]),
        lambda x: torch.tensor([[x[:1].long(), 2], (x.argmax(), 0.5)]),
        lambda x: torch.as_tensor([x.sum(), 1.1], dtype=torch.float64),
        lambda x: x.double().new_tensor([x.sum(), x.min()]),
    ],
)
def test_a_tensor_is_made_from_a_list_of_tensors(make):
    graph = graph_of(make)
    for x in (torch.tensor([1.5, 2.25]), torch.tensor([4.0, -3.5])):
        assert_close(graph(x), make(x), rtol=0, atol=0)
