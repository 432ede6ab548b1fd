"""Runs this node's ranks, stops them all when one fails, and starts them again if allowed."""

from __future__ import annotations

import contextlib
import gc
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from braidflow._tensor.comm import world
from braidflow._tools.launcher.elastic import ElasticRendezvous
from braidflow._tools.launcher.processes import (
    POLL_SECONDS,
    QUICK_SECONDS,
    Processes,
    by_cause,
    explain,
    say,
)
from braidflow._tools.launcher.program import Command, PythonProgram
from braidflow._tools.launcher.rendezvous import Attempt, NodeLost, Outcome, Rendezvous, Topology

DEFAULT_GRACE = 30
_MAKE_ROOM = -1
"""The alarm that stops the ranks, as SIGTERM would, so that a new node can join them."""


def launch(
    program: PythonProgram | Command,
    topology: Topology,
    *,
    log_dir: Path | None = None,
    unbuffered: bool = False,
    max_restarts: int = 0,
    grace: float = DEFAULT_GRACE,
) -> int:
    """Run the program on this node's ranks, and return the status to exit with."""
    world.timeout()  # Refuses a bad setting before anything starts.
    gc.freeze()  # Or collecting PyTorch's objects would delay the exit by half a second.
    # There is nothing to clean up yet, and a Python handler could not interrupt the store.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        meeting = ElasticRendezvous if topology.is_elastic else Rendezvous
        with contextlib.closing(meeting(topology, max_restarts)) as rendezvous:
            return _Agent(program, rendezvous, log_dir, unbuffered, max_restarts, grace).run()
    except NodeLost as reason:
        say(str(reason))
        return 1


