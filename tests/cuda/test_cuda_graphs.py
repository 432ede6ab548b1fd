"""Steps that are replayed as CUDA graphs, and captures that fail."""

import copy

import pytest
import torch
from devices import on_stand_in
from stand_in import graphs
from torch import nn
from torch.testing import assert_close
from training import Train, assert_same_state, assert_trains_like_pytorch, sgd, train_plain

import braidflow as flow
from braidflow._compiler.runtime.fusion import cuda_graphs, inductor

pytestmark = on_stand_in


def squared(model, x):
    return model(x).square().mean()


def fuse(graph):
    graph.config.enable_kernel_fusion(True)


def test_a_replay_follows_the_loss_scale_and_skips_an_overflow():
    model, batches = nn.Linear(3, 2), torch.randn(6, 1, 5, 3)
    reference, replays = copy.deepcopy(model), graphs.state.replays
    fuse(graph := Train(model, sgd(model.parameters()), squared))
    graph.set_grad_scaler(flow.amp.GradScaler(2.0**100, growth_factor=16, backoff_factor=1 / 16))
    # The large batch overflows at the first scale, but not at the one that follows.
    large = batches[0, 0] * 2.0**15
    losses = [graph(x) for x in (*batches[:3, 0], large, *batches[3:, 0], large)]
    kept = [*batches, [large]]
    expected = train_plain(reference, sgd(reference.parameters()), squared, kept)
    assert_close(losses[:3] + losses[4:], expected, check_device=True)
    assert_same_state(model, reference, rtol=1e-4, atol=1e-5)
    assert graphs.state.replays - replays == 7


def test_a_failed_capture_leaves_nothing_behind(monkeypatch):
    recorded, stream = cuda_graphs._recorded, torch.cuda.current_stream()
    monkeypatch.setattr(
        cuda_graphs, "_recorded", lambda job, call: recorded(job, lambda: call()[0].item())
    )
    monkeypatch.setattr(inductor, "_warned", set())
    with pytest.warns(RuntimeWarning, match="runs without a CUDA graph"):
        assert_trains_like_pytorch(
            nn.Linear(3, 2), squared, torch.randn(4, 1, 5, 3), configure=fuse
        )
    assert torch.cuda.current_stream() is stream
    assert not graphs.state.open_pools and not graphs.state.generator_captures
