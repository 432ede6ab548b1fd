"""Boxing plans carried out by up to eight threads, each of which plays a rank."""

import collections
import functools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from layout_cases import (
    assert_pieces_make,
    conversions,
    numbered,
    pieces_of,
    placements,
    sbps,
    shapes,
)
from training import B, P, S

import braidflow as flow
from braidflow._tensor.comm import groups, transport, world
from braidflow._tensor.comm.backends import BackendGroup
from braidflow._tensor.comm.exchange import bucket_converter, converter
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout, Split

RANKS = 8


class Network:
    """Stands in for the transport, and counts the elements that each rank receives."""

    def __init__(self, has_rings=False):
        self.kind = GroupWithRings if has_rings else Group
        self.own = threading.local()
        self.calls = set()
        self.received = collections.Counter()
        self.boxes = {(a, b): queue.Queue() for a in range(RANKS) for b in range(RANKS)}

    def group(self, ranks, device_type):
        return self.kind(self, self.own.rank, sorted(set(ranks)))


class Group(transport.Group):
    def __init__(self, network, rank, ranks):
        assert rank in ranks
        self.network, self.rank, self.ranks = network, rank, ranks

    def exchange(self, sends, receives, buffered=False):
        self.network.calls.add(("exchange", tuple(self.ranks)))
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


class GroupWithRings(Group, BackendGroup):
    def all_gather(self, rows, own):
        self.network.calls.add(("all_gather", tuple(self.ranks)))
        assert rows.is_contiguous()
        return transport.Group.all_gather(self, rows, own)

    def reduce_scatter(self, total, rows):
        self.network.calls.add(("reduce_scatter", tuple(self.ranks)))
        return transport.Group.reduce_scatter(self, total, rows)


def on_every_rank(network, function):
    def play(rank):
        network.own.rank = rank
        return function(rank)

    with (
        mock.patch.object(world, "get_rank", functools.partial(getattr, network.own, "rank")),
        mock.patch.object(groups, "group", network.group),
        ThreadPoolExecutor(RANKS) as threads,
    ):
        results = dict(enumerate(threads.map(play, range(RANKS))))
    assert all(box.empty() for box in network.boxes.values())
    return results


def simulate(value, source, target, network=None):
    network, before = network or Network(), pieces_of(value, *source)

    def convert(rank):
        move = converter.__wrapped__(TensorSpec.of(value), Layout(*source), Layout(*target))
        return move(before.get(rank))

    after = on_every_rank(network, convert)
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


@st.composite
def along_some_axes(draw):
    """Tensors that are all gathered, or all reduce-scattered, along the same axes of one mesh."""
    placement, gathers = draw(placements(RANKS)), draw(st.booleans())
    axes = draw(st.sets(st.integers(0, placement.ranks.ndim - 1), min_size=1))
    cases = []
    for shape in draw(st.lists(shapes.filter(len) | st.just((24, 23)), min_size=1, max_size=3)):
        cut = draw(sbps(placement, shape, factored=True))
        splits = [sbp for sbp in cut if isinstance(sbp, Split)] or [S(len(shape) - 1)]
        other = list(cut) if draw(st.booleans()) else draw(sbps(placement, shape))
        for axis in axes:
            cut[axis], other[axis] = draw(st.sampled_from(splits)), B if gathers else P
        source, target = (cut, other) if gathers else (other, cut)
        cases.append((numbered(*shape), (placement, source), (placement, target)))
    return cases


@settings(max_examples=150, phases=[Phase.generate])
@given(along_some_axes())
def test_rings_carry_any_sizes_alone_and_in_buckets(cases):
    buckets = collections.defaultdict(list)
    for value, source, target in cases:
        after, _ = simulate(value, source, target, Network(has_rings=True))
        assert_pieces_make(value, after, *target)
        match boxing_plan.plan(tuple(value.shape), Layout(*source), Layout(*target)):
            case [boxing_plan.Exchange(ring=boxing_plan.Ring(gathers=gathers), axes=axes)]:
                buckets[gathers, axes].append((value, source, target))
    for members in buckets.values():
        specs = [(TensorSpec.of(x), Layout(*old), Layout(*new)) for x, old, new in members]
        before = [pieces_of(value, *source) for value, source, _ in members]

        def convert(rank, specs=specs, before=before):
            if rank in before[0]:
                return bucket_converter(specs)(*(pieces[rank] for pieces in before))()

        after = on_every_rank(Network(has_rings=True), convert)
        for at, (value, _, target) in enumerate(members):
            assert_pieces_make(value, {rank: after[rank][at] for rank in before[0]}, *target)


ROWS, COLUMNS = [(0, 1, 2, 3), (4, 5, 6, 7)], [(0, 4), (1, 5), (2, 6), (3, 7)]


@pytest.mark.parametrize(
    ("length", "source", "target", "kind", "expected"),
    [
        (8, [S(1), S(0)], [S(1), B], "all_gather", ROWS),
        (8, [B, S(0)], [B, B], "all_gather", ROWS),
        (8, [S(0), B], [B, B], "all_gather", COLUMNS),
        (8, [S(0), S(1)], [B, B], "all_gather", [tuple(range(8))]),
        (8, [P, P], [P, S(0)], "reduce_scatter", ROWS),
        (8, [P, B], [S(1), B], "reduce_scatter", COLUMNS),
        (47, [B, S(0)], [B, B], "all_gather", ROWS),
        (47, [B, P], [B, S(0)], "reduce_scatter", ROWS),
        (5, [B, S(0)], [B, B], "exchange", ROWS),
        (5, [P, P], [P, S(0)], "exchange", ROWS),
        (8, [B, S(0)], [B, S(1)], "exchange", ROWS),
    ],
)
def test_the_collective_and_its_groups(length, source, target, kind, expected):
    mesh, network = flow.placement("cpu", ROWS), Network(has_rings=True)
    simulate(numbered(length, 8), (mesh, source), (mesh, target), network)
    rings = {call for call in network.calls if call[0] != "exchange"}
    assert (rings or network.calls) == {(kind, ranks) for ranks in expected}


def test_a_transfer_between_stages_goes_in_pairs():
    first, second, network = *(flow.placement("cpu", row) for row in ROWS), Network()
    simulate(numbered(8, 8), (first, [S(0)]), (second, [S(0)]), network)
    assert network.calls == {("exchange", pair) for pair in COLUMNS}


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
