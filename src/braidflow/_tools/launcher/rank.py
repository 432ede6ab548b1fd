"""A rank's own process: run the program as `python` would, and report how it ended."""

from __future__ import annotations

import builtins
import contextlib
import faulthandler
import importlib.util
import io
import os
import runpy
import signal
import sys
import time
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from braidflow._base.errors import RankError
from braidflow._base.lifetime import die_with
from braidflow._base.rank_variables import get_world_size
from braidflow._oneflow.alias import finder
from braidflow._tensor.comm import groups, health
from braidflow._tools.launcher.processes import Failure
from braidflow._tools.launcher.program import PythonProgram
from braidflow._tools.launcher.rendezvous import Address


def run_alone(program: PythonProgram, address: Address) -> int:
    """Run the only rank in this very process, which keeps its terminal. Return its status."""
    # Under another launcher, such as torchrun, this process already has its place in a world.
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        with address.listen() as listener:
            port = listener.getsockname()[1]
        os.environ.update(MASTER_ADDR=address.host, MASTER_PORT=str(port))
        os.environ.update(WORLD_SIZE="1", RANK="0", LOCAL_WORLD_SIZE="1", LOCAL_RANK="0")
    try:
        run_program(program)
    except Exception as error:
        _print_traceback(error)
        return 1
    except KeyboardInterrupt as interrupt:
        _print_traceback(interrupt)
        return 128 + signal.SIGINT
    return 0


def run_program(program: PythonProgram) -> None:
    """Run a program in this process. It takes over `__main__`, `sys.argv` and `sys.path[0]`."""
    finder.install()
    sys.argv = [program.name, *program.arguments]
    if not sys.flags.safe_path:
        del sys.path[0]  # Python put the launcher's own folder there.
    if program.is_module:
        sys.path.insert(0, os.getcwd())
        _run_module(program.name)
    else:
        sys.path.insert(0, str(Path(program.name).resolve().parent))
        _run_script(os.path.abspath(program.name))


def _run_module(name: str) -> None:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module's package exists, and one of its own imports failed.
        spec = None
    if spec is None:
        advice = (
            "for a script, leave -m out"
            if name.endswith(".py")
            else f"install it for {sys.executable}, or start in the folder that holds it"
        )
        sys.exit(f"braidflow: cannot run {name!r}: no such module; {advice}")
    if name == "pytest" and get_world_size() > 1:
        sys.argv[1:1] = ["-p", "braidflow._tools.launcher.pytest_plugin"]
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_script(path: str) -> None:
    # runpy.run_path would take `__main__` away again before threads and exit handlers end.
    main = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = main
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _main() -> None:
    """Be one rank of a launcher, with the arguments of `PythonProgram.command_line`."""
    launcher, reports, kind, name, *arguments = sys.argv[1:]
    rank = int(os.environ["RANK"])
    die_with(int(launcher))
    faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A rank that is stopped loses no lines.
    process = os.getpid()

    def report(verdict: str) -> None:
        Failure(rank, 1, time.time(), message=verdict, blames_peer=True).save(Path(reports))

    try:
        if int(os.environ["WORLD_SIZE"]) > 1:
            health.start(report)  # So that even a rank that never communicates says where it is.
        run_program(PythonProgram(name, tuple(arguments), is_module=kind == "module"))
    except BaseException as error:
        succeeded = isinstance(error, SystemExit) and error.code in (None, 0)
        if succeeded or os.getpid() != process:  # A child that the program forked is no rank.
            raise
        # The launcher prints this, once it knows which rank's failure caused the others.
        failure = _failure_of(error, rank)
        failure.save(Path(reports))
        groups.close(failed=True)
        sys.exit(failure.status)


def _failure_of(error: BaseException, rank: int) -> Failure:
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
    ours = (globals(), vars(runpy))
    entry = error.__traceback__
    while entry is not None and any(entry.tb_frame.f_globals is names for names in ours):
        entry = entry.tb_next
    sys.excepthook(type(error), error.with_traceback(entry), entry)


if __name__ == "__main__":
    _main()
