"""`flow.launch`: call a function on new ranks, and bring back their results or error.

Each rank runs this module as its program. The call and the replies are pickles in a folder that
only the user can read.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import linecache
import marshal
import math
import operator
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import IO, Any, TypeVar

import cloudpickle  # type: ignore[import-untyped]
import torch

from braidflow._base.errors import LaunchError, RankError
from braidflow._tensor.comm import health, world
from braidflow._tensor.comm.hosts import name_ranks
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.local import Parameter
from braidflow._tools.launcher.processes import (
    POLL_SECONDS,
    QUICK_SECONDS,
    Failure,
    Processes,
    by_cause,
)
from braidflow._tools.launcher.program import PythonProgram
from braidflow._tools.launcher.rendezvous import Address, Rendezvous, Topology

_Result = TypeVar("_Result")
_ANSWER_SECONDS = 1  # After the timeout, for the ranks to write where they are.
_CALLING_PACKAGES = ("braidflow", __package__)  # Their frames are cut from a rank's traceback.
_IN_RANK_VARIABLE = "_BRAIDFLOW_LAUNCHED"


def launch(
    fn: Callable[..., _Result],
    ranks: int = 1,
    args: Iterable[object] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    timeout: float | None = None,
) -> list[_Result]:
    """Call `fn(*args, **kwargs)` on `ranks` new processes, and return the results in rank order.

    `fn` may be a lambda, a closure or a function from a notebook. Each rank gets a copy of it
    and of the arguments. Tensors come back on the CPU, and global ones whole, as local tensors.

    If a rank raises, the others are stopped and its exception is raised here, with a note of
    the rank and its traceback. A rank that dies gives a `RankError`, and a call that takes more
    than `timeout` seconds a `TimeoutError`. No process outlives the call.
    """
    _check_arguments(fn, ranks, args, timeout)
    topology = Topology(operator.index(ranks), 1, 0, Address())
    deadline = math.inf if timeout is None else time.time() + timeout
    with contextlib.closing(Processes(None)) as processes:
        folder = _CallFolder(processes.reports)
        folder.write_call(fn, tuple(args), dict(kwargs or {}))
        if not _run_ranks(processes, topology, deadline):
            raise TimeoutError(
                f"flow.launch stopped the ranks after its timeout of {timeout:g} s"
                + "".join(f"\n  rank {r}: {folder.read_position(r)}" for r in topology.own_ranks)
            )
        if failures := by_cause(processes.failures()):
            raise _error_of(failures, folder)
        return [folder.read_result(rank) for rank in topology.own_ranks]


def _check_arguments(fn: object, ranks: object, args: object, timeout: object) -> None:
    if not callable(fn):
        raise TypeError(
            f"flow.launch takes a function, not {type(fn).__name__}: write "
            "flow.launch(train, ranks=2, args=(...)), and start a script with `braidflow run`"
        )
    if isinstance(ranks, bool) or not hasattr(ranks, "__index__"):
        raise TypeError(f"ranks is the number of processes to start, not {ranks!r}")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args is a tuple of arguments, not {type(args).__name__}: write args=(x,)")
    if timeout is not None and not (isinstance(timeout, (int, float)) and timeout > 0):
        raise LaunchError(f"timeout must be a positive number of seconds, got {timeout!r}")
    if _IN_RANK_VARIABLE in os.environ:
        raise LaunchError(
            "flow.launch was called inside a rank of flow.launch. Each rank imports the "
            'function\'s module, so put the call under `if __name__ == "__main__":`'
        )
    if world.get_world_size() > 1:
        raise LaunchError(
            f"flow.launch starts its own ranks, and this process is already one of "
            f"{world.get_world_size()}: call the function directly, or start with plain `python`"
        )
    world.timeout()  # Refuses a bad setting before anything starts.


def _run_ranks(processes: Processes, topology: Topology, deadline: float) -> bool:
    """Run the ranks until all have ended or one has failed. Return False at the deadline."""
    folder = processes.reports
    program = PythonProgram(__name__, (str(folder), repr(deadline)), is_module=True)
    command = program.command_line(folder, unbuffered=False)
    relay = _OutputRelay(processes, topology.own_ranks)
    with contextlib.closing(Rendezvous(topology, 0)) as rendezvous:
        store, stop = rendezvous.begin().store, signal.SIGINT
        try:
            for rank in topology.own_ranks:
                processes.start(rank, command, topology.variables(rank, store) | relay.variables)
            while processes.running() and time.time() < deadline + _ANSWER_SECONDS:
                time.sleep(POLL_SECONDS)
                relay.forward()
                for rank in processes.poll():
                    rendezvous.note_exit(rank)
                if processes.failures():
                    break
            stop = signal.SIGTERM
            return not processes.running() or bool(processes.failures())
        finally:
            processes.stop(stop, QUICK_SECONDS, give_up=lambda: False)
            relay.forward()


def _error_of(failures: list[Failure], folder: _CallFolder) -> BaseException:
    cause = failures[0]
    if not cause.exception:
        reason = cause.message if cause.blames_peer else f"rank {cause.rank} {cause.outcome}"
        error: BaseException = RankError(reason.removeprefix("braidflow: "))
    else:
        ranks = [failure.rank for failure in failures if failure.outcome == cause.outcome]
        who = name_ranks(ranks)
        if (raised := folder.read_error(cause.rank)) is None:
            return RankError(f"{who} {cause.outcome}\n{cause.traceback.rstrip()}")
        error, frames = raised
        if "braidflow run --ranks" in str(error):
            error.add_note("Under flow.launch, give that number as ranks=.")
        error.add_note(f"\nRaised on {who}. {frames.rstrip()}")
    if cause.blames_peer and folder.is_unfinished(cause.rank):
        error.add_note(
            f"The result of rank {cause.rank} holds a global tensor, and gathering one takes all "
            "ranks: return it from every rank"
        )
    return error


def _run_call(folder: _CallFolder, deadline: float) -> None:
    """The program of each rank: call the function, and write its result or error."""
    os.environ[_IN_RANK_VARIABLE] = "1"
    rank, process = world.get_rank(), os.getpid()

    def report_position() -> None:
        while (left := deadline - time.time()) > 0:
            time.sleep(min(left, 60))
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        folder.write_position(rank, health.describe_stack(frame))

    threading.Thread(target=report_position, name="braidflow-deadline", daemon=True).start()
    try:
        fn, args, kwargs = folder.read_call()
        folder.write_result(rank, fn(*args, **kwargs))
    except Exception as error:
        if os.getpid() == process:  # A child that the function forked is no rank.
            folder.write_error(rank, error)
        raise


class _OutputRelay:
    """Copies the ranks' output to `sys.stdout` if that has been replaced, as in a notebook.

    A child process inherits only the real streams.
    """

    def __init__(self, processes: Processes, ranks: range) -> None:
        self._logs: dict[Path, tuple[str, codecs.IncrementalDecoder]] = {}
        self._positions: dict[Path, int] = {}
        self.variables: dict[str, str] = {}
        if sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__:
            return
        processes.log_dir, self.variables = processes.reports, {"PYTHONIOENCODING": "utf-8"}
        for rank in ranks:
            for stream in ("stdout", "stderr"):
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                self._logs[processes.log_file(rank, stream)] = stream, decoder

    def forward(self) -> None:
        for path, (stream, decoder) in self._logs.items():
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as log:
                log.seek(self._positions.get(path, 0))
                if text := decoder.decode(log.read()):
                    print(text, end="", file=getattr(sys, stream), flush=True)
                self._positions[path] = log.tell()


class _CallFolder:
    """The files through which the caller and its ranks exchange the call and the replies."""

    def __init__(self, root: Path) -> None:
        self._root = root
        # Replies refer to the call's classes by index: a copy would overwrite their methods.
        self._classes: list[type] = []

    def write_call(
        self, fn: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        # A notebook's cells exist only in this cache, and tracebacks should show their lines.
        sources = {n: e for n, e in linecache.cache.copy().items() if len(e) == 4 and e[1] is None}
        with open(self._root / "call", "wb") as file, _copying_module_of(fn):
            pickle.dump((sys.path, sys.argv, sources), file)
            pickler = _Pickler(file)
            try:
                pickler.dump((fn, args, kwargs))
            except (TypeError, RuntimeError, pickle.PicklingError) as error:
                raise LaunchError(
                    f"cannot send {getattr(fn, '__name__', 'the function')} to the ranks: {error}. "
                    "Its arguments and the outer variables that it uses are copied, so create "
                    "that object inside the function"
                ) from None
            self._classes = list(pickler.classes)
            pickler.dump(self._classes)

    def read_call(self) -> tuple[Callable[..., object], tuple[object, ...], dict[str, object]]:
        with open(self._root / "call", "rb") as file:
            sys.path[:], sys.argv[:], sources = pickle.load(file)
            linecache.cache.update(sources)
            unpickler = pickle.Unpickler(file)
            call, self._classes = unpickler.load(), unpickler.load()
        return call

    def write_result(self, rank: int, result: object) -> None:
        with open(draft := self._path(rank, "unfinished"), "wb") as file:
            try:
                _ReplyPickler(file, self._classes).dump(result)
            except (TypeError, pickle.PicklingError) as error:
                raise LaunchError(
                    f"cannot send the function's result back: {error}. Return tensors, arrays, "
                    "state dicts or other values that can be pickled"
                ) from None
        draft.rename(self._path(rank, "result"))

    def is_unfinished(self, rank: int) -> bool:
        return self._path(rank, "unfinished").exists()

    def read_result(self, rank: int) -> Any:
        if not (path := self._path(rank, "result")).exists():
            raise RankError(f"rank {rank} exited before its function returned: return, do not exit")
        with open(path, "rb") as file:
            return _ReplyUnpickler(file, self._classes).load()

    def write_error(self, rank: int, error: Exception) -> None:
        """Write the exception and its traceback as text, unless pickling would change it."""
        entry = error.__traceback__
        while entry and str(entry.tb_frame.f_globals.get("__package__")) in _CALLING_PACKAGES:
            entry = entry.tb_next
        shown = traceback.TracebackException(type(error), error, entry)
        text = "".join(shown.format()).removesuffix("".join(shown.format_exception_only()))
        with contextlib.suppress(Exception):
            _ReplyPickler(data := io.BytesIO(), self._classes).dump((error, text))
            arrived, _ = _ReplyUnpickler(io.BytesIO(data.getvalue()), self._classes).load()
            if str(arrived) == str(error):
                self._path(rank, "error").write_bytes(data.getvalue())

    def read_error(self, rank: int) -> tuple[Exception, str] | None:
        with contextlib.suppress(Exception), open(self._path(rank, "error"), "rb") as file:
            return _ReplyUnpickler(file, self._classes).load()
        return None

    def write_position(self, rank: int, position: str) -> None:
        self._path(rank, "position").write_text(position, encoding="utf-8")

    def read_position(self, rank: int) -> str:
        if self._path(rank, "result").exists():
            return "has returned"
        with contextlib.suppress(FileNotFoundError):
            return self._path(rank, "position").read_text(encoding="utf-8")
        return "was still starting, or does not answer"

    def _path(self, rank: int, kind: str) -> Path:
        return self._root / f"{rank}.{kind}"


class _Pickler(cloudpickle.Pickler):
    """Pickles code with its file names, and lists the classes that it meets."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.classes: list[type] = []

    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):  # cloudpickle would drop the name of its file.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type):
            self.classes.append(value)
        return super().reducer_override(value)


