"""Which of NCCL's calls a step makes, and how its groups begin and end."""

import collections
import copy

import pytest
import torch
from devices import on_stand_in
from stand_in import nccl
from torch import nn
from torch.testing import assert_close
from training import B, P, S, Train, assert_same_state, sgd, spread, train_plain, whole
from user_shell import free_port

import braidflow as flow
from braidflow.parallel import Mesh, lay_out, set_stages

pytestmark = on_stand_in


def loss_of(model, x):
    return (model(x) - x).square().mean()


def calls_of_a_step(sizes, zero=0, accumulate=1):
    """Train beside plain PyTorch. Count the last step's calls by kind and by the group's size."""
    torch.manual_seed(0)
    blocks = [(nn.LayerNorm(8), nn.Linear(8, 20), nn.Tanh(), nn.Linear(20, 8)) for _ in range(4)]
    model, mesh = nn.Sequential(*(nn.Sequential(*b) for b in blocks)), Mesh("cuda", **sizes)
    reference, batches = copy.deepcopy(model), [[torch.randn(8, 6, 8)] for _ in range(2)]
    train_plain(reference, sgd(reference.parameters()), loss_of, batches)
    lay_out(model, mesh, {"*.1.*": S(0), "*.3.weight": S(1)} if "tensor" in sizes else None)
    graph = Train(model, sgd(model.parameters()), loss_of)
    graph.config.set_gradient_accumulation_steps(accumulate)
    graph.config.enable_sequence_parallel("tensor" in sizes)
    if zero:
        graph.config.enable_zero(stage=zero, shard_min_size=1)
    if "pipeline" in sizes:
        set_stages(list(graph.model), mesh)
    for (x,) in batches:
        x = mesh.batch(x)
        nccl.log.clear()
        graph(x)
    calls = collections.Counter((kind, size) for kind, size, _ in nccl.log)
    assert_same_state(model, reference)
    return calls


def test_zero_sends_buckets_round_the_ring(four_ranks):
    calls = four_ranks(calls_of_a_step, {"data": 4}, 3)[0]
    assert set(calls) == {("all_gather", 4), ("reduce_scatter", 4), ("all_reduce", 4)}
    assert calls["all_gather", 4] <= 12 and calls["reduce_scatter", 4] <= 6  # For 24 parameters.


def test_each_mesh_axis_has_its_own_group(four_ranks):
    calls = four_ranks(calls_of_a_step, {"data": 2, "tensor": 2}, 2, 2)[0]
    rings = {call for call in calls if call[0] != "all_reduce"}
    assert rings == {("all_gather", 2), ("reduce_scatter", 2)}


def bytes_gathered(stage, accumulate):
    """Return the share of a float32 model that a step under AMP gathers."""
    torch.manual_seed(0)
    model, mesh = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))), Mesh("cuda", data=4)
    x, size = torch.randn(8, 64), sum(p.nbytes for p in model.parameters())
    with torch.autocast("cuda", torch.bfloat16):
        expected = loss_of(model, x)
    graph = Train(lay_out(model, mesh), sgd(model.parameters()), loss_of)
    graph.config.enable_amp(dtype=torch.bfloat16)
    graph.config.enable_zero(stage=stage, shard_min_size=1)
    graph.config.set_gradient_accumulation_steps(accumulate)
    assert_close(whole(graph(x := mesh.batch(x))).mean(), whole(expected), rtol=1e-2, atol=0)
    nccl.log.clear()
    graph(x)
    return sum(4 * part for kind, _, part in nccl.log if kind == "all_gather") / size


@pytest.mark.parametrize(("stage", "accumulate", "share"), [(2, 2, 1 / 2), (3, 1, 1 / 2 + 1 / 3)])
def test_zero_gathers_half_precision_under_amp(four_ranks, stage, accumulate, share):
    assert four_ranks(bytes_gathered, stage, accumulate)[0] == pytest.approx(share, abs=0.01)


def test_a_pipeline_sends_point_to_point(four_ranks):
    for calls in four_ranks(calls_of_a_step, {"pipeline": 4}, 0, 4):
        assert set(calls) == {("send", 2), ("recv", 2)} and min(calls.values()) >= 4


def calls_of_conversions(rows):
    value = torch.arange(rows * 2.0).view(rows, 2)
    split, terms = spread(value, S(0)), flow.to_global(value, flow.placement.all("cuda"), P)
    nccl.log.clear()
    gathered, scattered = split.to_global(sbp=B), terms.to_global(sbp=S(0))
    flow.comm.all_gather_into_tensor(stacked := flow.empty(4, rows, 2), value)
    flow.comm.reduce_scatter_tensor(total := flow.empty(rows, 2), stacked)
    kinds = [kind for kind, _, _ in nccl.log]
    assert_close(whole(total), 4 * value)
    assert_close([whole(gathered), whole(scattered)], [value, 4 * value])
    return kinds


def test_only_clearly_uneven_parts_take_the_all_to_all(four_ranks):
    rings = ["all_gather", "reduce_scatter"]
    assert four_ranks(calls_of_conversions, 257) == [rings + rings] * 4
    assert four_ranks(calls_of_conversions, 5) == [["all_to_all"] * 2 + rings] * 4


def run_on_two_ranks(shell, source):
    shell.write("job.py", source)
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    ranks = [shell.start("job.py", RANK=rank, LOCAL_RANK=rank, **variables) for rank in (0, 1)]
    return list(map(shell.finish, ranks))


def test_a_group_meets_its_members_before_nccl_does(shell):
    first, _ = run_on_two_ranks(
        shell,
        """
        import braidflow as flow
        from braidflow._tensor.comm import groups
        flow.comm.barrier()
        if flow.env.get_rank() == 0:
            groups.group([0, 1], "cuda")
        """,
    )
    assert first.returncode == 1 and "rank 1 has exited, while rank 0 needs it" in first.stderr


def test_groups_are_shut_down_at_exit_and_aborted_after_an_error(shell):
    first, second = run_on_two_ranks(
        shell,
        """
        import atexit, torch
        from stand_in import nccl
        atexit.register(lambda: print(*(call[0] for call in nccl.log)))
        torch.cuda.synchronize = lambda device: nccl.log.append(["synchronize"])
        import braidflow as flow
        flow.comm.all_reduce(flow.ones(3, device=f"cuda:{flow.env.get_rank()}"))
        assert flow.env.get_rank() == 1
        """,
    )
    assert first.stdout.split() == ["all_reduce", "abort"]
    assert second.stdout.split() == ["all_reduce", "synchronize", "shutdown"]
    assert "destroy_process_group" not in first.stderr + second.stderr
