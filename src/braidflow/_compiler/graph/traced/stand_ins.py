"""While a traced function is recorded, stand in for the calls of a training loop.

`optimizer.step()`, `scheduler.step()` and the like become events of a `Script`, which each call of
the graph carries out on the real objects. Those are as they were when the recording ends.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from braidflow._base import torch_internals
from braidflow._base.context import replaced
from braidflow._base.errors import GraphSetupError, JobError
from braidflow._compiler.graph.blocks import ModuleBlock
from braidflow._compiler.graph.guards.footprint import Effect, Footprint
from braidflow._compiler.graph.guards.watcher import Watcher
from braidflow._compiler.graph.traced.gradients import Gradients
from braidflow._compiler.graph.traced.optimizers import OptimizerStandIn
from braidflow._compiler.graph.traced.overriding import Method
from braidflow._compiler.graph.traced.roster import Roster, RosterChanged
from braidflow._compiler.graph.traced.scalers import ScalerStandIn
from braidflow._compiler.graph.traced.scan import is_stepped
from braidflow._compiler.graph.traced.schedulers import Schedulers
from braidflow._compiler.graph.traced.script import Event, Script
from braidflow._compiler.graph.traced.writer import Writer
from braidflow._compiler.trace.capture import Capture
from braidflow._compiler.trace.recorder import Recorder


class StandIns:
    """The stand-ins of one recording. Use `in_place` around it, and `recording` within that."""

    def __init__(
        self, roster: Roster, roots: Sequence[ModuleBlock], recorder: Recorder, is_cut: bool
    ) -> None:
        """`is_cut` says that the function sees one micro-batch."""
        self._roster, self._writer, self._is_cut = roster, Writer(recorder), is_cut
        origins = [root._block_origin for root in roots]
        self._modes = {part: part.training for root in origins for part in root.modules()}
        params = (param for root in origins for param in root.parameters())
        self._gradients = Gradients(self._writer, roster, params)
        self._optimizers = {
            optimizer: OptimizerStandIn(optimizer, roster, self._writer, self._gradients)
            for optimizer in roster.of_kind(Optimizer)
        }
        self._schedulers = Schedulers(roster)
        self._switches: list[Effect] = []
        """These set the `training` and `requires_grad` flags that the function has changed."""

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self._optimizers.values():
                stack.enter_context(optimizer.in_place())
            for scheduler in self._roster.of_kind(LRScheduler):
                step = Method(self._schedulers.take_step, scheduler)
                stack.enter_context(replaced(scheduler, step=step))
            for scaler in self._roster.of_kind(GradScaler):
                stack.enter_context(ScalerStandIn(scaler, self._writer, self._find).in_place())
            yield

    @contextlib.contextmanager
    def recording(self, capture: Capture, watcher: Watcher) -> Iterator[None]:
        self._losses, self._objects = capture.losses, watcher.objects
        watcher.on_loop_call = self._meet
        try:
            with self._gradients.following(capture, watcher.objects):
                yield
        finally:
            watcher.on_loop_call = None
            self.undo_rehearsals()

    def _find(self, optimizer: Optimizer) -> OptimizerStandIn:
        if optimizer in self._optimizers:
            return self._optimizers[optimizer]
        if is_stepped(optimizer) and self._roster.add([("optimizer", optimizer)]):
            raise RosterChanged
        raise JobError(
            f"a traced function cannot give a GradScaler a {type(optimizer).__name__}, which only "
            "wraps an optimizer: give it the optimizer itself"
        )

    def _meet(self, owner: Any, method: str) -> None:
        """The function has entered a method that should have had a stand-in."""
        if not is_stepped(owner):
            return
        if self._roster.add([(self._objects.label(owner), owner)]):
            raise RosterChanged
        raise JobError(
            f"a traced function must call {method}() on the {type(owner).__name__} itself, and not "
            "through its class or a method that was looked up earlier"
        )

    @property
    def trains(self) -> bool:
        """Whether the function has done anything that needs a script."""
        script = self._writer.script
        return bool(script.events or self._losses or script.gradients.dropped)

    def end(self, outputs: Sequence[torch.Tensor]) -> Script:
        """Add the last event, and return the script."""
        recorder, script = self._writer.recorder, self._writer.script
        if self._is_cut and any(
            e.action and e.reads and e.subject in self._optimizers for e in script.events
        ):
            raise GraphSetupError(
                "with exact=False, a tensor cannot go to an optimizer or scheduler"
            )
        self._gradients.refuse_outside_history(self._losses)
        for optimizer in self._optimizers.values():
            optimizer.finish()
        gradients = recorder.gradients()
        script.gradients.left = [recorder.bound[variable] for variable in gradients]
        self._writer.mark(Event(), outputs, gradients)
        return script

    def undo_rehearsals(self) -> None:
        """Put the objects back as they were, and note the flags that each call is to set."""
        for optimizer in self._optimizers.values():
            optimizer.restore_state()
        self._schedulers.undo_rehearsals()
        for module, before in self._modes.items():
            if (now := module.training) != before:
                self._switches.append(functools.partial(setattr, module, "training", now))
                module.training = before
        recorder = self._writer.recorder
        with torch_internals.no_torch_functions():
            for feed in (feed.value for feed in recorder.feeds if feed.kind == "variable"):
                lazy, real = recorder.fed[feed], recorder.bound[feed]
                if (
                    lazy.is_leaf
                    and real.is_leaf
                    and (now := lazy.requires_grad) != real.requires_grad
                ):
                    self._switches.append(functools.partial(setattr, real, "requires_grad", now))

    def complete(self, footprint: Footprint) -> None:
        """Add what the function has read and changed, where the watcher could not see it."""
        optimizers = self._optimizers.values()
        reasons = [footprint.unrepeatable, self._schedulers.unrepeatable(footprint.guards.owners())]
        reasons += [optimizer.unrepeatable for optimizer in optimizers]
        footprint.unrepeatable = next(filter(None, reasons), None)
        options = [at for optimizer in optimizers for at in optimizer.options_read]
        footprint.guards = footprint.guards.extended(options)
        footprint.effects += self._switches
