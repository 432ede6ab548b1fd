"""Offloaded optimizer state stays in host memory, and gives the same updates."""

import copy
from unittest import mock

import pytest
import torch
from devices import cpu_only, device_type, on_every_device
from torch import nn
from training import Train, assert_same_state, train_plain

import braidflow as flow
from braidflow._eager.optim import offload
from braidflow.errors import OptimizerError
from braidflow.parallel import Mesh, lay_out

pytestmark = on_every_device


def squared(model, x):
    return model(x).square().mean()


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 7), nn.Linear(7, 3))
    reference, batches = copy.deepcopy(model), [(torch.randn(5, 5),) for _ in range(4)]
    train_plain(reference, adam(torch, reference), squared, batches)
    return model, reference, batches


def adam(library, model):
    return library.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3, weight_decay=0.1)


def slot_devices(optimizer):
    return {slot.device.type for slots in optimizer.state.values() for slot in slots.values()}


def train_and_resume(library, folder):
    (model, reference, batches), mesh = problem(), Mesh(device_type(), data=-1)
    lay_out(model, mesh)
    for half, part in enumerate((batches[:2], batches[2:])):
        optimizer = flow.optim.offload_state(adam(flow if library == "flow" else torch, model))
        graph = Train(model, optimizer, squared)
        graph.config.enable_zero(stage=1, shard_min_size=1)
        if half:
            flow.load(folder, into=graph)
            assert slot_devices(optimizer) <= {"cpu"}
        with mock.patch.object(offload, "CHUNK_BYTES", 150):
            for (x,) in part:
                graph(mesh.batch(x))
        assert slot_devices(optimizer) == {"cpu"}
        if not half:
            flow.save(graph.state_dict(), folder)
    assert_same_state(model, reference)
    predicted = graph.explain().data["stages"][0]["peak_by_kind"]
    assert bool(predicted.get("optimizer")) == (device_type() == "cpu")
    return optimizer.state[model[0].weight]["exp_avg"].to_local().numel()


@pytest.mark.parametrize("library", ["flow", "torch"])
def test_shards_of_the_state_stay_on_the_host_through_a_checkpoint(two_ranks, library, tmp_path):
    assert two_ranks(train_and_resume, library, tmp_path / "state") == [25, 20]


def test_an_eager_step_works_or_is_refused():
    model, reference, batches = problem()
    train_plain(model, own := flow.optim.offload_state(adam(flow, model)), squared, batches)
    assert_same_state(model, reference)
    assert slot_devices(own) == {"cpu"}
    if device_type() == "cuda":
        with pytest.raises(OptimizerError, match="cannot use offloaded state"):
            flow.optim.offload_state(adam(torch, model)).step()


@cpu_only
def test_what_cannot_be_offloaded_is_refused():
    model, _, batches = problem()
    with pytest.raises(OptimizerError, match="Adafactor cannot be offloaded"):
        flow.optim.offload_state(torch.optim.Adafactor(model.parameters()))
    Train(model, optimizer := adam(torch, model), squared)(*batches[0])
    with pytest.raises(OptimizerError, match="before the first call"):
        flow.optim.offload_state(optimizer)
