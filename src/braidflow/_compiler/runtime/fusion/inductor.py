"""Compile a function of tensors with Inductor, and keep the kernel in a cache on disk.

A CPU kernel is one shared library, which later processes load without importing Inductor. If
compiling is not possible, a warning says why, once, and the caller stays on ATen's kernels.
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
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._eager.optim import updates
from braidflow._tensor.comm import world

Kernel = Callable[[list[Tensor]], list[Tensor]]

_kernels: dict[str, Kernel | None] = {}
_warned: set[str] = set()


def kernel(
    function: Callable[..., list[Tensor]],
    operands: list[Tensor],
    text: str,
    announce: Callable[[], AbstractContextManager[None]],
) -> Kernel | None:
    """Return the function compiled for operands like these, or None if Inductor fails.

    `text` must tell the function from all others. `announce` is entered while Inductor runs.
    """
    specs = [(tuple(t.shape), t.stride(), t.dtype, t.device) for t in operands]
    description = f"{text}\n{specs}\n{torch.get_num_threads()} {torch.get_default_dtype()}"

    def compiled(compile_with: Callable[..., object]) -> object:
        with announce(), _outside_the_step():
            return compile_with(function, [_stand_in(tensor) for tensor in operands])

    if description not in _kernels:
        try:
            _kernels[description] = _load(description, compiled, operands)
        except Exception as error:  # Inductor's errors have no common class.
            warn_once("part of a step stays on ATen's kernels, since Inductor failed", error)
            _kernels[description] = None
    found = _kernels[description]
    return found and _with_own_results(found)


def cpp_compiler() -> str | None:
    """Return the compiler that Inductor would call, if it exists."""
    return shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))


def is_usable() -> bool:
    found = cpp_compiler() is not None
    if not found and world.get_local_rank() == 0:
        warn_once(
            "kernel fusion needs a C++ compiler, so graphs stay on ATen's kernels: install g++, or "
            "name a compiler in $CXX"
        )
    return found


def warn_once(problem: str, error: Exception | None = None) -> None:
    if problem not in _warned:
        _warned.add(problem)
        cause = error and "".join(f": {type(error).__name__}: {error}".splitlines()[:1])
        warnings.warn(f"{problem}{cause or ''}", RuntimeWarning, stacklevel=1)


class Progress:
    """Says how far the compiling of a job's kernels has come. Cached kernels pass in silence."""

    def __init__(self, job: str) -> None:
        self._job, self._count = job, 0

    def add(self) -> int:
        """Count a fused region, and return its number."""
        self._count += 1
        return self._count

    @contextlib.contextmanager
    def compiling(self, number: int) -> Iterator[None]:
        line = f"braidflow: compiling fused kernel {number} of {self._count} for {self._job}"
        on_terminal = sys.stderr.isatty()
        print(line, end="\r" if on_terminal else "\n", file=sys.stderr, flush=True)
        try:
            yield
        finally:
            if on_terminal:
                print(" " * len(line), end="\r", file=sys.stderr, flush=True)


def _load(description: str, compiled: Callable[..., Any], operands: list[Tensor]) -> Kernel:
    if any(tensor.is_cuda for tensor in operands):
        on_gpu = compiled(torch_internals.inductor_kernel)
        return lambda tensors: on_gpu(*tensors)
    path = cached_library(description, lambda: str(compiled(torch_internals.inductor_library)))
    return torch_internals.load_inductor_library(path)


def _stand_in(tensor: Tensor) -> Tensor:
    """Return an untouched tensor of the same strides, which is no view and no parameter."""
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


@contextlib.contextmanager
def _outside_the_step() -> Iterator[None]:
    """Leave the modes under which a step runs, and keep its random state."""
    with torch_internals.default_dispatch(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        yield


def _with_own_results(run: Kernel) -> Kernel:
    """Clone results that alias an operand or each other, since later ops write in place."""
    shared: list[int] | None = None

    def call(tensors: list[Tensor]) -> list[Tensor]:
        nonlocal shared
        results = run(tensors)
        if shared is None:
            places = [tensor.untyped_storage().data_ptr() for tensor in (*tensors, *results)]
            first = len(tensors)
            shared = [n - first for n in range(first, len(places)) if places.index(places[n]) < n]
        for position in shared:
            results[position] = results[position].clone()
        return results

    return call


def cached_library(description: str, build: Callable[[], str]) -> str:
    """Return the path of the library that `build` makes, calling it only if the cache has none."""
    key = hashlib.sha256(f"{_environment()}\n{description}".encode()).hexdigest()
    entry = _cache_folder() / key
    if (found := _intact_library(entry)) is not None:
        return found
    with contextlib.ExitStack() as stack:
        try:
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            entry.mkdir(exist_ok=True)
            # Ranks with the same region wait here for the first, instead of compiling as well.
            # Some versions of filelock would wait for ever on a file system without locks.
            fcntl.flock(stack.enter_context(open(entry / "lock", "w")), fcntl.LOCK_EX)
        except OSError:
            return build()
        return _intact_library(entry) or _stored(build(), entry)


def _cache_folder() -> Path:
    from platformdirs.unix import Unix  # The same folder on macOS as on Linux.

    root = os.environ.get("BRAIDFLOW_CACHE_DIR") or Unix("braidflow").user_cache_dir
    return Path(root, "kernels")


def _intact_library(entry: Path) -> str | None:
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
def _environment() -> str:
    """Describe all else that a kernel's code depends on: versions, the CPU and our own sources."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else platform.processor()
    cpu = sorted(set(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", text, re.M)))
    modules = (Path(updates.__file__), Path(torch_internals.__file__))
    sources = [*sorted(Path(__file__).parent.glob("*.py")), *modules]
    versions = torch.__version__, torch.version.git_version, sys.version, platform.libc_ver()
    chip = platform.machine(), cpu or text, torch.backends.cpu.get_cpu_capability()
    return repr((versions, chip, [_checksum(source) for source in sources]))
