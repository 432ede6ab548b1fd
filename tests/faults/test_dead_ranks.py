"""A rank that dies ends the run within 10 s, and is named with its cause."""

import re
import sys

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="ranks look for each other in /proc"
)


def test_every_kind_of_death_is_named_and_restarted(runs):
    runs.write("""
        if attempt in (1, 2):
            os.environ["BRAIDFLOW_SHARED_MEMORY"] = "0"
        signal.signal(signal.SIGTERM, lambda *_: None)  # As a program that saves on SIGTERM.
        meet_by_files() if attempt == 3 else flow.comm.barrier()
        if rank == 1 and attempt < 4:
            fault()
            [lambda: os.kill(os.getpid(), 9), lambda: ctypes.string_at(0), sys.exit,
             lambda: os._exit(0)][attempt]()
        total = split(4).sum().item()
        torch.distributed.init_process_group("gloo")
        print(total, attempt)
        torch.distributed.destroy_process_group()
        """)
    launcher = runs.launcher("--max-restarts", 5)
    lines, restarts = [], 0
    for line in launcher.stderr:
        lines.append(line)
        if line.startswith("braidflow: restart"):
            assert runs.since_fault(restarts) < 10
            restarts += 1
    [result] = runs.finish(launcher)
    assert (result.returncode, result.stdout) == (0, "4.0 4\n" * 2), "".join(lines)
    killed, crashed, finished, unseen, rest = re.split("braidflow: restart .*\n", "".join(lines))
    assert killed == "braidflow: rank 1 was killed by signal 9 (Killed)\n"
    assert lines[1] == "braidflow: restart 1 of 5, because rank 1 was killed by signal 9 (Killed)\n"
    assert crashed.endswith("braidflow: rank 1 was killed by signal 11 (Segmentation fault)\n")
    for report in (finished, unseen):
        assert report.count("rank 1 has exited, while rank 0 needs it") == 1
        assert "total = split(4).sum().item()" in report
    assert rest == ""


def test_two_launchers_restart_together_until_the_limit(runs):
    runs.use_gloo()
    runs.write("""
        flow.comm.barrier()
        if rank != attempt:
            fault()
            raise KeyError("the cause") if attempt else os.kill(os.getpid(), 9)
        flow.comm.barrier()
        """)
    first, second = runs.finish(*runs.two_launchers("--max-restarts", 1))
    assert runs.since_fault(1) < 10
    assert (first.returncode, second.returncode) == (1, 1)
    killed = "rank 1 was killed by signal 9 (Killed)"
    restart = f"braidflow: restart 1 of 1, because {killed}"
    assert first.stderr.splitlines()[:2] == [f"braidflow: on node 1, {killed}", restart]
    assert first.stderr.endswith("KeyError: 'the cause'\nbraidflow: rank 0 raised KeyError\n")
    assert second.stderr.splitlines() == [
        f"braidflow: {killed}",
        restart,
        "braidflow: on node 0, rank 0 raised KeyError",
    ]


def test_without_a_launcher_an_exception_ends_a_busy_rank(runs):
    runs.write("""
        flow.comm.barrier()
        if rank == 0:
            fault()
            raise KeyError("the cause")
        time.sleep(200)
        """)
    _, survivor = runs.finish(*runs.by_hand())
    assert runs.since_fault() < 10
    assert survivor.returncode == 1
    assert survivor.stderr == "braidflow: rank 0 raised KeyError: 'the cause'\n"


def test_without_a_launcher_a_killed_rank_is_missed_in_group_creation(runs):
    runs.write("""
        if rank == 1:
            groups.group([1])
            fault()
            os.kill(os.getpid(), 9)
        flow.comm.barrier()
        """)
    survivor, _ = runs.finish(*runs.by_hand())
    assert runs.since_fault() < 10
    assert survivor.returncode == 1
    assert survivor.stderr.startswith("braidflow: rank 1 was killed or has crashed, while rank 0")


def test_without_a_launcher_a_rank_may_outlast_one_that_it_no_longer_needs(runs):
    runs.write("""
        flow.comm.barrier()
        time.sleep(5 * rank)
        """)
    assert [(r.returncode, r.stderr) for r in runs.finish(*runs.by_hand())] == [(0, "")] * 2
