"""Save and restore random generators.

One generator's state is JSON. That of the default generators is a tensor with a row for each rank.
"""

from __future__ import annotations

import array
import json
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash

from braidflow._base import torch_internals
from braidflow._tensor.comm import world
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout, Placement, Split
from braidflow._tensor.local import tag

_GPU_BYTES = 17  # A row ends in a flag for a GPU in use, then that generator's seed and offset.
_OTHERS_BYTES = 1 << 14  # Of JSON, padded with spaces.

DEFAULT_NAMES = frozenset({"torch", "python", "numpy"})


def defaults() -> dict[str, Any]:
    """Return the default generators. `random` and `np.random` stand for their global ones."""
    return {"torch": torch.default_generator, "python": random, "numpy": np.random}


def is_generator(value: object) -> bool:
    kinds = torch.Generator, random.Random, np.random.Generator, np.random.RandomState
    return isinstance(value, kinds)


def state_of(generator: Any) -> object:
    """Return a generator's state as JSON values, which are quick to compare."""
    if isinstance(generator, torch.Generator):
        with torch_internals.real_tensors():
            return generator.get_state().numpy().tobytes().hex()
    if generator is random or isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return [version, array.array("I", words).tobytes().hex(), gauss]
    if isinstance(generator, np.random.Generator):
        return _packed(generator.bit_generator.state)
    return _packed(generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        with torch_internals.real_tensors():
            generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(array.array("I", bytes.fromhex(state[1]))), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _unpacked(state)
    else:
        generator.set_state(_unpacked(state))


def _packed(state: object) -> object:
    if isinstance(state, np.ndarray):
        return [state.dtype.str, state.tobytes().hex()]
    return {key: _packed(item) for key, item in state.items()} if type(state) is dict else state


def _unpacked(state: object) -> Any:
    if type(state) is list:
        return np.frombuffer(bytes.fromhex(state[1]), state[0])
    return {key: _unpacked(item) for key, item in state.items()} if type(state) is dict else state


def capture(is_global: bool) -> torch.Tensor:
    """Return the state of PyTorch's default generators. Each rank holds its own row."""
    with torch_internals.real_tensors():
        gpu = torch.zeros(_GPU_BYTES, dtype=torch.uint8, device="cpu")
        if torch.cuda.is_initialized():
            gpu[0], gpu[1:] = 1, torch.cuda.get_rng_state()
        row = torch.cat([torch.get_rng_state(), gpu])[None]
        return _with_other_ranks(row) if is_global else tag(row)


def capture_others() -> torch.Tensor:
    """Return the state of Python's and NumPy's default generators, with a row for each rank."""
    text = json.dumps({name: state_of(defaults()[name]) for name in ("python", "numpy")})
    with torch_internals.real_tensors():
        row = torch.frombuffer(bytearray(text.encode().ljust(_OTHERS_BYTES)), dtype=torch.uint8)
        return _with_other_ranks(row[None])


def _with_other_ranks(row: torch.Tensor) -> GlobalTensor:
    spec = TensorSpec.dense((world.get_world_size(), row.shape[1]), row.dtype, row.device)
    return GlobalTensor._of(row, spec, Layout(Placement.all("cpu"), [Split(0)]))


def restorer(saved: torch.Tensor) -> Callable[[], None]:
    """Check a state from `capture`, and return the function that restores it.

    On more ranks than saved, generators that were alike stay alike. If they differed, each new
    rank gets a seed of its own.
    """
    rows = torch.from_numpy(
        saved.numpy() if isinstance(saved, GlobalTensor) else saved.cpu().numpy()
    )
    rank = world.get_rank()
    row = rows[rank % len(rows)].clone()
    cpu, gpu = row[:-_GPU_BYTES].clone(), row[-_GPU_BYTES:]
    torch.Generator().set_state(cpu)

    def restore() -> None:
        if rank >= len(rows) and not bool((rows == row).all()):
            torch.manual_seed(xxhash.xxh3_64_intdigest(row.numpy().data, seed=rank))
            return
        torch.set_rng_state(cpu)
        if gpu[0] and torch.cuda.is_available():
            torch.cuda.set_rng_state(gpu[1:].clone())

    return restore


def others_restorer(saved: torch.Tensor) -> Callable[[], None]:
    """Like `restorer`, for a state from `capture_others`."""
    rows, rank = [json.loads(row.tobytes()) for row in saved.numpy()], world.get_rank()

    def restore() -> None:
        for name, state in rows[rank % len(rows)].items():
            set_state(defaults()[name], state)
            if rank >= len(rows) and any(row[name] != state for row in rows):
                defaults()[name].seed(xxhash.xxh32_intdigest(json.dumps(state).encode(), seed=rank))

    return restore
