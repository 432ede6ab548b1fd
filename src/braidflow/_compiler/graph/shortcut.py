"""The way round a graph's search for its step, for a call that is like the one before."""

from __future__ import annotations

from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.watch import Watch
from braidflow._compiler.graph.lockstep import Calls
from braidflow._compiler.graph.step import Step
from braidflow._compiler.runtime.executable import traits
from braidflow._tensor.global_tensor import GlobalTensor


class Shortcut:
    """What the search has found for a call whose arguments were all tensors.

    It decides nothing itself: any difference at all leaves the call to the search.
    """

    def __init__(
        self,
        step: Step,
        inputs: list[torch.Tensor],
        variables: list[torch.Tensor | None],
        calls: Calls,
        watch: Watch,
    ) -> None:
        """`watch` covers all that the search reads, apart from the arguments."""
        self.step, self.variables, self._calls = step, variables, calls
        self._watch, self._count = watch, len(inputs)
        with torch_internals.no_torch_functions():
            self._are_alike = torch_internals.likeness_check(inputs)
            self._traits = [*map(traits, inputs)] if GlobalTensor in map(type, inputs) else None

    def takes(self, args: tuple[Any, ...]) -> bool:
        """Tell whether the step suits a call, and if so, count that as the search would."""
        try:
            with torch_internals.no_torch_functions():
                is_alike = (
                    len(args) == self._count
                    and self._are_alike(*args)
                    and (self._traits is None or [*map(traits, args)] == self._traits)
                    and self._watch.holds()
                )
        except Exception:  # The search raises it, and counts the call.
            return False
        self._calls.begun += is_alike
        return is_alike
