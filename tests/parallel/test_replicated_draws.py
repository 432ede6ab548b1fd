"""Replicas agree on a step's random numbers in one exchange, and draw what eager code draws."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from devices import device_type, on_every_device
from torch.testing import assert_close
from training import B, S, spread, whole

import braidflow as flow
from braidflow._tensor import random_ops

pytestmark = on_every_device


def draws(x, pair, has_local_draw):
    results = []
    for _ in range(3):
        results += [F.dropout(x), F.dropout(x.to_global(sbp=S(0))), torch.rand_like(pair)]
        if has_local_draw:
            torch.rand(3, device="cpu")
    return results


def exchanges_in_a_step(has_local_draw):
    last_two = flow.placement(device_type(), [1, 2])
    arguments = spread(torch.ones(5, 8), B), spread(torch.ones(8), B, last_two), has_local_draw
    graph, found = flow.nn.Graph.trace(draws), []
    for step in (draws, graph):
        torch.manual_seed(flow.env.get_rank())
        with mock.patch.object(random_ops, "_of_first", wraps=random_ops._of_first) as spy:
            results = [*step(*arguments), *step(*arguments)]
        found.append([*(each.to_local() for each in results), torch.rand(1, device="cpu")])
    assert_close(*found, rtol=0, atol=0)
    assert_close(results[3].to_local(), whole(results[3].to_global(sbp=S(0))))
    return sum(len(call.args[1]) > 1 for call in spy.call_args_list) // 2


@pytest.mark.parametrize(("has_local_draw", "expected"), [(False, [1, 2, 2]), (True, [3, 6, 6])])
def test_a_graph_draws_as_eager_code_does(three_ranks, has_local_draw, expected):
    assert three_ranks(exchanges_in_a_step, has_local_draw) == expected
