"""Two hosts of two ranks, with a network between them that can be cut.

No run here has a time limit short enough to end it, unless it says so.
"""

import elastic_job
import pytest
from namespaces import Network, Unavailable

TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --max-restarts 1"


@pytest.fixture
def network(shell):
    network = Network(shell)
    yield network
    network.close()


@pytest.fixture
def hosts(network):
    try:
        return network.build()
    except Unavailable as reason:
        pytest.skip(f"cannot make network namespaces: {reason}")


def assert_trained_like_one_process(shell):
    """The lost host took step 2 with it. Making room for it again lost no step."""
    rows = [line.split() for line in (shell.folder / "steps").read_text().splitlines()]
    steps, sizes, shards, losses = ([float(row[i]) for row in rows] for i in range(4))
    assert steps == [0, 1, 2, 2, 3, 4, 5, 6, 7]
    assert sizes == [4, 4, 4, 2, 2, 2, 4, 4, 4]
    assert shards == [2, 2, 2, 4, 4, 4, 2, 2, 2]
    expected = elastic_job.plain_losses()
    assert losses == pytest.approx([expected[int(step)] for step in steps], rel=1e-5)


def test_our_launcher_shrinks_at_a_cut_grows_again_and_ends_with_a_killed_host(hosts, shell):
    alpha, beta = hosts
    flags = f"--ranks 2 --nnodes 1:2 --max-restarts 1 --rendezvous {alpha.address}:29500".split()
    first, second = (
        host.start("-m", "braidflow", "run", *flags, "--node-rank", node, elastic_job.__file__)
        for node, host in enumerate(hosts)
    )
    second.wait_for("4 ranks wait")
    beta.cut()
    first.wait_for("2 ranks wait")
    second.wait_for("restart 1 of 1")
    assert f"braidflow: no sign of node 1 ({beta}) for 7 s\n" in first.output
    assert f"braidflow: lost node 0 ({alpha})\n" in second.output
    assert len(beta.processes()) == 1, "only the launcher is left"

    beta.mend()
    second.wait_for("trained")
    assert_trained_like_one_process(shell)

    beta.kill()
    assert first.status() == 1
    assert first.reports[-3:] == [
        "braidflow: restarting, because a node has come",
        f"braidflow: running on node 0, node 1 ({beta})",
        f"braidflow: no sign of node 1 ({beta}) for 7 s",
    ]
    assert alpha.processes() == {}


def test_torchrun_shrinks_without_a_killed_host_grows_again_and_ends_at_a_cut(hosts, network):
    alpha, beta = hosts
    flags = f"{TORCHRUN} --nnodes 1:2 --rdzv-id job --rdzv-endpoint alpha:29500 --rdzv-conf"
    settings = "last_call_timeout=6,keep_alive_interval=2,keep_alive_max_attempt=5"

    def start(host):
        arguments = [*flags.split(), settings, elastic_job.__file__]
        return host.start(*arguments, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")

    first, second = start(alpha), start(beta)
    second.wait_for("4 ranks wait")
    beta.kill(only_launchers=True)
    network.wait_for(lambda: not beta.processes())  # Its ranks do not outlive it.
    first.wait_for("2 ranks wait")
    assert f"on {beta}" in first.output

    second = start(beta)  # Its count of restarts is 0, and the other's is 1.
    second.wait_for("trained")
    assert_trained_like_one_process(network.shell)

    beta.cut()
    assert first.status() == 1
    assert f"no sign of ranks 2, 3 on {beta} for 7 s" in first.output
    second.wait_for(f"no sign of ranks 0, 1 on {alpha} for 7 s")
    network.wait_for(lambda: len(beta.processes()) <= 1)
    assert alpha.processes() == {}


def test_torchrun_names_a_late_host_and_restarts_on_the_store_that_it_keeps(hosts, shell):
    shell.write(
        "late.py",
        """
        import gc, os, socket, time
        mark = f"started-{os.environ['RANK']}"
        if not os.path.exists(mark):
            open(mark, "w").close()
            os.environ["BRAIDFLOW_TIMEOUT"] = "3"
            time.sleep(300 * (socket.gethostname() == "beta"))
        import braidflow as flow
        gc.freeze()  # For a quick exit.
        x = flow.arange(5, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        print(f"{x.sum().item()} after {os.environ['TORCHELASTIC_RESTART_COUNT']}\\n", end="")
        """,
    )
    flags = f"{TORCHRUN} --nnodes 2 --rdzv-id job --rdzv-endpoint alpha:29500 late.py".split()
    first, second = (host.start(*flags) for host in hosts)
    assert (first.status(), second.status()) == (0, 0), first.output + second.output
    assert "ranks 2, 3 on node 1: does not answer" in first.output
    assert first.output.count("10 after 1\n") == second.output.count("10 after 0\n") == 2


def test_launchers_that_cannot_meet_name_each_other_at_the_limit(hosts, shell):
    shell.write("empty.py", "")
    hosts[1].cut()
    address = f"{hosts[0].address}:29500"
    flags = f"-m braidflow run --ranks 2 --nnodes 2 --timeout 2 --rendezvous {address}".split()
    launchers = [host.start(*flags, "--node-rank", n, "empty.py") for n, host in enumerate(hosts)]
    for launcher, other in zip(launchers, (1, 0), strict=True):
        assert launcher.status() == 1
        [line] = launcher.reports
        assert line.startswith(f"braidflow: waited 2 s for node {other} at {address} (--timeout")
