"""Check at every call that the ranks agree on the graph, the call, the plan and hyperparameters.

These facts go into the tag of the step's transfers, so a step that all-reduces among all its
ranks sends nothing more. Any other step sends one byte to each neighbouring rank.
"""

from __future__ import annotations

import collections
import zlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from braidflow._base import torch_internals
from braidflow._base.context import this_thread
from braidflow._base.errors import RankError
from braidflow._compiler.ir.analysis import ranks_of
from braidflow._compiler.ir.job import Bucket, Job
from braidflow._compiler.runtime.agreement import plain_constants, shared_digest
from braidflow._compiler.runtime.optimizers import Trainer
from braidflow._tensor import hyperparameters
from braidflow._tensor.comm import groups, health, world
from braidflow._tensor.comm.transport import TransferTag
from braidflow._tensor.creation import checksum

_T = TypeVar("_T")
_ALWAYS_READ_BYTES = 1 << 20


class Calls:
    """Counts one graph's calls, those that fail too, for each set of ranks that shares them."""

    def __init__(self) -> None:
        self.begun = 0
        """How many have begun since a plan last ran."""
        self.counts: collections.Counter[tuple[int, ...]] = collections.Counter()
        self.names: dict[tuple[int, ...], str] = {}
        """The graph's name on the first rank. A rank may have made more graphs than another."""


class _Constant:
    """A local tensor that serves as a broadcast one, and so must stay alike on all ranks."""

    def __init__(self, name: str) -> None:
        self.fact = f"the checksum of the local tensor {name}, which must be alike,"
        self._tensor: torch.Tensor | None = None
        self._version = self._checksum = 0

    def checksum(self, tensor: torch.Tensor) -> int:
        """Read a large tensor, or one on a GPU, only after a write that autograd has counted."""
        version = torch_internals.version(tensor)
        with torch_internals.no_torch_functions():
            is_cheap = tensor.is_cpu and tensor.nbytes <= _ALWAYS_READ_BYTES
        if is_cheap or tensor is not self._tensor or version != self._version:
            self._tensor, self._version, self._checksum = tensor, version, checksum(tensor)
        return self._checksum


class Lockstep:
    """What the ranks of one plan must agree on."""

    def __init__(
        self, job: Job, bound: Sequence[torch.Tensor | None], trainers: list[Trainer], calls: Calls
    ) -> None:
        """`bound` has each feed's tensor, of which the constants are compared."""
        self._calls, self._ranks = calls, tuple(ranks_of(job))
        ranks, rank = self._ranks, world.get_rank()
        self._is_alone = len(ranks) < 2 or rank not in ranks
        if self._is_alone:
            return
        if ranks not in calls.names:
            calls.names[ranks] = groups.gather_values(job.name, ranks)[ranks[0]]
        plan = shared_digest(job, bound)[:8]
        self._digest = zlib.crc32(f"{calls.names[ranks]} {plan}".encode())
        self._facts = {"the graph": calls.names[ranks], "the plan": plan}
        self._groups = [
            group
            for number, trainer in enumerate(trainers)
            for group in hyperparameters.of_global_groups(trainer.optimizer, f"optimizer {number}")
        ]
        self._constants = {at: _Constant(job.feeds[at].name) for at in plain_constants(job)}
        at = ranks.index(rank)
        peers = () if _reduces_among_all(job) else {ranks[at - 1], ranks[at + 1 - len(ranks)]}
        self._sends = {peer: torch.zeros(1, dtype=torch.uint8, device="cpu") for peer in peers}
        self._receives = {peer: byte.clone() for peer, byte in self._sends.items()}
        self._changes_state = bool(trainers or job.writes)

    def run(
        self,
        step: Callable[[], _T],
        inputs: list[torch.Tensor],
        feeds: list[torch.Tensor],
        sizes: tuple[int, ...],
    ) -> _T:
        """Take the step, with these free `sizes`. Its `inputs` may carry their batch's number."""
        calls = self._calls
        begun, calls.begun = calls.begun, 0
        if self._is_alone:
            return step()
        number = calls.counts[self._ranks] = calls.counts[self._ranks] + begun
        batch = [mark for x in inputs if (mark := vars(x).get("_batch_number"))]
        facts = {
            **self._facts,
            "the number of the call": number,
            "the numbering of the batch's tensors": batch,
            "the list of the inputs' varying sizes": list(sizes),
        }
        digest = self._digest
        for group in self._groups:
            digest += group.read()
            facts |= group.texts
        for position, constant in self._constants.items():
            facts[constant.fact] = found = constant.checksum(feeds[position])
            digest = zlib.crc32(str(found).encode(), digest % 2**32)
        # The call may end with an optimizer's own `step()`, which need not compare them again.
        outer, this_thread.hyperparameters_compared = this_thread.hyperparameters_compared, True
        try:
            with health.SharedFacts(facts), TransferTag(f"{digest} {number} {batch} {sizes}"):
                return self._after_greeting(step) if self._sends else step()
        finally:
            this_thread.hyperparameters_compared = outer

    def _after_greeting(self, step: Callable[[], _T]) -> _T:
        """Exchange a byte with the neighbours, so that they check the tag, and take the step."""
        wait = groups.group(self._ranks).exchange(self._sends, self._receives)
        if self._changes_state:
            wait()
            return step()
        try:  # The first stage of an inference pipeline may start while the next is busy.
            result = step()
        except Exception as error:
            if not isinstance(error, RankError):
                wait()
            raise
        wait()
        return result


def _reduces_among_all(job: Job) -> bool:
    """Tell whether the job all-reduces among all its ranks, over a transport that checks tags."""
    layouts = {value.layout for value in job.values if value.layout is not None}
    if len({layout.placement for layout in layouts}) != 1:
        return False
    layout = layouts.pop()
    if layout.placement.type != "cpu" or max(layout.mesh) != len(layout.members):
        return False
    return any(v.spec.numel for op in job.ops if isinstance(op.action, Bucket) for v in op.inputs)
