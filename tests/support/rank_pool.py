"""Real processes, one per rank, that stay up from test to test."""

import importlib
import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import time
import traceback

SECONDS_PER_CALL = 240


class RankPool:
    def __init__(self, size):
        self.size = size
        self._workers = []

    def __call__(self, function, *args):
        """Run a module-level function on every rank, and return the results in rank order."""
        if not self._workers:
            self._start()
        pending = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
        for pipe in pending:
            pipe.send((sys.path, function.__module__, function.__name__, args))
        results, deadline = {}, time.monotonic() + SECONDS_PER_CALL
        try:
            while pending:
                ready = multiprocessing.connection.wait(pending, deadline - time.monotonic())
                assert ready, f"ranks {list(pending.values())} hang"
                for pipe in ready:
                    rank = pending.pop(pipe)
                    passed, results[rank] = pipe.recv()
                    assert passed, f"rank {rank} failed:\n{results[rank]}"
        except BaseException:
            self.close()  # The other ranks may be stuck in a collective.
            raise
        return [results[rank] for rank in range(self.size)]

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def _start(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # Ranks are forked from one process that has done the slow imports.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "transformers.modeling_utils", "pytest"])
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self.size, port, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self._workers.append((process, ours))


def _serve(rank, size, port, pipe):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    os.environ.update(WORLD_SIZE=str(size), RANK=str(rank), LOCAL_RANK=str(rank))
    importlib.import_module("torch").set_num_threads(1)
    while True:
        sys.path[:], module, name, args = pipe.recv()
        try:
            pipe.send((True, getattr(importlib.import_module(module), name)(*args)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
