"""The life of one rank: run the program, and account for how it ended."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import io
import os
import runpy
import signal
import sys
import time
from pathlib import Path

from braidflow._base.errors import RankError
from braidflow._tensor.comm import health
from braidflow._tools.launcher.failures import Failure
from braidflow._tools.launcher.program import Program
from braidflow._tools.launcher.topology import Address

_PR_SET_PDEATHSIG = 1


def run_alone(program: Program, address: Address) -> int:
    """Run the only rank in this very process, which keeps its terminal. Return its status."""
    # Under another launcher, such as torchrun, this process already has its place in a world.
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        with address.listen() as listener:
            port = listener.getsockname()[1]
        os.environ.update(MASTER_ADDR=address.host, MASTER_PORT=str(port))
        os.environ.update(WORLD_SIZE="1", RANK="0", LOCAL_WORLD_SIZE="1", LOCAL_RANK="0")
    try:
        program.run()
    except Exception as error:
        _print_traceback(error)
        return 1
    except KeyboardInterrupt as interrupt:
        _print_traceback(interrupt)
        return 128 + signal.SIGINT
    return 0


def command_line(program: Program, reports: Path, *, unbuffered: bool) -> list[str]:
    """The command with which the launcher starts a rank, whose other end is `_main`."""
    # -P keeps files in the working directory from shadowing what braidflow imports.
    python = [sys.executable, "-P", *(["-u"] if unbuffered else []), "-m", __name__]
    kind = "module" if program.is_module else "script"
    return [*python, str(os.getpid()), str(reports), kind, program.name, *program.arguments]


def _main() -> None:
    launcher, reports, kind, name, *arguments = sys.argv[1:]
    rank = int(os.environ["RANK"])
    _die_with(int(launcher))
    faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A rank that is stopped loses no lines.
    process = os.getpid()

    def report(verdict: str) -> None:
        Failure(rank, 1, time.time(), message=verdict, blames_peer=True).save(Path(reports))

    try:
        if int(os.environ["WORLD_SIZE"]) > 1:
            health.start(report)  # So that even a rank that never communicates says where it is.
        Program(name, tuple(arguments), is_module=kind == "module").run()
    except BaseException as error:
        succeeded = isinstance(error, SystemExit) and error.code in (None, 0)
        if succeeded or os.getpid() != process:  # A child that the program forked is no rank.
            raise
        # The launcher prints this, once it knows which rank's failure caused the others.
        failure = _describe(error, rank)
        failure.save(Path(reports))
        sys.exit(failure.status)


def _die_with(launcher: int) -> None:
    """Have the kernel end this rank if the launcher is killed before it can do so itself."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != launcher:
        sys.exit(1)


def _describe(error: BaseException, rank: int) -> Failure:
    now = time.time()
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return Failure(rank, error.code % 256 or 1, now)
        return Failure(rank, 1, now, message=str(error.code))
    with contextlib.redirect_stderr(io.StringIO()) as text:
        _print_traceback(error)
    return Failure(
        rank,
        128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1,
        now,
        exception=type(error).__name__,
        traceback=text.getvalue(),
        blames_peer=isinstance(error, RankError),
    )


def _print_traceback(error: BaseException) -> None:
    """Show an uncaught exception as Python would, without the frames that started the program."""
    ours = (globals(), Program.run.__globals__, vars(runpy))
    entry = error.__traceback__
    while entry is not None and any(entry.tb_frame.f_globals is names for names in ours):
        entry = entry.tb_next
    sys.excepthook(type(error), error.with_traceback(entry), entry)


if __name__ == "__main__":
    _main()
