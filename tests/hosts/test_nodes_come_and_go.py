"""What launchers decide when one of them comes, leaves or dies. Their ranks are shell scripts."""

import os
import re
import sys
import time

import pytest
from rank_pool import forking
from user_shell import free_port

from braidflow._tools.launcher import agent, elastic
from braidflow._tools.launcher.program import Command
from braidflow._tools.launcher.rendezvous import Address, Topology
from braidflow.errors import LaunchError

RANK = """
    trap 'echo saved; exit 143' TERM
    echo "rank $RANK of $WORLD_SIZE after $TORCHELASTIC_RESTART_COUNT"
    until [ -e done ]; do sleep 0.2; done
"""


def be_launcher(log, topology, max_restarts, skew):
    os.chdir(log.parent)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    elastic.LAST_CALL_SECONDS, now = 3, time.time
    time.time = lambda: now() + skew
    try:
        sys.exit(agent.launch(Command("sh", ("-c", RANK)), topology, max_restarts=max_restarts))
    except LaunchError as error:
        sys.exit(f"refused: {error}")


class Node:
    def __init__(self, log, *arguments):
        self.log, self._read = log, 0
        log.touch()
        self.process = forking().Process(target=be_launcher, args=(log, *arguments), daemon=True)
        self.process.start()

    def says(self, *texts):
        """Wait for these texts, in order, after those that have been waited for."""
        deadline = time.monotonic() + 100
        for text in texts:
            while True:
                may_come = self.process.is_alive() and time.monotonic() < deadline
                if (place := self.log.read_text().find(text, self._read)) >= 0:
                    break
                assert may_come, f"no {text!r} in:\n{self.log.read_text()}"
                time.sleep(0.1)
            self._read = place + len(text)

    def status(self):
        self.process.join(100)
        return self.process.exitcode


@pytest.fixture
def start(tmp_path):
    address, started = Address("127.0.0.1", free_port()), []

    def start(node, nodes, fewest=None, max_restarts=1, skew=0):
        topology = Topology(1, nodes, node, address, fewest)
        started.append(Node(tmp_path / f"{len(started)}.log", topology, max_restarts, skew))
        return started[-1]

    yield start
    for node in started:
        node.process.kill()
        node.process.join()


@pytest.mark.parametrize(("lost", "line"), [(0, "lost node 0 at"), (1, "no sign of node 1 for")])
def test_a_fixed_run_ends_with_any_launcher_though_it_has_restarts(start, lost, line):
    nodes = [start(0, 2), start(1, 2)]
    for rank, node in enumerate(nodes):
        node.says(f"rank {rank} of 2 after 0")
    nodes[lost].process.kill()
    assert nodes[1 - lost].status() == 1
    [report] = re.findall("^braidflow: (.*)", nodes[1 - lost].log.read_text(), re.MULTILINE)
    assert report.startswith(line)


def test_only_a_lost_node_uses_up_a_restart(start, tmp_path):
    first, third = start(0, 3, fewest=2), start(2, 3, fewest=2)
    third.says("running on node 0, node 2\n", "rank 1 of 2 after 0")
    first.says("rank 0 of 2 after 0")

    second = start(1, 3, fewest=2)
    for rank, node in [(0, first), (2, third)]:
        node.says("saved", "because a node has come", f"rank {rank} of 3 after 0")
    second.says("rank 1 of 3 after 0")

    third.process.kill()
    for rank, node in enumerate([first, second]):
        node.says("no sign of node 2 for", "restart 1 of 1", f"rank {rank} of 2 after 1")

    second.process.terminate()  # As when a cloud takes a machine back.
    second.says("saved")
    assert second.status() == 143
    first.says("saved", "on node 1, the launcher got SIGTERM", "because a node has left")

    third = start(2, 3, fewest=2)
    for rank, node in enumerate([first, third]):
        node.says(f"rank {rank} of 2 after 1")
    (tmp_path / "done").touch()
    assert (first.status(), third.status()) == (0, 0)


def test_an_elastic_run_refuses_a_node_that_does_not_fit_and_ends_with_node_0(start):
    first, second = start(0, 2, fewest=2), start(1, 2, fewest=2)
    fixed, early = start(1, 2), start(1, 2, fewest=2, skew=60)
    fixed.says("refused: node 0 was started for 2:2 nodes, and this one for 2\n")
    early.says("refused: this machine's clock is", "s from that of node 0")
    second.says("rank 1 of 2 after 0")
    first.process.kill()
    second.says("lost node 0", "the launcher of node 0 at 127.0.0.1:", "has ended")
    assert second.status() == 1
