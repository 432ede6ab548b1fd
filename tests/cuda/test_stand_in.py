"""The stand-in notices the mistakes that the other tests rely on it to notice."""

import pytest
import torch
from devices import on_stand_in
from stand_in import device, nccl

import braidflow as flow

pytestmark = on_stand_in


def test_mixed_devices_are_refused():
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2) + torch.ones(2, device=other)


@pytest.mark.parametrize("read", ["item", "tolist", "cpu", "nonzero", "__bool__"])
def test_a_read_is_a_host_sync(read):
    before, x = device.host_syncs(), torch.ones(1) + 1
    assert device.host_syncs() == before
    getattr(x, read)()
    assert device.host_syncs() == before + 1


def calls_of_an_all_reduce():
    nccl.log.clear()
    flow.comm.all_reduce(x := flow.ones(3, device="cuda"))
    return x.tolist(), nccl.log


def test_calls_of_nccl_are_logged(two_ranks):
    assert two_ranks(calls_of_an_all_reduce) == [([2, 2, 2], [("all_reduce", 2, 12)])] * 2