@dataclass
class _Agent:
    """One node's launcher. `signals` lists those that it has received."""

    program: PythonProgram | Command
    rendezvous: Rendezvous
    log_dir: Path | None
    unbuffered: bool
    max_restarts: int
    grace: float
    signals: list[int] = field(default_factory=list)
    restarts: int = 0
    is_meeting: bool = False

    @property
    def topology(self) -> Topology:
        return self.rendezvous.place

    def run(self) -> int:
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if signal.getsignal(stop) != signal.SIG_IGN:  # As under nohup.
                signal.signal(stop, self._note_signal)
        while True:
            try:
                outcomes = self._attempt()
            except NodeLost as loss:
                if loss.is_final:
                    raise
                say(str(loss))
                status, cause = 1, "a node was lost"
                is_over = not self.topology.is_elastic
            else:
                status, cause = self._report(outcomes)
                leaving = [node for node, outcome in outcomes.items() if outcome.signal]
                is_over = 0 in leaving if self.topology.is_elastic else bool(leaving)
                changes = leaving or any(outcome.makes_room for outcome in outcomes.values())
                if changes and not (cause or is_over or self.signals):
                    say(f"restarting, because a node has {'left' if leaving else 'come'}")
                    continue
            if not status or is_over or self.signals or self.restarts == self.max_restarts:
                self.rendezvous.leave()
                return status
            self.restarts += 1
            say(f"restart {self.restarts} of {self.max_restarts}, because {cause}")

    def _note_signal(self, number: int, _: object) -> None:
        self.signals.append(number)
        if self.is_meeting:  # That may take long, and there are no ranks to stop.
            sys.exit(128 + number)

    def _attempt(self) -> dict[int, Outcome]:
        """Meet the other nodes, run the ranks once, and return the outcome on every node."""
        self.is_meeting = True
        try:
            attempt = self.rendezvous.begin(self.restarts)
        finally:
            self.is_meeting = False
        self.restarts = attempt.restarts
        if self.topology.is_elastic:
            names = ", ".join(map(self.rendezvous.name, range(self.topology.nodes)))
            say(f"running on {names}")
        own = self._run_ranks(attempt)
        try:
            return self._gather(own)
        except NodeLost:  # A rank that blames a peer has only missed the lost node.
            if failures := [failure for failure in own.failures if not failure.blames_peer]:
                sys.stderr.write(explain(by_cause(failures)))
            raise

    def _run_ranks(self, attempt: Attempt) -> Outcome:
        with contextlib.closing(Processes(self.log_dir)) as ranks:
            for rank in self.topology.own_ranks:
                variables = self.topology.variables(rank, *attempt, self.max_restarts)
                ranks.start(rank, self._command(ranks.reports), variables)
            alarm = self._supervise(ranks)
            if makes_room := alarm == _MAKE_ROOM:
                alarm = signal.SIGTERM
            if alarm is not None:
                self._stop(ranks, alarm)
            failures = ranks.failures()
            if alarm:  # The signal may have reached the ranks directly too.
                failures = [
                    f for f in failures if not f.blames_peer and f.exit_status != 128 + alarm
                ]
            for failure in failures:
                ranks.log(failure)
        return Outcome(failures, self.signals[0] if self.signals else 0, makes_room)

    def _supervise(self, ranks: Processes) -> int | None:
        """Wait for the ranks. Return None on success, 0 on a failure, or the signal to pass on."""
        while True:
            for rank in ranks.poll():
                self.rendezvous.note_exit(rank)
            self.rendezvous.heartbeat()
            if self.signals or ranks.failures():
                number = self.signals[0] if self.signals else 0
                self.rendezvous.raise_alarm(number)
                return number or self.rendezvous.alarm()
            if ranks.running() and self.rendezvous.has_newcomers():
                self.rendezvous.raise_alarm(_MAKE_ROOM)
            if (alarm := self.rendezvous.alarm()) is not None or not ranks.running():
                return alarm
            time.sleep(POLL_SECONDS)

    def _stop(self, ranks: Processes, alarm: int) -> None:
        """Stop the ranks. After SIGTERM or SIGHUP, they get the grace time to save."""
        may_save = alarm in (signal.SIGTERM, signal.SIGHUP)

        def give_up() -> bool:
            with contextlib.suppress(NodeLost):  # The ranks may still be able to save.
                self.rendezvous.heartbeat()
            return signal.SIGINT in self.signals[1:]

        seconds = self.grace if may_save else QUICK_SECONDS
        late = ranks.stop(alarm or signal.SIGTERM, seconds, give_up)
        if late and may_save and not give_up():
            say(f"killed ranks {late}, still running after the grace time of {self.grace:g} s")

    def _gather(self, own: Outcome) -> dict[int, Outcome]:
        """Return the outcome on every node. A launcher that is told to stop does not wait."""
        outcomes = {self.topology.node: own}
        self.rendezvous.share(own)
        # Node 0 has the store, which the other nodes' ranks need while they save.
        signals_to_leave = 2 if self.topology.node == 0 else 1
        for node in range(self.topology.nodes):
            while node not in outcomes and len(self.signals) < signals_to_leave:
                if self.signals:
                    self.rendezvous.raise_alarm(self.signals[0])
                if (outcome := self.rendezvous.outcome_of(node)) is not None:
                    outcomes[node] = outcome
                else:
                    self.rendezvous.heartbeat()
                    time.sleep(POLL_SECONDS)
        return outcomes

    def _report(self, outcomes: dict[int, Outcome]) -> tuple[int, str]:
        """Print what went wrong, if anything. Return the exit status and the cause in short."""
        failures = by_cause([f for each in outcomes.values() for f in each.failures])
        own = by_cause(outcomes[self.topology.node].failures)
        status, cause = 0, ""
        if failures:
            # A failure on this node may only follow from one on another.
            first = own[0] if own and own[0].blames_peer <= failures[0].blames_peer else failures[0]
            status, cause = 1, f"rank {first.rank} {first.outcome}"
            if first in own:
                sys.stderr.write(explain(own))
                status = first.exit_status
            elif first.blames_peer:  # It is about other ranks, maybe this node's.
                sys.stderr.write(explain([first]))
            else:
                say(f"on {self.rendezvous.name(first.rank // self.topology.local_ranks)}, {cause}")
        if self.signals:
            return 128 + self.signals[0], cause
        for node, outcome in outcomes.items():
            if outcome.signal:
                name = signal.Signals(outcome.signal).name
                say(f"on {self.rendezvous.name(node)}, the launcher got {name}")
                return 1, cause
        return status, cause

    def _command(self, reports: Path) -> list[str]:
        if isinstance(self.program, PythonProgram):
            return self.program.command_line(reports, unbuffered=self.unbuffered)
        return [self.program.name, *self.program.arguments]
