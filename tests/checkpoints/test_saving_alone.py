"""`flow.save` and `flow.load` in one process."""

import collections
import copy
import io
import os
import resource
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoint_helpers import assert_same, flip_last_byte, rewrite_manifest, sample_values, shards
from devices import on_every_device
from training import Train, assert_same_state

import braidflow as flow
from braidflow._checkpoint import saving
from braidflow.errors import CheckpointError


def values():
    grid = torch.arange(12.0).reshape(3, 4)
    return sample_values() | {
        "views": [grid, grid.T, grid[1:, ::2], grid[0, :1].expand(5), grid[:1, 2], grid > 4],
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "odd": [Path("a/b"), collections.Counter("aab"), np.array(["x", "yz"]), bytearray(b"a")],
        "large": torch.arange(700_001, dtype=torch.int32),
    }


def test_a_folder_a_file_and_a_stream_give_everything_back(tmp_path):
    (tmp_path / "file").touch()
    for target in (tmp_path / "new" / "folder", tmp_path / "file"):
        flow.save(values(), target)
        assert_same(flow.load(target), values())
    flow.save(values(), stream := io.BytesIO())
    assert stream.getvalue() == (tmp_path / "file").read_bytes()
    assert_same(flow.load(io.BytesIO(stream.getvalue()), map_location="cpu"), values())


def test_version_1_keeps_opening():
    grid = torch.arange(30.0).reshape(5, 6)
    expected = sample_values() | {"rows": grid, "columns": grid, "groups": grid, "tied": grid}
    assert_same(flow.load(Path(__file__).with_name("version_1")), expected)
    assert_same(flow.load(Path(__file__).with_name("version_1.safetensors")), expected)


def test_shards_are_safetensors_and_hold_tied_tensors_once(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    flow.save(model.state_dict(), tmp_path)
    [stored] = safetensors.torch.load_file(*shards(tmp_path)).values()
    assert torch.equal(stored, model[0].weight)
    assert flow.load(tmp_path)._metadata == model.state_dict()._metadata


def test_only_a_checkpoints_own_files_are_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CheckpointError, match=r"not a checkpoint, and holds notes\.txt"):
        flow.save(1, tmp_path)
    folder = tmp_path / "run"
    flow.save(torch.ones(1), folder)
    (folder / "config.json").write_text("{}")
    flow.save(torch.zeros(1), folder)
    assert len(shards(folder)) == 1 and flow.load(folder).item() == 0
    assert (folder / "config.json").exists() and (tmp_path / "notes.txt").exists()


