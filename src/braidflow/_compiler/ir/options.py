"""What a front end asks of the compiler, beside the job itself."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Group:
    """The variables of one parameter group that have gradients, and how to update them."""

    variables: tuple[str, ...]
    algorithm: str | None
    """None hands the gradients out, after the job's outputs, to an optimizer that runs eagerly."""
    clipping: tuple[float, float] | None
    """The largest norm allowed, and its order."""


@dataclass(frozen=True)
class Zero:
    stage: int
    smallest_shard: int
    gathers: bool
    """Whether ops get whole parameters. If not, their rules deal with the shards."""


@dataclass(frozen=True)
class Options:
    groups: tuple[Group, ...] = ()
    micro_batches: int = 1
    sweeps: tuple[int, ...] = ()
    """The micro-batches of each sweep, if the compiler has cut the batch. Their terms add up.

    If there are none, the job was recorded on one micro-batch, and gradients are averaged.
    """
    schedule: str = "1f1b"
    zero: Zero | None = None
    parameters: frozenset[str] = frozenset()
    """The variables that ZeRO may split: all but the buffers."""
    sequence_axis: int | None = None
    """The axis along which to split activations where tensor parallelism would replicate them."""
    loss_scale: str | None = None
    """The feed by which the loss was multiplied."""
    skips_overflow: bool = False
    """Update only if all gradients are finite, and say so in a last output."""
    positional_draws: bool = False
    fused: bool = False
    """For the runtime: compile kernels with Inductor."""
