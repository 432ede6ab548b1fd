"""The compiled kernels on disk, which processes share. The least recently used ones go first.

Each kernel has a folder, named by its key. A process holds the folder's lock while it builds,
loads or deletes the kernel. Once a library is loaded, it no longer needs its file.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from braidflow._base import torch_internals
from braidflow._eager.optim import updates

DEFAULT_MEGABYTES = 1024
_KEY = re.compile(r"[0-9a-f]{64}")
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.so|guards|incomplete|lock")


class Library(NamedTuple):
    path: str
    guards: str


@contextlib.contextmanager
def library(description: str, build: Callable[[], Library]) -> Iterator[Library]:
    """Yield the library that `build` makes, calling it only if the cache has none."""
    entry = _entry(description)
    # Ranks with the same region wait here for the first, instead of compiling as well.
    with _locked(entry, waits=True) as is_locked:
        found = _intact_library(entry)
        yield found or (_stored(build(), entry) if is_locked else build())
    if is_locked and found is None:
        _trim(entry.parent)


def has(description: str) -> bool:
    return _intact_library(_entry(description)) is not None


@contextlib.contextmanager
def added(description: str, built: Library) -> Iterator[Library]:
    """Store a library that was built along with another, unless some process is at it already.

    The caller holds that other's lock, so two that waited here could wait for each other.
    """
    entry = _entry(description)
    with contextlib.suppress(OSError):
        entry.mkdir(exist_ok=True)
    with _locked(entry, waits=False) as is_locked:
        yield (_intact_library(entry) or _stored(built, entry)) if is_locked else built


def size_limit() -> float:
    """Return the most bytes that the cache may keep."""
    text = os.environ.get("BRAIDFLOW_CACHE_MB") or str(DEFAULT_MEGABYTES)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**20
    raise ValueError(f"BRAIDFLOW_CACHE_MB is a number of megabytes, not {text!r}")


def _entry(description: str) -> Path:
    from platformdirs.unix import Unix  # The same folder on macOS as on Linux.

    root = os.environ.get("BRAIDFLOW_CACHE_DIR") or Unix("braidflow").user_cache_dir
    key = hashlib.sha256(f"{_environment()}\n{description}".encode()).hexdigest()
    return Path(root, "kernels", key)


@contextlib.contextmanager
def _locked(entry: Path, waits: bool) -> Iterator[bool]:
    """Tell whether the lock is held. A caller that `waits` is a user of the entry, and makes it."""
    with contextlib.ExitStack() as stack:
        is_held = False
        with contextlib.suppress(OSError):  # The folder may be read-only, or have no locks.
            while not is_held:
                if waits:
                    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    entry.mkdir(exist_ok=True)
                try:
                    lock = stack.enter_context(open(entry / "lock", "a"))
                    # Some versions of filelock would wait for ever on a file system without locks.
                    fcntl.flock(lock, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
                    is_held = os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name))
                except FileNotFoundError:  # Another process has just deleted the entry.
                    if not waits or os.path.islink(entry / "lock"):
                        raise
            if waits:
                os.utime(entry / "lock")
        yield is_held


def _trim(folder: Path) -> None:
    """Delete entries until the rest fit. Those in use stay, and so does any file of the user's."""
    entries = []
    with contextlib.suppress(OSError):
        for entry in folder.iterdir():
            if _KEY.fullmatch(entry.name) and not entry.is_symlink():
                with contextlib.suppress(OSError):
                    size = sum(path.lstat().st_size for path in _own_files(entry))
                    entries.append(((entry / "lock").stat().st_mtime_ns, size, entry))
    excess = sum(size for _, size, _ in entries) - size_limit()
    for _, size, entry in sorted(entries):
        if excess <= 0:
            return
        with _locked(entry, waits=False) as is_locked, contextlib.suppress(OSError):
            if is_locked:
                for path in sorted(_own_files(entry), key=lambda path: path.name == "lock"):
                    path.unlink()
                excess -= size
                entry.rmdir()


def _own_files(entry: Path) -> list[Path]:
    return [path for path in entry.iterdir() if _OWN_FILE.fullmatch(path.name)]


def _intact_library(entry: Path) -> Library | None:
    """A library is named by its checksum, since loading a damaged one may crash the process."""
    guards = entry / "guards"
    with contextlib.suppress(OSError):
        for path in entry.glob("*.so"):
            if path.stem == _checksum(path, guards):
                return Library(str(path), guards.read_text())
    return None


def _stored(built: Library, entry: Path) -> Library:
    try:
        (guards := entry / "guards").write_text(built.guards)
        copy = Path(shutil.copyfile(built.path, entry / "incomplete"))
        return built._replace(path=str(copy.replace(entry / f"{_checksum(copy, guards)}.so")))
    except OSError:
        return built


def _checksum(*paths: Path) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:32]


@functools.cache
def _environment() -> str:
    """Describe all else that a kernel's code depends on: versions, the CPU and our own sources."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else platform.processor()
    cpu = sorted(set(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", text, re.M)))
    modules = (Path(updates.__file__), Path(torch_internals.__file__))
    own = [path for path in Path(__file__).parent.iterdir() if path.suffix in (".py", ".h")]
    sources = [*sorted(own), *modules]
    versions = torch.__version__, torch.version.git_version, sys.version, platform.libc_ver()
    chip = platform.machine(), cpu or text, torch.backends.cpu.get_cpu_capability()
    return repr((versions, chip, [_checksum(source) for source in sources]))
