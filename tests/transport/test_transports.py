"""Shared memory and gloo give the same answers, and shared memory notices trouble."""

import os
import sys

import pytest
import torch
from devices import device_type, needs_gpus, using_device
from rank_pool import RankPool
from torch.testing import assert_close

from braidflow._tensor.comm import groups, health, shared_memory, world
from braidflow._tensor.comm.backends import BackendGroup
from braidflow._tensor.comm.shared_memory import SharedMemoryGroup
from braidflow._tensor.comm.transport import TransferTag
from braidflow.errors import RankError

# Around one chunk, and past a whole ring of them.
SIZES = [
    0,
    1,
    2,
    1000,
    shared_memory.CHUNK_BYTES // 4,
    shared_memory.CHUNK_BYTES // 4 + 1,
    3_000_001,
]
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def term(rank, size, dtype=torch.float32):
    generator = torch.Generator(device_type()).manual_seed(rank)
    return torch.randint(-9, 10, (size,), generator=generator).to(dtype)


def reduce_and_exchange(gloo):
    me, ranks = world.get_rank(), tuple(range(world.get_world_size()))
    group = BackendGroup(ranks, "cpu") if gloo else groups.group(ranks, device_type())
    peers = [rank for rank in ranks if rank != me]
    cases = [(size, torch.float32) for size in SIZES]
    for size, dtype in [*cases, (7, torch.bfloat16), (7, torch.int64), (7, torch.bool)]:
        terms = torch.stack([term(rank, size, dtype) for rank in ranks])
        for name, reduce in (("sum", torch.sum), ("max", torch.amax), ("min", torch.amin)):
            group.all_reduce(total := terms[me].clone(), name)()
            assert_close(total, reduce(terms, 0).to(dtype), rtol=0, atol=0)
        # Two exchanges in flight, waited for in the other order.
        first, second = ({peer: torch.empty(size, dtype=dtype) for peer in peers} for _ in "12")
        waits = [group.exchange(dict.fromkeys(peers, terms[me]), to) for to in (first, second)]
        for wait in reversed(waits):
            wait()
        assert_close([first, second], [{peer: terms[peer] for peer in peers}] * 2, rtol=0, atol=0)
    for size in (1, 1000, shared_memory.CHUNK_BYTES // 4 + 1):
        terms = torch.stack([term(rank, len(ranks) * size).view(-1, size) for rank in ranks])
        rows, total = torch.empty(len(ranks), size), torch.empty(size)
        for wait in [group.reduce_scatter(total, terms[me]), group.all_gather(rows, terms[me, 0])]:
            wait()
        assert_close([rows, total], [terms[:, 0], terms[:, me].sum(0)], rtol=0, atol=0)
    group.all_reduce(extremes := torch.eye(len(ranks))[me] / torch.eye(len(ranks))[me], "max")()
    assert extremes.isnan().all()
    groups.gather_values("no rank drops its gloo group early")
    return type(group)


@linux
@pytest.mark.parametrize("pool", ["two_ranks", "three_ranks"])
@pytest.mark.parametrize("kind", [SharedMemoryGroup, BackendGroup])
def test_collectives(request, pool, kind):
    assert set(request.getfixturevalue(pool)(reduce_and_exchange, kind is BackendGroup)) == {kind}


@pytest.mark.cuda
@pytest.mark.parametrize("pool", ["two_ranks", "three_ranks"])
@needs_gpus(2)
def test_collectives_through_nccl(request, pool):
    with using_device("cuda"):
        assert set(request.getfixturevalue(pool)(reduce_and_exchange, False)) == {BackendGroup}


def run_ahead():
    """Rank 1 starts its second bucket only when rank 0 has started all three."""
    me, group = world.get_rank(), BackendGroup((0, 1), "cpu")
    buckets = [torch.full((size,), me + 1.0) for size in (5, 3, 4)]
    with TransferTag("a step"):
        waits = [group.all_reduce(buckets[0])]
        if me == 1:
            health.hear("has run ahead", 0)
        waits += map(group.all_reduce, buckets[1:])
        if me == 0:
            health.tell("has run ahead", "")
        for wait in waits:
            wait()
    assert_close(torch.cat(buckets), torch.full((12,), 3.0))
    with pytest.raises(RankError, match="out of step"), TransferTag("a step"):
        group.all_reduce(torch.ones(1 + me))()


def test_gloo_waits_for_its_neighbours_only_at_the_first_bucket_of_a_step():
    pool = RankPool(2)
    try:
        pool(run_ahead)
    finally:
        pool.close()


def one_rank_declines():
    if world.get_rank() == 2:
        os.environ["BRAIDFLOW_SHARED_MEMORY"] = "0"
    pair = groups.group([0, 1]) if world.get_rank() < 2 else None
    everyone = groups.group([0, 1, 2])
    everyone.all_reduce(total := torch.ones(3))()
    return pair and type(pair), type(everyone), total.tolist()


def disagree_then_end():
    group, errors = groups.group([0, 1]), []
    try:
        group.all_reduce(torch.ones(3 + world.get_rank()))()
    except RankError as error:
        errors.append(str(error))
    return errors


def lose_a_peer():
    if world.get_rank() == 2:
        return None
    group = groups.group([0, 1])
    if world.get_rank() == 1:
        os.close(group._peers[0]._outgoing)  # As its death would.
        return None
    with pytest.raises(RankError) as error:
        group.exchange({}, {1: torch.empty(3)})()
    return str(error.value)


@linux
def test_a_group_uses_gloo_if_any_two_ranks_cannot_share_memory():
    pool = RankPool(3)
    try:
        assert pool(one_rank_declines) == [
            (SharedMemoryGroup, BackendGroup, [3.0] * 3),
            (SharedMemoryGroup, BackendGroup, [3.0] * 3),
            (None, BackendGroup, [3.0] * 3),
        ]
        assert "rank 1 has ended" in pool(lose_a_peer)[0]
    finally:
        pool.close()


@linux
def test_tensors_of_different_sizes_are_an_error_on_both_ranks():
    pool = RankPool(2)
    try:
        first, second = pool(disagree_then_end)
    finally:
        pool.close()
    assert "rank 0 expects 12 bytes, and rank 1 sends 16" in first[0]
    assert "rank 1 expects 16 bytes, and rank 0 sends 12" in second[0]
