"""Share a time limit between parts that run one after another."""

from __future__ import annotations

import time

# Most parts need less than their share, and one that is stopped just short of its end is wasted.
_OVERDRAFT = 1.6


class Budget:
    """What a part leaves goes to the later ones, and what it overdraws comes from them."""

    def __init__(self, seconds: float, total_weight: int) -> None:
        self._end, self._weight = time.monotonic() + seconds, total_weight

    def take(self, weight: int) -> float:
        """Return the seconds that the next part may use."""
        share = min(1, _OVERDRAFT * weight / self._weight)
        self._weight -= weight
        return share * max(0, self._end - time.monotonic())
