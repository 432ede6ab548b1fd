"""Stores, new rows, snapshots and checkpoints of embeddings."""

import contextlib
import itertools
import shutil
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import xxhash
from embedding_support import KEYS, Model, batches, embedding, loss_of, rows_of
from torch.testing import assert_close
from training import B, S, Train, spread, whole

import braidflow as flow
from braidflow import one_embedding
from braidflow._oneflow.embedding import keys, snapshots
from braidflow._oneflow.embedding.stores import DiskStore, MemoryStore

FROM_ONEFLOW = Path(__file__).with_name("written_by_oneflow")


def folders(root, ranks):
    return [root / f"{rank}-{ranks}" for rank in range(ranks)]


def write(paths, name, ids, rows, key_type=torch.int64):
    arguments = paths, name, key_type, torch.float32, rows.shape[1], 512
    with one_embedding.make_persistent_table_writer(*arguments) as writer:
        for start in range(0, len(ids), 70):
            writer.write(ids[start : start + 70], rows[start : start + 70])


def read(paths, name, width=3, key_type=torch.int64):
    arguments = paths, name, key_type, torch.float32, width
    with one_embedding.make_persistent_table_reader(*arguments) as reader:
        return {
            k: row
            for ids, rows in reader
            for k, row in zip(ids.tolist(), rows.tolist(), strict=True)
        }


def test_the_hash_is_xxh64():
    expected = [xxhash.xxh64_intdigest(key.tobytes(), seed=1) for key in KEYS.numpy()]
    assert keys.xxh64(KEYS.numpy(), 1).tolist() == expected


@pytest.mark.parametrize("cache_bytes", [None, 1, 20_000])
def test_a_store_is_a_dict(tmp_path, cache_bytes):
    store = DiskStore(2, tmp_path, cache_bytes) if cache_bytes else MemoryStore(2, 1000)
    rng, expected = np.random.default_rng(0), {}
    every = np.concatenate([KEYS.numpy(), np.arange(2, 300) << 44])
    for _ in range(12):
        ids = rng.choice(every, rng.integers(120), replace=False)
        rows, exists = store.read(ids)
        assert exists.tolist() == [key in expected for key in ids]
        assert rows[exists].tolist() == [expected[key] for key in ids[exists]]
        rows = rng.random((len(ids), 2), np.float32)
        store.add(ids[~exists], rows[~exists])
        store.write(ids[exists], rows[exists])
        expected.update(zip(ids.tolist(), rows.tolist(), strict=True))
    found = [pair for ids, rows in store.parts() for pair in zip(ids, rows.tolist(), strict=True)]
    assert dict(found) == expected and len(found) == len(store) == len(expected)
    assert not list(tmp_path.iterdir())


def test_a_store_on_disk_keeps_to_its_budget(tmp_path):
    options = one_embedding.make_cached_ssd_store_options(1, tmp_path)
    table = one_embedding.Embedding("big", 256, torch.float32, torch.int64, None, options)
    first = rows_of(table, torch.arange(200))
    tracemalloc.start()
    for start in range(0, 6000, 200):
        rows_of(table, torch.arange(start, start + 200))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2**20 and rows_of(table, torch.arange(200)).equal(first)


def test_a_store_on_a_full_disk_says_so_and_keeps_its_rows(tmp_path):
    store, rng = DiskStore(256, tmp_path, 4 << 20), np.random.default_rng(0)
    ids, rows = rng.permutation(9000), rng.random((9000, 256), np.float32)
    store._database.execute("PRAGMA max_page_count = 2200")
    with pytest.raises(flow.errors.CapacityError, match=f"{tmp_path}.*full"):
        store.add(ids, rows)
    store._database.execute("PRAGMA max_page_count = 9000")
    found, exists = store.read(ids[: len(store)])
    assert exists.all() and np.array_equal(found, rows[: len(store)])
    assert sum(len(part) for part, _ in store.parts()) == len(store) > 7000


def test_new_rows_follow_their_initializers(tmp_path):
    columns = [
        one_embedding.make_column_options(one_embedding.make_uniform_initializer(-1, 3)),
        one_embedding.make_column_options(one_embedding.make_normal_initializer(5, 2)),
    ]
    options = {"dim": [2, 2], "capacity": 5000, "tables": [one_embedding.make_table(columns)]}
    ids = torch.arange(-2500, 2500, dtype=torch.int32)
    rows = rows_of(embedding(tmp_path, key_type=torch.int32, **options), ids)
    assert rows[:, :2].min() >= -1 and rows[:, :2].max() <= 3
    assert_close(rows.mean(0), torch.tensor([1.0, 1, 5, 5]), atol=0.1, rtol=0)
    assert_close(rows.T.cov(), torch.tensor([4 / 3, 4 / 3, 4, 4]).diag(), atol=0.2, rtol=0)
    assert rows_of(embedding(tmp_path, **options), torch.tensor(9)).equal(rows[2509])
    assert (rows_of(embedding(tmp_path, seed=1, **options), torch.tensor(9)) != rows[2509]).all()


