"""Choose the tiles for attention on the CPU, so that they hold only the live queries."""

from __future__ import annotations

import torch
from torch import Tensor

from braidflow._base.sizes import estimate
from braidflow._compiler.ir.plan import Instruction, Register, spec_of
from braidflow._compiler.runtime.attention import TILED
from braidflow._compiler.runtime.attention_tiles import Tile

FEWEST_MULTIPLICATIONS = 1 << 19
"""For the scores of one sequence. With fewer, a call for each costs more than is saved."""
FEWEST_QUERIES, MOST_TILES = 48, 6
"""Smaller tiles would skip more of a causal mask, but each adds to the keys' gradients."""


def on_tiles(attention: Instruction, is_causal: bool, tiles: Register) -> Instruction | None:
    """Return the instruction that runs an attention, or its backward, on tiles, if that pays."""
    has_mask = attention.kwargs.get("attn_mask") is not None
    if attention.op not in TILED or has_mask == is_causal:
        return None
    _, heads, length, width = map(estimate, spec_of(attention.inputs[0]).shape)
    # The kernel's backward gives each thread whole heads.
    if heads * length**2 * width < FEWEST_MULTIPLICATIONS or heads < torch.get_num_threads():
        return None
    arguments = [tiles, *attention.inputs, *[None] * is_causal, attention.kwargs.get("scale")]
    return Instruction.calling(TILED[attention.op], arguments, attention.outputs, attention.origin)


def tiles_for(queries: Tensor, visible: Tensor | None, is_causal: bool) -> list[Tile]:
    """Cover the flagged queries of each sequence. `visible` is by sequence, query and key."""
    (count, length), tiles = queries.shape, list[Tile]()
    for number in range(count):
        (start, stop), sequence = _span(queries[number]), slice(number, number + 1)
        if start == stop:
            continue
        if visible is None or is_causal:  # A triangle starts at the tile's first query and key.
            keys = slice(0, stop if is_causal else length)
            tiles.append(Tile(sequence, slice(0 if is_causal else start, stop), keys))
            continue
        sees = visible.expand(count, length, length)[number]
        parts = max(1, min((stop - start) // FEWEST_QUERIES, MOST_TILES))
        for part in range(parts):
            first, last = (start + (stop - start) * n // parts for n in (part, part + 1))
            low, high = _span(sees[first:last].any(0))
            keys = slice(low, max(high, 1))
            if part and tiles[-1].keys == keys:
                first = tiles.pop().queries.start
            tiles.append(Tile(sequence, slice(first, last), keys))
    return tiles


def _span(flags: Tensor) -> tuple[int, int]:
    (found,) = flags.nonzero(as_tuple=True)
    return (int(found[0]), int(found[-1]) + 1) if len(found) else (0, 0)
