"""Two ops from which ranks compute their own shards of a sequence or of a permutation."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.regions import indices_of
from braidflow._tensor.layout.signatures import Dims, Kernel, Shard, rule

SHUFFLE_ROUNDS = 12
_MIXERS = (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)

_library = torch.library.Library("braidflow", "FRAGMENT")
_library.define("positions(Tensor vector) -> Tensor")
_library.define("shuffled(Tensor positions, Tensor keys, int count) -> Tensor")

positions = torch.ops.braidflow.positions.default
"""Each element's index in the whole of a vector, whose values are not read."""
shuffled = torch.ops.braidflow.shuffled.default
"""Where the permutation of `range(count)` that the keys select takes each position."""


def _positions(vector: torch.Tensor) -> torch.Tensor:
    return torch.arange(len(vector), device=vector.device)


def _shuffled(positions: torch.Tensor, keys: torch.Tensor, count: int) -> torch.Tensor:
    # A Feistel network permutes a square. Applying it again to whatever lands beyond `count`
    # permutes the range, and the spare room lets odd permutations occur.
    side, round_keys = math.isqrt(count) + 3, keys.tolist()
    result = _permuted_square(positions, round_keys, side)
    while len(beyond := (result >= count).nonzero()[:, 0]):
        result[beyond] = _permuted_square(result[beyond], round_keys, side)
    return result


def _permuted_square(cells: torch.Tensor, keys: list[int], side: int) -> torch.Tensor:
    row, column = cells // side, cells % side
    for key in keys:
        shifts = torch.arange(side, device=cells.device) + key
        for mixer in _MIXERS:
            shifts = shifts * mixer
            shifts ^= (shifts >> 32) & 0xFFFFFFFF
        row, column = column, (shifts % side)[column].add_(row).remainder_(side)
    return row * side + column


def _like_first(vector: torch.Tensor, *args: Any) -> torch.Tensor:
    return vector.new_empty(vector.shape, dtype=torch.int64)


for _name, _kernel in (("positions", _positions), ("shuffled", _shuffled)):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    _library.impl(_name, _like_first, "Meta")


def _own_positions(call: Call, shard: Shard) -> Kernel:
    return Kernel(functools.partial(indices_of, shard.outputs[0][0], call.inputs[0].device), (), {})


@rule("braidflow::positions", _own_positions)
def _positions_rule(call: Call) -> Dims:
    return Dims([[0]], [[0]])


@rule("braidflow::shuffled")
def _shuffled_rule(call: Call) -> Dims:
    return Dims([[0], [None]], [[0]])
