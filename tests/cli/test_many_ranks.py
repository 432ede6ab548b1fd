"""Real processes under the agent: what they are given, and how they end."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import pytest
from user_shell import free_port, survivors

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

DESCRIBE = """
    import json, os, sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS")
    seen = {name: int(os.environ[name]) for name in names}
    seen.update(total=total.item(), arguments=sys.argv[1:], pid=os.getpid())
    print(json.dumps(seen))
    os.read(0, 1)
    dist.destroy_process_group()
"""

# Each rank starts a process of its own, then all wait until they are told what to do.
IDLE = """
    import os, subprocess, sys, time
    child = subprocess.Popen(["sleep", "300"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    print(os.environ["RANK"], os.getpid(), child.pid)
    while not os.path.exists("fail") or os.environ["RANK"] != "1":
        time.sleep(0.05)
    raise KeyError("the cause")
"""


def start_idle_ranks(shell):
    shell.write("idle.py", IDLE)
    launcher = shell.start_run("--ranks", 2, "idle.py")
    rows = sorted([int(word) for word in launcher.stdout.readline().split()] for _ in range(2))
    return launcher, [row[1] for row in rows], [row[2] for row in rows]


def listening_hosts(pid):
    """The addresses that a process listens on, in the kernel's hexadecimal."""
    sockets = {os.readlink(descriptor) for descriptor in Path(f"/proc/{pid}/fd").iterdir()}
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    listeners = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    return {row[1].partition(":")[0] for row in listeners}


@needs_proc
def test_ranks_meet_on_loopback_and_share_the_cores(shell):
    shell.write("describe.py", DESCRIBE)
    arguments = ["--ranks", "9", "$$", "${local_rank}", "a b"]
    launcher = shell.start_run("--ranks", 2, "describe.py", *arguments)
    ranks = [json.loads(launcher.stdout.readline()) for _ in range(2)]
    for pid in (launcher.pid, *(seen["pid"] for seen in ranks)):
        assert listening_hosts(pid) == {"0100007F"}
    result = shell.finish(launcher)
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted((seen["RANK"], seen["LOCAL_RANK"]) for seen in ranks) == [(0, 0), (1, 1)]
    for seen in ranks:
        assert seen["total"] == seen["WORLD_SIZE"] == seen["LOCAL_WORLD_SIZE"] == 2
        assert 1 <= seen["OMP_NUM_THREADS"] <= max(1, len(os.sched_getaffinity(0)) // 2)
        assert seen["arguments"] == arguments


@needs_proc
def test_a_failure_shows_its_own_traceback_and_stops_everything(shell):
    launcher, ranks, children = start_idle_ranks(shell)
    shell.write("fail", "")
    result = shell.finish(launcher)
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        "Traceback (most recent call last):",
        f'  File "{shell.folder / "idle.py"}", line 7, in <module>',
        '    raise KeyError("the cause")',
        "KeyError: 'the cause'",
        "braidflow: rank 1 raised KeyError",
    ]
    assert survivors(ranks + children) == []


@needs_proc
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_process(shell, stop):
    launcher, ranks, children = start_idle_ranks(shell)
    launcher.send_signal(stop)
    result = shell.finish(launcher)
    assert (result.returncode, result.stderr) == (128 + stop, "")
    assert survivors(ranks + children) == []


def test_a_failure_on_one_node_fails_the_other(shell):
    shell.write("exit.py", "import os, sys; sys.exit(5 * int(os.environ['RANK']))")
    flags = ["--nnodes", 2, "--rendezvous", f"127.0.0.1:{free_port()}"]
    launchers = [shell.start_run(*flags, "--node-rank", node, "exit.py") for node in (0, 1)]
    assert [(r.returncode, r.stderr) for r in map(shell.finish, launchers)] == [
        (1, "braidflow: on node 1, rank 1 exited with status 5\n"),
        (5, "braidflow: rank 1 exited with status 5\n"),
    ]


def test_oneflows_launcher_writes_logs(shell):
    shell.write(
        "job.py",
        """
        import os, sys, oneflow
        print(oneflow.__version__, os.environ["MASTER_PORT"], sys.argv[1:])
        raise KeyError("logged")
        """,
    )
    port = free_port()
    flags = ["--master_port", port, "--redirect_stdout_and_stderr", "--logdir", "out", "-m"]
    result = shell.python("-m", "oneflow.distributed.launch", *flags, "job", "--nnodes", "3")
    assert (result.returncode, result.stdout) == (1, "")
    logs = shell.folder / "out" / "local_rank_0"
    assert (logs / "stdout").read_text() == f"0.9.0 {port} ['--nnodes', '3']\n"
    assert "KeyError: 'logged'" in (logs / "stderr").read_text()


def test_oneflows_doctor_gives_the_version(shell):
    result = shell.python("-m", "oneflow", "--doctor")
    assert (result.returncode, result.stderr) == (0, "")
    assert "version: 0.9.0\n" in result.stdout and "braidflow doctor" in result.stdout


def test_oneflows_launcher_starts_executables(shell):
    flags = ["--nproc_per_node=2", "--master_port", free_port(), "--no_python"]
    command = ["sh", "-c", "echo $RANK $LOCAL_RANK $WORLD_SIZE $OMP_NUM_THREADS"]
    result = shell.run("-m", "oneflow.distributed.launch", *flags, *command)
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(result.stdout.splitlines()) == ["0 0 2 1", "1 1 2 1"]


def test_a_port_in_use_gets_one_line(shell):
    shell.write("empty.py", "")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = shell.run("--ranks", 2, "--rendezvous", address, "empty.py")
    assert result.returncode == 2
    assert result.stderr == (
        f"braidflow: cannot listen on {address}: Address already in use (another run may still "
        "hold the port; end it, or choose another port)\n"
    )


def test_a_rank_that_hangs_after_failing_still_ends_the_run(shell):
    shell.write(
        "hang.py",
        """
        import os, threading
        threading.Thread(target=threading.Event().wait).start()
        assert os.environ["RANK"] == "0"
        """,
    )
    result = shell.run("--ranks", 2, "hang.py")
    assert result.returncode == 1
    assert result.stderr.endswith("AssertionError\nbraidflow: rank 1 raised AssertionError\n")
