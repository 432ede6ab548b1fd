"""Attention on the CPU for the live queries alone, a block at a time, on the keys that each sees.

A block's queries get the results that they would get among all others. The rest get zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braidflow._base.sizes import estimate
from braidflow._compiler.ir.plan import Instruction, spec_of

aten = torch.ops.aten
_ATTEND = aten._scaled_dot_product_flash_attention_for_cpu.default
_ATTEND_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default

FEWEST_MULTIPLICATIONS = 1 << 19
"""For the scores of one sequence. With fewer, a call for each costs more than is saved."""
FEWEST_QUERIES, MOST_BLOCKS = 48, 6
"""Smaller blocks would skip more of a causal mask, but each adds to the keys' gradients."""


class Block(NamedTuple):
    sequence: slice
    queries: slice
    keys: slice


def blocks_of(queries: Tensor, visible: Tensor | None, is_causal: bool) -> list[Block]:
    """Cover the flagged queries of each sequence. `visible` is by sequence, query and key."""
    (count, length), blocks = queries.shape, list[Block]()
    for number in range(count):
        start, stop = _span(queries[number])
        sequence = slice(number, number + 1)
        if start < stop and is_causal:  # The kernel's triangle starts at its first query and key.
            blocks.append(Block(sequence, slice(0, stop), slice(0, stop)))
        elif start < stop and visible is None:
            blocks.append(Block(sequence, slice(start, stop), slice(0, length)))
        elif start < stop and visible is not None:
            sees = visible.expand(count, length, length)[number]
            parts = max(1, min((stop - start) // FEWEST_QUERIES, MOST_BLOCKS))
            for part in range(parts):
                first, last = (start + (stop - start) * n // parts for n in (part, part + 1))
                low, high = _span(sees[first:last].any(0))
                keys = slice(low, max(high, 1))
                if part and blocks[-1].keys == keys:
                    first = blocks.pop().queries.start
                blocks.append(Block(sequence, slice(first, last), keys))
    return blocks


def _span(flags: Tensor) -> tuple[int, int]:
    (found,) = flags.nonzero(as_tuple=True)
    return (int(found[0]), int(found[-1]) + 1) if len(found) else (0, 0)


def attend(
    blocks: Sequence[Block], q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
) -> list[Tensor]:
    result, wide = torch.zeros_like(q), torch.promote_types(q.dtype, torch.float32)
    log_sums = q.new_zeros(q.shape[:3], dtype=wide)
    for block in blocks:
        queries, keys = _indices(block)
        found = _ATTEND(q[queries], k[keys], v[keys], *args, **_with_mask(kwargs, block, q))
        result[queries], log_sums[queries] = found
    return [result, log_sums]


def attend_backward(
    blocks: Sequence[Block],
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *args: Any,
    **kwargs: Any,
) -> list[Tensor]:
    result, log_sums, *rest = args
    of_q, of_k, of_v = map(torch.zeros_like, (q, k, v))
    for block in blocks:
        queries, keys = _indices(block)
        operands = grad[queries], q[queries], k[keys], v[keys], result[queries], log_sums[queries]
        found = _ATTEND_BACKWARD(*operands, *rest, **_with_mask(kwargs, block, q))
        of_q[queries] = found[0]
        of_k[keys].add_(found[1])
        of_v[keys].add_(found[2])
    return [of_q, of_k, of_v]


def _indices(block: Block) -> list[tuple[slice, ...]]:
    return [(block.sequence, slice(None), rows) for rows in (block.queries, block.keys)]


def _with_mask(kwargs: dict[str, Any], block: Block, q: Tensor) -> dict[str, Any]:
    if (mask := kwargs.get("attn_mask")) is None:
        return kwargs
    count, _, length, _ = q.shape
    part = mask.expand(count, -1 if mask.ndim == 4 else 1, length, length)
    return kwargs | {"attn_mask": part[block.sequence, :, block.queries, block.keys]}


def kernel_for(attention: Instruction) -> Any:
    """Return the function that takes blocks and the instruction's arguments, if that is faster."""
    _, heads, length, width = map(estimate, spec_of(attention.inputs[0]).shape)
    # The kernel's backward gives each thread whole heads.
    if heads * length**2 * width < FEWEST_MULTIPLICATIONS or heads < torch.get_num_threads():
        return None
    return _KERNELS.get(attention.op)


_KERNELS: dict[object, object] = {_ATTEND: attend, _ATTEND_BACKWARD: attend_backward}
