"""Real processes, one per rank, that stay up from test to test."""

import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import time
import traceback

import fused_tier
import pytest
import torch
from devices import device_type, lack_of_gpus, moved, set_device

SECONDS_PER_CALL = 240
OBJECTS_PER_COLLECTION = 50_000
"""With Python's own threshold, the tests spend an eighth of their time collecting garbage."""


def forking():
    """Return a context that forks its processes from one that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "transformers.modeling_utils", "pytest"])
    return context


class RankPool:
    def __init__(self, size):
        self.size = size
        self._workers, self._kind = [], "cpu"

    def __call__(self, function, *args):
        """Run a module-level function on every rank, and return the results in rank order."""
        kind = device_type()
        if kind == "cuda" and torch.cuda.device_count() < self.size:
            pytest.skip(lack_of_gpus(self.size))
        if kind != self._kind:  # The ranks make their constants as they import a test.
            self.close()
            self._kind = kind
        if not self._workers:
            self._start()
        pending = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
        for pipe in pending:
            pipe.send((sys.path, function.__module__, function.__name__, moved(args, "cpu")))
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
        return moved([results[rank] for rank in range(self.size)], kind)

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def _start(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        context = forking()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self.size, port, self._kind, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self._workers.append((process, ours))


def _serve(rank, size, port, kind, pipe):
    gc.freeze()  # Or the first collection would copy every page that the ranks share.
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(WORLD_SIZE=str(size), RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    if kind == "cuda":
        torch.cuda.set_device(rank)
    set_device(kind)
    fused_tier.apply()
    while True:
        sys.path[:], module, name, args = pipe.recv()
        try:
            result = getattr(importlib.import_module(module), name)(*moved(args, kind))
            pipe.send((True, moved(result, "cpu")))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
