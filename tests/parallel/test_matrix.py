"""Every pair of settings, and all at once, give the numbers of one PyTorch process."""

import itertools

import fused_tier
import pytest
import torch
from devices import on_every_device
from layouts import Settings, check

pytestmark = on_every_device

SETTINGS = {
    "data": {"data": 2},
    "tensor": {"tensor": 2},
    "sequence": {"tensor": 2, "sequence": True},
    "pipeline": {"pipeline": 2},
    "zero1": {"data": 2, "zero": 1},
    "zero2": {"data": 2, "zero": 2},
    "zero3": {"data": 2, "zero": 3},
    "accumulate": {"accumulate": 4},
    "recompute": {"recompute": True},
    "clip": {"clip": 0.1},
    "scale": {"scale": True},
    "amp": {"amp": torch.bfloat16},
}
PAIRS = [
    (first, second)
    for first, second in itertools.combinations(SETTINGS, 2)
    if SETTINGS[first].keys().isdisjoint(SETTINGS[second])
]
EVERYTHING = {"data": 2, "tensor": 2, "pipeline": 2, "sequence": True, "accumulate": 4}
EVERYTHING |= {"recompute": True, "clip": 0.1, "scale": True}


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_pair(request, first, second):
    settings = Settings(**SETTINGS[first], **SETTINGS[second])
    if settings.ranks == 1:
        check(settings)
    else:
        request.getfixturevalue({2: "two_ranks", 4: "four_ranks"}[settings.ranks])(check, settings)


@pytest.mark.parametrize(
    "more",
    [
        {"zero": 3},
        {"zero": 1, "schedule": "zero_bubble"},
        {"zero": 2, "schedule": "interleaved", "layers": 4, "stages": 4, "amp": torch.float16},
    ],
    ids=str,
)
def test_everything_on_eight_ranks(eight_ranks, more):
    eight_ranks(check, Settings(**EVERYTHING, **more))


def check_stretches(settings):
    with fused_tier.everywhere("interpreted"):
        check(settings)


def test_everything_when_cut_into_stretches(eight_ranks):
    eight_ranks(check_stretches, Settings(**EVERYTHING, zero=3))
