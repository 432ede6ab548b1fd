"""Layers that write to a view, or that hand a transposed tensor on."""

import copy

import pytest
import torch
from devices import on_every_device
from layouts import Settings, train_both
from torch import nn
from torch.testing import assert_close
from training import B, S, assert_trains_like_pytorch, everyone, spread, whole

import braidflow as flow

pytestmark = on_every_device


def squares(model, x):
    return model(x).square().mean()


class LastIsZero(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        y[..., -1] = 0
        return y


def write_in_a_stage(stage):
    torch.manual_seed(0)
    model = nn.Sequential(*((LastIsZero if i == stage else nn.Linear)(5, 5) for i in range(4)))
    settings = Settings(pipeline=2, accumulate=2, schedule="interleaved", stages=4)
    train_both(settings, model, [(torch.randn(4, 3, 5),)] * 2, None, squares, layers=list)


@pytest.mark.parametrize("stage", [1, 2])
def test_a_write_to_a_view_under_the_interleaved_schedule(two_ranks, stage):
    two_ranks(write_in_a_stage, stage)


class NormOverChannels(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(5), nn.Linear(5, 4)

    def forward(self, x):
        return self.linear(self.norm(x.transpose(1, 2)).transpose(1, 2))


def transposed_batch_norm(training):
    torch.manual_seed(0)
    fresh, x = NormOverChannels().train(training), torch.randn(5, 3, 5)
    for sbp in (B, S(0), S(2)):
        model, reference = copy.deepcopy(fresh), copy.deepcopy(fresh)
        flow.to_global(model, everyone(), B)
        loss, expected = squares(model, spread(x, sbp)), squares(reference, x)
        loss.backward()
        expected.backward()
        assert_close(whole(loss), expected.detach())
        assert_close(
            [whole(p.grad) for p in model.parameters()], [p.grad for p in reference.parameters()]
        )
    for parallel in (False, True):
        assert_trains_like_pytorch(copy.deepcopy(fresh), squares, [(x,)] * 2, parallel=parallel)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_of_a_transposed_input(two_ranks, training):
    two_ranks(transposed_batch_norm, training)
