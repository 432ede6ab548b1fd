"""`flow.comm`, and the switches that only OneFlow needs."""

import pytest
import torch
from devices import device_type, on_every_device

import braidflow as flow
from braidflow import comm

pytestmark = on_every_device


def collectives():
    rank, size = flow.env.get_rank(), flow.env.get_world_size()
    ranks, last = range(size), size - 1

    def own(owner=rank):  # Strided, which gloo would reduce wrongly.
        return (flow.arange(6.0).reshape(2, 3) + 10 * owner).T

    def same(found, expected):
        assert [t.tolist() for t in found] == [t.tolist() for t in expected]

    total = sum(map(own, ranks))
    comm.all_reduce(x := own())
    same([x], [total])
    comm.reduce(x := own(), last)
    same([x], [total if rank == last else own()])
    comm.broadcast(x := own(), last)
    same([x], [own(last)])
    comm.all_gather(found := [flow.zeros(3, 2)] * size, own())
    same(found, map(own, ranks))
    comm.all_gather(list(stacked := flow.zeros(size, 3, 2)), own())
    same(stacked, map(own, ranks))
    comm.all_gather_into_tensor(x := flow.zeros(3 * size, 2), own())
    same(x.split(3), map(own, ranks))
    comm.gather(own(), found := [None] * size if rank == last else None, dst=last)
    same(found or [], map(own, ranks) if rank == last else [])
    comm.scatter(x := own(9), list(map(own, ranks)) if rank == last else None, src=last)
    same([x], [own()])
    comm.reduce_scatter(x := own(), [own() * r for r in ranks])
    same([x], [total * rank])
    comm.reduce_scatter_tensor(x := own(), flow.cat([own() * r for r in ranks]))
    same([x], [total * rank])
    comm.all_to_all(found := [own() for _ in ranks], [own() * r for r in ranks])
    same(found, [own(r) * rank for r in ranks])
    comm.all_reduce(x := torch.ones((), dtype=torch.int16))
    assert x.item() == size
    comm.barrier()


def test_collectives_on_four_ranks(four_ranks):
    four_ranks(collectives)


def test_collectives_on_one_rank():
    collectives()


def messages():
    message = flow.arange(6).reshape(2, 3).T
    if flow.env.get_rank() == 3:
        comm.send(message, 1)
        comm.send(message, 1, send_meta=False)
        with pytest.raises(AssertionError, match="send_meta"):
            comm.send(message, 1, send_meta=False)
    elif flow.env.get_rank() == 1:
        received, out = comm.recv(3), flow.zeros_like(message)
        assert received.is_local and received.tolist() == message.tolist()
        assert comm.recv(3, (3, 2), flow.int64, device_type(), out=out) is out and out.equal(
            message
        )
        with pytest.raises(AssertionError, match="send_meta"):
            comm.recv(3)


def test_send_and_recv(four_ranks):
    four_ranks(messages)


def test_comm_exports_none_of_its_internals():
    assert len(comm.__all__) == 13
    assert all(callable(getattr(comm, name)) for name in comm.__all__)


def test_tuning_switches_check_their_values():
    flow.boxing.enable_fusion(False)
    flow.boxing.nccl.enable_use_compute_stream(True)
    flow.boxing.nccl.set_fusion_threshold_mbytes(16)
    with pytest.raises(ValueError, match=r"set_fusion_max_ops_num.*-1"):
        flow.boxing.nccl.set_fusion_max_ops_num(-1)
    with pytest.raises(ValueError, match=r"enable_fusion.*'yes'"):
        flow.boxing.enable_fusion("yes")


def test_asking_for_rdma_says_that_there_is_none():
    with pytest.warns(UserWarning, match="selects nothing"):
        flow.env.init_rdma()
    assert not flow.env.rdma_is_initialized()
    flow.env.destory_rdma()
