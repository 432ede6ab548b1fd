"""Masked attention on the CPU, without the scores that its mask rules out.

PyTorch's kernel computes every score and then adds the mask. Here it runs on tiles: each block of
queries, with the range of keys that any of them sees.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

BLOCK = 32
"""The kernel's own block of queries. A tile has a whole number of them."""
FEWEST_QUERIES = 129
CALL_COST = 1 << 18
"""What one more call costs, in scores times the heads' width."""
_USUAL_BLOCKS, _MOST_TILES = 3, 6
_MOST_KEPT = 0.8
"""With more of the work left, copying the tiles' results would cost what they save."""


class Tile(NamedTuple):
    rows: slice
    """Of the batch."""
    queries: slice
    keys: slice


def find_tiles(mask: Tensor, q: Tensor, k: Tensor) -> list[Tile]:
    """Return tiles that hold each query once, with all of its keys, or none if they do not pay."""
    (batch, heads, length, width), keys = q.shape, k.shape[2]
    if length < FEWEST_QUERIES or not (q.numel() and keys):
        return []
    count = min(math.ceil(length / (_USUAL_BLOCKS * BLOCK)), _MOST_TILES)
    size = math.ceil(length / (count * BLOCK)) * BLOCK
    # Threads share out a call's rows and heads, so a call for one row must keep them all busy.
    axes = (0, 1, 2) if k.shape[1] % torch.get_num_threads() else (1, 2)
    blocks = mask.expand(torch.broadcast_shapes(mask.shape, (1, 1, length, keys))).split(size, 2)
    seen = torch.stack([block.amax(axes).view(-1, keys) != -math.inf for block in blocks]).byte()
    ranges = torch.stack([seen.argmax(2), keys - seen.flip(2).argmax(2)], 2).expand(-1, batch, 2)
    tiles, work = [], 0
    for start, by_row in zip(range(0, length, size), ranges.tolist(), strict=True):
        row, stop = 0, min(start + size, length)
        for (first, end), alike in itertools.groupby(by_row):
            rows = slice(row, row := row + len(list(alike)))
            tiles.append(Tile(rows, slice(start, stop), slice(first, end)))
            work += (rows.stop - rows.start) * (stop - start) * (end - first)
    cost = work + len(tiles) * CALL_COST / (heads * width)
    return tiles if cost <= _MOST_KEPT * batch * length * keys else []


def tiled_attention(
    tiles: list[Tile], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return the result, and the logarithm of each query's sum. Queries in no tile get zeros.

    Without a mask, each tile is causal.
    """
    if not tiles:
        return FORWARD(q, k, v, attn_mask=mask, scale=scale)
    out, mask = torch.zeros_like(q), _for_every_score(mask, q, k)
    log_sums = _zeros(q[..., :1]).squeeze(3)
    for rows, queries, keys in tiles:
        own, seen = (rows, slice(None), queries), (rows, slice(None), keys)
        operands, part = (q[own], k[seen], v[seen]), None if mask is None else mask[(*own, keys)]
        out[own], log_sums[own] = FORWARD(*operands, 0.0, part is None, attn_mask=part, scale=scale)
    return out, log_sums


def tiled_attention_backward(
    tiles: list[Tile],
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    mask: Tensor | None,
    scale: float | None,
) -> list[Tensor]:
    """Queries at a row's end whose gradient is zero, as padding's is, are left out too."""
    if not tiles:
        return BACKWARD(grad, q, k, v, out, log_sums, 0.0, False, attn_mask=mask, scale=scale)
    totals, mask = [_zeros(q), _zeros(k), _zeros(v)], _for_every_score(mask, q, k)
    is_live = grad.abs().sum(3).sum(1) != 0
    ends = (is_live * torch.arange(1, q.shape[2] + 1, device=q.device)).amax(1).tolist()
    for rows, queries, keys in tiles:
        if (end := min(queries.stop, max(ends[rows]))) <= queries.start:
            continue
        own, seen = (rows, slice(None), slice(queries.start, end)), (rows, slice(None), keys)
        operands = grad[own], q[own], k[seen], v[seen], out[own], log_sums[own]
        part = None if mask is None else mask[(*own, keys)]
        terms = BACKWARD(*operands, 0.0, part is None, attn_mask=part, scale=scale)
        for total, place, term in zip(totals, (own, seen, seen), terms, strict=True):
            total[place].add_(term)
    return [total.to(q.dtype) for total in totals]


def _for_every_score(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    return None if mask is None else mask.expand(*q.shape[:3], k.shape[2])


def _zeros(like: Tensor) -> Tensor:
    """In at least float32, and with the positions before the heads, as the kernel's results are."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    return like.new_zeros(like.transpose(1, 2).shape, dtype=dtype).transpose(1, 2)
