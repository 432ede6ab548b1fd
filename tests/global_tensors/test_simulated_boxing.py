"""Boxing plans carried out by up to eight threads, each of which plays a rank."""

import collections
import functools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from layout_cases import assert_pieces_make, conversions, numbered, pieces_of
from training import B, P, S

import braidflow as flow
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.exchange import converter
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout

RANKS = 8


class Network:
    """Stands in for the transport, and counts the elements that each rank receives."""

    def __init__(self):
        self.own = threading.local()
        self.received = collections.Counter()
        self.boxes = {(a, b): queue.Queue() for a in range(RANKS) for b in range(RANKS)}

    def group(self, ranks, device_type):
        return Group(self, self.own.rank, sorted(set(ranks)))


class Group:
    def __init__(self, network, rank, ranks):
        assert rank in ranks
        self.network, self.rank, self.ranks = network, rank, ranks

    def exchange(self, sends, receives, buffered=False):
        for peer, tensor in sends.items():
            assert tensor.is_contiguous() and peer in self.ranks
            self.network.boxes[self.rank, peer].put(tensor.flatten().clone())
        for peer, tensor in receives.items():
            message = self.network.boxes[peer, self.rank].get(timeout=30)
            tensor.view(-1).copy_(message.view(tensor.numel()))
            self.network.received[self.rank] += tensor.numel()
        return lambda: None

    def all_reduce(self, tensor, reduction):
        assert reduction == "sum"
        terms = {peer: torch.empty_like(tensor) for peer in self.ranks}
        self.exchange(dict.fromkeys(self.ranks, tensor), terms)
        tensor.copy_(sum(terms.values()))
        return lambda: None


def simulate(value, source, target):
    network, before = Network(), pieces_of(value, *source)

    def play(rank):
        network.own.rank = rank
        convert = converter.__wrapped__(TensorSpec.of(value), Layout(*source), Layout(*target))
        return convert(before.get(rank))

    with (
        mock.patch.object(world, "get_rank", functools.partial(getattr, network.own, "rank")),
        mock.patch.object(groups, "group", network.group),
        ThreadPoolExecutor(RANKS) as threads,
    ):
        after = dict(enumerate(threads.map(play, range(RANKS))))
    assert all(box.empty() for box in network.boxes.values())
    assert all(torch.equal(before[r], p) for r, p in pieces_of(value, *source).items())
    return after, network.received


@settings(max_examples=400)
@given(conversions(RANKS, factored=True))
def test_any_layout_reaches_any_other(case):
    shape, source, target = case
    value = numbered(*shape)
    after, received = simulate(value, source, target)
    assert_pieces_make(value, after, *target)
    assert {rank for rank in after if after[rank] is not None} == set(target[0].ranks.flat)
    if P not in source[1]:
        assert all(received[rank] <= after[rank].numel() for rank in received)
        steps = boxing_plan.plan(shape, Layout(*source), Layout(*target))
        assert sum(step.elements_moved for step in steps) == received.total()


def test_split_to_split_sends_only_what_a_rank_lacks():
    line = flow.placement("cpu", range(RANKS))
    _, received = simulate(numbered(16, 8), (line, [S(0)]), (line, [S(1)]))
    assert received == dict.fromkeys(range(RANKS), 14)


@pytest.mark.parametrize(
    ("source", "target", "steps"),
    [
        (S(0), S(0), []),
        (S(0), S(1), [("all_to_all", 48)]),
        (S(0), B, [("all_gather", 192)]),
        (S(0), P, [("pad", 0)]),
        (B, S(1), [("slice", 0)]),
        (P, S(0), [("reduce_scatter", 192)]),
        (P, B, [("all_reduce", 384)]),
    ],
)
def test_plans_are_the_usual_collectives(source, target, steps):
    line = flow.placement("cpu", range(4))
    plan = boxing_plan.plan((8, 8), Layout(line, [source]), Layout(line, [target]))
    assert [(step.kind, step.elements_moved) for step in plan] == steps
    alone = flow.placement("cpu", [2])
    assert boxing_plan.plan((8, 8), Layout(alone, [source]), Layout(alone, [target])) == ()