def test_a_snapshot_of_oneflow_opens(tmp_path):
    """OneFlow 0.9 wrote it for two ranks: the keys -3 to 6, and then -3 and -2 again."""
    expected = torch.arange(30.0).view(10, 3)
    expected[:2] = 1
    assert read(folders(FROM_ONEFLOW, 2), "s") == dict(enumerate(expected.tolist(), -3))
    table = embedding(FROM_ONEFLOW)
    table.load_snapshot("s")
    assert rows_of(table, torch.arange(-3, 7)).equal(expected)
    write(folders(tmp_path, 2), "s", np.arange(-3, 7), expected.numpy())
    for ours, theirs in zip(folders(tmp_path, 2), folders(FROM_ONEFLOW, 2), strict=True):
        assert read([ours], "s") == read([theirs], "s")
        for name in snapshots._SIZE_FILES:
            assert (ours / name).read_text() == (theirs / name).read_text()


@pytest.mark.parametrize("width", [5, 200])
def test_the_writer_spans_blocks_and_chunks_and_keeps_a_keys_last_row(tmp_path, width):
    rng = np.random.default_rng(0)
    ids, rows = rng.integers(-99, 99, 300, np.int32), rng.random((300, width), np.float32)
    with mock.patch.object(snapshots, "_CHUNK_BYTES", 1 << 11 if width == 5 else 1 << 16):
        write(folders(tmp_path, 2), "s", ids, rows, torch.int32)
    assert len(list(tmp_path.glob("0-2/values/*"))) > 1
    expected = dict(zip(ids.tolist(), rows.tolist(), strict=True))
    assert read(folders(tmp_path, 2), "s", width, torch.int32) == expected


def test_an_interrupted_snapshot_is_the_old_one_or_the_new_one(tmp_path):
    paths, ids, replace = folders(tmp_path, 2), np.arange(9), Path.replace
    write(paths, "other", ids, np.full((9, 3), -1, np.float32))
    write(paths, "s", ids, np.zeros((9, 3), np.float32))
    seen = [0]
    for version, allowed in enumerate([0, 1, 0, 2, 3, 0, 4], 1):
        count = itertools.count()

        def failing(path, new, allowed=allowed, count=count):
            if next(count) == allowed:
                raise KeyboardInterrupt
            replace(path, new)

        with (
            mock.patch.multiple(Path, replace=failing, unlink=mock.DEFAULT),
            contextlib.suppress(KeyboardInterrupt),
        ):
            write(paths, "s", ids, np.full((9, 3), version, np.float32))
        (found,) = {x for row in read(paths, "s").values() for x in row}
        assert found in (seen[-1], version) and len(read(paths, "s")) == 9
        seen.append(found)
    assert 1 not in seen and 2 in seen
    write(paths, "s", ids, np.zeros((9, 3), np.float32))
    assert len(list(tmp_path.glob("0-2/values/*"))) == 2 and read(paths, "other")[0] == [-1] * 3


def test_a_bad_snapshot_is_named_and_changes_nothing(tmp_path):
    table = embedding(tmp_path, seed=3)
    rows_of(table)
    table.save_snapshot("good")
    write(folders(tmp_path, 1), "cut", KEYS.numpy(), np.ones((10, 3), np.float32))
    write(folders(tmp_path, 1), "large", np.arange(11), np.ones((11, 3), np.float32))
    (tmp_path / "0-1/values/value-000000000001").write_bytes(b"1234")
    with pytest.raises(flow.errors.NoCheckpointError, match=r"'god'.*cut, good"):
        table.load_snapshot("god")
    with pytest.raises(flow.errors.CheckpointError, match="value-000000000001: it lacks rows"):
        table.load_snapshot("cut")
    with pytest.raises(flow.errors.CapacityError):
        table.load_snapshot("large")
    with pytest.raises(flow.errors.CheckpointError, match="storage_dim of 3"):
        embedding(tmp_path, size_factor=2).load_snapshot("good")
    with pytest.raises(flow.errors.CheckpointError, match="would overwrite"):
        embedding(tmp_path, "another").save_snapshot("good")
    with pytest.raises(ValueError, match="name"):
        table.save_snapshot("../up")
    with pytest.raises(RuntimeError, match="OneEmbeddingSnapshot"):
        table.load_state_dict({"shadow": table.shadow})
    assert rows_of(table).equal(rows_of(embedding(tmp_path, seed=3)))


