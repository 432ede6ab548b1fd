"""What a front end asks of the compiler, beside the job itself."""

from __future__ import annotations

from dataclasses import dataclass

from braidflow._tensor.layout.layout import Layout


@dataclass(frozen=True)
class Group:
    """The variables of one parameter group that have gradients, and how to update them."""

    variables: tuple[str, ...]
    algorithm: str | None
    """With None, the gradients follow the job's outputs, for an optimizer that runs eagerly."""
    clipping: tuple[float, float] | None
    """The largest norm allowed, and its order."""


@dataclass(frozen=True)
class Zero:
    """The settings of ZeRO, which shards variables over the data-parallel ranks."""

    stage: int
    smallest_shard: int
    """In elements. A variable whose shards would be smaller stays whole."""
    gathers: bool
    """Whether ops get whole parameters. If not, their rules deal with the shards."""


@dataclass(frozen=True)
class Options:
    """The settings of the passes. The defaults compile a job as it stands, with no update."""

    groups: tuple[Group, ...] = ()
    micro_batches: int = 1
    sweeps: tuple[int, ...] = ()
    """How many micro-batches each sweep has, if the compiler cut the batch. Gradients are summed.

    If it is empty, the job was recorded on one micro-batch, and gradients are averaged.
    """
    schedule: str = "1f1b"
    zero: Zero | None = None
    parameters: frozenset[str] = frozenset()
    """The variables that ZeRO may split, which a module's buffers are not."""
    aliased: frozenset[str] = frozenset()
    """The global variables that are views of one tensor with another variable."""
    sequence_axis: int | None = None
    """The axis along which to split activations where tensor parallelism would replicate them."""
    context: Layout | None = None
    """The model's mesh, if it has a context axis: the one along which this layout is split."""
    loss_scale: str | None = None
    """The name of the feed by which the loss was multiplied."""
    skips_overflow: bool = False
    """Update only if all gradients are finite, and say so in a last output."""
    finite_output: int | None = None
    """The position of an output that says so already, if the program has checked for itself."""
    leaves_partial_sums: bool = False
    """Hand gradients out before the ranks' terms are added, for a caller that accumulates them."""
    positional_draws: bool = False
    """Make each random element depend on its position in the whole tensor, not on the layout."""
    fused: bool = False
    """For the runtime: compile kernels with Inductor."""
