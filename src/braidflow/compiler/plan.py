"""A plan: one rank's part of a job, as calls on plain local tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from braidflow.job.ir import Origin
from braidflow.sbp.calls import Operand, TensorSpec

_ONE_TENSOR = Operand(0)


@dataclass(frozen=True, eq=False)
class Register:
    """Holds a shard, or (with no spec) some other object such as a transfer in flight."""

    spec: TensorSpec | None = None
    owner: Register | None = None
    """The register whose memory this one may share."""

    @property
    def root(self) -> Register:
        return self if self.owner is None else self.owner.root


@dataclass(frozen=True, eq=False)
class Instruction:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    """With `Operand(i)` for `inputs[i]`; so are the keyword arguments."""
    inputs: tuple[Register, ...]
    outputs: tuple[Register, ...]
    origin: Origin
    kwargs: dict[str, Any] = field(default_factory=dict)
    returns: Any = _ONE_TENSOR
    """The shape of the function's result, with `Operand(i)` for `outputs[i]`."""
    has_effect: bool = False


@dataclass(frozen=True, eq=False)
class Plan:
    name: str
    feeds: tuple[Register, ...]
    updates: Register
    """The step's last argument: the optimizers' update functions."""
    instructions: tuple[Instruction, ...]
    outputs: tuple[Register | None, ...]
    """None where this rank holds no part. None shares memory with a feed."""
