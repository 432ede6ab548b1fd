"""What a traced function does beside tensor ops: its events, and its use of `param.grad`.

Each event leaves a marker among the recorded ops. `parts.py` divides the job at those.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from braidflow._base import torch_internals
from braidflow._compiler.ir.job import Value
from braidflow._compiler.runtime.executable import VariableTraits, variable_traits
from braidflow._compiler.runtime.optimizers import Trainer
from braidflow._tensor.moving import laid_out
from braidflow._tensor.wrapper import layout_of, local_piece

EVENT, RENEWAL = "event", "optimizer"
"""The algorithms of the `Update` ops that are markers. An event's reads what the event does. A
renewal makes new values of the feeds that it has changed, so nothing looks ahead past it."""


@dataclass(eq=False)
class Event:
    """An optimizer's step, a call of Python code, or the end of the function."""

    subject: object = None
    """The object that it acts on. The events of one subject keep their order."""
    trainer: Trainer | None = None
    """For an optimizer's step."""
    action: Callable[..., object] | None = None
    """For a call. It is given the tensors that the event `reads`."""
    reads: tuple[Value, ...] = ()
    """A step reads at most one: a flag without which it is skipped. The end reads the outputs."""
    gradients: Mapping[Value, Value] = field(default_factory=dict)
    """By variable, those that a step applies, or that the end leaves in `param.grad`."""
    changes: frozenset[Value] = frozenset()
    """The feeds whose tensors it changes."""


@dataclass
class GradientUse:
    """What each call takes from `param.grad` and leaves there, as eager code would."""

    read: list[torch.Tensor] = field(default_factory=list)
    """The parameters whose gradient from before the call is looked at."""
    traits: tuple[VariableTraits | None, ...] = ()
    """What that was like when the function was recorded."""
    fed: dict[Value, torch.Tensor] = field(default_factory=dict)
    """The parameter behind each feed that is such a gradient."""
    dropped: list[torch.Tensor] = field(default_factory=list)
    """The parameters whose earlier gradient the function has replaced or read."""
    left: list[torch.Tensor] = field(default_factory=list)
    """The parameters of the last event's gradients, in order."""
    replaced: dict[int, torch.Tensor | None] = field(default_factory=dict)
    """Within a call, what an optimizer's own code has put in the place of those, by id."""

    def fits(self) -> bool:
        return variable_traits([param.grad for param in self.read]) == self.traits

    def incoming(self, feed: Value) -> torch.Tensor:
        """Return a feed's gradient, which the first call may have moved with its parameter."""
        grad = self.fed[feed].grad
        assert grad is not None
        return grad if feed.layout is None else laid_out(grad, feed.layout)

    def drop(self) -> None:
        self.replaced.clear()
        with torch_internals.no_torch_functions():
            for param in self.dropped:
                param.grad = None

    def totals(
        self, indices: Sequence[int], outputs: Sequence[Value], feeds: Sequence[torch.Tensor]
    ) -> dict[int, torch.Tensor | None]:
        """For some of `left`, by index, return the shard that a plan may add to, if there is one.

        The last `outputs` are the gradients. The plan must still read its `feeds` as they were.
        """
        found: dict[int, torch.Tensor | None] = dict.fromkeys(indices)
        with torch_internals.no_torch_functions():
            earlier = {i: grad for i in indices if (grad := self.left[i].grad) is not None}
            read = set(map(_memory, feeds)) if earlier else ()
            for index, grad in earlier.items():
                is_alike = layout_of(grad) is outputs[index - len(self.left)].layout
                if is_alike and not grad.is_sparse and _memory(grad) not in read:
                    found[index] = shard if (shard := local_piece(grad)).is_contiguous() else None
        return found

    def leave(self, grads: Sequence[torch.Tensor], added: Mapping[int, object]) -> None:
        """Put the step's gradients in `param.grad`, or add them to those that are still there.

        `added` is what `totals` gave.
        """
        totals, terms = [], []
        with torch.no_grad():
            for index, (param, grad) in enumerate(zip(self.left, grads, strict=True)):
                if id(param) in self.replaced:
                    param.grad = self.replaced.pop(id(param))
                elif added.get(index) is not None:
                    continue
                elif (earlier := param.grad) is None:
                    param.grad = grad
                elif layout_of(earlier) is layout_of(grad) and not earlier.is_sparse:
                    totals.append(earlier)
                    terms.append(grad)
                else:
                    param.grad = grad + earlier
            with torch_internals.no_torch_functions():
                for total, term in zip(totals, terms, strict=True):
                    local_piece(total).add_(local_piece(term))


def _memory(tensor: torch.Tensor) -> int:
    return local_piece(tensor).untyped_storage().data_ptr()


@dataclass
class Script:
    events: list[Event] = field(default_factory=list)
    gradients: GradientUse = field(default_factory=GradientUse)
