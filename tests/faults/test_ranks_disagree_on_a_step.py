"""Ranks that differ in a hyperparameter, a call or a plan stop before their weights change."""

import copy
import os
import random
from unittest import mock

import pytest
import rank_pool
import torch
from torch import nn
from torch.testing import assert_close

import braidflow as flow
from braidflow._eager.optim.standard import stepper_for
from braidflow._tensor import hyperparameters
from braidflow._tensor.comm import groups, shared_memory, world
from braidflow.errors import RankError

_abandoned = []


def start_afresh(transport):
    """Ranks that were out of step cannot use their connections again."""
    _abandoned.append(dict(groups._GROUPS))
    for table in (groups._GROUPS, shared_memory._links, shared_memory._busy):
        table.clear()
    os.environ["BRAIDFLOW_SHARED_MEMORY"] = "0" if transport == "gloo" else "1"
    store = torch.distributed.PrefixStore("again", world.store())
    world.store = lambda: store


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Embedding(5, 3), nn.Linear(3, 3)
        self.scale, self.is_verbose, self.skips = 1.0, False, 0.0

    def forward(self, x):
        x = self.first(x) * self.scale
        if self.is_verbose:
            print("called")
        return x if self.skips and random.random() < self.skips else self.second(x)


class Step(flow.nn.Graph):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model = model
        if optimizer is not None:
            self.add_optimizer(optimizer)

    def build(self, x):
        if not self.training:
            return self.model(x)
        self.model(x).square().mean().backward()


class Run:
    def __init__(self, layout="data", make=torch.optim.SGD):
        torch.manual_seed(0)
        self.rank, self.plain = flow.env.get_rank(), Model()
        mesh = flow.parallel.Mesh("cpu", **{"pipeline" if layout == "pipeline" else "data": -1})
        self.model = flow.parallel.lay_out(copy.deepcopy(self.plain), mesh)
        self.optimizer = make and make(self.model.parameters(), lr=0.1)
        self.graph = Step(self.model, self.optimizer)
        self.rows = torch.tensor([0, 1, 2, 3, 4])
        self.x, self.bad = mesh.batch(self.rows), mesh.batch(torch.tensor([0, 1, 2, 3, 99]))
        if layout == "replicas":
            self.x = self.x.to_global(sbp=flow.sbp.broadcast)
        if layout == "pipeline":
            flow.parallel.set_stages([self.graph.model.first, self.graph.model.second], mesh)
        self.graph(self.x)

    def refusal(self, graph=None, x=None):
        before = [p.to_local().clone() for p in self.model.parameters()]
        with pytest.raises(RankError) as caught:
            (graph or self.graph)(self.x if x is None else x)
        assert_close([p.to_local() for p in self.model.parameters()], before, rtol=0, atol=0)
        return str(caught.value)


def rate(layout, make):
    run = Run(layout, make)
    run.optimizer.param_groups[0]["lr"] = 0.1 + run.rank
    return run.refusal()


def betas_in_place():
    run = Run(make=lambda params, lr: torch.optim.Adamax(params, lr, betas=[0.5, 0.75]))
    run.graph(run.x)
    run.optimizer.param_groups[0]["betas"][run.rank] = 0.25
    return run.refusal()


def error_on_one_rank():
    run = Run()
    if run.rank == 0:
        return run.refusal(x=run.bad)
    with pytest.raises(IndexError):
        run.graph(run.bad)
    return run.refusal()


def skipped_batch():
    run = Run()
    mesh = flow.parallel.Mesh("cpu", data=-1)
    batches = [mesh.batch(run.rows), mesh.batch(run.rows.flip(0))]
    return run.refusal(x=batches[run.rank])


def twin_graphs():
    run = Run()
    graphs = [run.graph, Step(run.model, run.optimizer)]
    graphs[1](run.x)
    return run.refusal(graphs[run.rank])


def attribute(make, is_cached):
    run = Run(make=make)
    if is_cached:
        run.model.scale = 2.0
        run.graph(run.x)
    run.model.scale = 1.0 + run.rank
    return run.refusal()


def draw():
    run = Run()
    run.model.skips = 0.5
    random.seed(0)  # Its first draw is 0.84, and that of seed 1 is 0.13.
    run.graph(run.x)
    random.seed(run.rank)
    return run.refusal()


