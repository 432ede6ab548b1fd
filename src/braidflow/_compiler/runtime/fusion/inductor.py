"""Compile a function of tensors with Inductor, and keep the kernel in a cache on disk.

A CPU kernel lies in a shared library, which later processes load without importing Inductor. If
compiling is not possible, a warning says why, once, and the caller stays on ATen's kernels.

A kernel for symbolic sizes comes with guards, which hold all that Inductor has assumed of them.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.collector import collector_paused
from braidflow._base.progress import ProgressLine
from braidflow._base.sizes import admits
from braidflow._compiler.runtime.fusion import kernel_cache, native
from braidflow._compiler.runtime.fusion.native import Kernel
from braidflow._tensor.comm import world

MOST_VARIANTS = 6
"""How many kernels one function may have. Sizes that fail the guards of all stay on ATen."""
_SMALLEST_HINT_BITS = 6


class Request(NamedTuple):
    """A function to compile."""

    function: Callable[..., list[Tensor]]
    examples: Callable[[Sequence[Any]], list[Tensor]]
    """Makes new operands from symbols for the `sizes`."""
    text: str
    """Tells the function and its operands from all others."""
    device: torch.device
    sizes: Sequence[int] = ()
    """Each is at least 2."""
    announce: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """Makes a context that is entered while Inductor runs."""

    def description(self, *hints: int) -> str:
        settings = torch.get_num_threads(), torch.get_default_dtype()
        return f"{self.text}\n{self.device} {settings} {hints}"

    def compiled(self, hints: Sequence[int], compile_with: Callable[..., Any]) -> tuple[Any, str]:
        """Return what the compiler makes of it for these values of the sizes, and the guards."""
        with self.announce(), _outside_the_step():
            if not hints:
                return compile_with(self.function, self.examples(())), "True"
            fake_mode, symbols, guards = torch_internals.symbolic_examples(hints)
            with fake_mode:
                operands = self.examples(symbols)
            return compile_with(self.function, operands), guards()


class Compiled(NamedTuple):
    kernel: Kernel
    guards: str


_kernels: dict[str, list[Compiled | None]] = {}
"""None stands for a failure, after which no more is compiled."""
_foreseen: dict[str, Compiled | None] = {}
"""The kernels that were built before anyone asked for them. None stands for a failure."""
_warned: set[str] = set()


def kernel(request: Request, upcoming: Iterable[Request] = ()) -> Kernel | None:
    """Return the compiled function, or None if there can be none.

    If the C++ compiler has to run, it also builds the `upcoming` kernels. Those are only guesses.
    """
    if found := _known(request):
        return found
    variants, sizes = _kernels.setdefault(request.description(), []), tuple(request.sizes)
    for hints in dict.fromkeys([_rounded(sizes), sizes]):
        if None in variants or len(variants) >= MOST_VARIANTS:
            break
        try:
            run, guards = _load(request, hints, upcoming)
        except Exception as error:  # Inductor's errors have no common class.
            if hints == sizes:  # Rounded sizes may just not fit each other.
                variants.append(None)
                warn_once("part of a step stays on ATen's kernels, since Inductor failed", error)
            continue
        made = Compiled(_with_own_results(run), guards)
        if all(each and each.guards != guards for each in variants):
            variants.append(made)
        if admits([guards], sizes):
            return made.kernel
    return None


def _known(request: Request) -> Kernel | None:
    variants = filter(None, _kernels.get(request.description(), ()))
    return next((each.kernel for each in variants if admits([each.guards], request.sizes)), None)


def _rounded(sizes: Sequence[int]) -> tuple[int, ...]:
    """Choose the sizes for which Inductor tunes a kernel, and by which the cache knows it.

    Runs on other data then find it. They are odd and distinct, to equal nothing by chance.
    """
    bits = (max((size - 1).bit_length(), _SMALLEST_HINT_BITS) for size in sizes)
    return tuple([2**each - 1 - 2 * (at % 16) for at, each in enumerate(bits)])


def cpp_compiler() -> str | None:
    """Return the compiler that Inductor would call, if it exists."""
    return shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))


def is_usable() -> bool:
    kernel_cache.size_limit()  # A bad value is an error here, and not a failure to compile.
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
        line = ProgressLine(f"compiling fused kernel {number} of {self._count} for {self._job}")
        with contextlib.closing(line):
            line.update()
            yield


def _load(request: Request, hints: tuple[int, ...], upcoming: Iterable[Request]) -> Compiled:
    if request.device.type == "cuda":
        on_gpu, guards = request.compiled(hints, torch_internals.inductor_kernel)
        return Compiled(lambda tensors: on_gpu(*tensors), guards)
    description = request.description(*hints)
    if ready := _foreseen.pop(description, None):
        return ready
    with contextlib.ExitStack() as stack:

        def build() -> kernel_cache.Library:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="braidflow-"))
            return _build(request, hints, upcoming, folder)

        found = stack.enter_context(kernel_cache.library(description, build))
        return Compiled(native.load(found.path, description), found.guards)


@collector_paused()
def _build(
    request: Request, hints: tuple[int, ...], upcoming: Iterable[Request], folder: str
) -> kernel_cache.Library:
    """Return the request's library. Store and load the upcoming kernels, which it holds too."""
    own = request.description(*hints)
    code, own_guards = request.compiled(hints, torch_internals.inductor_code)
    codes, guards, variants = {own: code}, {}, [(request.description(), own_guards)]
    for other in upcoming:
        text, key = other.description(), other.description(*(rounded := _rounded(other.sizes)))
        if key == own or key in _foreseen or other.device.type != "cpu" or _known(other):
            continue
        is_served = any(text == each and admits([held], other.sizes) for each, held in variants)
        if not is_served and not kernel_cache.has(key):
            _foreseen[key] = None
            with contextlib.suppress(Exception):  # If it is ever asked for, it will fail again.
                codes[key], guards[key] = other.compiled(rounded, torch_internals.inductor_code)
                variants.append((text, guards[key]))
    try:
        path = native.build(codes, folder)
    except Exception:
        if not guards:
            raise
        return kernel_cache.Library(native.build({own: code}, folder), own_guards)
    for key, text in guards.items():
        with kernel_cache.added(key, kernel_cache.Library(path, text)) as stored:
            _foreseen[key] = Compiled(native.load(stored.path, key), stored.guards)
    return kernel_cache.Library(path, own_guards)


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
