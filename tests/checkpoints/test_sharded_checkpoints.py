"""Checkpoints on real ranks: written in one layout, and read in another."""

import os
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch
from checkpoint_helpers import assert_same, flip_last_byte, shards
from devices import device_type, on_every_device
from torch.testing import assert_close
from training import B, P, S, everyone, spread, whole

import braidflow as flow
from braidflow._checkpoint import tensor_files
from braidflow._tensor.comm.groups import gather_values
from braidflow.errors import CheckpointError
from braidflow.parallel import lay_out, split_in_units

sys.path.append(str(Path(__file__).parents[1] / "parallel"))
from layouts import PATTERNS, Settings, Transformer, adamw, token_batches

pytestmark = on_every_device

GRID = torch.arange(7 * 18.0).reshape(7, 18)
LARGE = torch.arange(1001 * 900.0).reshape(1001, 900)


def in_every_layout(value):
    ranks = flow.env.get_world_size()
    mesh = flow.placement(device_type(), [[0, 1], [2, 3]] if ranks == 4 else [[1], [0]])
    return {
        "rows": spread(value, S(0)),
        "columns": spread(value, S(1)),
        "replicas": spread(value, B),
        "groups": spread(value, B).to_global(sbp=split_in_units(1, 2, groups=3)),
        "terms": spread(value, S(1)).to_global(sbp=P),
        "last": spread(value, B, flow.placement(device_type(), [ranks - 1])),
        "mesh": spread(value, [B, S(1)], mesh),
        "nested": spread(value, [S(0), S(0)], mesh),
    }


def save_layouts(path, background):
    state = {"small": in_every_layout(GRID), "large": in_every_layout(LARGE)}
    state |= {"scalar": spread(torch.tensor(3), B), "short": spread(GRID[:1], S(0))}
    state |= {"tied": state["large"]["rows"].detach(), "local": torch.ones(2)}
    pending = flow.save(state, path, background=background)
    for _ in range(3):
        state["large"]["rows"].add_(state["large"]["rows"].sum())
    if background:
        pending.wait()


def load_layouts(path):
    for size, value in (("small", GRID), ("large", LARGE)):
        names = list(in_every_layout(GRID))
        for shift in (1, 3):
            targets = in_every_layout(value * 0).values()
            into = dict(zip(names[shift:] + names[:shift], targets, strict=True))
            flow.load(path, into={size: into})
            assert all(torch.equal(torch.as_tensor(t.numpy()), value) for t in into.values())


@pytest.mark.parametrize("background", [False, True])
def test_every_layout_loads_into_others(four_ranks, three_ranks, tmp_path, background):
    four_ranks(save_layouts, tmp_path, background)
    sizes = [path.stat().st_size for path in shards(tmp_path)]
    assert len(sizes) == 4 and sum(sizes) < 8.01 * LARGE.nbytes and min(sizes) > 1.6 * LARGE.nbytes
    state = flow.load(tmp_path)
    assert all(torch.equal(each.cpu(), GRID) for each in state["small"].values())
    assert all(torch.equal(each.cpu(), LARGE) for each in (*state["large"].values(), state["tied"]))
    assert state["scalar"].item() == 3 and torch.equal(state["short"].cpu(), GRID[:1])
    three_ranks(load_layouts, tmp_path)


def through_one_rank(folder):
    rank = flow.env.get_rank()
    path = folder / "whole" if rank == 1 else None
    state = {"weight": flow.nn.Parameter(spread(GRID, S(1))), "step": rank}
    flow.save(state, path, consistent_dst_rank=1)
    loaded = flow.load(path, global_src_rank=1)
    assert loaded["step"] == 1 and loaded["weight"].placement == flow.placement("cpu", [1])
    assert_same(loaded["weight"], torch.nn.Parameter(GRID))
    for loaded in (flow.load(path, 1, everyone()), flow.load(folder / "whole", None, everyone())):
        assert torch.equal(loaded["weight"].to_local(), GRID)
    flow.load(path, 1, into={"weight": (target := spread(GRID * 0, S(0)))})
    assert torch.equal(whole(target), GRID)
    with pytest.raises(NotImplementedError, match="no such file"):
        flow.load(folder / "missing", global_src_rank=1)


def test_one_rank_can_do_all_the_writing_and_reading(three_ranks, tmp_path):
    three_ranks(through_one_rank, tmp_path)