class _ReplyPickler(_Pickler):
    """Pickles tensors whole and on the CPU, since the caller is no rank and may have no GPU."""

    def __init__(self, file: IO[bytes], known: list[type]) -> None:
        super().__init__(file)
        self._numbers = {id(cls): number for number, cls in enumerate(known)}

    def persistent_id(self, value: object) -> int | None:
        return self._numbers.get(id(value))

    def reducer_override(self, value: object) -> object:
        if isinstance(value, GlobalTensor):
            values = value._whole()
        elif isinstance(value, torch.Tensor) and value.is_cuda:
            values = value.detach().cpu()
        else:
            return super().reducer_override(value)
        if isinstance(value, torch.nn.Parameter):
            return Parameter, (values, value.requires_grad)
        return values.requires_grad_(value.requires_grad).__reduce_ex__(pickle.HIGHEST_PROTOCOL)


class _ReplyUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], known: list[type]) -> None:
        super().__init__(file)
        self._known = known

    def persistent_load(self, number: int) -> type:
        return self._known[number]


@contextlib.contextmanager
def _copying_module_of(fn: object) -> Iterator[None]:
    """Pickle a function's module by value if the ranks cannot import it, as under pytest."""
    name = getattr(fn, "__module__", None) or "__main__"
    with contextlib.ExitStack() as undo:
        if isinstance(fn, functools.partial):
            for part in (fn.func, *filter(callable, fn.args)):
                undo.enter_context(_copying_module_of(part))
        elif name != "__main__" and name in sys.modules and not _ranks_can_load(name):
            cloudpickle.register_pickle_by_value(sys.modules[name])
            undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


def _ranks_can_load(module: str) -> bool:
    return module in cloudpickle.list_registry_pickle_by_value() or any(
        finder.find_spec(module.partition(".")[0], None) for finder in sys.meta_path
    )


if __name__ == "__main__":
    _run_call(_CallFolder(Path(sys.argv[1])), float(sys.argv[2]))
