"""Parameters, buffers and free tensors are shared with eager code."""

import copy

import pytest
import torch
from devices import on_every_device
from graph_helpers import Infer, assert_runs_like_pytorch, graph_of, mlp, rows, squared
from torch import nn
from torch.testing import assert_close
from training import Train, assert_same_state, assert_trains_like_pytorch, sgd, train_plain

pytestmark = on_every_device


class Stateful(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.weight, self.change = nn.Parameter(torch.randn(4)), change
        self.register_buffer("a", torch.ones(4))
        self.register_buffer("b", torch.arange(4.0))
        self.register_buffer("late", None)

    def forward(self, x):
        before = self.a * 1
        with torch.no_grad():
            self.change(self, x)
        return x * self.weight + before + self.a - self.b


def in_place(self, x):
    self.a.mul_(0.5).add_(x.mean(0))


def through_a_view(self, x):
    self.a[1:3] += x[0, :2]


def augmented(self, x):
    self.a += 1


def rebound(self, x):
    self.a = self.a * 0.5 + x.mean(0)


def swapped(self, x):
    self.a, self.b = self.b, self.a


def rebound_then_changed(self, x):
    self.a = self.a + 1
    self.a.mul_(2)


def grown(self, x):
    self.late = x.clone() if self.late is None else torch.cat([self.late, x])


def through_data(self, x):
    self.a.data = self.a.data + x[0]


def through_data_after_a_read(self, x):
    old = self.a.data
    self.a.data = x[0] * 2
    self.b.copy_(old)


def clamped_parameter(self, x):
    self.weight.clamp_(-0.3, 0.3)


def through_the_table(self, x):
    self._buffers["a"] = self._buffers["a"] + x[0]


CHANGES = [
    *(in_place, through_a_view, augmented, rebound, swapped, rebound_then_changed, grown),
    *(through_data, through_data_after_a_read, clamped_parameter, through_the_table),
]


@pytest.mark.parametrize("change", CHANGES)
def test_changes_to_variables_are_written_back(change):
    assert_runs_like_pytorch(Stateful(change), rows())
    assert_trains_like_pytorch(Stateful(change), squared, rows())


def test_a_tensor_attribute_that_carries_state_between_calls_is_refused():
    def carry(self, x):
        self.hidden = self.hidden + x[0]

    model = Stateful(carry)
    model.hidden = torch.zeros(4)
    with pytest.raises(RuntimeError, match=r"model\.hidden.*register_buffer"):
        Infer(model)(torch.ones(2, 4))
    assert model.hidden.tolist() == [0] * 4


def test_a_shared_module_sees_its_own_rebinding():
    shared = Stateful(rebound)
    assert_runs_like_pytorch(nn.Sequential(shared, shared), rows())


def test_a_tensor_attribute_may_be_cast():
    def cast(self, x):
        self.table = self.table.to(x.dtype)
        x.add_(self.table)

    model = Stateful(cast)
    model.table = torch.arange(4)
    x = torch.zeros(1, 4)
    Infer(model)(x)
    assert x.tolist() == [[0, 1, 2, 3]]


def test_weights_can_be_swapped_through_data_and_back():
    model, other, x = nn.Linear(4, 2, bias=False), torch.randn(2, 4), torch.randn(3, 4)
    before = model.weight.detach().clone()

    def with_other_weights(x):
        own, model.weight.data = model.weight.data, other
        y = model(x)
        model.weight.data = own
        return y

    model.requires_grad_(False)
    assert_close(graph_of(with_other_weights)(x), x @ other.t())
    assert_close(model.weight, before)


@pytest.mark.parametrize(
    ("data", "what"), [(torch.ones(1), "shape"), (torch.ones(4).int(), "dtype")]
)
def test_data_of_another_kind_is_refused(data, what):
    data = data.to(torch.get_default_device())
    with pytest.raises(RuntimeError, match=what):
        Infer(Stateful(lambda self, x: setattr(self.a, "data", data)))(torch.ones(1, 4))


def test_free_tensors_are_captured_by_reference():
    free, count = torch.ones(3), torch.zeros(())
    graph = graph_of(lambda x: x * free + count.add_(1))
    assert graph(torch.ones(3)).tolist() == [2] * 3
    free.mul_(5)
    assert graph(torch.ones(3)).tolist() == [7] * 3
    free.data = torch.ones(1, dtype=torch.float64)
    assert_close(graph(torch.ones(3)), torch.full((3,), 4.0, dtype=torch.float64))


def test_a_module_outside_the_graph_warns_and_is_not_trained():
    model, outside = mlp(), nn.Linear(3, 3)
    before = copy.deepcopy(outside)
    graph = Train(model, sgd(model.parameters()), lambda m, x: outside(m(x)).sum())
    with pytest.warns(UserWarning, match="will not be trained"):
        graph(torch.randn(2, 4))
    assert_same_state(outside, before)
    assert outside.weight.grad is None


def test_tied_weights_get_every_gradient_once():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), nn.Linear(4, 7, bias=False))
    model[2].weight = model[0].weight
    model.insert(2, model[1])
    assert_trains_like_pytorch(model, squared, [(torch.randint(7, (5,)),) for _ in range(3)])
    assert model[3].weight is model[0].weight


