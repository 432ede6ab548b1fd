"""The cache of fused kernels on disk. Its libraries here are files that nobody loads."""

import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import braidflow as flow
from braidflow._base import torch_internals
from braidflow._compiler.runtime.fusion import fused_regions, kernel_cache
from braidflow._eager.optim import updates


def cached(description, build):
    with kernel_cache.library(description, build) as found:
        return found


def test_the_cache_rebuilds_what_is_damaged_and_does_without_a_folder(monkeypatch, tmp_path):
    builds = []

    def build():
        builds.append(path := tmp_path / f"built{len(builds)}")
        path.write_bytes(b"code")
        return kernel_cache.Library(str(path), "n < 16")

    monkeypatch.setenv("BRAIDFLOW_CACHE_DIR", str(tmp_path / "cache"))
    stored = cached("one", build)
    assert cached("one", build) == stored != cached("two", build)
    Path(stored.path).write_bytes(b"co")
    assert Path(cached("one", build).path).read_bytes() == b"code"
    Path(stored.path).with_name("guards").write_text("n < 1")
    assert cached("one", build).guards == "n < 16" and len(builds) == 4
    monkeypatch.setattr(kernel_cache, "_environment", lambda: "another CPU")
    assert cached("one", build) != stored
    monkeypatch.setenv("BRAIDFLOW_CACHE_DIR", str(builds[0]))
    assert cached("one", build).path == str(builds[5])


@pytest.mark.parametrize("module", [fused_regions, updates, torch_internals])
def test_a_change_to_a_source_that_shapes_kernels_changes_the_key(monkeypatch, module):
    before, checksum = kernel_cache._environment.__wrapped__(), kernel_cache._checksum
    monkeypatch.setattr(
        kernel_cache,
        "_checksum",
        lambda path: "new" if str(path) == module.__file__ else checksum(path),
    )
    assert kernel_cache._environment.__wrapped__() != before


@pytest.mark.parametrize(("variable", "below"), [("XDG_CACHE_HOME", "."), ("HOME", ".cache")])
def test_the_cache_is_a_private_folder_in_the_usual_place(monkeypatch, tmp_path, variable, below):
    for name in ("BRAIDFLOW_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    (built := tmp_path / "built").write_bytes(b"code")
    folder = tmp_path / below / "braidflow" / "kernels"
    stored = cached("one", lambda: kernel_cache.Library(str(built), "True"))
    assert stored.path.startswith(str(folder))
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.fixture
def use(monkeypatch, tmp_path):
    """Looks up a kernel by its letter, in a cache that has room for three."""
    monkeypatch.setenv("BRAIDFLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("BRAIDFLOW_CACHE_MB", str(3500 / 2**20))
    clock, utime = itertools.count(), os.utime
    monkeypatch.setattr(os, "utime", lambda path: utime(path, (0, next(clock))))

    def use(letter):
        def build():
            (path := tmp_path / letter).write_text(letter * 1000)
            return kernel_cache.Library(str(path), "True")

        return kernel_cache.library(letter, build)

    return use


def letters_in(root):
    return sorted(path.read_text()[0] for path in root.glob("kernels/*/*.so"))


def test_the_least_recently_used_kernels_go_first(use, tmp_path):
    recent = []
    for letter in random.Random(0).choices("abcdef", k=40):
        with use(letter):
            recent = [*(each for each in recent if each != letter), letter][-3:]
        assert letters_in(tmp_path) == sorted(recent)
        assert len(list((tmp_path / "kernels").iterdir())) == len(recent)


def test_a_kernel_stays_while_it_is_being_loaded(use, tmp_path):
    with use("a"):
        for letter in "bcde":
            with use(letter):
                pass
        assert letters_in(tmp_path) == ["a", "d", "e"]


def test_only_the_caches_own_files_are_deleted(use, tmp_path, monkeypatch):
    with use("a") as found:
        entry = Path(found.path).parent
    names = "guards", "kernels/guards", "kernels/mine/lock", f"kernels/{'0' * 64}/guards"
    others = [entry / "notes.so", tmp_path / "elsewhere/lock", *(tmp_path / name for name in names)]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (entry.parent / ("1" * 64)).symlink_to(tmp_path / "elsewhere")
    monkeypatch.setenv("BRAIDFLOW_CACHE_MB", "0")
    with use("b"):
        pass
    assert letters_in(tmp_path) == ["m"] and all(path.read_text() == "mine" for path in others)


def test_users_that_evict_each_others_kernels_all_find_theirs_whole(use, tmp_path):
    """A lock belongs to an open file, so threads exclude each other as processes do."""

    def work(seed):
        for letter in random.Random(seed).choices("abcdef", k=100):
            with use(letter) as found:
                assert Path(found.path).read_text() == letter * 1000

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    with use("g"):
        pass
    assert len(letters_in(tmp_path)) == 3


@pytest.mark.parametrize("size", ["1GB", "-1", "nan"])
def test_a_bad_size_is_an_error(monkeypatch, size):
    monkeypatch.setenv("BRAIDFLOW_CACHE_MB", size)
    graph = flow.nn.Graph.trace(lambda x: x.exp() + 1)
    graph.config.enable_kernel_fusion(True)
    with pytest.raises(ValueError, match="BRAIDFLOW_CACHE_MB is a number of megabytes"):
        graph(torch.ones(3))
