"""Keep compiled kernels on disk, by everything that their code depends on."""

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
from collections.abc import Callable
from pathlib import Path

import torch

from braidflow._base import torch_internals


def library(description: str, build: Callable[[], str]) -> str:
    """Return the path of the library that `build` makes, calling it only if there is none."""
    key = hashlib.sha256(f"{_surroundings()}\n{description}".encode()).hexdigest()
    folder = _folder()
    if (found := _intact(folder / key)) is not None:
        return found
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / key).mkdir(exist_ok=True)
            # Ranks with the same stretch wait here for the first, instead of compiling as well.
            fcntl.flock(stack.enter_context(open(folder / key / "lock", "w")), fcntl.LOCK_EX)
        except OSError:
            return build()
        return _intact(folder / key) or _stored(build(), folder / key)


def _folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("BRAIDFLOW_CACHE_DIR") or Path(caches, "braidflow"), "kernels")


def _intact(entry: Path) -> str | None:
    """A library is named by its checksum, since loading a damaged one may crash the process."""
    return next((str(path) for path in entry.glob("*.so") if path.stem == _checksum(path)), None)


def _stored(built: str, entry: Path) -> str:
    try:
        copy = Path(shutil.copyfile(built, entry / "incomplete"))
        return str(copy.replace(entry / f"{_checksum(copy)}.so"))
    except OSError:
        return built


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:32]


@functools.cache
def _surroundings() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else platform.processor()
    cpu = sorted(set(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", text, re.M)))
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(torch_internals.__file__)]
    versions = torch.__version__, torch.version.git_version, sys.version, platform.libc_ver()
    chip = platform.machine(), cpu or text, torch.backends.cpu.get_cpu_capability()
    return repr((versions, chip, [_checksum(source) for source in sources]))
