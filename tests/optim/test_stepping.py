"""A stepper does what the optimizer's own step does, on the same state."""

import copy
import warnings

import pytest
import torch
from devices import on_every_device
from torch.testing import assert_close

from braidflow import optim
from braidflow._eager.optim.standard import stepper_for

pytestmark = on_every_device

DESCRIBED = [
    lambda p: optim.SGD(p, lr=0.1, momentum=0.9),
    lambda p: optim.AdamW(p, lr=0.1, weight_decay=0.1),
    lambda p: optim.Adagrad(p, lr=0.1, lr_decay=0.5),
    lambda p: torch.optim.Adam(p, lr=0.1, weight_decay=0.1, amsgrad=True, maximize=True),
    lambda p: torch.optim.AdamW(p, lr=0.1),
    lambda p: torch.optim.AdamW(p, lr=0.1, fused=True),
]


def parameters():
    return [torch.linspace(-1, 2, n).requires_grad_() for n in (3, 20)]


def eager_step(optimizer):
    for param in optimizer.param_groups[0]["params"]:
        param.grad = param.detach().sin()
    optimizer.step()


@torch.no_grad()
def described_step(optimizer, stepper):
    group = optimizer.param_groups[0]
    params = group["params"]
    grads = [param.sin() for param in params]
    stepper.notice_changes()
    stepper.algorithm.kernel(params, grads, stepper.slots(group, params), group, stepper.next_step)
    stepper.advance()


@pytest.mark.parametrize("make", DESCRIBED)
def test_eager_and_described_steps_mix(make):
    mixed, eager = make(parameters()), make(parameters())
    stepper = stepper_for(mixed)
    for _ in range(2):
        described_step(mixed, stepper)
        eager_step(mixed)
    for _ in range(4):
        eager_step(eager)
    assert_close(mixed.param_groups[0]["params"], eager.param_groups[0]["params"])
    assert_close(mixed.state_dict()["state"], eager.state_dict()["state"])


@pytest.mark.parametrize("make", DESCRIBED)
def test_a_stepper_follows_loaded_state(make):
    params = parameters()
    optimizer = make(params)
    stepper = stepper_for(optimizer)
    described_step(optimizer, stepper)
    weights, saved = copy.deepcopy((params, optimizer.state_dict()))
    described_step(optimizer, stepper)
    expected = copy.deepcopy(params)
    optimizer.load_state_dict(saved)
    for param, weight in zip(params, weights, strict=True):
        param.data.copy_(weight)
    described_step(optimizer, stepper)
    assert_close(params, expected, atol=0, rtol=0)


def test_torchs_schedulers_count_a_described_step():
    optimizer = optim.SGD(parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    described_step(optimizer, stepper_for(optimizer))
    with warnings.catch_warnings(action="error"):
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("base", [optim.AdamW, torch.optim.AdamW])
def test_user_code_in_step_is_never_skipped(base):
    class Renamed(base):
        pass

    class Overriding(base):
        def step(self):
            return super().step()

    assert stepper_for(Renamed(parameters())) is not None
    assert stepper_for(Overriding(parameters())) is None
    hooked, patched = base(parameters()), base(parameters())
    hooked.register_step_post_hook(lambda *_: None)
    patched.step = lambda: None
    assert stepper_for(hooked) is None and stepper_for(patched) is None


@pytest.mark.parametrize(
    "make",
    [
        optim.LAMB,
        torch.optim.NAdam,
        lambda p: torch.optim.Adam(p, lr=torch.tensor(0.1)),
        lambda p: torch.optim.Adam(p, capturable=True),
        lambda p: torch.optim.Adam(p, differentiable=True),
        lambda p: torch.optim.Adam([torch.ones(1, dtype=torch.complex64)]),
    ],
)
def test_other_optimizers_step_themselves(make):
    assert stepper_for(make(parameters())) is None
