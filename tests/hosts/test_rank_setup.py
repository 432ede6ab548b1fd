"""How a rank finds its attempt, its address and its GPU, and binds itself to torchrun."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from user_shell import is_running, survivors

from braidflow._base import lifetime, rank_variables
from braidflow._tensor.comm import attempts, world
from braidflow.errors import LayoutError

ORDERS = st.integers(1, 4).flatmap(lambda size: st.permutations(range(size)))


@settings(max_examples=12)
@given(ORDERS, st.integers(0, 4), st.lists(ORDERS, min_size=1, max_size=2))
def test_the_ranks_of_an_attempt_share_keys_that_no_earlier_one_had(first, count, later):
    """Only `count` ranks reach the store in the first attempt. Sizes and orders vary."""
    shared, used = dist.HashStore(), set()
    for ranks, size in [(first[:count], len(first)), *((order, len(order)) for order in later)]:
        with ThreadPoolExecutor(4) as pool:
            joins = [pool.submit(attempts.Membership, shared, rank, size, 60) for rank in ranks]
            members = [join.result() for join in joins]
        taken = {member.attempt for member in members}
        assert len(taken) == min(len(ranks), 1) and not taken & used
        used |= taken
        for member in members:
            crash(member)


def crash(member):
    member._size = 0  # Its pulse stops, and it does not say that it has left.
    member._thread.join()


def test_a_rank_joins_only_the_living():
    shared = dist.HashStore()
    first = attempts.Membership(shared, 2, 4, 60)
    second = attempts.Membership(shared, 1, 4, 60)
    assert second.attempt == first.attempt
    crash(first), crash(second)
    with pytest.raises(TimeoutError, match="2, 1"):
        attempts.Membership(shared, 3, 4, 0.3)
    (again := attempts.Membership(shared, 1, 4, 60)).leave()
    (after := attempts.Membership(shared, 3, 4, 60)).leave()
    assert first.attempt < again.attempt < after.attempt


@pytest.fixture
def be_rank(monkeypatch):
    def be_rank(rank, size, local_size, **variables):
        identity = rank_variables._Identity(rank, size, rank % local_size, local_size)
        monkeypatch.setattr(rank_variables, "_identity", lambda: identity)
        names = "GLOO_SOCKET_IFNAME CUDA_VISIBLE_DEVICES SLURM_LOCALID TORCHELASTIC_RUN_ID"
        for name in names.split():
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return be_rank


def test_gloo_keeps_to_the_interface_that_the_user_names(be_rank):
    be_rank(0, 2, 1, MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="eth7")
    assert world.gloo_address() is None


@pytest.mark.parametrize(("host", "local_size"), [("localhost", 1), ("127.0.1.1", 1), ("own", 2)])
def test_a_store_stays_on_loopback_unless_other_hosts_know_the_name(
    be_rank, monkeypatch, host, local_size
):
    be_rank(0, 2, local_size, MASTER_ADDR=host, MASTER_PORT="0")
    monkeypatch.setattr(world, "_loopback_address", lambda: "127.0.0.1")
    with socket.socket(fileno=world._loopback_listener()) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"


@pytest.mark.parametrize(
    ("visible", "variables", "expected"),
    [
        (1, {"SLURM_LOCALID": "3"}, 0),
        (1, {"CUDA_VISIBLE_DEVICES": "3"}, 0),
        (4, {"SLURM_LOCALID": "3"}, 3),
        (1, {"SLURM_LOCALID": "0", "CUDA_VISIBLE_DEVICES": "0", "TORCHELASTIC_RUN_ID": "x"}, None),
        (1, {}, None),
    ],
)
def test_a_task_that_sees_one_gpu_takes_it(be_rank, monkeypatch, visible, variables, expected):
    be_rank(3, 4, 4, **variables)
    chosen = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    if expected is None:
        with pytest.raises(LayoutError, match="rank 3 finds 1"):
            world.device_for.__wrapped__("cuda")
    else:
        assert world.device_for.__wrapped__("cuda").index == expected and chosen == [expected]


# These run the module alone, which spares them the import of PyTorch.
BIND = f"import runpy; runpy.run_path({lifetime.__file__!r})['die_with_torchrun']()"
TORCHRUN = """
    import mmap, os, subprocess, sys
    with open("libtorch.so", "w+b") as file:
        file.truncate(1)
        library = mmap.mmap(file.fileno(), 1)
    variables = os.environ | {"TORCHELASTIC_ERROR_FILE": ""}
    subprocess.run([sys.executable, "rank.py"], env=variables, start_new_session=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can bind a process to its parent")
class TestAKilledTorchrun:
    def test_ends_its_rank_but_not_what_the_rank_has_detached(self, shell):
        shell.write("detached.py", f"{BIND}\nimport os; print(os.getpid(), flush=True); input()")
        detach = "subprocess.run([sys.executable, 'detached.py'], start_new_session=True)"
        shell.write(
            "rank.py",
            f"{BIND}\nimport os, subprocess, sys; print(os.getpid(), flush=True); {detach}",
        )
        torchrun = self.start(shell)
        rank, detached = (int(torchrun.stdout.readline()) for _ in range(2))
        torchrun.kill()
        assert survivors([rank]) == [] and is_running(detached)
        assert shell.finish(torchrun, "\n").stderr == ""

    def test_ends_a_rank_that_was_still_starting(self, shell):
        shell.write("rank.py", f"print(flush=True); input()\n{BIND}\nprint('went on')")
        torchrun = self.start(shell)
        torchrun.stdout.readline()
        torchrun.kill()
        torchrun.wait()
        result = shell.finish(torchrun, "\n")
        assert (result.stdout, result.stderr) == (
            "",
            "braidflow: torchrun was killed while this rank was starting\n",
        )

    def start(self, shell):
        shell.write("launcher.py", TORCHRUN)
        return shell.start("launcher.py")
