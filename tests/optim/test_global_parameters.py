"""Every optimizer moves global parameters as it moves local ones."""

import math

import numpy as np
import pytest
import torch
from devices import device_type, on_every_device

from braidflow import optim
from braidflow._tensor.conversion import to_global
from braidflow._tensor.layout.layout import Placement
from braidflow.errors import LayoutError
from braidflow.nn.utils import clip_grad_norm_
from braidflow.sbp import broadcast, split

pytestmark = on_every_device
BOTH, SECOND = Placement(device_type(), [0, 1]), Placement(device_type(), [1])
# An uneven split, an empty shard, a copy on each rank, and a rank outside the placement.
LAYOUTS = [
    ((5, 3), BOTH, split(0)),
    ((4, 1), BOTH, split(1)),
    ((3,), BOTH, broadcast),
    ((2,), SECOND, broadcast),
]
OPTIMIZERS = [
    (optim.SGD, {"momentum": 0.9}, 2.0),
    (optim.AdamW, {"weight_decay": 0.1}, math.inf),
    (optim.RMSprop, {"centered": True}, 1.0),
    (optim.Adagrad, {"initial_accumulator_value": 0.1}, 2.0),
    (optim.Adadelta, {}, 2.0),
    (optim.LAMB, {"weight_decay": 0.1}, 2.0),
]


def draw(seed, is_global):
    generator = torch.Generator(device_type()).manual_seed(seed)
    for shape, placement, sbp in LAYOUTS:
        whole = torch.randn(shape, generator=generator)
        yield to_global(to_global(whole, BOTH, broadcast), placement, sbp) if is_global else whole


def make(kind, options, norm_type, is_global):
    params = [value.clone().requires_grad_() for value in draw(0, is_global)]
    group = {"params": params, "clip_grad_max_norm": 1.0, "clip_grad_norm_type": norm_type}
    return params, kind([group], lr=0.1, **options)


def step(params, optimizer, seed, is_global):
    for param, grad in zip(params, draw(seed, is_global), strict=True):
        param.grad = grad
    optimizer.clip_grad()
    optimizer.step()
    optimizer.zero_grad()


def train(settings):
    local, spread = make(*settings, False), make(*settings, True)
    for seed in (1, 2, 3):
        step(*local, seed, False)
        step(*spread, seed, True)
        if seed == 2:  # state saved by one process is laid out on loading
            spread[1].load_state_dict(local[1].state_dict())
    for ours, expected in zip(spread[0], local[0], strict=True):
        np.testing.assert_allclose(ours.detach().numpy(), expected.tolist(), atol=1e-5)
        assert not ours.grad.numpy().any()
        assert all(slot.sbp == ours.sbp for slot in spread[1].state[ours].values())


@pytest.mark.parametrize("settings", OPTIMIZERS)
def test_global_parameters_move_like_local_ones(two_ranks, settings):
    two_ranks(train, settings)


def _clip_local_and_global(norm_type, order):
    ranks = Placement("cpu", [0, 1])
    params = [to_global(torch.ones(2, device="cpu"), ranks, broadcast), torch.ones(2, device="cpu")]
    for param in params:
        (param.requires_grad_() * 3).sum().backward()
    with pytest.raises(LayoutError, match="only by a p-norm"):
        clip_grad_norm_(params[::order], 1.0, norm_type)


@pytest.mark.cpu_only
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("norm_type", [math.inf, 0.0])
def test_a_norm_that_is_no_sum_is_refused_for_local_beside_global(two_ranks, norm_type, order):
    two_ranks(_clip_local_and_global, norm_type, order)
