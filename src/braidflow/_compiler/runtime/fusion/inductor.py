"""Compile a function of tensors with Inductor, and keep the kernel in a cache on disk.

A CPU kernel is one shared library, which later processes load without importing Inductor. If
compiling is not possible, a warning says why, once, and the caller stays on ATen's kernels.

A kernel for symbolic sizes comes with guards, which hold all that Inductor has assumed of them.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.progress import ProgressLine
from braidflow._base.sizes import admits
from braidflow._compiler.runtime.fusion import kernel_cache
from braidflow._tensor.comm import world

Kernel = Callable[[list[Tensor]], list[Tensor]]
Announce = Callable[[], AbstractContextManager[None]]
"""Makes a context that is entered while Inductor runs."""

MOST_VARIANTS = 6
"""How many kernels one function may have. Sizes that fail the guards of all stay on ATen."""
_SMALLEST_HINT_BITS = 6


class Compiled(NamedTuple):
    kernel: Kernel
    guards: str


_kernels: dict[str, list[Compiled | None]] = {}
"""None stands for a failure, after which no more is compiled."""
_warned: set[str] = set()


def kernel(
    function: Callable[..., list[Tensor]],
    examples: Callable[[Sequence[Any]], list[Tensor]],
    text: str,
    device: torch.device,
    announce: Announce,
    sizes: Sequence[int] = (),
) -> Kernel | None:
    """Return the function compiled for some values of its sizes, or None if it cannot be.

    `examples` makes new operands from symbols for the `sizes`, each of which is at least 2.
    `text` must tell the function and its operands from all others.
    """
    description = f"{text}\n{device} {torch.get_num_threads()} {torch.get_default_dtype()}"
    variants = _kernels.setdefault(description, [])
    for variant in filter(None, variants):
        if admits([variant.guards], sizes):
            return variant.kernel

    def compiled(hints: Sequence[int], compile_with: Callable[..., object]) -> tuple[object, str]:
        with announce(), _outside_the_step():
            if not hints:
                return compile_with(function, examples(())), "True"
            fake_mode, symbols, guards = torch_internals.symbolic_examples(hints)
            with fake_mode:
                operands = examples(symbols)
            return compile_with(function, operands), guards()

    for hints in dict.fromkeys([_rounded(sizes), tuple(sizes)]):
        if None in variants or len(variants) >= MOST_VARIANTS:
            break
        try:
            run, guards = _load(
                f"{description} {hints}", functools.partial(compiled, hints), device
            )
        except Exception as error:  # Inductor's errors have no common class.
            if hints == tuple(sizes):  # Rounded sizes may just not fit each other.
                variants.append(None)
                warn_once("part of a step stays on ATen's kernels, since Inductor failed", error)
            continue
        made = Compiled(_with_own_results(run), guards)
        if all(each and each.guards != guards for each in variants):
            variants.append(made)
        if admits([guards], sizes):
            return made.kernel
    return None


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


def _load(description: str, compiled: Callable[..., Any], device: torch.device) -> Compiled:
    if device.type == "cuda":
        on_gpu, guards = compiled(torch_internals.inductor_kernel)
        return Compiled(lambda tensors: on_gpu(*tensors), guards)

    def build() -> kernel_cache.Library:
        return kernel_cache.Library(*compiled(torch_internals.inductor_library))

    with kernel_cache.library(description, build) as found:
        return Compiled(torch_internals.load_inductor_library(found.path), found.guards)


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
