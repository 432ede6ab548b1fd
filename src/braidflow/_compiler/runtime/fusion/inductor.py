"""Have Inductor compile a function of tensors, or say once why it cannot."""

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

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._tensor.comm import world

Kernel = Callable[[list[Tensor]], list[Tensor]]
_kernels: dict[str, Kernel | None] = {}
_warned: set[str] = set()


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


def kernel(
    function: Callable[..., list[Tensor]],
    operands: list[Tensor],
    text: str,
    announce: Callable[[], AbstractContextManager[None]],
) -> Kernel | None:
    """`text` must tell the function from all others."""
    specs = [(tuple(t.shape), t.stride(), t.dtype, t.device) for t in operands]
    description = f"{text}\n{specs}\n{torch.get_num_threads()} {torch.get_default_dtype()}"

    def compiled(compile_with: Callable[..., object]) -> object:
        with announce(), _as_in_a_script():
            return compile_with(function, [_stand_in(tensor) for tensor in operands])

    if description not in _kernels:
        try:
            _kernels[description] = _load(description, compiled, operands)
        except Exception as error:  # Inductor's faults have no common class.
            warn_once("part of a step stays on ATen's kernels, since Inductor failed", error)
            _kernels[description] = None
    found = _kernels[description]
    return found and _with_own_results(found)


def _load(description: str, compiled: Callable[..., object], operands: list[Tensor]) -> Kernel:
    if any(tensor.is_cuda for tensor in operands):
        on_gpu: Callable[..., list[Tensor]] = compiled(torch_internals.inductor_kernel)  # type: ignore[assignment]
        return lambda tensors: on_gpu(*tensors)
    path = library(description, lambda: str(compiled(torch_internals.inductor_library)))
    return torch_internals.load_inductor_library(path)


def _stand_in(tensor: Tensor) -> Tensor:
    """Its memory is never touched. Unlike the tensor, it is no view and no parameter."""
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


@contextlib.contextmanager
def _as_in_a_script() -> Iterator[None]:
    """Leave the modes under which a step runs."""
    with torch_internals.default_dispatch(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        yield


def _with_own_results(run: Kernel) -> Kernel:
    """Inductor may return one buffer twice, or an operand, where later ops write in place."""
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


def warn_once(problem: str, error: Exception | None = None) -> None:
    if problem not in _warned:
        _warned.add(problem)
        cause = error and "".join(f": {type(error).__name__}: {error}".splitlines()[:1])
        warnings.warn(f"{problem}{cause or ''}", RuntimeWarning, stacklevel=1)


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


class Progress:
    def __init__(self, job: str) -> None:
        self._job, self._count = job, 0

    def add(self) -> int:
        """Count a stretch, and return its number."""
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
