"""Pipelines from stage ids and placements."""

import copy

import pytest
import torch
from devices import device_type, on_every_device
from layouts import CLIP, Settings, train_both
from torch import nn
from torch.testing import assert_close
from training import B, assert_same_state, sgd, spread, whole

import braidflow as flow
from braidflow._compiler.ir.job import op_type
from braidflow.errors import GraphSetupError
from braidflow.nn.graph import GraphModule
from braidflow.parallel import Mesh, set_stages

pytestmark = on_every_device

SCHEDULES = ["1f1b", "gpipe", "zero_bubble", "interleaved"]


def on(*ranks):
    return flow.placement(device_type(), list(ranks))


def tied_transformer(schedule, accumulate):
    stages = 6 if schedule == "interleaved" else 3
    settings = Settings(
        pipeline=3,
        layers=stages,
        stages=stages,
        schedule=schedule,
        accumulate=accumulate,
        clip=CLIP,
    )
    graph = train_both(settings)
    model = graph.model.to(nn.Module)
    held = [name for name, p in model.named_parameters() if p.to_local().numel()]
    table = [
        op.origin.phase
        for op in graph._compiled_job.ops
        if "transfer" in op_type(op) and op.inputs[0].spec.shape == model.embed.weight.shape
    ]
    return sorted({".".join(name.split(".")[:2]) for name in held}), table


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_rank_holds_its_own_stage_and_a_tied_weight_travels_once(three_ranks, schedule):
    held, tables = zip(*three_ranks(tied_transformer, schedule, 6), strict=True)
    layers = [
        [f"layers.{i}" for i in range(r, 6 if schedule == "interleaved" else 3, 3)]
        for r in range(3)
    ]
    assert held == (
        ["embed.weight", *layers[0]],
        layers[1],
        [*layers[2], "norm.bias", "norm.weight"],
    )
    assert tables[0] == ["prepare", "update"]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_fewer_micro_batches_than_stages(three_ranks, accumulate):
    three_ranks(tied_transformer, "zero_bubble", accumulate)


class First(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4)

    def forward(self, x):
        hidden = self.norm(self.linear(x))
        return hidden, hidden.tanh(), hidden.argmax(1)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.frozen = nn.Parameter(torch.randn(4, 4) / 2), nn.Linear(4, 4)
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.frozen(x @ self.w) @ self.w


class Tangle(nn.Module):
    """Two tensors skip the middle stage, one of integers, and one weight is in no stage."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = First(), Twice(), nn.Linear(4, 4)
        self.table = nn.Parameter(torch.randn(4))

    def forward(self, x, target):
        hidden, skipping, choice = self.first(x)
        out = self.last(self.middle(hidden) + skipping) * self.table.gather(0, choice)[:, None]
        return (out - target).square().mean(), choice, skipping


class Staged(flow.nn.Graph):
    def __init__(self, model, homes, training=True, ids=(0, 1, 2)):
        super().__init__()
        self.model = model
        for block, stage, home in zip(self.model.children(), ids, homes, strict=True):
            block.to(GraphModule).set_stage(stage, home)
        self.config.set_gradient_accumulation_steps(3)
        if training:
            self.add_optimizer(sgd(model.parameters()))

    def build(self, x, target):
        loss, *others = self.model(x, target)
        if self.training:
            loss.backward()
        return loss, *others


def tangle(schedule, given):
    torch.manual_seed(0)
    model, homes = Tangle(), [on(2), on(0), on(1)]
    reference = copy.deepcopy(model)
    if given == "modules":  # OneFlow's way: the ids alone, on modules that are in place.
        flow.to_global(model, homes[2], B)
        for module, home in zip(model.children(), homes, strict=True):
            flow.to_global(module, home, B)
        homes = [None] * 3
    graph, optimizer = Staged(model, homes), sgd(reference.parameters())
    graph.config.set_pipeline_schedule(schedule)
    for rows in (12, 9, 12):
        x, target = torch.randn(rows, 3), torch.randn(rows, 4)
        optimizer.zero_grad()
        losses, choices, skipped = zip(*map(reference, x.chunk(3), target.chunk(3)), strict=True)
        torch.stack(losses).mean().backward()
        optimizer.step()
        got = graph(spread(x, B, on(2)), spread(target, B, on(1)))
        assert_close([*map(whole, got)], [torch.stack(losses), *map(torch.cat, (choices, skipped))])
    assert_same_state(model, reference)
    # Left to itself, the table goes to the integers that index it.
    assert model.table.placement == on(1 if given == "modules" else 2)
    predict = Staged(model.eval(), homes, training=False)
    got = predict(spread(x, B), spread(target, B))
    assert_close([*map(whole, got)], [*reference.eval()(x, target)])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("given", ["placements", "modules"])
def test_skips_integers_and_several_outputs_in_training_and_inference(three_ranks, schedule, given):
    three_ranks(tangle, schedule, given)


class Feedback(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4)
        self.register_buffer("last", torch.zeros(()))

    def forward(self, x, target):
        loss = (self.c(self.b(self.a(x + self.last))) - target).square().mean()
        self.last.copy_(loss.detach())
        return (loss,)


def feedback():
    torch.manual_seed(0)
    model, x, target = Feedback(), torch.randn(6, 3), torch.randn(6, 4)
    reference = copy.deepcopy(model)
    expected = [reference(*parts)[0] for parts in zip(x.chunk(3), target.chunk(3), strict=True)]
    homes, twin = [on(0), on(1), on(2)], copy.deepcopy(model)
    (whole_batch,) = copy.deepcopy(model)(x, target)
    averaging = Staged(model, homes)
    averaging.config.set_gradient_accumulation_steps(3, exact=False)
    with pytest.warns(UserWarning, match=r"one by one.*model\.last"):
        (losses,) = averaging(spread(x, B), spread(target, B))
    assert_close(whole(losses), torch.stack(expected))
    (losses,) = Staged(twin, homes)(spread(x, B), spread(target, B))
    assert_close([whole(losses).mean(), whole(twin.last)], [whole_batch.detach()] * 2)


def test_a_buffer_that_flows_back_stops_the_overlap(three_ranks):
    three_ranks(feedback)


def large_activations():
    """Far more than shared memory's window, in both directions at once."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    settings, x = Settings(pipeline=3, accumulate=3), torch.randn(600_000, 3)
    loss_of = lambda model, x: model(x).square().mean()  # noqa: E731
    train_both(settings, model, [(x,), (x,)], loss_of=loss_of, layers=list)


def test_large_activations(three_ranks):
    three_ranks(large_activations)


def refusals():
    x, target = spread(torch.ones(6, 3), B), spread(torch.ones(6, 4), B)
    model = Tangle()
    with pytest.raises(GraphSetupError, match=r"ids are \[0, 1, 3\], with no stage 2"):
        Staged(model, [on(0), on(1), on(2)], ids=(0, 1, 3))(x, target)
    assert not hasattr(model.table, "placement")
    graph = Staged(model, [None] * 3)
    with pytest.raises(GraphSetupError, match="as a graph holds them"):
        set_stages(model.children(), Mesh(device_type(), pipeline=3))
    with pytest.raises(GraphSetupError, match="1 layers cannot fill 3 stages"):
        set_stages([graph.model.last], Mesh(device_type(), pipeline=3))
    with pytest.raises(ValueError, match="gpipe"):
        graph.config.set_pipeline_schedule("fastest")


def test_refusals(three_ranks):
    three_ranks(refusals)
