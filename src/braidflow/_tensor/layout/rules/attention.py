"""The rule for fused attention, and its kernel for a rank that holds only some of the queries.

Such a rank has all keys and values. Under a causal mask it calls the op twice for each run of
queries: on the keys before the run, with no mask, and on the run's own square. The two results are
merged by their log-sums. Backward makes the same calls, each with the merged result.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braidflow._tensor.layout.calls import Call, Operand, filled, operands_in
from braidflow._tensor.layout.layout import B, P, Sbp, SequenceSplit, Split
from braidflow._tensor.layout.regions import Runs, Shape, shape_of
from braidflow._tensor.layout.signatures import (
    Dims,
    Grouped,
    Kernel,
    Labels,
    Shard,
    Signature,
    aligned,
    base_name,
    rule,
)

ATTENTIONS = tuple(
    f"_scaled_dot_product_{kind}{direction}"
    for kind in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
    for direction in ("", "_backward")
)
_MASKS = ("attn_mask", "attn_bias")
_LIKE_QUERY = ("query", "out", "grad_out", "grad_out_")
_RANDOM_STATE = ("philox_seed", "philox_offset")
_MASK_ALIGNMENT, _LOG_SUM_ALIGNMENT = 8, 32
"""In elements. The GPU's memory-efficient kernels need both."""


def _queries_kernel(call: Call, shard: Shard) -> Kernel:
    query = call.spec("query").shape
    runs = shard.inputs[call["query"].index][-2]
    if shape_of((runs,)) == query[-2:-1]:
        return Kernel(call.op, call.args, call.kwargs)
    attend = _backward if _is_backward(call) else _forward
    function = functools.partial(attend, call, list(_blocks(call, runs)), shard.output_shapes)
    return Kernel(function, tuple(map(Operand, range(len(call.inputs)))), {})


