"""Groups, gradients, clipping, saved state and refusals."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from devices import on_every_device, stand_in_lacks
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from braidflow import amp, optim
from braidflow._tensor.clipping import clip_coefficient

pytestmark = on_every_device


def ones(*shape):
    return torch.ones(shape, requires_grad=True)


def descend(optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        sum((p**3).sum() for g in optimizer.param_groups for p in g["params"]).backward()
        optimizer.step()


def test_groups_are_dicts_with_live_options():
    a, b = ones(1), ones(1)
    optimizer = optim.SGD([{"params": [a, a]}, {"params": b, "lr": 0.5}], lr=0.25)
    first, second = optimizer.param_groups
    assert [id(p) for p in first.parameters] == [id(a)]
    assert (first["lr"], second.options["lr"]) == (0.25, 0.5)
    assert "params" not in first.options
    first.options["lr"] = 1.0
    descend(optimizer)
    assert (a.item(), b.item()) == (-2.0, -0.5)


def test_blocks_and_named_parameters_stand_for_their_tensors():
    a, b = ones(1), ones(1)
    params = optim.SGD([SimpleNamespace(origin=a), ("b", b)]).param_groups[0]["params"]
    assert params[0] is a and params[1] is b


def test_zero_grad_fills_by_default():
    param = ones(2)
    optimizer = optim.SGD([param])
    descend(optimizer)
    optimizer.zero_grad()
    assert param.grad.tolist() == [0, 0]
    optimizer.zero_grad(set_to_none=True)
    assert param.grad is None


def test_a_parameter_without_a_gradient_is_left_alone():
    param = ones(2)
    optimizer = optim.AdamW([param], weight_decay=0.5)
    optimizer.step()
    assert param.tolist() == [1, 1] and not optimizer.state


def test_step_runs_the_closure_first():
    param = ones()

    def closure():
        loss = 3 * param
        loss.backward()
        return loss

    assert optim.SGD([param], lr=1.0).step(closure).item() == 3
    assert param.item() == -2


@stand_in_lacks("sparse tensors")
def test_sparse_gradients():
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    group = {"params": table.parameters(), "clip_grad_max_norm": 1, "clip_grad_norm_type": 2}
    optimizer = optim.SGD([group], lr=1.0)
    table(torch.tensor([1, 1])).sum().backward()
    optimizer.clip_grad()
    optimizer.step()
    assert table.weight.flatten().tolist() == pytest.approx([0, -1, 0])


def test_autograd_notices_an_update():
    param = ones(2)
    optimizer = optim.Adam([param])
    loss = (param * param).sum()
    descend(optimizer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_slots_follow_a_change_of_dtype():
    layer = torch.nn.Linear(2, 2)
    optimizer = optim.Adam(layer.parameters())
    descend(optimizer)
    layer.double()
    descend(optimizer)
    assert optimizer.state[layer.weight]["exp_avg"].dtype == torch.float64


def test_clip_grad_is_per_group():
    a, b, c = ones(1), ones(1), ones(1)
    a.grad, b.grad, c.grad = torch.tensor([3.0]), torch.tensor([4.0]), torch.tensor([9.0])
    clipped = {"params": [a, b], "clip_grad_max_norm": 1.0, "clip_grad_norm_type": 2.0}
    optimizer = optim.SGD([clipped, {"params": [c], "clip_grad_max_norm": (1.0,)}])
    optimizer.clip_grad()
    assert [p.grad.item() for p in (a, b, c)] == pytest.approx([0.6, 0.8, 1.0])
    a.grad.fill_(math.inf)
    with pytest.raises(RuntimeError, match="not finite"):
        optimizer.clip_grad(error_if_nonfinite=True)
    with pytest.warns(UserWarning, match="did nothing"):
        optim.SGD([c]).clip_grad()


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(st.integers(-50, 50), max_size=4), min_size=1, max_size=4).filter(any),
    st.floats(0.1, 100),
    st.sampled_from([1.0, 2.0, 3.5, math.inf]),
)
def test_clipping_sees_the_gradients_as_one_vector(values, max_norm, norm_type):
    grads = [torch.tensor(row, dtype=torch.float32) for row in values]
    whole = torch.cat(grads)
    norm, coefficient = clip_coefficient(grads, max_norm, norm_type)
    assert_close(norm, whole.norm(norm_type))
    clipped = (whole * coefficient).norm(norm_type).item()
    assert clipped == pytest.approx(min(norm.item(), max_norm), rel=1e-4)


def test_state_dict_has_oneflows_format():
    optimizer = optim.SGD([ones(1), ones(1)], lr=0.0, momentum=0.5)
    descend(optimizer, 2)
    saved = optimizer.state_dict()
    assert list(saved["state"]) == ["step", 0, 1] and saved["state"]["step"] == 2
    assert saved["state"][1]["momentum_buf"].tolist() == [4.5]
    options = dict(optimizer.param_groups[0].options)
    assert saved["param_groups"] == [
        {"_options": options, "_enable_clip_grad": False, "params": [0, 1]}
    ]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "LAMB"])
def test_resuming_equals_not_stopping(name):
    param = torch.tensor([1.0, -2.0], requires_grad=True)
    optimizer = getattr(optim, name)([param], lr=0.1)
    descend(optimizer, 3)
    twin = param.detach().clone().requires_grad_()
    resumed, copied = getattr(optim, name)([twin]), copy.deepcopy(optimizer)
    resumed.load_state_dict(optimizer.state_dict())
    for each in (optimizer, resumed, copied):
        descend(each, 3)
    assert torch.equal(twin, param)
    assert torch.equal(copied.param_groups[0].parameters[0], param)


def test_state_of_another_model_is_refused():
    optimizer = optim.Adam([ones(2)])
    descend(optimizer)
    with pytest.raises(ValueError, match=r"hold \[1\] parameters"):
        optim.Adam([ones(2), ones(2)]).load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="not the state_dict"):
        optimizer.load_state_dict(torch.optim.Adam([ones(2)]).state_dict())
    other = optim.Adam([ones(3)])
    with pytest.raises(RuntimeError, match="another model"):
        other.load_state_dict(optimizer.state_dict())


def test_a_subclass_written_for_oneflow():
    class Halving(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 1.0})

        def step(self):
            self._state["step"] += 1
            for group in self.param_groups:
                for param in group.parameters:
                    self._state[param]["last"] = param.grad.clone()
                    param.data -= group["lr"] * param.grad / 2 ** self._state["step"]

    param = ones()
    optimizer = Halving([param])
    descend(optimizer)
    resumed = Halving([param])
    resumed.load_state_dict(optimizer.state_dict())
    assert param.item() == -0.5
    assert (resumed._state["step"], resumed._state[param]["last"].item()) == (1, 3.0)


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda p: optim.SGD([p], lr=-1), AssertionError, "lr must"),
        (lambda p: optim.SGD([{"params": [p], "weight_decay": -1}]), AssertionError, "decay"),
        (lambda p: optim.Adam([p], eps=-1), AssertionError, "eps must"),
        (lambda p: optim.Adam([p], betas=(0.9, 1.0)), AssertionError, "betas"),
        (lambda p: optim.Adadelta([p], rho=2), AssertionError, "rho"),
        (lambda p: optim.RMSprop([p], momentum=0.9), AssertionError, "no momentum"),
        (lambda p: optim.LAMB([p], amsgrad=True), RuntimeError, "amsgrad"),
        (lambda p: optim.SGD([]), ValueError, "empty"),
        (lambda p: optim.SGD(p), TypeError, "iterable"),
        (lambda p: optim.SGD([1.0]), TypeError, "not float"),
        (lambda p: optim.SGD([p * 2]), AssertionError, "leaf"),
        (lambda p: optim.SGD([{"lr": 1.0}]), ValueError, "'params'"),
        (lambda p: optim.SGD([{"params": [p]}, {"params": [p]}]), ValueError, "more than one"),
        (lambda p: amp.StaticGradScaler(0), ValueError, "positive"),
        (lambda p: amp.GradScaler(growth_factor=4.0), ValueError, "backoff_factor"),
        (lambda p: amp.GradScaler(growth_interval=0), ValueError, "growth_interval"),
    ],
)
def test_refusals(make, error, text):
    with pytest.raises(error, match=text):
        make(ones(1))