def fail_on_one_rank(path):
    rank, tensor = flow.env.get_rank(), spread(LARGE, S(0))
    flow.save({"w": tensor}, path)
    with pytest.raises(CheckpointError, match=r"rank 0 has w .* rank 1 has v "):
        flow.save({"wv"[rank]: tensor}, path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]) if rank else limits)
    try:
        for background in (False, True):
            with pytest.raises(CheckpointError, match=r"-1\.safetensors: File too large"):
                flow.save({"w": tensor + 1}, path, background=background).wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(CheckpointError, match="No such file"):
        flow.save({"w": tensor}, path.with_name(f"own{rank}"))
    flow.load(path, into={"w": (target := tensor * 0)})
    assert len(shards(path)) == 2 and torch.equal(target.to_local(), tensor.to_local())
    gather_values(None)
    if rank == 0:
        flip_last_byte(shards(path)[1])
    gather_values(None)
    with pytest.raises(CheckpointError, match=r"-1\.safetensors: the checksum of w"):
        flow.load(path, into={"w": target.zero_()})
    assert not target.to_local().any()


def test_a_fault_on_one_rank_is_raised_on_all(two_ranks, tmp_path):
    two_ranks(fail_on_one_rank, tmp_path / "saved")


OPTIMIZERS = {
    "flow": adamw,
    "fused": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3),
    "eager": lambda model: torch.optim.RMSprop(model.parameters(), eps=1e-3, momentum=0.5),
}


def train(path, settings, optimizer, steps, seed=0, ranks_differ=False):
    """Resume from the path if it exists, take the steps, and save. Also counts what is read."""
    torch.manual_seed(0)
    batches, mesh = token_batches(steps=6), settings.mesh()
    torch.manual_seed(seed)
    with flow.deferred():
        model = Transformer(dropout=settings.dropout)
    lay_out(model, mesh, PATTERNS if settings.tensor > 1 else None)
    graph = settings.graph(model, OPTIMIZERS[optimizer](model))
    torch.manual_seed(seed + ranks_differ * flow.env.get_rank())
    read, compute = [], tensor_files.SavedTensor.compute

    def counting(formula, region, reading):
        values = compute(formula, region, reading)
        read.append(values.numel() * ("layers." in formula.name))
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_files.SavedTensor, "compute", counting)
        if path.exists():
            flow.load(path, into=graph)
        losses = [whole(graph(*map(mesh.batch, batches[step]))).mean().item() for step in steps]
    flow.save(graph.state_dict(), path)
    return losses, sum(read) / sum(param.numel() for param in model.layers.parameters())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_zero_on_four_ranks_resumes_as_a_pipeline_and_back(
    four_ranks, two_ranks, tmp_path, optimizer
):
    zero, path = Settings(data=4, zero=3, scale=True), tmp_path / "run"
    pipeline = Settings(pipeline=2, accumulate=2, scale=True)
    expected, _ = four_ranks(train, tmp_path / "steady", zero, optimizer, range(6))[0]
    first, _ = four_ranks(train, path, zero, optimizer, range(2))[0]
    second, copies_read = two_ranks(train, path, pipeline, optimizer, range(2, 4), 1)[0]
    assert copies_read == pytest.approx(3 / 2, abs=0.02)  # Half of the weights and of two slots.
    third, _ = four_ranks(train, path, Settings(2, 2, zero=1), optimizer, range(4, 6), 2)[0]
    assert_close(first + second + third, expected, rtol=0, atol=1e-4)


def test_dropout_resumes_bit_for_bit_where_generators_differ(three_ranks, tmp_path):
    settings, path = Settings(data=3, zero=2, dropout=0.3, layers=1), tmp_path / "run"
    expected, _ = three_ranks(train, tmp_path / "steady", settings, "flow", range(4), 0, True)[0]
    first, _ = three_ranks(train, path, settings, "flow", range(2), 0, True)[0]
    assert first + three_ranks(train, path, settings, "flow", range(2, 4), 5)[0][0] == expected


def train_eagerly(path, optimizer, sbp, total, signal_at=None):
    torch.manual_seed(0)
    model = flow.nn.Linear(5, 7).to_global(everyone(), B).to_global(sbp=sbp)
    optimizer, losses = OPTIMIZERS[optimizer](model), []
    state = {"model": model, "optimizer": optimizer}
    try:
        for step in flow.CheckpointManager(path, state, every=100, background=True).steps(total):
            if step == signal_at and flow.env.get_rank() == 1:
                signal.raise_signal(signal.SIGTERM)
            optimizer.zero_grad()
            (loss := model(spread(torch.randn(3, 5), B)).square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())
    except SystemExit as stop:
        assert stop.code == 143 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return losses


@pytest.mark.parametrize("optimizer", ["flow", "fused"])
def test_sigterm_to_one_rank_makes_all_save(two_ranks, three_ranks, tmp_path, optimizer):
    expected = two_ranks(train_eagerly, tmp_path / "steady", optimizer, B, 6)[0]
    first = two_ranks(train_eagerly, tmp_path / "run", optimizer, B, 6, 2)
    assert first == [expected[:3]] * 2 and os.listdir(tmp_path / "run") == ["step-3"]
    assert_close(
        three_ranks(train_eagerly, tmp_path / "run", optimizer, S(0), 6),
        [expected[3:]] * 3,
        rtol=0,
        atol=1e-5,
    )