@rule(" ".join(ATTENTIONS), _queries_kernel)
def attention(call: Call) -> Dims | None:
    query, key = call.spec("query").shape, call.spec("key").shape
    if len(query) != 4 or query[0] != key[0]:
        return None
    # Query heads stay with the key head that they share. A single key head serves every rank.
    shared = key[1] == 1 < query[1]
    heads: dict[int, Hashable] = {query[1]: "heads"}
    if not shared and key[1] != query[1]:
        if query[1] % key[1] or call.spec("value").shape[1] != key[1]:
            return None
        heads = {key[1]: "heads", query[1]: Grouped("heads", query[1] // key[1])}
    names = ["batch", heads[query[1]]]

    def labels(shape: tuple[int, ...]) -> Labels:
        if len(shape) < 3:
            return [None] * len(shape)
        batch = "batch" if shape[0] == query[0] else None
        return [batch, heads.get(shape[1]), *[None] * (len(shape) - 2)]

    return Dims(
        [
            aligned(s.shape, (*query[:3], key[2]), [*names, None, None])
            if Operand(index) == mask_of(call)
            else labels(s.shape)
            for index, s in enumerate(call.inputs)
        ],
        # The GPU kernels also return their random state, which is valid only on this rank.
        [labels(s.shape) if s.ndim >= 3 else None for s in call.outputs],
    )


def mask_of(call: Call) -> Operand | None:
    return next((operand for name in _MASKS for operand in operands_in(call.get(name))), None)


def has_square_mask(call: Call) -> bool:
    """Tell whether the mask has a row for each query."""
    return (mask := mask_of(call)) is not None and call.inputs[mask.index].shape[-2:-1] > (1,)


def by_queries(call: Call, folded: bool) -> Signature | None:
    """Return the signature that splits the queries, and gives each rank all keys and values."""
    query, key, mask = call.spec("query").shape, call.spec("key").shape, mask_of(call)
    is_causal = call["is_causal"]
    if len(query) != 4 or call.get("return_debug_mask"):
        return None
    if is_causal and (mask is not None or query[2] != key[2]):
        return None
    rows = SequenceSplit.of(Split(2), folded=folded)

    def of_log_sums(shape: Shape) -> Sbp:  # They may be padded, or not asked for.
        return SequenceSplit.of(rows, (0, query[2] - shape[2]), folded) if shape[2] else B

    like_query = [call.get(name) for name in _LIKE_QUERY]
    inputs: list[Sbp] = [rows if Operand(i) in like_query else B for i in range(len(call.inputs))]
    if mask is not None and has_square_mask(call):
        inputs[mask.index] = replace(rows, dim=call.inputs[mask.index].ndim - 2)
    if not _is_backward(call):
        others = [B] * (len(call.outputs) - 2)
        return Signature(tuple(inputs), (rows, of_log_sums(call.outputs[1].shape), *others))
    inputs[call["logsumexp"].index] = of_log_sums(call.spec("logsumexp").shape)
    of_mask = inputs[mask.index] if mask is not None and has_square_mask(call) else P
    pairs = zip((rows, P, P, of_mask), call.returns, strict=False)
    return Signature(tuple(inputs), tuple(sbp for sbp, result in pairs if result is not None))


def aligned_mask(mask: Tensor) -> Tensor:
    """Return a mask whose rows start at aligned addresses."""
    *outer, last = mask.stride()
    if last == 1 and not any(step % _MASK_ALIGNMENT for step in (*outer, mask.storage_offset())):
        return mask
    *rows, length = mask.shape
    return mask.new_zeros(*rows, length + -length % _MASK_ALIGNMENT)[..., :length].copy_(mask)


class _Block(NamedTuple):
    """One call of the op: some of the rank's queries, by position in its shard, and some keys."""

    queries: slice
    keys: slice
    is_causal: bool


def _blocks(call: Call, runs: Runs) -> Iterator[_Block]:
    if not call["is_causal"]:
        yield _Block(slice(0, shape_of((runs,))[0]), slice(None), False)
        return
    held = 0
    for start, stop in runs:
        queries = slice(held, held := held + stop - start)
        yield _Block(queries, slice(start, stop), True)
        if start:
            yield _Block(queries, slice(0, start), False)


def _forward(
    call: Call, blocks: Sequence[_Block], shapes: Sequence[Shape], *shards: Tensor
) -> tuple[Any, ...]:
    query = shards[call["query"].index]
    result = _empty(call, 0, shapes)
    log_sums, parts = _empty(call, 1, shapes).fill_(torch.inf), []
    for queries, same in itertools.groupby(blocks, lambda block: block.queries):
        found = [_call_on(call, block, shards, compute_log_sumexp=True) for block in same]
        out, total = found[0][0], _rows(found[0][1], query[:, :, queries].shape[2])
        for other, log_sum, *_ in found[1:]:
            merged = torch.logaddexp(total, _rows(log_sum, total.shape[2]))
            share = (total - merged).exp().view(*total.shape[:3], 1)
            out, total = torch.lerp(other.to(share.dtype), out.to(share.dtype), share), merged
        result[:, :, queries] = out
        if log_sums.numel():
            log_sums[:, :, queries] = total.view_as(log_sums[:, :, queries])
        parts += [each[2:] for each in found]
    rest = list(parts[0])
    if call.is_random and call["is_causal"]:  # Backward needs the random state of each call.
        for position in _state_positions(call):
            rest[position] = torch.stack([each[position] for each in parts])
    return result, log_sums, *rest


def _backward(
    call: Call, blocks: Sequence[_Block], shapes: Sequence[Shape], *shards: Tensor
) -> tuple[Any, ...]:
    if not call["is_causal"]:
        return _call_on(call, blocks[0], shards)
    wide = torch.promote_types(call.outputs[0].dtype, torch.float32)
    totals = [_empty(call, index, shapes).to(wide).zero_() for index in range(len(shapes))]
    for number, block in enumerate(blocks):
        states = {
            name: shards[call[name].index][number] for name in _RANDOM_STATE if call["dropout_p"]
        }
        grads = _call_on(call, block, shards, **states)
        places = (block.queries, block.keys, block.keys)
        for result, grad, place in zip(call.returns, grads, places, strict=False):
            if result is not None:
                totals[result.index][:, :, place] += grad
    return filled(call.returns, [x.to(s.dtype) for x, s in zip(totals, call.outputs, strict=True)])


def _call_on(call: Call, block: _Block, shards: Sequence[Tensor], **changes: object) -> Any:
    """Call the op on one block. It takes those of the `changes` for which it has a parameter."""
    cut = dict.fromkeys(_LIKE_QUERY, block.queries) | {"key": block.keys, "value": block.keys}
    parts = {n: shards[call[n].index][:, :, at] for n, at in cut.items() if call.get(n) is not None}
    rows, is_efficient = parts["query"].shape[2], "efficient" in base_name(call.op)
    changes |= {"is_causal": block.is_causal, "max_q": rows, "max_k": parts["key"].shape[2]}
    if _is_backward(call):
        log_sums = shards[call["logsumexp"].index][:, :, block.queries]
        if is_efficient:  # Infinity, as in its own padding, gives a probability of zero.
            padding = (0, -rows % _LOG_SUM_ALIGNMENT)
            log_sums = torch.nn.functional.pad(log_sums, padding, value=torch.inf)
        changes["logsumexp"] = log_sums.contiguous()
    if is_efficient and (mask := mask_of(call)) is not None:
        changes["attn_bias"] = aligned_mask(shards[mask.index])
    known = {name: x for name, x in (changes | parts).items() if call.get(name) is not None}
    args, kwargs = filled(call.replacing(**known), shards)
    return call.op(*args, **kwargs)


def _rows(log_sums: Tensor, count: int) -> Tensor:
    return log_sums[:, :, :count].contiguous()


def _empty(call: Call, result: int, shapes: Sequence[Shape]) -> Tensor:
    shape, stride, _, dtype, device = call.outputs[result].resized(shapes[result])
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


def _state_positions(call: Call) -> tuple[int, int]:
    """Return where the random state is among a GPU kernel's results, after the first two."""
    return (0, 1) if "efficient" in base_name(call.op) else (4, 5)


def _is_backward(call: Call) -> bool:
    return base_name(call.op).endswith("backward")
