"""A loop may have more turns than Python allows nested calls."""

import inspect
import sys

import fused_tier
import torch
from torch import nn
from training import assert_trains_like_pytorch


def recur(model, x):
    """The weight's gradient is one long sum, and the input one long chain of views."""
    state = x[:, 0]
    while (x := x[:, 1:]).shape[1]:
        state = model(state)
    return (state + x.sum(1)).square().mean()


def train_with_little_stack():
    def train(turns):
        torch.manual_seed(0)
        model, batches = nn.Linear(2, 2, bias=False), [(torch.randn(3, turns, 2),)]
        nn.init.orthogonal_(model.weight)
        assert_trains_like_pytorch(model, recur, batches, parallel=True, rtol=1e-4, atol=1e-4)

    limit = sys.getrecursionlimit()
    with fused_tier.everywhere("interpreted"):
        train(2)  # This imports what is needed.
        sys.setrecursionlimit(len(inspect.stack(0)) + 120)
        try:
            train(130)
        finally:
            sys.setrecursionlimit(limit)


def test_no_pass_recurses_along_a_loop(two_ranks):
    two_ranks(train_with_little_stack)
