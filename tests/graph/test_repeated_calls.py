"""A call like the one before skips the search for its step. No change may slip through."""

import collections
import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from training import B, S, Train, assert_same_state, everyone, spread, train_plain, whole

import braidflow as flow
from braidflow._base.errors import GraphArgumentError, JobError, RecompileError
from braidflow._compiler.graph.cache import StepCache
from braidflow._tensor.creation import global_mode

pytestmark = pytest.mark.filterwarnings("ignore:.*runs `build` again")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.factor, self.shifts = nn.Linear(3, 4), nn.Linear(4, 2), 1, [0]
        self.register_buffer("offset", torch.zeros(4))

    def forward(self, x):
        hidden = (self.first(x) + self.offset).tanh() * self.factor + sum(self.shifts)
        return self.last(hidden * (1 if self.training else 3))


def loss_of(model, x):
    return F.mse_loss(model(x), x[:, :2])


def optimizer_of(model):
    groups = [{"params": [*model.first.parameters()]}, {"params": [*model.last.parameters()]}]
    groups[1]["lr"] = 0.2
    return torch.optim.AdamW(groups, lr=0.05, betas=(0.9, 0.5), eps=1e-3, amsgrad=True)


def settle(graph, x):
    """Take three steps, the last of them with no search, and return their losses."""
    losses = [graph(x), graph(x)]
    with mock.patch.object(StepCache, "prepare", side_effect=AssertionError("it has searched")):
        return [*losses, graph(x)]


def move_parameter(model, optimizer):
    first, second = optimizer.param_groups
    second["params"].insert(0, first["params"].pop())


def halve_weight(model):
    model.last.weight.data.mul_(0.5)


CHANGES = {
    "attribute": lambda m, o: setattr(m, "factor", 2),
    "list": lambda m, o: m.shifts.append(0.5),
    "mode": lambda m, o: m.eval(),
    "buffer": lambda m, o: setattr(m, "offset", torch.ones(4)),
    "frozen": lambda m, o: m.first.bias.requires_grad_(False),
    "module hook": lambda m, o: m.first.register_forward_hook(lambda _, x, y: -y),
    "gradient hook": lambda m, o: m.last.bias.register_hook(torch.neg),
    "step hook": lambda m, o: o.register_step_post_hook(lambda *_: halve_weight(m)),
    "rate": lambda m, o: o.param_groups[0].update(lr=0.5),
    "group": move_parameter,
    "options": lambda m, o: o.param_groups[0].update(amsgrad=False),
    "slot": lambda m, o: o.state[m.last.bias].update(exp_avg=torch.ones(2)),
    "no state": lambda m, o: o.state.clear(),
    "other state": lambda m, o: setattr(o, "state", collections.defaultdict(dict)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_many_like_calls_trains_like_pytorch(change):
    model, x = Network(), torch.randn(5, 3)
    reference = copy.deepcopy(model)
    plain, optimizer = optimizer_of(reference), optimizer_of(model)
    graph = Train(model, optimizer, loss_of)
    assert_close(settle(graph, x), train_plain(reference, plain, loss_of, [[x]] * 3))
    change(model, optimizer), change(reference, plain)
    assert_close([graph(x), graph(x)], train_plain(reference, plain, loss_of, [[x]] * 2))
    assert_same_state(model, reference)


@contextlib.contextmanager
def positional_draws():
    flow.parallel.set_layout_independent_random()
    try:
        yield
    finally:
        flow.parallel.set_layout_independent_random(False)


@contextlib.contextmanager
def other_strides(param):
    param.data = param.data.T.contiguous().T
    yield
    param.data = param.data.contiguous()


def test_other_arguments_and_modes_need_another_plan():
    model, x = Network(), torch.randn(5, 3)
    graph = Train(model, optimizer := optimizer_of(model), loss_of)
    graph.config.allow_recompile(False)
    graph(x)
    modes = [
        torch.autocast("cpu"),
        positional_draws(),
        other_strides(model.last.weight),
        global_mode(True, everyone(), B),
        mock.patch.dict(optimizer.param_groups[0], clip_grad_max_norm=1.0),
        mock.patch.dict(model._modules, last=nn.Linear(4, 2)),
    ]
    others = [x[:4]], [x.double()], [x.clone().requires_grad_()], [x, x], [], [1.5], [[x]]
    for mode, args in [
        *((contextlib.nullcontext(), a) for a in others),
        *((m, [x]) for m in modes),
    ]:
        while graph._shortcut is None:
            graph(x)
        with mode, pytest.raises(RecompileError):
            graph(*args)
    while graph._shortcut is None:
        graph(x)
    with pytest.raises(JobError, match="is being built"):
        flow.nn.Graph.trace(lambda: graph(x))()


def test_an_attribute_is_watched_where_no_guard_needs_a_copy():
    model, x = nn.LeakyReLU(0.5), -torch.ones(2)
    graph = flow.nn.Graph.trace(lambda x: model(x))
    assert_close(settle(graph, x)[-1], x * 0.5)
    model.negative_slope = 0.25
    assert_close(graph(x), x * 0.25)


def test_a_parameter_is_refused_in_the_place_of_a_like_input():
    model, x = Network(), torch.randn(4, 3, requires_grad=True)
    graph = Train(model, optimizer_of(model), loss_of)
    for _ in range(3):
        graph(nn.Parameter(x))
    with pytest.raises(GraphArgumentError, match="is passed as an input"):
        graph(model.first.weight)


def train_while_the_layout_changes():
    torch.manual_seed(0)
    model, x = Network(), torch.randn(5, 3)
    reference = copy.deepcopy(model)
    plain = optimizer_of(reference)
    flow.to_global(model, everyone(), B)
    graph = Train(model, optimizer_of(model), loss_of)
    losses = [*settle(graph, spread(x, S(0))), graph(spread(x, B)), *settle(graph, spread(x, S(0)))]
    expected = train_plain(reference, plain, loss_of, [[x]] * 7)
    for each in model, reference:
        each.last.bias.register_hook(torch.neg)
    losses.append(graph(spread(x, S(0))))
    expected += train_plain(reference, plain, loss_of, [[x]])
    assert_close(list(map(whole, losses)), expected)
    assert_same_state(model, reference)


def test_global_tensors_on_uneven_shards(two_ranks):
    two_ranks(train_while_the_layout_changes)
