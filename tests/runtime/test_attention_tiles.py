"""Masked attention skips the scores that its mask rules out, and leaves PyTorch's numbers."""

import copy
import functools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from training import B, S, Train, assert_same_state, everyone, sgd, spread, train_plain

import braidflow as flow
from braidflow._compiler.runtime import attention_tiles as tiling

KINDS = ["causal", "window", "padded", "left", "keys", "queries", "packed", "heads"]


def at_any_length():
    return mock.patch.multiple(tiling, BLOCK=2, FEWEST_QUERIES=5, CALL_COST=0)


def visible(kind, lengths, queries, keys):
    i, j, n = torch.arange(queries)[:, None], torch.arange(keys), lengths.view(-1, 1, 1, 1)
    return {
        "causal": j <= i,
        "window": ((j <= i) & (j > i - 3))[None, None],
        "padded": (j <= i) & (j < n),
        "left": (j <= i) & (j >= n),  # Some queries see nothing.
        "keys": j < n,
        "queries": i < n,
        "packed": (j < n) == (i < n),
        "heads": j <= i + 3 * torch.arange(4).view(1, 4, 1, 1),
    }[kind]


@settings(max_examples=150)
@given(
    kind=st.sampled_from(KINDS),
    lengths=st.lists(st.integers(0, 20), min_size=1, max_size=3),
    queries=st.integers(5, 45),
    keys=st.integers(1, 45),
    key_heads=st.sampled_from([1, 2, 4]),
    threads=st.sampled_from([1, 3]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
)
def test_tiles_give_what_one_call_does(kind, lengths, queries, keys, key_heads, threads, dtype):
    torch.manual_seed(0)
    lengths = torch.tensor(lengths)
    q, grad = torch.randn(2, len(lengths), queries, 4, 8, dtype=dtype).transpose(2, 3)
    k, v = torch.randn(2, len(lengths), key_heads, keys, 8, dtype=dtype)
    grad = grad * (torch.arange(queries)[:, None] < 2 * lengths.view(-1, 1, 1, 1))
    seen = visible(kind, lengths, queries, keys)
    mask = torch.randn(seen.shape, dtype=dtype).masked_fill(~seen, -math.inf)
    with (
        at_any_length(),
        mock.patch.object(tiling, "_MOST_KEPT", 1),
        mock.patch.object(torch, "get_num_threads", return_value=threads),
    ):
        tiles = tiling.find_tiles(mask, q, k)
    assert tiles
    results = tiling.tiled_attention(tiles, q, k, v, mask, 0.3)
    grads = tiling.tiled_attention_backward(tiles, grad, q, k, v, *results, mask, 0.3)
    leaves = [each.clone().requires_grad_() for each in (q, k, v)]
    expected = F.scaled_dot_product_attention(*leaves, mask, scale=0.3, enable_gqa=True)
    close = {"atol": 0.15, "rtol": 0.05} if dtype == torch.bfloat16 else {"atol": 1e-4, "rtol": 0}
    assert_close(results[0], expected, **close)
    assert_close(grads, list(torch.autograd.grad(expected, leaves, grad)), **close)


def test_only_tiles_that_save_work_are_taken():
    q = torch.empty(2, 4, 192, 64)
    seen = visible("padded", torch.tensor([192, 100]), 192, 192)
    with mock.patch.object(torch, "get_num_threads", return_value=1):
        tiles = tiling.find_tiles(torch.where(seen, 0, -math.inf), q, q)
    assert [[(part.start, part.stop) for part in tile] for tile in tiles] == [
        [(0, 2), (0, 96), (0, 96)],
        [(0, 1), (96, 192), (0, 192)],
        [(1, 2), (96, 192), (0, 100)],
    ]
    assert not tiling.find_tiles(torch.where(seen, 0, torch.finfo().min), q, q)


def two_layers(is_half, model, x, lengths):
    length = x.shape[1]
    seen = visible("padded", lengths, length, length)
    for layer in model:
        with torch.autocast("cpu", torch.bfloat16, enabled=is_half):
            q, k, v = (t.unflatten(2, (2, 4)).transpose(1, 2) for t in layer(x).chunk(3, -1))
            x = x + F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)
    return (x.square().sum(2) * (torch.arange(length) < lengths[:, None])).mean()


def train_on_lengths_that_vary(micro_batches=0, is_half=False):
    """With micro-batches, even just one, the rows are split over the ranks."""
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(8, 24), nn.Linear(8, 24)])
    data = [(torch.randn(5, n, 8), torch.randint(1, n + 1, (5,))) for n in (17, 13, 22, 3)]
    loss, reference = functools.partial(two_layers, is_half), copy.deepcopy(model)
    train_plain(reference, sgd(reference.parameters()), loss, data)
    if micro_batches:
        flow.to_global(model, everyone(), B)
        data = [[spread(x, S(0)) for x in batch] for batch in data]
    graph = Train(model, sgd(model.parameters()), loss)
    graph.config.set_gradient_accumulation_steps(micro_batches or 1, exact=True)
    with at_any_length(), mock.patch.object(tiling, "_zeros", wraps=tiling._zeros) as tiled:
        for batch in data:
            graph(*batch)
    assert tiled.called
    assert_same_state(model, reference, **{"atol": 5e-3, "rtol": 0} if is_half else {})
    return graph._latest.executable.program.source


@pytest.mark.parametrize("is_half", [False, True])
def test_layers_share_the_tiles_of_their_mask(is_half):
    source = train_on_lengths_that_vary(is_half=is_half)
    assert source.count("tiled_attention_backward") == 2
    assert source.count("find_tiles") <= 2  # For forward, and for backward.


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_tiles_on_uneven_shards(two_ranks, micro_batches):
    for source in two_ranks(train_on_lengths_that_vary, micro_batches):
        assert "tiled_attention_backward" in source
