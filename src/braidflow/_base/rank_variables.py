"""This process's place in the run, as the launcher's environment variables give it."""

from __future__ import annotations

import contextlib
import difflib
import functools
import os
import warnings
from collections.abc import Iterator
from typing import NamedTuple

_REQUIRED = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK")
_TASKS = (
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "srun"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "mpirun"),
)
_PREFIX = "BRAIDFLOW_"
_CHOICES = {
    "CACHE_DIR": None,
    "CACHE_MB": None,
    "CLUSTER": None,
    "KEEP_MEMORY": ("0", "1"),
    "MATMUL": ("auto", "aten", "onednn", "openblas"),
    "SHARED_MEMORY": ("0", "1"),
    "TIMEOUT": None,
}
"""Our own variables. Those without choices are checked where they are read."""


class _Identity(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


_pretended: list[_Identity] = []


@contextlib.contextmanager
def pretending(size: int) -> Iterator[None]:
    """Act as rank 0 of a simulated run of `size` ranks, of which the others do not exist."""
    _pretended.append(_Identity(0, size, 0, size))
    try:
        yield
    finally:
        _pretended.pop()


def is_pretending() -> bool:
    return bool(_pretended)


def _identity() -> _Identity:
    return _pretended[-1] if _pretended else _from_environment()


@functools.cache
def _from_environment() -> _Identity:
    if mistake := misspelt_variable():
        raise ValueError(mistake)
    missing = [name for name in _REQUIRED if name not in os.environ]
    if missing:
        if len(missing) < len(_REQUIRED):
            warnings.warn(f"{', '.join(missing)} not set: running as one process", stacklevel=4)
        _warn_of_lone_tasks()
        return _Identity(0, 1, 0, 1)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    return _Identity(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", size)))


def misspelt_variable() -> str | None:
    """Describe the first misspelt `BRAIDFLOW_` name or value. Very different names are ignored."""
    for variable, value in os.environ.items():
        if not variable.upper().startswith(_PREFIX):
            continue
        name = variable.upper().removeprefix(_PREFIX)
        near = difflib.get_close_matches(name, _CHOICES, 1, 0.8)
        near += [known for known in _CHOICES if known.startswith(f"{name}_")]
        if near and variable != _PREFIX + near[0]:
            return f"the variable {variable} sets nothing: rename it to {_PREFIX}{near[0]}"
        if near and value and (choices := _CHOICES[near[0]]) and value not in choices:
            return f"{variable} is {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}"
    return None


def _warn_of_lone_tasks() -> None:
    """Warn if Slurm or MPI has started several processes that lack the rank variables."""
    for count, number, launcher in _TASKS:
        if os.environ.get(count, "1") != "1" and os.environ.get(number) == "0":
            warnings.warn(
                f"{launcher} has started {os.environ[count]} processes that do not know of each "
                "other, so each runs alone: have it start `braidflow run`, once for each host",
                stacklevel=5,
            )


def get_rank() -> int:
    """Return this process's number, from 0."""
    return _identity().rank


def get_world_size() -> int:
    """Return the number of processes in the run."""
    return _identity().world_size


def get_local_rank() -> int:
    """Return this process's number on its own host, which also selects its GPU."""
    return _identity().local_rank


def get_local_world_size() -> int:
    """Return the number of processes on this host."""
    return _identity().local_world_size


def get_node_size() -> int:
    """Return the number of hosts in the run."""
    return max(1, get_world_size() // _identity().local_world_size)