RATE = "'lr' in group 0 of optimizer 0 is 0.1 on rank 0 and 1.1 on rank 1"
CASES = {
    "rate": (rate, ("data", flow.optim.AdamW), RATE),
    "rate with no transfers": (rate, ("replicas", torch.optim.SGD), RATE),
    "rate in a pipeline": (rate, ("pipeline", torch.optim.AdamW), RATE),
    "betas": (betas_in_place, (), "is (0.25, 0.75) on rank 0 and (0.5, 0.25) on rank 1"),
    "error": (error_on_one_rank, (), "the number of the call is 2 on rank 0 and 3 on rank 1"),
    "skipped batch": (skipped_batch, (), "the numbering of the batch's tensors is ["),
    "graphs": (twin_graphs, (), "the graph is Step_"),
    "new plan": (attribute, (torch.optim.SGD, False), "model.scale was 1.0 and is now 2.0"),
    "new plan with no transfers": (attribute, (None, False), "rank 1 is compiling Step_"),
    "kept plans with no transfers": (attribute, (None, True), "the plan is"),
    "draw": (draw, (), "`build` draws from random"),
}


def refusal(name, transport):
    start_afresh(transport)
    case, arguments, _ = CASES[name]
    return case(*arguments)


@pytest.fixture(scope="module")
def own_ranks():
    pool = rank_pool.RankPool(2)
    yield pool
    pool.close()


@pytest.mark.parametrize("transport", ["shared memory", "gloo"])
@pytest.mark.parametrize("name", CASES)
def test_both_ranks_name_the_cause(own_ranks, name, transport):
    for message in own_ranks(refusal, name, transport):
        assert CASES[name][2] in message


def harmless_differences():
    if flow.env.get_rank() == 0:
        Step(Model(), None)(torch.tensor([0]))  # From here on, graphs have other numbers.
    run = Run()
    optimizer = torch.optim.SGD(run.plain.parameters(), lr=0.1)
    run.graph.config._plans = 1 + 2 * run.rank  # So that the first rank forgets plans.
    scales = [1.0, 2.0, 1.0, 1.0]
    for scale in scales[1:]:  # One rank records and compiles again, while the other need not.
        run.model.scale, run.model.is_verbose = scale, run.rank == 0 and not run.model.is_verbose
        run.graph(run.x)
    for run.plain.scale in scales:
        optimizer.zero_grad()
        run.plain(run.rows).square().mean().backward()
        optimizer.step()
    assert_close(torch.tensor(run.model.second.weight.tolist()), run.plain.second.weight.data)


def test_what_leaves_the_shared_job_alone_may_differ(three_ranks):
    three_ranks(harmless_differences)


def eager_steps(make, is_optimizer_first):
    torch.manual_seed(0)
    rank, plain, x = flow.env.get_rank(), nn.Linear(3, 2), torch.randn(5, 3)
    mesh, model = flow.parallel.Mesh("cpu", [0, 2], data=2), copy.deepcopy(plain)
    early = make(model.parameters(), lr=0.1)
    flow.parallel.lay_out(model, mesh)
    optimizer = early if is_optimizer_first else make(model.parameters(), lr=0.1)
    model(mesh.batch(x)).square().mean().backward()
    if rank != 1:  # That one is outside the mesh, and need not take part.
        optimizer.param_groups[0]["lr"] = 0.1 + rank
        cause = f"'lr' in group 0 of {make.__name__} is 0.1 on rank 0 and 2.1 on rank 2"
        with pytest.raises(RankError, match=cause):
            optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.1
        optimizer.step()
    plain(x).square().mean().backward()
    local = make(plain.parameters(), lr=0.1)
    local.step()
    assert_close(torch.tensor(model.weight.tolist()), plain.weight.data)
    local.param_groups[0]["lr"] = 0.1 + rank
    for _ in range(rank):
        local.step()


@pytest.mark.parametrize("is_optimizer_first", [False, True])
@pytest.mark.parametrize("make", [flow.optim.AdamW, torch.optim.SGD])
def test_an_eager_step_is_refused_until_the_rates_agree(three_ranks, make, is_optimizer_first):
    three_ranks(eager_steps, make, is_optimizer_first)


def steps_in_a_graph():
    with mock.patch.object(hyperparameters, "_OPTIONS", None):  # An eager check would fail.
        Run(make=torch.optim.SGD)
    return stepper_for(Run(make=torch.optim.AdamW).optimizer) is not None


def test_a_graph_compares_once_and_keeps_its_fused_update(two_ranks):
    assert all(two_ranks(steps_in_a_graph))
