"""Check, before the first step, that all ranks have compiled the same job."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Sequence

from torch import Tensor

from braidflow._base.errors import LayoutError, RankError
from braidflow._compiler.ir.analysis import adopted_values, ranks_of
from braidflow._compiler.ir.job import Job, Value, arguments_text, op_type
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.transport import TransferTag
from braidflow._tensor.creation import checksum

AGREEMENT = TransferTag("agreement")
_agreed: set[tuple[str, str]] = set()
"""The jobs that need no second check. One rank may recompile one while the others run theirs."""


class DifferentJobs(RankError):
    """Raised on all ranks of a job at once, so they can go on to repair it together."""


def require_agreement(job: Job, bound: Sequence[Tensor | None]) -> None:
    """Raise a `RankError` that shows the first line on which the ranks' jobs differ, if any.

    `bound` has each feed's tensor. The values of the constants among them are compared too.
    """
    ranks = ranks_of(job)
    if len(ranks) < 2 or world.get_rank() not in ranks:
        return
    digest = shared_digest(job, bound)
    if (job.name, digest) in _agreed:
        return
    constants = {job.feeds[at].name: bound[at] for at in plain_constants(job)}
    sums = [checksum(tensor) for tensor in constants.values() if tensor is not None]
    with AGREEMENT:
        answers = groups.gather_values([digest, sums, hash("braidflow")], ranks)
    digests, all_sums, seeds = zip(*answers.values(), strict=True)
    if len(set(digests)) == 1:
        for name, *by_rank in zip(constants, *all_sums, strict=True):
            if len(set(by_rank)) > 1:
                raise _unlike_constant(job, name)
        _agreed.add((job.name, digest))
        return
    hint = (
        "If `build` loops over a set of strings, its order differs between these ranks: sort it, "
        "or start them with one PYTHONHASHSEED"
    )
    told = groups.gather_values([*_shared_lines(job, bound), ("the end of the job", "")], ranks)
    for steps in zip(*told.values(), strict=False):
        if len({text for text, _ in steps}) > 1:
            found = (f"rank {r}: {text} {at}" for r, (text, at) in zip(told, steps, strict=True))
            lines = [f"the ranks built different jobs for {job.name}:", *found]
            raise DifferentJobs("\n  ".join(lines + [hint] * (len(set(seeds)) > 1)))


def plain_constants(job: Job) -> list[int]:
    """Return the positions of the user's local tensors that serve as broadcast ones."""
    adopted = adopted_values(job.ops)
    return [
        position
        for position, feed in enumerate(job.feeds)
        if feed.kind in ("free", "variable") and feed.value.uniform and feed.value in adopted
    ]


def _unlike_constant(job: Job, name: str) -> LayoutError:
    value = next(feed.value for feed in job.feeds if feed.name == name)
    origin = next(op.origin for op in job.ops if value in op.inputs)
    return LayoutError(
        origin.with_line(
            f"{job.name} would mix local and global tensors: {name}, {value.spec}, cannot count as "
            "broadcast, since it differs between the ranks; make it global with "
            "to_global(placement, sbp)"
        )
    )


def shared_digest(job: Job, bound: Sequence[Tensor | None]) -> str:
    """Hash the part of a job that its ranks must agree on."""
    text = "\n".join(text for text, _ in _shared_lines(job, bound))
    return hashlib.sha256(text.encode()).hexdigest()


def shared_text(job: Job) -> str:
    """Return a text that is equal on all ranks that agree. It is empty for one rank's job."""
    lines = _shared_lines(job, [None] * len(job.feeds)) if len(ranks_of(job)) > 1 else []
    return "\n".join(text for text, _ in lines)


def _shared_lines(job: Job, bound: Sequence[Tensor | None]) -> list[tuple[str, str]]:
    """List the global feeds and ops, and the local ones that flow into them, with their sources."""
    adopted = adopted_values(job.ops)
    names: dict[Value, str] = {}

    def declared(values: tuple[Value, ...]) -> str:
        shared = [value for value in values if value.layout is not None or value in adopted]
        names.update({value: f"%{len(names) + n}" for n, value in enumerate(shared)})
        return ", ".join(f"{value.spec} {value.layout or ''}".strip() for value in shared)

    lines = []
    for feed, tensor in zip(job.feeds, bound, strict=True):
        if text := declared((feed.value,)):
            is_constant = feed.kind == "constant"
            data = f" crc {checksum(tensor)}" if is_constant and tensor is not None else ""
            # Like layers in another order would otherwise pass, and exchange their gradients.
            is_named = feed.kind == "variable" or feed.name.startswith(("args[", "kwargs["))
            name = f" {feed.name}" if is_named else ""
            lines.append((f"{feed.kind}{name} {text}{data}", "" if is_named else f"({feed.name})"))
    for op in job.ops:
        if (text := declared(op.outputs)) or any(value.layout for value in op.inputs):
            source = f"at {op.origin.line}" if op.origin.line else ""
            lines.append((f"{text} = {op_type(op)}({arguments_text(op, names)})", source))
    return [*lines, (f"in the order {zlib.crc32(repr(job.order).encode())}", "(its schedule)")]
