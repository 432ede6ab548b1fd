"""Plans are data: one process can lower a job for every rank, and print and compare the plans."""

import itertools
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from training import Train

import braidflow as flow
from braidflow._compiler.ir.plan import (
    Builtin,
    Convert,
    PositionalDraw,
    ShardKernel,
    StartAllReduce,
    StartBucket,
    StartTransfer,
)
from braidflow._compiler.passes.driver import compile_job
from braidflow._compiler.passes.lowering import lower
from braidflow._compiler.runtime import executable
from braidflow._compiler.runtime.binding import bind
from braidflow._compiler.runtime.rewrites import rewrite
from braidflow._tensor.comm import groups
from braidflow.errors import JobError
from braidflow.parallel import Mesh, lay_out, set_stages, simulate

RANKS = range(4)
SETTINGS = ["data", "tensor", "zero", "pipeline", "positional"]


def class_loss(model, tokens, labels):
    return F.cross_entropy(model(tokens), labels)


def compiled(setting):
    """Compile a step on four ranks, which divide none of its sizes."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Sequential(nn.Embedding(11, 5), nn.Dropout(0.1), nn.Linear(5, 7)), nn.Linear(7, 3)
    )
    sizes = {"tensor": {"tensor": 4}, "pipeline": {"pipeline": 2, "data": 2}}
    mesh = Mesh("cpu", **sizes.get(setting, {"data": 4}))
    lay_out(model, mesh, {"0.0.weight": flow.sbp.split(0)} if setting == "tensor" else None)
    graph = Train(model, flow.optim.SGD(model.parameters(), lr=0.1), class_loss)
    if setting == "zero":
        graph.config.enable_zero(stage=3, shard_min_size=1)
    if setting == "pipeline":
        graph.config.set_gradient_accumulation_steps(2)
        set_stages(list(graph.model), mesh)
    batch = [mesh.batch(torch.arange(10) % size) for size in (11, 3)]
    flow.parallel.set_layout_independent_random(setting == "positional")
    try:
        with mock.patch.object(executable, "compile_job", wraps=compile_job) as compiling:
            graph.explain(*batch)
    finally:
        flow.parallel.set_layout_independent_random(False)
    job, options, _ = compiling.call_args.args
    return compile_job(job, options)


def simulated(setting):
    with simulate(len(RANKS)):
        return compiled(setting)


def all_plans(job):
    with mock.patch.object(groups, "group", side_effect=AssertionError("made a group")):
        return [lower(job, rank) for rank in RANKS]


def ops_of(plan, kind):
    return [each.op for each in plan.instructions if isinstance(each.op, kind)]


@pytest.mark.parametrize("setting", SETTINGS)
def test_lowering_twice_gives_equal_plans(setting):
    job = simulated(setting)
    plans, again = all_plans(job), all_plans(job)
    assert plans == again
    assert list(map(rewrite, plans)) == list(map(rewrite, again))
    assert not any(callable(op) for plan in plans for op in ops_of(plan, object) if not is_aten(op))
    assert " at 0x" not in "".join(str(rewrite(plan)) for plan in plans)


def is_aten(op):
    return getattr(op, "namespace", None) == "aten"


def test_plans_differ_by_what_they_do():
    plans = all_plans(simulated("data"))
    assert [plan.feeds[0].spec.shape for plan in plans] == [(3,), (3,), (2,), (2,)]
    assert replace(plans[2], rank=0) != plans[0]
    assert replace(plans[0], instructions=plans[0].instructions[:-1]) != plans[0]


def test_each_stage_updates_only_its_own_variables():
    shapes = [
        [r.spec.shape for r in each.inputs[1 : 1 + len(each.inputs) // 2]]
        for plan in all_plans(simulated("pipeline"))
        for each in plan.instructions
        if each.op is Builtin.UPDATE
    ]
    assert shapes == [[(11, 5), (7, 5), (7,)]] * 2 + [[(3, 7), (3,)]] * 2


def test_kernels_that_need_more_than_an_aten_op_are_named_and_not_held():
    assert all(ops_of(plan, PositionalDraw) for plan in all_plans(simulated("positional")))
    for plan in all_plans(simulated("tensor")):
        assert torch.ops.aten.embedding.default in [op.call.op for op in ops_of(plan, ShardKernel)]


def transfers(plan, peer):
    """The transfers in which the plan's rank meets `peer`, in the order in which they start."""
    sections = [section for section, _ in plan.order] or [None]
    return [
        each.op
        for section in sections
        for each in plan.instructions
        if section in (None, each.origin.section) and peer in participants(each.op)
    ]


def participants(op):
    if isinstance(op, StartBucket):
        return participants(op.conversions[0])
    if isinstance(op, (Convert, StartTransfer)):
        return {*op.source.members, *op.target.members}
    return op.ranks if isinstance(op, StartAllReduce) else ()


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_ranks_transfers_match_up(setting):
    plans = all_plans(simulated(setting))
    for first, second in itertools.combinations(plans, 2):
        assert transfers(first, second.rank) == transfers(second, first.rank) != []
    for plan in plans:
        waits = [
            op for op in ops_of(plan, Builtin) if op in (Builtin.WAIT, Builtin.FINISH_TRANSFER)
        ]
        assert len(waits) == len(ops_of(plan, (StartTransfer, StartBucket, StartAllReduce)))


def text_of(plan):
    """Graphs are numbered in each process."""
    return re.sub(r"Train_\d+", "Train", str(plan))


def own_plan(setting):
    return text_of(lower(compiled(setting), flow.env.get_rank()))


@pytest.mark.parametrize("setting", SETTINGS)
def test_one_process_makes_the_plans_that_the_ranks_make(four_ranks, setting):
    plans = all_plans(simulated(setting))
    assert list(four_ranks(own_plan, setting)) == list(map(text_of, plans))


def test_a_rank_refuses_to_run_the_plan_of_another():
    with pytest.raises(JobError, match=r"rank 0 cannot run Train_[0-9]+ for rank 1"):
        bind(lower(simulated("data"), 1))


def test_a_plan_and_its_generated_code_can_be_read():
    def shifted(x):
        return (x + torch.ones(3)).t()

    (graph := flow.nn.Graph.trace(shifted))(torch.zeros(2, 3))
    program = graph._latest.executable.program
    assert [line.partition("  #")[0] for line in str(program.plan).splitlines()[1:]] == [
        "  r0: float32[2,3] = feed",
        "  r1 = feed",
        "  once r2: float32[3] = aten.ones.default([3], device=cpu, pin_memory=False)",
        "  r3: float32[2,3] in r0 = contiguous(r0)",
        "  r4: float32[2,3] = aten.add.Tensor(r3, r2)",
        "  r5: float32[3,2]{1,3+0} in r4 = aten.t.default(r4)",
        "  return r5",
    ]
    assert program.source.splitlines() == [
        "def step(feeds):",
        "    [t0, t1] = feeds; feeds.clear()",
        "    t3 = contiguous_0(t0); del t0",
        "    t4 = add_1(t3, t2); del t3",
        "    t5 = t_2(t4); del t4",
        "    return [t5]",
    ]


def test_a_constant_that_cannot_be_computed_fails_in_the_step():
    graph = flow.nn.Graph.trace(lambda x: x + torch.ones(2)[torch.arange(3)].exp())
    with pytest.raises(IndexError, match="out of bounds") as caught:
        graph(torch.zeros(3))
    assert any("in the forward part of" in note for note in caught.value.__notes__)
