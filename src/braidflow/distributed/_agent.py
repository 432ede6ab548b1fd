"""Runs this node's ranks under torchrun's elastic agent, and leaves none behind."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import LogsDest, LogsSpecs, SignalException

from braidflow.distributed import _failures, _rank
from braidflow.distributed._program import Executable, Program
from braidflow.distributed._rendezvous import OtherNodeFailed, Rendezvous
from braidflow.distributed._topology import Topology
from braidflow.errors import LaunchError

_GRACE_SECONDS = 10  # How long a rank may take to end before it is killed.


def launch(
    program: Program | Executable,
    topology: Topology,
    *,
    log_dir: Path | None = None,
    unbuffered: bool = False,
) -> int:
    """Run the program on this node's ranks, and return the status to exit with."""
    logging.disable(logging.CRITICAL)  # Only the agent logs here, and `explain` says it better.
    # There is nothing to clean up yet, and a Python handler could not interrupt the store.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    topology.address.confine_transports()
    outputs = _Outputs(log_dir, topology.local_ranks)
    rendezvous = Rendezvous(topology)
    with tempfile.TemporaryDirectory(prefix="braidflow-") as directory:
        reports = Path(directory)
        if isinstance(program, Program):
            command = _rank.command_line(program, reports, unbuffered=unbuffered)
        else:
            command = [program.name, *program.arguments]
        spec = WorkerSpec(
            role="default",
            local_world_size=topology.local_ranks,
            rdzv_handler=rendezvous,
            entrypoint=command[0],
            # The agent treats each argument as a template.
            args=tuple(argument.replace("$", "$$") for argument in command[1:]),
            max_restarts=0,
        )
        status = _Agent(spec, outputs, rendezvous, reports).supervise()
    rendezvous.shutdown()
    return status


class _Outputs(LogsSpecs):
    """Ranks write to the launcher's own streams, or to `<log_dir>/local_rank_<i>/`."""

    def __init__(self, log_dir: Path | None, ranks: int) -> None:
        super().__init__()
        self._log_dir = log_dir
        try:
            for rank in range(ranks if log_dir else 0):
                Path(self._file(rank, "stdout")).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LaunchError(f"cannot write logs to '{log_dir}': {error.strerror}") from None

    def _file(self, local_rank: int, stream: str) -> str:
        return str(self._log_dir / f"local_rank_{local_rank}" / stream) if self._log_dir else ""

    def log_failure(self, local_rank: int, failure: _failures.Failure) -> None:
        if self._log_dir:
            with open(self._file(local_rank, "stderr"), "a") as log:
                log.write(_failures.explain([failure]))

    def reify(self, envs: dict[int, dict[str, str]]) -> LogsDest:
        return LogsDest(
            stdouts={rank: self._file(rank, "stdout") for rank in envs},
            stderrs={rank: self._file(rank, "stderr") for rank in envs},
            error_files=dict.fromkeys(envs, ""),
        )

    @property
    def root_log_dir(self) -> str:
        return str(self._log_dir or "")


class _Agent(LocalElasticAgent):
    """The methods with an underscore are the agent's documented points of extension."""

    def __init__(
        self, spec: WorkerSpec, outputs: _Outputs, rendezvous: Rendezvous, reports: Path
    ) -> None:
        super().__init__(spec, logs_specs=outputs)
        self.outputs = outputs
        self.rendezvous = rendezvous
        self.reports = reports

    def supervise(self) -> int:
        """Run the ranks to their end, say what went wrong if anything did, and give the status."""
        try:
            result = self.run()
        except SignalException as stop:
            self.kill_ranks()
            self.rendezvous.announce_failure(f"the launcher got {stop.sigval.name}")
            return 128 + stop.sigval
        except OtherNodeFailed as reason:
            self.kill_ranks()
            failures = _failures.by_cause(_failures.read_reports(self.reports), {})
            # The news from the other node may be only an echo of a failure on this one.
            if failures and not failures[0].blames_peer:
                return self.report(failures)
            print(f"braidflow: {reason}", file=sys.stderr)
            return 1
        if not result.is_failed():
            return 0
        self.kill_ranks()
        statuses = {rank: failure.exitcode for rank, failure in result.failures.items()}
        failures = _failures.by_cause(_failures.read_reports(self.reports), statuses)
        return self.report(failures) if failures else 1

    def report(self, failures: list[_failures.Failure]) -> int:
        local_ranks = {w.global_rank: w.local_rank for w in self.get_worker_group().workers}
        for failure in failures:
            self.outputs.log_failure(local_ranks[failure.rank], failure)
        sys.stderr.write(_failures.explain(failures))
        cause = failures[0]
        self.rendezvous.announce_failure(f"rank {cause.rank} {cause.outcome}")
        return cause.exit_status

    def kill_ranks(self, only: set[int] | None = None) -> None:
        """Kill each rank's process group, which holds what the rank started as well."""
        for worker in self.get_worker_group().workers:
            if worker.id is not None and (only is None or worker.global_rank in only):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(worker.id, signal.SIGKILL)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        # A rank that has failed can hang on its way out, in a thread or an exit handler.
        reported = _failures.read_reports(self.reports)
        self.kill_ranks({f.rank for f in reported if time.time() - f.time > _GRACE_SECONDS})
        result = super()._monitor_workers(worker_group)
        if not result.is_failed():
            self.rendezvous.check_others()
        return result

    def _exit_barrier(self) -> None:
        self.rendezvous.finish()  # The agent's own barrier would wait for a node that failed.

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        # A rank blocked in a collective never sees a Ctrl-C.
        deadline = threading.Timer(_GRACE_SECONDS, self.kill_ranks)
        deadline.daemon = True
        deadline.start()
        try:
            super()._shutdown(*args, **kwargs)
        finally:
            deadline.cancel()