def test_snapshots_of_any_name_keep_their_rows(tmp_path):
    (tmp_path / "logs-20261229").mkdir()
    names = ["run/best", "run", "run/LISTED", ".hidden", "at-202612291935", "last", "run"]
    for number, name in enumerate(names):
        write(folders(tmp_path, 1), name, KEYS.numpy(), np.full((10, 3), number, np.float32))
    table = embedding(tmp_path)
    for name, number in {name: number for number, name in enumerate(names)}.items():
        table.load_snapshot(name)
        assert (rows_of(table) == number).all()
    assert len(list(tmp_path.glob("0-1/values/*"))) == len(set(names))
    for name in ("", "/root", "a//b", "a/../b", "run/LIST", 3):
        with pytest.raises(ValueError, match="name"):
            table.save_snapshot(name)


def test_a_table_that_loads_a_snapshot_does_not_take_it_from_its_writer(tmp_path):
    trained, served = embedding(tmp_path, "trained", seed=1), embedding(tmp_path, "served")
    for count in (3, 10):
        expected = rows_of(trained, KEYS[:count])
        trained.save_snapshot("latest")
        served.load_snapshot("latest")
        assert rows_of(served, KEYS[:count]).equal(expected)


def saves_to_listed_folders(paths):
    table = embedding(paths, seed=1)
    rows_of(table)
    table.save_snapshot("s")
    with pytest.raises(flow.errors.NoCheckpointError, match="in their order"):
        embedding(paths[::-1]).load_snapshot("s")
    return {name: x for name, x in table.state_dict().items() if name != "shadow"}


def test_a_list_of_other_folders_does_not_load_a_part_of_the_rows(tmp_path, two_ranks):
    state, _ = two_ranks(saves_to_listed_folders, paths := [tmp_path / "a", tmp_path / "b"])
    table = embedding(paths[:1])
    with pytest.raises(flow.errors.NoCheckpointError, match=r"part 0-2 .* not 0-1"):
        table.load_snapshot("s")
    table.load_state_dict(state, strict=False)
    assert rows_of(table).equal(rows_of(embedding(tmp_path, seed=1)))


def train(root, store, steps, how):
    """Resume if some steps are past, take the others, save, and return the rows."""
    model = Model(*(embedding(root / store / n, n, n == "a", size_factor=3) for n in "ab"))
    model.to_global(flow.placement.all("cpu"), B)
    graph = Train(model, flow.optim.Adam(model.parameters(), lr=0.1), loss_of)
    manager = flow.CheckpointManager(root / "run", {"graph": graph}, every=1, background=True)
    if steps.start and how == "manager":
        assert manager.resume() == steps.start
    elif steps.start:
        flow.load(root / "state", into=graph)
    assert not (root / store).exists() or not list((root / store).glob("*/*/snapshots"))
    for batch in batches(4)[steps]:
        graph(*(spread(x, S(0)) for x in batch))
    if how == "manager":
        manager.save(steps.stop)
        manager.resume()
    else:
        flow.save(graph.state_dict(), root / "state")
    with torch.no_grad():
        return [whole(table(spread(KEYS, S(0)))) for table in (model.first, model.second)]


@pytest.mark.parametrize("how", ["manager", "state_dict"])
def test_a_run_resumes_on_other_ranks_and_another_path(tmp_path, three_ranks, how):
    expected = train(tmp_path / "whole", "first", slice(0, 4), how)
    train(tmp_path, "first", slice(0, 1), how)
    three_ranks(train, tmp_path, "second", slice(1, 2), how)
    three_ranks(train, tmp_path, "third", slice(2, 3), how)
    if how == "manager":  # Its checkpoints hold the rows themselves.
        shutil.rmtree(tmp_path / "third")
    assert_close(train(tmp_path, "fourth", slice(3, 4), how), expected)


def test_a_checkpoint_of_version_1_opens(tmp_path):
    table = embedding(tmp_path, seed=1)
    flow.load(Path(__file__).with_name("run_version_1") / "step-1", into={"table": table})
    assert rows_of(table).equal(rows_of(embedding(tmp_path)))
    narrow = embedding(tmp_path, key_type=torch.int32)
    with pytest.raises(flow.errors.CheckpointError, match="64 bits"):
        flow.load(Path(__file__).with_name("run_version_1") / "step-1", into={"table": narrow})
