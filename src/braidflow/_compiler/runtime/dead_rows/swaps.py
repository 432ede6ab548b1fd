"""Choose which sequences the ranks swap, so that the fullest rank has less work."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence

_CLOSE_ENOUGH = 1.01
_MOST_TRIED = 16
"""Of the fullest rank's sequences, for one swap."""

_Item = tuple[int, int]
"""A sequence's cost, and its number."""


def evened(costs: Sequence[int], shards: Sequence[Sequence[int]]) -> dict[int, int]:
    """Map each place in the shards to the sequence that it gets. Few sequences move."""
    places = {number: number for shard in shards for number in shard}
    held = [sorted((costs[number], number) for number in shard) for shard in shards]
    loads = [sum(cost for cost, _ in items) for items in held]
    while max(loads) * len(loads) > _CLOSE_ENOUGH * sum(loads):
        *others, full = sorted(range(len(loads)), key=loads.__getitem__)
        for other in others:
            if swap := _best_swap(held[full], held[other], loads[full] - loads[other]):
                break
        else:
            break
        for rank, (old, new) in ((full, swap), (other, swap[::-1])):
            held[rank].remove(old)
            bisect.insort(held[rank], new)
            loads[rank] += new[0] - old[0]
        (_, first), (_, second) = swap
        places[first], places[second] = places[second], places[first]
    return {place: number for number, place in places.items()}


def fullest(costs: Sequence[int], shards: Iterable[Iterable[int]]) -> int:
    return max(sum(costs[number] for number in shard) for shard in shards)


def _best_swap(full: list[_Item], other: list[_Item], gap: int) -> tuple[_Item, _Item] | None:
    """Find the pair that leaves the smallest gap between two ranks, if it narrows the gap."""
    tried = []
    for given in full[:: -(len(full) // _MOST_TRIED + 1)]:
        at = bisect.bisect(other, (given[0] - gap // 2,))
        for taken in other[max(at - 1, 0) : at + 1]:
            tried.append((abs(gap - 2 * (given[0] - taken[0])), given, taken))
    left, given, taken = min(tried)
    return (given, taken) if left < gap else None
