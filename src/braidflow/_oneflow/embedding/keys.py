"""Arrays of keys: their hashes, their owners, and their distinct values.

Inside this package a key is an int64 with the key's bits, so a 32-bit one is never negative.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from braidflow._base.errors import ArgumentError

Keys = NDArray[np.int64]
Positions = NDArray[np.int64]
Rows = NDArray[np.float32]
Hashes = NDArray[np.uint64]

_KEY_TYPES = {torch.int32: "<i4", torch.int64: "<i8", torch.uint32: "<u4", torch.uint64: "<u8"}
_PRIME_1, _PRIME_2, _PRIME_3 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9
_PRIME_4, _PRIME_5 = 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5


def key_dtype(key_type: torch.dtype) -> np.dtype:
    if key_type not in _KEY_TYPES:
        raise ArgumentError(f"key_type is an integer dtype of 32 or 64 bits, not {key_type}")
    return np.dtype(_KEY_TYPES[key_type])


def widened(ids: NDArray[np.integer]) -> Keys:
    """Return ids of any key type as a flat array of keys."""
    flat = ids.reshape(-1)
    return flat.view(np.int64) if ids.itemsize == 8 else flat.view(np.uint32).astype(np.int64)


def owners(keys: Keys, ranks: int) -> Positions:
    """Return the rank of each key, which is where OneFlow's snapshots keep it."""
    return (xxh64(keys, 1) % np.uint64(ranks)).view(np.int64)


def xxh64(keys: Keys, seed: int) -> Hashes:
    """Return the XXH64 of each key's eight bytes. The xxhash package takes only one at a time."""
    lane = _rotated(keys.view(np.uint64) * np.uint64(_PRIME_2), 31) * np.uint64(_PRIME_1)
    lane ^= np.uint64((seed + _PRIME_5 + 8) % 2**64)
    return scrambled(_rotated(lane, 27) * np.uint64(_PRIME_1) + np.uint64(_PRIME_4))


def scrambled(bits: Hashes) -> Hashes:
    """Make each bit depend on all the others. This is the last step of XXH64."""
    bits = (bits ^ (bits >> np.uint64(33))) * np.uint64(_PRIME_2)
    bits ^= bits >> np.uint64(29)
    bits *= np.uint64(_PRIME_3)
    bits ^= bits >> np.uint64(32)
    return bits


def _rotated(bits: Hashes, places: int) -> Hashes:
    return (bits << np.uint64(places)) | (bits >> np.uint64(64 - places))


class Distinct(NamedTuple):
    """What `numpy.unique` gives, which needs a stable sort for it and is several times slower."""

    keys: Keys
    first: Positions
    """Where each of them first occurs."""
    inverse: Positions
    """For each of the given keys, its position in `keys`."""

    @classmethod
    def of(cls, keys: Keys) -> Distinct:
        order = np.argsort(keys)
        ordered, is_new = keys[order], np.ones(len(keys), bool)
        is_new[1:] = ordered[1:] != ordered[:-1]
        starts, inverse = np.flatnonzero(is_new), np.empty_like(order)
        inverse[order] = np.cumsum(is_new) - 1
        return cls(ordered[starts], np.minimum.reduceat(order, starts), inverse)
