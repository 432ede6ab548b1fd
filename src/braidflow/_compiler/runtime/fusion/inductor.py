"""Have Inductor compile a function of tensors, or say once why it cannot."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._compiler.runtime.fusion import cache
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
    path = cache.library(description, lambda: str(compiled(torch_internals.inductor_library)))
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