def new_data(change):
    return lambda layer: setattr(layer.weight, "data", change(layer.weight.data))


CHANGES = {
    "strides": new_data(lambda old: old.T.contiguous().T),
    "shape": new_data(lambda old: old[:1]),
    "dtype": lambda layer: layer.double(),
    "frozen": lambda layer: layer.weight.requires_grad_(False),
    "hook": lambda layer: layer.weight.register_hook(lambda grad: grad * 2),
    "buffer": lambda layer: setattr(layer, "shift", layer.shift.new_ones(1, 1)),
    "tie": lambda layer: setattr(layer, "shift", layer.scale),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_variable_that_changes_after_warm_calls_gets_another_plan(change):
    def loss(layer, x):
        return ((x.to(layer.weight.dtype) @ layer.weight.T + layer.shift) * layer.scale).mean()

    model = nn.Linear(4, 2)
    model.scale, model.shift = nn.Buffer(torch.full((2,), 2.0)), nn.Buffer(torch.zeros(2))
    reference, x = copy.deepcopy(model), torch.randn(3, 4)
    graph = graph_of(lambda x: loss(model, x))
    for _ in range(3):
        graph(x)
    first = graph._latest
    CHANGES[change](model), CHANGES[change](reference)
    assert_close(graph(x), loss(reference, x))
    assert graph._latest is not first


def test_frozen_and_unused_parameters_are_left_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))
    model.unused = nn.Parameter(torch.ones(2))
    made = []

    def optimizer(parameters):
        made.append(torch.optim.AdamW(parameters, lr=0.1, weight_decay=0.5))
        return made[-1]

    assert_trains_like_pytorch(model, squared, rows(), optimizer)
    assert set(made[-1].state) == {*model[0].parameters(), *model[2].parameters()}
    assert all(parameter.grad is None for parameter in model.parameters())


def test_train_and_eval_graphs_share_a_module_with_eager_code():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 2))
    reference = copy.deepcopy(model)
    ours, theirs = sgd(model.parameters()), sgd(reference.parameters())
    train, evaluate = Train(model, ours, squared), Infer(model)
    for (x,) in rows(5, 6, 5):
        model.train(), reference.train()
        assert_close([train(x)], train_plain(reference, theirs, squared, [(x,)]))
        eager = train_plain(model, ours, squared, [(x,)])
        assert_close(eager, train_plain(reference, theirs, squared, [(x,)]))
        model.eval(), reference.eval()
        assert_close(evaluate(x), reference(x))
    model.train()  # A graph keeps the modes of its first call, for new shapes too.
    assert_close(evaluate(x[:2]), reference(x[:2]))
    assert_same_state(model, reference)


def test_eager_gradients_are_neither_used_nor_changed():
    model = mlp()
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 7)
    assert_trains_like_pytorch(model, squared, rows())
    assert all(parameter.grad.eq(7).all() for parameter in model.parameters())


class Snapshot(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("last", torch.zeros(2, 4))

    def forward(self, x):
        self.last = self.weight.detach().clone()
        return super().forward(x)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adamax])
def test_a_rebound_buffer_has_the_weight_from_before_the_update(kind):
    assert_trains_like_pytorch(Snapshot(), squared, rows(), lambda params: kind(params, lr=0.1))


def test_a_step_hook_sees_the_buffers_of_its_step():
    model, seen = Snapshot(), []
    optimizer = sgd(model.parameters())
    optimizer.register_step_post_hook(lambda *_: seen.append(model.last.clone()))
    graph, weights = Train(model, optimizer, squared), []
    for (x,) in rows():
        weights.append(model.weight.detach().clone())
        graph(x)
    assert_close(seen, weights)


def test_backward_is_recorded_in_the_calling_thread():
    def loss(model, x):
        assert not torch.autograd.is_multithreading_enabled()
        return squared(model, x)

    model = mlp()
    assert Train(model, sgd(model.parameters()), loss)(*rows()[0]).isfinite()
