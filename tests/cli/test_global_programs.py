"""A program on global tensors gives one answer however its ranks are started."""

import pytest
from devices import needs_gpus
from user_shell import free_port

PROGRAM = """
    import oneflow as flow
    x = flow.arange(5, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
    last = flow.placement("cpu", {flow.env.get_node_size() - 1: [0]})
    total = x.to_global(last, flow.sbp.broadcast).sum().item()
    print(f"{flow.env.get_rank()} {last.ranks.tolist()} {x.to_local().tolist()} {total}\\n", end="")
"""

# torchrun listens on every interface, unless its process already serves the port.
TORCHRUN_ON_LOOPBACK = """
    import socket, torch.distributed.run
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    flags = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} program.py"
    torch.distributed.run.main(flags.split())
"""


def test_under_torchrun(shell):
    shell.write("program.py", PROGRAM)
    shell.write("start.py", TORCHRUN_ON_LOOPBACK)
    result = shell.python("start.py")
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["0 [0] [0, 1, 2] 10", "1 [0] [3, 4] 10"]


@pytest.mark.cuda
@needs_gpus(2)
def test_plain_cuda_is_the_ranks_own_gpu(shell):
    shell.write("gpu.py", "import oneflow; print(oneflow.ones(1).to('cuda').device.index)")
    assert sorted(shell.run("--ranks", 2, "gpu.py").stdout.split()) == ["0", "1"]


def test_two_launchers_make_one_world_for_pytorch_too(shell):
    own_group = """
    import os, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(count := flow.ones(1))
    print(count.item(), os.environ["LOCAL_RANK"])
    dist.destroy_process_group()
    """
    shell.write("program.py", PROGRAM + own_group)
    flags = ["--nnodes", 2, "--rendezvous", f"127.0.0.1:{free_port()}"]
    launchers = [shell.start_run(*flags, "--node-rank", node, "program.py") for node in (1, 0)]
    assert [(r.returncode, r.stdout, r.stderr) for r in map(shell.finish, launchers)] == [
        (0, "1 [1] [3, 4] 10\n2.0 0\n", ""),
        (0, "0 [1] [0, 1, 2] 10\n2.0 0\n", ""),
    ]
