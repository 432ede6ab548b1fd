"""What every project's check shares: its checkout, its processes and its rows of the table."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Row:
    """One line of the table: how many of a project's runs or tests passed."""

    project: str
    what: str
    passed: int
    tried: int
    failures: Sequence[str] = ()
    """The name of each that failed, with the cause."""


@dataclass(frozen=True)
class Outcome:
    """How a process ended. `failure` is None after an exit status of 0."""

    output: str
    failure: str | None


@dataclass(frozen=True)
class Harness:
    checkouts: Path
    scratch: Path
    peer: Path | None
    """A Python that has the real OneFlow, to compare with."""

    def copy(self, checkout: str, edits: Mapping[str, str] | None = None) -> Path:
        """Copy a checkout to run it, with each key of `edits` replaced in its Python files."""
        folder = self.scratch / checkout
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.checkouts / checkout, folder, ignore=shutil.ignore_patterns(".git"))
        for file in folder.rglob("*.py"):
            text = file.read_bytes()
            for old, new in (edits or {}).items():
                text = text.replace(old.encode(), new.encode())
            file.write_bytes(text)
        return folder

    def run(
        self,
        name: str,
        arguments: Sequence[str | Path],
        folder: Path,
        *,
        ranks: int = 1,
        on_peer: bool = False,
        offline: bool = False,
        variables: Mapping[str, str] | None = None,
        seconds: float = 600,
    ) -> Outcome:
        """Run `python arguments` in `folder`, on one thread a rank, and keep a log of it."""
        command = [str(self.peer if on_peer else sys.executable)]
        if ranks > 1:
            command += ["-m", "oneflow.distributed.launch", "--nproc_per_node", str(ranks)]
        if ranks > 1 or offline:
            # Real OneFlow listens on every address, and both launchers default to one port.
            command = [
                "unshare",
                "-rn",
                "sh",
                "-c",
                'ip link set lo up && exec "$@"',
                "-",
                *command,
            ]
        environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(folder), **(variables or {})}
        log = self.scratch / "logs" / f"{name}{'-oneflow' * on_peer}.txt"
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("w") as file:
            process = subprocess.Popen(
                [*command, *map(str, arguments)],
                cwd=folder,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
        output = log.read_text(errors="replace")
        if status is None:
            return Outcome(output, f"took more than {seconds:g} s; see {log}")
        return Outcome(output, f"exit status {status}; see {log}" if status else None)


def row(project: str, what: str, failures: Mapping[str, str | None]) -> Row:
    """Count named runs, each with the cause of its failure or None."""
    failed = [f"{name}: {cause}" for name, cause in failures.items() if cause is not None]
    return Row(project, what, len(failures) - len(failed), len(failures), failed)
