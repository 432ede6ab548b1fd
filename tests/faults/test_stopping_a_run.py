"""Signals to the launcher, and what a run leaves behind."""

import signal
import sys
import time
from pathlib import Path

import pytest
from user_shell import survivors

# Rank 0 takes longer to save than a failure would allow, and rank 1 never ends.
SAVER = """
        told = []
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        flow.comm.barrier()
        print("ready")
        while not told:
            time.sleep(0.02)
        time.sleep(3)
        flow.comm.barrier()
        print("saved")
        time.sleep(200 * rank)
        """


def test_sigterm_gives_every_node_time_to_save_and_no_restart(runs):
    runs.write(SAVER)
    launchers = runs.two_launchers("--grace", 6, "--max-restarts", 3)
    assert [launcher.stdout.readline() for launcher in launchers] == ["ready\n"] * 2
    launchers[0].terminate()
    first, second = runs.finish(*launchers)
    assert (first.returncode, first.stdout, first.stderr) == (143, "saved\n", "")
    assert (second.returncode, second.stdout) == (1, "saved\n")
    assert second.stderr.splitlines() == [
        "braidflow: killed ranks [1], still running after the grace time of 6 s",
        "braidflow: on node 0, the launcher got SIGTERM",
    ]


def test_ctrl_c_does_not_wait_for_the_grace_time(runs):
    runs.write(SAVER)
    launcher = runs.launcher("--grace", 100, "--max-restarts", 3)
    assert [launcher.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
    launcher.send_signal(signal.SIGINT)
    start = time.monotonic()
    [result] = runs.finish(launcher)
    assert time.monotonic() - start < 10
    assert (result.returncode, result.stderr) == (130, "")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and /dev/shm")
def test_a_killed_launcher_leaves_no_process_no_file_and_no_shared_memory(runs):
    runs.write("""
        import subprocess
        from multiprocessing.shared_memory import SharedMemory
        flow.comm.barrier()
        memory = SharedMemory(create=True, size=64)
        child = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 200"])
        print(os.getpid(), child.pid, memory.name)
        time.sleep(200) if rank else flow.comm.barrier()
        """)
    runs.shell.environment["TMPDIR"] = str(runs.shell.folder)
    launcher = runs.launcher()
    rows = [launcher.stdout.readline().split() for _ in range(2)]
    files = [Path("/dev/shm", row[2]) for row in rows]
    files += runs.shell.folder.glob("braidflow-*")
    assert len(files) == 3 and all(file.exists() for file in files)
    launcher.kill()
    runs.finish(launcher)
    assert survivors([pid for row in rows for pid in row[:2]]) == []
    assert not any(file.exists() for file in files)
