"""How ranks failed, which failure caused the others, and what to tell the user."""

from __future__ import annotations

import dataclasses
import json
import signal
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Failure:
    """The end of one rank. A negative `status` is the signal that killed it."""

    rank: int
    status: int
    time: float
    exception: str = ""
    traceback: str = ""
    message: str = ""  # The argument of sys.exit("...").
    blames_peer: bool = False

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
        """Leave this for the launcher, which may look at any moment."""
        draft = reports / f"{self.rank}.draft"
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        draft.rename(draft.with_suffix(".json"))


def read_reports(reports: Path) -> list[Failure]:
    """The failures that ranks have saved so far."""
    return [Failure(**json.loads(path.read_text())) for path in reports.glob("*.json")]


def by_cause(failures: list[Failure]) -> list[Failure]:
    """Put the root cause first: a death without a word, or else the earliest error of its own."""
    return sorted(failures, key=lambda f: (f.blames_peer, not f.killed, f.time))


def explain(failures: list[Failure]) -> str:
    """The root cause in full, then one line for each other way in which ranks failed."""
    cause = failures[0]
    if cause.message:
        return f"{cause.message}\n"  # The program chose its last words: add nothing.
    ranks_by_outcome: dict[str, list[int]] = {}
    for failure in failures:
        if cause.blames_peer or not failure.blames_peer:  # The rest only echo the cause.
            ranks_by_outcome.setdefault(failure.outcome, []).append(failure.rank)
    lines = [cause.traceback]
    for outcome, ranks in ranks_by_outcome.items():
        lines.append(f"braidflow: {named(ranks)} {outcome}\n")
    return "".join(lines)


def named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"


def say(line: str) -> None:
    print(f"braidflow: {line}", file=sys.stderr, flush=True)