def test_saves_to_one_path_take_turns_and_readers_see_one_of_them(tmp_path):
    def keep_saving(value):
        for _ in range(10):
            flow.save([torch.full((9,), value), value], tmp_path)

    flow.save([torch.zeros(9), 0], tmp_path)
    threads = [threading.Thread(target=keep_saving, args=(value,)) for value in (1, 2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        tensor, value = flow.load(tmp_path)
        assert tensor.tolist() == [value] * 9
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("background", [False, True])
def test_a_write_that_fails_keeps_the_old_checkpoint(tmp_path, background):
    flow.save(torch.ones(2), tmp_path)
    before, limits = sorted(os.listdir(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"shard-.*safetensors: File too large"):
            flow.save(torch.ones(1 << 21), tmp_path, background=background)
            flow.load(tmp_path)  # A failure that nobody waits for comes out at the next call.
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(tmp_path)) == before and flow.load(tmp_path).tolist() == [1, 1]


@on_every_device
def test_later_changes_stay_out_of_a_background_save(tmp_path, monkeypatch):
    changed, write = threading.Event(), saving.write_file
    monkeypatch.setattr(saving, "write_file", lambda *args: changed.wait() and write(*args))
    state = {"tensor": torch.ones(3), "array": np.ones(2), "list": [1]}
    expected, pending = copy.deepcopy(state), flow.save(state, tmp_path, background=True)
    for value in state.values():
        value[0] = 5
    assert not pending.done()
    changed.set()
    pending.wait()
    assert_same(flow.load(tmp_path), expected)


def test_further_classes_need_to_be_allowed(tmp_path):
    model = torch.nn.Linear(2, 2)
    flow.save(model, tmp_path)
    with pytest.raises(CheckpointError, match=r"torch\.nn\.modules\.linear\.Linear.*allow="):
        flow.load(tmp_path)
    assert_same_state(flow.load(tmp_path, allow=[torch.nn.Linear]), model)


def test_bad_arguments(tmp_path):
    (endless := []).append(endless)
    for value, cause in [
        (endless, "holds itself"),
        ({"f": lambda: 0}, "cannot save f"),
        ({"m": torch.ones(1, device="meta")}, "cannot save m"),
        ([flow.nn.Graph()], "state_dict"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            flow.save(value, tmp_path / "a")
    with pytest.raises(AssertionError, match="must be global"):
        flow.save(torch.ones(1), tmp_path / "a", global_dst_rank=0)
    with pytest.raises(AssertionError, match="from 0 to 0"):
        flow.load(tmp_path, consistent_src_rank=1)
    for kind in (NotImplementedError, ValueError):
        with pytest.raises(kind, match="no such file"):
            flow.load(tmp_path / "a")
    assert not os.listdir(tmp_path)


def trainer(width=3, kind=flow.optim.Adam, schedule=lambda optimizer: None):
    model = flow.nn.Sequential(flow.nn.Linear(4, 3), flow.nn.Dropout(), flow.nn.Linear(3, width))
    optimizer = kind(model.parameters(), lr=0.1)
    scheduler = schedule(optimizer)
    graph = Train(model, optimizer, lambda model, x: model(x).square().mean(), scheduler)
    return graph, model, optimizer, scheduler


@pytest.mark.parametrize(
    ("width", "damage", "cause"),
    [
        (3, lambda path: flip_last_byte(*shards(path)), r"shard-.*checksum of .* altered"),
        (3, lambda path: os.truncate(*shards(path), 2000), r"shard-.*ends before"),
        (3, lambda path: os.remove(*shards(path)), r"shard-.*no such file"),
        (3, lambda path: os.remove(path / "braidflow.json"), "did not finish"),
        (3, lambda path: rewrite_manifest(path, lambda top: top.update(version=3)), "is newer"),
        (2, lambda path: None, r"saved: model/2.weight has shape \(3, 3\).*\(2, 3\)"),
    ],
)
def test_a_failed_load_changes_nothing(tmp_path, width, damage, cause):
    (saved := trainer()[0])(torch.ones(2, 4))
    flow.save(saved.state_dict(), tmp_path / "saved")
    damage(tmp_path / "saved")
    graph = trainer(width)[0]
    before, generator = copy.deepcopy(graph.state_dict()), torch.get_rng_state()
    with pytest.raises(CheckpointError, match=cause):
        flow.load(tmp_path / "saved", into=graph)
    assert_same(dict(graph.state_dict()), dict(before))
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("has_hook", [False, True])
def test_keys_must_match_unless_strict_is_off(tmp_path, has_hook):
    model = torch.nn.Linear(2, 1)
    if has_hook:
        model.register_load_state_dict_post_hook(lambda module, keys: None)
    before = copy.deepcopy(model)
    flow.save({"model": {"weight": torch.ones(1, 2), "other": 1}, "epoch": 4}, tmp_path)
    with pytest.raises(CheckpointError, match=r"(?s)bias.*other"):
        flow.load(tmp_path, into={"model": model})
    assert_same_state(model, before)
    assert flow.load(tmp_path, into={"model": model}, strict=False) == {"epoch": 4}
    assert model.weight.tolist() == [[1, 1]] and torch.equal(model.bias, before.bias)


@on_every_device
def test_a_schedule_that_follows_a_metric_resumes(tmp_path):
    def plateau(optimizer):
        return flow.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)

    graph, _, _, scheduler = trainer(schedule=plateau)
    for _ in range(4):
        scheduler.step(1.0)
    flow.save(graph.state_dict(), tmp_path)
    graph, _, optimizer, scheduler = trainer(schedule=plateau)
    flow.load(tmp_path, into=graph)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01) and scheduler.num_bad_steps == 1


def managed(path, total, stop_after=None, width=3, **options):
    torch.manual_seed(0)
    graph, batches, losses = trainer(width)[0], np.random.default_rng(0), {}
    manager = flow.CheckpointManager(path, {"graph": graph, "batches": batches}, every=2, **options)
    for step in manager.steps(total):
        if step == stop_after:
            break
        losses[step] = graph(torch.tensor(batches.random((2, 4))).float()).item()
    return losses


@on_every_device
@pytest.mark.parametrize("background", [False, True])
def test_the_manager_keeps_the_last_few_and_resumes_bit_for_bit(tmp_path, background):
    steady, path = managed(tmp_path / "steady", 9), tmp_path / "broken"
    managed(path, 9, stop_after=5, background=background)
    assert managed(path, 9, keep=3, background=background) == {n: steady[n] for n in range(4, 9)}
    assert sorted(os.listdir(path)) == ["step-6", "step-8", "step-9"]


def test_the_manager_passes_over_damage_but_never_starts_afresh(tmp_path):
    steady = managed(tmp_path, 6, keep=3)
    os.remove(tmp_path / "step-6" / "braidflow.json")
    flip_last_byte(*shards(tmp_path / "step-4"))
    with pytest.warns(UserWarning, match="trying an older") as warned:
        assert managed(tmp_path, 6) == {n: steady[n] for n in range(2, 6)}
    assert "step-6: its braidflow.json is missing" in str(warned[0].message)
    assert "step-4" in str(warned[1].message)
    with pytest.raises(CheckpointError, match=r"step-6.*has shape"):
        managed(tmp_path, 6, width=2)
    for step in tmp_path.iterdir():
        os.remove(*shards(step))
    with pytest.warns(UserWarning), pytest.raises(CheckpointError, match="no such file"):
        managed(tmp_path, 6)
