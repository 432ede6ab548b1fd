"""Two processes that check architectures, and are replaced whenever one may be stuck."""

from __future__ import annotations

import multiprocessing
import os
import socket
import warnings
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import torch
import transformers as hf

from compatibility.architectures.training import REFUSED, TRAINS, Outcome, check

_SECONDS = 240


class TwoRanks:
    def __init__(self) -> None:
        self._ranks: dict[Connection, BaseProcess] = {}

    def check(self, name: str, layout: str) -> Outcome:
        if not self._ranks:
            self._start()
        for pipe in self._ranks:
            pipe.send((name, layout))
        if (outcome := self._worst_outcome()).verdict == REFUSED:
            self.close()
        return outcome

    def close(self) -> None:
        while self._ranks:
            _, process = self._ranks.popitem()
            process.kill()
            process.join()

    def _start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "transformers.modeling_utils", __name__])
        for rank in range(2):
            ours, theirs = context.Pipe()
            self._ranks[ours] = context.Process(
                target=_serve, args=(rank, port, theirs), daemon=True
            )
            self._ranks[ours].start()
            theirs.close()

    def _worst_outcome(self) -> Outcome:
        pending, outcomes = [*self._ranks], []
        while pending:
            if not (ready := wait(pending, _SECONDS)):
                return Outcome(REFUSED, f"it takes over {_SECONDS} s")
            pending.remove(pipe := ready[0])
            try:
                outcomes.append(pipe.recv())
            except EOFError:
                return Outcome(REFUSED, "a rank has died")
            if outcomes[-1].verdict == REFUSED:
                return outcomes[-1]
        return max(outcomes, key=lambda outcome: outcome.verdict != TRAINS)


def _serve(rank: int, port: int, pipe: Connection) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    while True:
        pipe.send(check(*pipe.recv()))
