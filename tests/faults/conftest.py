import time

import pytest
from user_shell import free_port

PRELUDE = """\
import ctypes, gc, os, signal, sys, time
import braidflow as flow, torch
gc.freeze()  # For a quick exit.
from braidflow._tensor.comm import groups
rank, attempt = flow.env.get_rank(), int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
everywhere = flow.placement.all("cpu")
def split(*shape):
    return flow.ones(*shape, placement=everywhere, sbp=flow.sbp.split(0))
def fault():
    with open(f"fault{attempt}", "w") as file:
        file.write(str(time.time()))
def meet_by_files():
    open(f"here{attempt}-{rank}", "w").close()
    while not all(os.path.exists(f"here{attempt}-{r}") for r in range(everywhere.ranks.size)):
        time.sleep(0.02)
"""


class Runs:
    """Starts `job.py` on two ranks, in each of the ways that a user can."""

    def __init__(self, shell):
        self.shell = shell
        shell.write("prelude.py", PRELUDE)

    def write(self, source):
        self.shell.write("job.py", f"\n        from prelude import *{source}")

    def use_gloo(self):
        self.shell.environment["BRAIDFLOW_SHARED_MEMORY"] = "0"

    def launcher(self, *flags):
        return self.shell.start_run("--ranks", 2, *flags, "job.py")

    def two_launchers(self, *flags):
        flags = [*flags, "--nnodes", 2, "--rendezvous", f"127.0.0.1:{free_port()}"]
        return [self.shell.start_run(*flags, "--node-rank", node, "job.py") for node in (0, 1)]

    def by_hand(self, **variables):
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
        return [self.shell.start("job.py", RANK=rank, **variables) for rank in (0, 1)]

    def finish(self, *processes):
        return [self.shell.finish(process) for process in processes]

    def fault_time(self, attempt=0):
        return float((self.shell.folder / f"fault{attempt}").read_text())

    def since_fault(self, attempt=0):
        return time.time() - self.fault_time(attempt)


@pytest.fixture
def runs(shell):
    return Runs(shell)
