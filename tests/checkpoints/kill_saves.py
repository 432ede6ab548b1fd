"""Kill two ranks with SIGKILL at random moments of a save, and open the path after each.

python tests/checkpoints/kill_saves.py [KILLS [SEED]]
"""

import collections
import os
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

import braidflow as flow

RANKS, SHAPE = 2, (1001, 2000)


def save_as(rank, port, path, number, pipe):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(RANKS))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    layout = {"placement": flow.placement.all("cpu"), "sbp": flow.sbp.split(0)}
    # No op on global tensors: the first one imports for seconds, in every forked child.
    piece = torch.full((SHAPE[0] // RANKS + (rank < SHAPE[0] % RANKS), SHAPE[1]), float(number))
    tensors = [flow.to_global(piece.clone(), **layout) for _ in range(3)]
    os.write(pipe, b".")
    flow.save({"number": number, "tensors": tensors}, path)
    os.write(pipe, b".")


def check(path, allowed, pipe):
    state = flow.load(path)
    assert state["number"] in allowed
    assert all(t.shape == SHAPE and bool((t == state["number"]).all()) for t in state["tensors"])
    os.write(pipe, str(state["number"]).encode())


def forked(function, *arguments):
    """The parent never asks for its rank, so each child can be given one."""
    reading, writing = os.pipe()
    if not (process := os.fork()):
        try:
            function(*arguments, writing)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writing)
    return process, reading


def finish(children):
    for process, pipe in children:
        os.waitpid(process, 0)
        os.close(pipe)


def start_save(path, number):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = [forked(save_as, rank, port, path, number) for rank in range(RANKS)]
    assert all(os.read(pipe, 1) for _, pipe in ranks)
    return ranks


def whole_save(path, number):
    ranks, start = start_save(path, number), time.monotonic()
    assert all(os.read(pipe, 1) for _, pipe in ranks)
    seconds = time.monotonic() - start
    finish(ranks)
    return seconds


def main(kills=50, seed=0):
    torch.set_num_threads(1)
    generator, outcomes, present = random.Random(seed), collections.Counter(), 0
    with tempfile.TemporaryDirectory() as path:
        seconds = min(whole_save(path, 0), whole_save(path, 0))
        for number in range(1, kills + 1):
            ranks = start_save(path, number)
            time.sleep(generator.uniform(0, 1.5 * seconds))
            for process, _ in generator.sample(ranks, RANKS):
                os.kill(process, signal.SIGKILL)
            finish(ranks)
            reader = forked(check, path, (present, number))
            present = int(os.read(reader[1], 20))
            finish([reader])
            outcomes["new" if present == number else "old"] += 1
        whole_save(path, 0)
        assert len(list(Path(path).iterdir())) == RANKS + 1, "a killed save's files are left"
    print(f"{kills} kills: {outcomes['old']} left the old checkpoint, {outcomes['new']} the new")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
