"""Failure detection: end the run when a rank fails or stalls, and say where each rank is.

A rank only notes that it is waiting. A watcher thread in each rank does the rest, and ends the
process itself, since nothing can interrupt a wait inside gloo or the store. The watchers talk
through keys in the store: each rank's `fate` (how it ended), its `position` (where it is), and the
one `verdict` (why the run ends). A request to a store on a lost host hangs, so in a run on several
hosts a second thread, which makes none, watches the lines to the others.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import linecache
import os
import socket
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import NoReturn, TypeVar

import torch

from braidflow._base.errors import RankError
from braidflow._base.source_lines import PACKAGE
from braidflow._tensor.comm import hosts, world
from braidflow._tensor.comm.hosts import name_ranks

EXITED = "has exited"
_KILLED = "was killed or has crashed"
NEWS = "news"
"""The key of a fact that is reported as it is, from a rank that has no others to compare."""
_TICK_SECONDS = 0.25
_ANSWER_SECONDS = 2
_PATIENCE_SECONDS = 3
"""The grace after a rank ends: its data may still be arriving, or others raising its error."""
_MOST_DIFFERENCES = 4
_SAME_CALLS_ADVICE = (
    "\nEvery rank must make the same calls on global tensors: keep item(), print and save out of "
    "`if rank ==`"
)
_SAME_STEPS_ADVICE = (
    "\nEvery rank must make the same calls of the same graphs, with the same hyperparameters and "
    "the same Python values: skip a batch, or catch an error and go on, on all ranks or on none"
)
_FRAMEWORK_PATHS = (os.path.dirname(torch.__file__) + os.sep, PACKAGE)
_STDLIB_PATHS = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_EXPLAINER = "__explain_line__"
"""The global under which generated code keeps the function that explains its lines."""
_T = TypeVar("_T")
_waits: dict[int, Waiting] = {}
"""What each thread is waiting for."""
_facts: Mapping[str, object] = {}
_watcher: _Watcher | None = None


class Waiting:
    """A `with` block round each place where a rank blocks on others."""

    __slots__ = ("peers", "since")

    def __init__(self, peers: Sequence[int]) -> None:
        self.peers, self.since = peers, time.monotonic()

    def __enter__(self) -> None:
        _waits[threading.get_ident()] = self

    def __exit__(self, *_: object) -> None:
        del _waits[threading.get_ident()]


class SharedFacts:
    """A `with` block round a graph's call, with facts on which all ranks should agree.

    If the ranks turn out to be out of step, the error shows the facts that differ.
    """

    __slots__ = ("_facts",)

    def __init__(self, facts: Mapping[str, object]) -> None:
        self._facts = facts

    def __enter__(self) -> None:
        global _facts
        _facts = self._facts

    def __exit__(self, kind: object, *_: object) -> None:
        global _facts
        if kind is not RankError:  # Otherwise the peer may have yet to ask for them.
            _facts = {}


def start(report: Callable[[str], None] | None = None) -> _Watcher:
    """Start watching, once. `report` takes the reason for ending, instead of standard error."""
    global _watcher
    if _watcher is None:
        world.store()
        _watcher = _Watcher(report)
    return _watcher


@atexit.register  # On import, so that it runs after the program's handlers, which may communicate.
def _leave() -> None:
    if _watcher is not None:
        _watcher.leave()


def tell(key: str, text: str) -> None:
    """Set a key in the store, for another rank to `hear`."""
    start()
    try:
        world.store().set(key, text)
    except RuntimeError as error:
        raise lost([0], error) from None


def hear(key: str, peer: int) -> str:
    """Wait for `peer` to set a key, and return its text."""
    try:
        with Waiting([peer]):
            return world.store().get(key).decode()
    except RuntimeError as error:
        raise lost(sorted({0, peer} - {world.get_rank()}), error) from None


def lost(peers: Sequence[int], detail: object = "") -> RankError:
    """Return the error for a broken connection, with how the rank at its other end has ended."""
    watcher, me = start(), world.get_rank()
    deadline = time.monotonic() + 1  # A process closes its files just before it is seen to end.
    while not (ended := watcher.fates(peers)) and time.monotonic() < deadline:
        time.sleep(_TICK_SECONDS / 5)
    watcher.exit_if_told()
    if ended:
        advice = _SAME_CALLS_ADVICE if ended[0].endswith(EXITED) else ""
        return RankError(f"{' and '.join(ended)}, while rank {me} needs it{advice}")
    if detail:
        return RankError(f"rank {me} lost contact with {watcher.locate(peers)}: {detail}")
    return RankError(f"{watcher.locate(peers)} has ended, while rank {me} needs it")


def out_of_step(peer: int, expected: int, sent: int) -> RankError:
    """Return the error for a message that is not the expected one, given both sizes in bytes."""
    difference = (
        f"expects {expected} bytes, and rank {peer} sends {sent}"
        if expected != sent
        else f"and rank {peer} differ in their operation, graph, shape, dtype or layout"
    )
    with Waiting([peer]):
        positions = start().roll_call()
    transfer = f"rank {world.get_rank()} {difference}{positions}"
    if known := start().differences():
        return RankError(f"the ranks are out of step: {known}\n  so {transfer}{_SAME_STEPS_ADVICE}")
    return RankError(f"the ranks are out of step: {transfer}{_SAME_CALLS_ADVICE}")


def describe_differences(stated: Mapping[int, Mapping[str, object]]) -> str:
    """Given each rank's facts by name, say which differ, and what each rank has."""
    lines = []
    for name in dict.fromkeys(name for facts in stated.values() for name in facts):
        holders: dict[str, list[int]] = {}
        for rank, facts in stated.items():
            holders.setdefault(str(facts.get(name, "absent")), []).append(rank)
        if len(holders) > 1:
            values = (f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
            lines.append(f"{name} is {' and '.join(values)}")
    return "; ".join(lines[:_MOST_DIFFERENCES])


class _Watcher:
    """The thread that checks this rank's waits, and answers the other ranks."""

    def __init__(self, report: Callable[[str], None] | None) -> None:
        self._report, self._rank, self._process = report, world.get_rank(), os.getpid()
        self._timeout = world.timeout()
        self._board = StatusBoard()
        self._alerts, self._failure = 0, ""
        self._first_seen: dict[object, float] = {}
        self._ending, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="braidflow-watch", daemon=True)
        self._entries: dict[int, hosts.Entry] = {}
        self._listener: socket.socket | None = None
        self._is_listed = False
        self._lines: dict[int, hosts.Line] = {}
        if world.spans_hosts():
            self._list_self()
            line = hosts.Line(world.route_to_store()[1], world.endpoint()[1])
            name = "braidflow-hosts"
            threading.Thread(target=self._watch_lines, args=[line], name=name, daemon=True).start()
        self._thread.start()

    def leave(self) -> None:
        """At exit, stop the thread and post how this rank has ended."""
        if os.getpid() != self._process:  # A child that the rank forked.
            return
        self._stopped.set()
        self._thread.join(2 * _ANSWER_SECONDS)
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if error is None:
            self._board.post(fate_key(self._rank), EXITED)
            return
        fate = f"raised {type(error).__name__}: {error}".splitlines()[0].rstrip(": ")
        self._board.post(fate_key(self._rank), fate)
        self._board.claim("failure", f"rank {self._rank} {fate}")
        self._board.alerts(1)
        self._let_others_read()

    def fates(self, peers: Iterable[int]) -> list[str]:
        """Describe how each of these ranks has ended, if it has."""
        return [f"{self.locate([p])} {fate}" for p in peers if (fate := self._board.fate(p))]

    def locate(self, ranks: Iterable[int]) -> str:
        """Name ranks, with the hosts of those that are not on this one."""
        by_host: dict[str, list[int]] = {}
        for rank in sorted(ranks):
            by_host.setdefault(self._host_of(rank), []).append(rank)
        return " and ".join(name_ranks(group) + host for host, group in by_host.items())

    def exit_if_told(self) -> None:
        """End this process if any rank has posted a verdict."""
        if verdict := self._board.read("verdict"):
            self._exit(verdict)

    def roll_call(self) -> str:
        """Ask every rank where it is, and return a line for each answer."""
        call, deadline = self._board.alerts(1), time.monotonic() + _ANSWER_SECONDS
        answers = {self._rank: self._answer(call)}
        ranks = range(world.get_world_size())
        while True:
            self.exit_if_told()  # A rank that called at the same time may end the store first.
            for rank in set(ranks) - answers.keys():
                number, _, position = self._board.read(f"position/{rank}").partition(" ")
                if answer := position if number and int(number) >= call else self._board.fate(rank):
                    answers[rank] = answer
            if len(answers) == len(ranks) or self._board.is_gone or time.monotonic() > deadline:
                break
            time.sleep(_TICK_SECONDS / 5)
        silent = "does not answer: it is frozen, cut off, or yet to reach its first collective"
        alike: dict[str, list[int]] = {}
        for rank in ranks:
            alike.setdefault(answers.get(rank, silent), []).append(rank)
        return "".join(f"\n  {self.locate(group)}: {answer}" for answer, group in alike.items())

    def differences(self) -> str:
        """After a roll call, say on which facts the ranks differ."""
        told = {r: self._board.read(f"facts/{r}") for r in range(world.get_world_size())}
        stated = {rank: facts for rank, text in told.items() if (facts := json.loads(text or "{}"))}
        lines = [f"rank {rank} {facts[NEWS]}" for rank, facts in stated.items() if NEWS in facts]
        stated = {rank: facts for rank, facts in stated.items() if NEWS not in facts}
        return "; ".join(filter(None, [*lines[:_MOST_DIFFERENCES], describe_differences(stated)]))

    def _watch(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            if (alerts := self._board.alerts()) > self._alerts:
                self._alerts = alerts
                self._answer(alerts)
                self.exit_if_told()
                self._failure = self._board.read("failure")
                self._read_entries()
            if world.spans_hosts():
                self._list_self()
                self._post_closed_lines()
            if self._failure and self._has_lasted(self._failure):
                self._end(self._failure)
            waits = list(_waits.values())
            for wait in waits:
                self._check_wait(wait)
            if not (waits or self._failure):
                self._first_seen.clear()

    def _check_wait(self, wait: Waiting) -> None:
        waited = time.monotonic() - wait.since
        if waited > self._timeout:
            self._end(
                f"rank {self._rank} has waited {self._timeout:g} s for {self.locate(wait.peers)} "
                f"(--timeout or {world.TIMEOUT_VARIABLE} sets this limit){self.roll_call()}"
            )
        if waited > 1 and (ended := self.fates(wait.peers)) and self._has_lasted(wait):
            advice = _SAME_CALLS_ADVICE if ended[0].endswith(EXITED) else ""
            self._end(f"{ended[0]}, while rank {self._rank} needs it{self.roll_call()}{advice}")

    def _host_of(self, rank: int) -> str:
        if entry := self._entries.get(rank):
            return "" if self._is_here(entry) else f" on {entry.host}"
        node, own = (each // world.get_local_world_size() for each in (rank, self._rank))
        return "" if node == own else f" on node {node}"

    @staticmethod
    def _is_here(entry: hosts.Entry) -> bool:
        return (entry.identity, entry.name) == (hosts.identity(), socket.gethostname())

    def _list_self(self) -> None:
        """Tell the other ranks where this one is, as soon as its address is known."""
        if self._is_listed or not (address := self._board.own_address()):
            return
        with contextlib.suppress(OSError):
            self._listener = hosts.listen(address)
        port = self._listener.getsockname()[1] if self._listener else 0
        place = hosts.identity(), socket.gethostname(), address, port
        entry = hosts.Entry(self._rank, world.get_local_rank(), *place)
        self._board.append("entries", json.dumps(entry) + "\n")
        self._board.alerts(1)
        self._is_listed = True

    def _read_entries(self) -> None:
        """Learn of new ranks, and open a line to this rank's counterpart on each other host."""
        if not world.spans_hosts() or len(self._entries) == world.get_world_size():
            return
        for text in self._board.read("entries").splitlines()[len(self._entries) :]:
            entry = hosts.Entry(*json.loads(text))
            self._entries[entry.rank] = entry
            if entry.local_rank == world.get_local_rank() and not self._is_here(entry):
                self._lines[entry.rank] = hosts.Line(entry.address, entry.port)

    def _post_closed_lines(self) -> None:
        for rank, line in list(self._lines.items()):
            if line.state == "closed":  # A rank that exits has posted its fate before this.
                self._board.claim(fate_key(rank), _KILLED)
                del self._lines[rank]

    def _watch_lines(self, to_store: hosts.Line) -> NoReturn:
        """End the run when a host falls silent, whether or not the store can still be told."""
        silent: list[int] = []
        while not silent:
            time.sleep(_TICK_SECONDS)
            for rank, line in [(0, to_store), *self._lines.copy().items()]:
                line.update()
                silent += [rank] * (line.state == "silent")
        places = {self._host_of(rank) for rank in silent}
        ranks = [rank for rank in range(world.get_world_size()) if self._host_of(rank) in places]
        reason = (
            f"no sign of {self.locate(ranks)} for {hosts.SILENCE_SECONDS} s: the host is down, or "
            "the network is cut"
        )
        if 0 not in silent:
            threading.Thread(target=self._end, args=[reason], daemon=True).start()
            time.sleep(_ANSWER_SECONDS)
        self._exit(f"{self._rank} {reason}")

    def _has_lasted(self, trouble: object) -> bool:
        """Tell whether the grace period has passed since this trouble was first seen."""
        now = time.monotonic()
        return now - self._first_seen.setdefault(trouble, now) > _PATIENCE_SECONDS

    def _answer(self, call: int) -> str:
        """Post this rank's position and facts, in answer to roll call number `call`."""
        thread, wait = next(iter(_waits.copy().items()), (threading.main_thread().ident or 0, None))
        state = "running" if wait is None else f"waiting for {name_ranks(wait.peers)}"
        position = f"{state} {describe_stack(sys._current_frames().get(thread))}"
        self._board.post(f"facts/{self._rank}", json.dumps(_facts))
        self._board.post(f"position/{self._rank}", f"{call} {position}")
        return position

    def _end(self, reason: str) -> NoReturn:
        """End the run on all ranks. The first reason to be posted is the one reported."""
        verdict = self._board.claim("verdict", f"{self._rank} {reason}")
        self._board.alerts(1)
        self._exit(verdict)

    def _exit(self, verdict: str) -> NoReturn:
        self._ending.acquire()  # Never released: a second thread has nothing to add.
        judge, _, reason = verdict.partition(" ")
        try:
            if self._report is not None:
                self._report(f"braidflow: {reason}")
            elif int(judge) == self._rank:
                os.write(2, f"braidflow: {reason}\n".encode())
            else:  # Another host has another log, which should name the cause too.
                why = f": {reason.splitlines()[0]}" if self._host_of(int(judge)) else ""
                line = f"braidflow: rank {self._rank} stops; rank {judge} says why{why}\n"
                os.write(2, line.encode())
                time.sleep(_TICK_SECONDS)  # Once a rank ends, torchrun stops the judge too.
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            self._let_others_read()
        finally:
            os._exit(1)

    def _let_others_read(self) -> None:
        """Linger if this process serves the store, so that the others can read its last keys."""
        if self._rank == 0 and not world.launcher_has_store():
            time.sleep(4 * _TICK_SECONDS)


class StatusBoard:
    """The watchers' view of the store. No call waits for a rank, or raises if the store is gone."""

    def __init__(self) -> None:
        # The rank's first connection is busy for as long as it waits for a key.
        self._store = world.connect()
        self._idle_socket = world.wait_for_store()
        self.is_gone = False
        if hosts.identity():
            self.post(f"process/{world.get_rank()}", f"{hosts.identity()} {os.getpid()}")

    def own_address(self) -> str | None:
        return self._unless_gone(lambda: world.own_address(self._store), None)

    def append(self, key: str, text: str) -> None:
        self._unless_gone(lambda: self._store.append(key, text), None)  # type: ignore[attr-defined]

    def post(self, key: str, text: str) -> None:
        self._unless_gone(lambda: self._store.set(key, text), None)

    def claim(self, key: str, text: str) -> str:
        """Post unless another rank has been first, and return the text that the key then has."""
        return self._unless_gone(lambda: self._store.compare_set(key, "", text).decode(), text)

    def read(self, key: str) -> str:
        return self._unless_gone(
            lambda: self._store.get(key).decode() if self._store.check([key]) else "", ""
        )

    def alerts(self, add: int = 0) -> int:
        """Add to the count of calls for every watcher's attention, and return it."""
        return self._unless_gone(lambda: self._store.add("news", add), 0)

    def fate(self, rank: int) -> str:
        """Say how a rank has ended, or return "" if it is not known to have."""
        if told := self.read(fate_key(rank)):
            return told
        if self.is_gone:
            return "has ended" if rank == 0 and not world.launcher_has_store() else ""
        place, _, process = self.read(f"process/{rank}").partition(" ")
        with contextlib.suppress(OSError):
            if process and place == hosts.identity() and not _is_running(int(process)):
                return self.read(fate_key(rank)) or _KILLED
        return ""

    def _unless_gone(self, action: Callable[[], _T], otherwise: _T) -> _T:
        # The idle socket shows that the store has closed. The store itself would log C++ warnings.
        self.is_gone = self.is_gone or world.has_closed(self._idle_socket)
        if not self.is_gone:
            try:
                return action()
            except RuntimeError:
                self.is_gone = True
        return otherwise


def fate_key(rank: int) -> str:
    return f"fate/{rank}"


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"


def explain_lines(generated: Callable[..., object], explain: Callable[[int], str]) -> None:
    """Have `explain` say what each line of a generated function does."""
    generated.__globals__[_EXPLAINER] = explain


def describe_stack(frame: FrameType | None) -> str:
    """Say where a thread is: in which op or graph, and at which line of the user's code."""
    in_graph = op = entry = ""
    while frame is not None:
        code = frame.f_code
        if explain := frame.f_globals.get(_EXPLAINER):
            in_graph = in_graph or explain(frame.f_lineno)
        elif code.co_filename.startswith(_FRAMEWORK_PATHS):
            if not code.co_name.startswith("<"):
                entry = code.co_qualname.rpartition("<locals>.")[2]
            if code.co_name in ("__torch_dispatch__", "__torch_function__"):
                op = getattr(frame.f_locals.get("func"), "__name__", op)
        elif "site-packages" in code.co_filename or not code.co_filename.startswith(_STDLIB_PATHS):
            break
        frame = frame.f_back
    parts = [f"in {operation}"] if (operation := in_graph or op or entry) else []
    if frame is not None:
        file, line = frame.f_code.co_filename, frame.f_lineno
        parts.append(f"at {file}:{line}: {linecache.getline(file, line).strip()}".rstrip(": "))
    return ", ".join(parts) or "outside the program"
