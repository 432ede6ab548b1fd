"""`flow.launch`, in the calling process. The ranks' side is `_called.py`."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from braidflow._base.errors import LaunchError, RankError
from braidflow._tensor.comm import world
from braidflow._tools.launcher import called
from braidflow._tools.launcher import failures as _failures
from braidflow._tools.launcher import rank as _rank
from braidflow._tools.launcher.failures import Failure
from braidflow._tools.launcher.parcels import Parcels
from braidflow._tools.launcher.processes import POLL_SECONDS, QUICK_SECONDS, Processes
from braidflow._tools.launcher.program import Program
from braidflow._tools.launcher.relay import Relay
from braidflow._tools.launcher.rendezvous import Rendezvous
from braidflow._tools.launcher.topology import Address, Topology

_Result = TypeVar("_Result")
_ANSWER_SECONDS = 1


def launch(
    fn: Callable[..., _Result],
    ranks: int = 1,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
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
    _check(fn, ranks, args, timeout)
    topology = Topology(operator.index(ranks), 1, 0, Address())
    deadline = math.inf if timeout is None else time.time() + timeout
    with contextlib.closing(Processes(None)) as processes:
        parcels = Parcels(processes.reports)
        parcels.write_call(fn, tuple(args), dict(kwargs or {}))
        if not _run(processes, topology, deadline):
            raise TimeoutError(
                f"flow.launch stopped the ranks after its timeout of {timeout:g} s"
                + "".join(f"\n  rank {r}: {parcels.read_position(r)}" for r in topology.own_ranks)
            )
        if failures := _failures.by_cause(processes.failures()):
            raise _error_of(failures, parcels)
        return [parcels.read_result(rank) for rank in topology.own_ranks]


def _check(fn: object, ranks: object, args: object, timeout: object) -> None:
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
    if called.FLAG in os.environ:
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


def _run(processes: Processes, topology: Topology, deadline: float) -> bool:
    """Run the ranks until all have ended or one has failed. Return False at the deadline."""
    folder = processes.reports
    program = Program(called.__name__, (str(folder), repr(deadline)), is_module=True)
    command = _rank.command_line(program, folder, unbuffered=False)
    relay = Relay(processes, topology.own_ranks)
    with contextlib.closing(Rendezvous(topology, 0)) as rendezvous:
        store, stop = rendezvous.begin(0), signal.SIGINT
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


def _error_of(failures: list[Failure], parcels: Parcels) -> BaseException:
    cause = failures[0]
    if not cause.exception:
        reason = cause.message if cause.blames_peer else f"rank {cause.rank} {cause.outcome}"
        error: BaseException = RankError(reason.removeprefix("braidflow: "))
    else:
        ranks = [failure.rank for failure in failures if failure.outcome == cause.outcome]
        who = _failures.named(ranks)
        if (raised := parcels.read_error(cause.rank)) is None:
            return RankError(f"{who} {cause.outcome}\n{cause.traceback.rstrip()}")
        error, frames = raised
        if "braidflow run --ranks" in str(error):
            error.add_note("Under flow.launch, give that number as ranks=.")
        error.add_note(f"\nRaised on {who}. {frames.rstrip()}")
    if cause.blames_peer and parcels.is_unfinished(cause.rank):
        error.add_note(
            f"The result of rank {cause.rank} holds a global tensor, and gathering one takes all "
            "ranks: return it from every rank"
        )
    return error
