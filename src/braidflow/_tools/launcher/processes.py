"""The processes of one node's ranks in one attempt, and how they failed. None outlives it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from braidflow._base.errors import LaunchError
from braidflow._tensor.comm.hosts import name_ranks
from braidflow._tools.launcher import janitor

QUICK_SECONDS = 2  # How long a rank may take to end after a failure or Ctrl-C.
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Failure:
    """The end of one rank. A negative `status` is the signal that killed it."""

    rank: int
    status: int
    time: float
    exception: str = ""
    traceback: str = ""
    message: str = ""  # The argument of sys.exit("...").
    blames_peer: bool = False  # Whether it failed only because another rank did.

    @property
    def exit_status(self) -> int:
        """The status as a shell would report it."""
        return 128 - self.status if self.killed else self.status

    @property
    def killed(self) -> bool:
        return self.status < 0

    @property
    def outcome(self) -> str:
        if self.exception:
            return f"raised {self.exception}"
        if self.message and self.blames_peer:
            return "gave up waiting"
        if self.message:
            return f"exited: {self.message}"
        if self.killed:
            return f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exited with status {self.status}"

    def save(self, reports: Path) -> None:
        """Write this for the launcher, atomically, since it may read at any moment."""
        draft = reports / f"{self.rank}.draft"
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        draft.rename(draft.with_suffix(".json"))


class Processes:
    """Starts, watches and stops ranks. Each leads a process group, with whatever it starts."""

    def __init__(self, log_dir: Path | None) -> None:
        self.reports = Path(tempfile.mkdtemp(prefix="braidflow-"))
        self.log_dir = log_dir
        self._ranks: dict[int, subprocess.Popen[bytes]] = {}
        self._groups: list[int] = []
        self._ended: dict[int, float] = {}
        self._stopped: set[int] = set()
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", janitor.__file__, self.reports],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def start(self, rank: int, command: list[str], variables: dict[str, str]) -> None:
        with contextlib.ExitStack() as files:
            stdout, stderr = (
                files.enter_context(self._log(len(self._ranks), stream, "w"))
                for stream in ("stdout", "stderr")
            )
            try:
                self._ranks[rank] = subprocess.Popen(
                    command,
                    env=os.environ | variables,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
            except OSError as error:
                raise LaunchError(f"cannot run {command[0]!r}: {error.strerror}") from None
        self._set_groups([*self._groups, self._ranks[rank].pid])

    def poll(self) -> list[int]:
        """Return the ranks that have succeeded since the last call."""
        ended = [r for r in self.running() if self._ranks[r].poll() is not None]
        self._ended.update(dict.fromkeys(ended, time.time()))
        # The number of a group that has emptied may be reused by another process.
        self._set_groups([group for group in self._groups if janitor.signal_group(group, 0)])
        return [rank for rank in ended if self._ranks[rank].returncode == 0]

    def running(self) -> list[int]:
        return [rank for rank in self._ranks if rank not in self._ended]

    def failures(self) -> list[Failure]:
        """Return the failures so far, except the ends that `stop` brought about."""
        found = {failure.rank: failure for failure in _read_reports(self.reports)}
        for rank, moment in self._ended.items():
            if status := self._ranks[rank].returncode:
                found.setdefault(rank, Failure(rank, status, moment))
        return [f for f in found.values() if f.rank not in self._stopped or _failed_by_itself(f)]

    def stop(self, number: int, seconds: float, give_up: Callable[[], bool]) -> list[int]:
        """Signal the ranks, and wait for them. Kill and return those that take too long."""
        self.poll()
        failed = {failure.rank for failure in self.failures()}  # These are on their way out.
        self._stopped = set(self.running()) - failed
        for rank in self._stopped:
            if number == signal.SIGINT:  # As a terminal would.
                janitor.signal_group(self._ranks[rank].pid, number)
            else:  # A rank needs its data loader's workers to finish its step and save.
                self._ranks[rank].send_signal(number)
        deadline = time.monotonic() + seconds
        while self.running() and time.monotonic() < deadline and not give_up():
            time.sleep(0.02)
            self.poll()
        late = self.running()
        self._kill()
        return late

    def log(self, failure: Failure) -> None:
        with self._log(list(self._ranks).index(failure.rank), "stderr", "a") as file:
            if file is not None:
                file.write(explain([failure]))

    def close(self) -> None:
        self._kill()
        self.poll()
        self._janitor.communicate()

    def _kill(self) -> None:
        for process in self._ranks.values():
            process.kill()
        for process in self._ranks.values():
            process.wait()

    def _set_groups(self, groups: list[int]) -> None:
        if groups != self._groups and self._janitor.stdin is not None:
            self._groups = groups
            with contextlib.suppress(BrokenPipeError):
                self._janitor.stdin.write(f"{' '.join(map(str, groups))}\n".encode())

    def log_file(self, local_rank: int, stream: str) -> Path:
        assert self.log_dir is not None
        return self.log_dir / f"local_rank_{local_rank}" / stream

    def _log(
        self, local_rank: int, stream: str, mode: str
    ) -> contextlib.AbstractContextManager[IO[str] | None]:
        """Ranks write to the launcher's own streams, or to `<log_dir>/local_rank_<i>/`."""
        if self.log_dir is None:
            return contextlib.nullcontext()
        path = self.log_file(local_rank, stream)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            return open(path, mode)
        except OSError as error:
            raise LaunchError(f"cannot write logs to '{self.log_dir}': {error.strerror}") from None


def _failed_by_itself(failure: Failure) -> bool:
    """Whether a rank that was told to stop has failed for some other reason."""
    return bool(failure.message) or failure.exception not in ("", "KeyboardInterrupt")


def _read_reports(reports: Path) -> list[Failure]:
    """Return the failures that ranks have saved so far."""
    return [Failure(**json.loads(path.read_text())) for path in reports.glob("*.json")]


def by_cause(failures: list[Failure]) -> list[Failure]:
    """Sort the root cause first: a rank that was killed, or else the earliest error of its own."""
    return sorted(failures, key=lambda f: (f.blames_peer, not f.killed, f.time))


def explain(failures: list[Failure]) -> str:
    """Describe the root cause in full, and each other way in which ranks failed in one line."""
    cause = failures[0]
    if cause.message:
        return f"{cause.message}\n"  # The program's own exit message, with nothing added.
    ranks_by_outcome: dict[str, list[int]] = {}
    for failure in failures:
        if cause.blames_peer or not failure.blames_peer:  # The rest only follow from the cause.
            ranks_by_outcome.setdefault(failure.outcome, []).append(failure.rank)
    lines = [cause.traceback]
    for outcome, ranks in ranks_by_outcome.items():
        lines.append(f"braidflow: {name_ranks(ranks)} {outcome}\n")
    return "".join(lines)


def say(line: str) -> None:
    """Print a line of the launcher's own on stderr."""
    print(f"braidflow: {line}", file=sys.stderr, flush=True)
