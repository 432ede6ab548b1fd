"""A resumed run is the unbroken run, whatever its optimizer, scheduler and loop do."""

import collections
import copy
import dataclasses
import enum
import itertools
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.optim import lr_scheduler as schedules
from torch.testing import assert_close
from training import Train, assert_same_state, whole

import braidflow as flow
from braidflow._checkpoint import tensor_files
from braidflow.errors import CheckpointError
from braidflow.parallel import Mesh, lay_out, set_stages

X = torch.linspace(-1, 2, 20).reshape(5, 4)


def net():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3))


def squared(model, x):
    return model(x).square().mean()


def plain_step(model, optimizer, scheduler=None):
    optimizer.zero_grad()
    squared(model, X).backward()
    optimizer.step()
    if scheduler is not None:
        scheduler.step()


@dataclasses.dataclass
class Factor:
    value: float


class Wrapping(schedules.LRScheduler):
    """Its state dict holds a function, a dataclass and another scheduler."""

    def __init__(self, optimizer):
        self.inner, self.curve = schedules.StepLR(optimizer, 2, 0.5), lambda rate: rate * 0.9
        self.factor = Factor(1.0)
        super().__init__(optimizer)

    def step(self):
        self.inner.step()
        self.factor.value *= 0.95
        for group in self.optimizer.param_groups:
            group["lr"] = self.curve(group["lr"]) * self.factor.value


class Phase(enum.Enum):
    WARM = 1
    COOL = 2


class Curve:
    def __init__(self, scheduler):
        self.scheduler, self.calls, self.noise = scheduler, 0, random.Random(0)

    def __call__(self):
        self.calls += 1
        return self.noise.uniform(0.5, 1) / self.calls / self.scheduler.phase.value


class Homemade:
    """Has no state dict, writes through its own reference to the groups, and holds a file."""

    def __init__(self, optimizer):
        self.optimizer, self.groups, self.log = optimizer, optimizer.param_groups, sys.stderr
        self.curve, self.phase = Curve(self), Phase.WARM

    def step(self):
        self.groups[0]["lr"] = 0.1 * self.curve()
        if self.curve.calls == 2:
            self.phase = Phase.COOL


SCHEDULERS = {
    "homemade": Homemade,
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o, 0.1, total_iters=2), schedules.ExponentialLR(o, 0.5)], [2]
    ),
    "chained": lambda o: schedules.ChainedScheduler(
        [schedules.MultiStepLR(o, [2, 4]), schedules.ExponentialLR(o, 0.8)]
    ),
    "one cycle": lambda o: schedules.OneCycleLR(o, 0.1, total_steps=9),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.01, 0.1, 2, scale_fn=lambda n: 1 / n),
    "transformers": lambda o: transformers.get_cosine_schedule_with_warmup(o, 2, 8),
    "flow": lambda o: flow.optim.lr_scheduler.WarmupLR(
        flow.optim.lr_scheduler.LambdaLR(o, lambda step: 0.7**step), warmup_iters=2
    ),
    "own": Wrapping,
    "none": lambda o: None,
}


def scheduled(name):
    model = net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return model, optimizer, SCHEDULERS[name](optimizer)


def by_hand(step, group):
    if step == 1:
        group.update(lr=group["lr"] / 2, weight_decay=0.3, betas=(0.5, 0.9))


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_any_scheduler_and_options_set_by_hand_resume_and_roll_back(tmp_path, name):
    reference, *parts = scheduled(name)
    for step in range(6):
        by_hand(step, parts[0].param_groups[0])
        plain_step(reference, *parts)
    for total in (1, 3, 6):
        model, optimizer, scheduler = scheduled(name)
        graph, group = Train(model, optimizer, squared, scheduler), optimizer.param_groups[0]
        graph.set_grad_scaler(flow.amp.GradScaler(4.0, growth_interval=2))
        start = copy.deepcopy(graph.state_dict())
        for step in flow.CheckpointManager(tmp_path, {"graph": graph}, every=9).steps(total):
            by_hand(step, group)
            graph(X)
    assert_same_state(model, reference)
    scale = graph._scale.value
    graph.load_state_dict(start)
    assert not optimizer.state and (scale, graph._scale.value) == (32, 4)
    for step in range(6):
        by_hand(step, group)
        graph(X)
    assert_same_state(model, reference)


def test_the_order_and_choice_of_entries_do_not_matter(tmp_path):
    def rates(path, names, total):
        model, optimizer, scheduler = scheduled("chained")
        graphs = [Train(model, optimizer, squared, scheduler) for _ in range(2)]
        parts = {"a": graphs[0], "b": graphs[1], "m": model, "o": optimizer, "s": scheduler}
        for step in flow.CheckpointManager(path, {n: parts[n] for n in names}, every=9).steps(
            total
        ):
            yield optimizer.param_groups[0]["lr"], graphs[step % 2](X).item()

    expected = list(rates(tmp_path / "unbroken", "a", 5))
    for saved, loaded in ["a", "sao"], ["b", "b"], ["osab", "bsoa"], ["smo", "oms"]:
        assert [*rates(tmp_path / saved, saved, 3), *rates(tmp_path / saved, loaded, 5)] == expected


class Odd(torch.optim.Optimizer):
    """Makes its state at once, under names and in forms that PyTorch's optimizers never use."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "pair": collections.UserList([0.5, 0.25])})
        for p in self.param_groups[0]["params"]:
            slots = {name: torch.zeros_like(p) for name in ("m", "exp_avg", "momentum", "a-b")}
            others = {"n": 0, "past": [], "mode": "plain", "count": torch.zeros(2, dtype=int)}
            self.state[p] = slots | others | {"v": torch.zeros_like(p, dtype=torch.float64)}

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            state = self.state[p]
            assert type(state["n"]) is int and state["mode"] == "plain"
            assert state["v"].dtype == torch.float64 and not getattr(state["count"], "is_global", 0)
            state["n"] += 1
            state["count"] += 1
            state["past"] = [p.grad.clone(), *state["past"][:1]]
            for at, name in enumerate(("m", "exp_avg", "momentum", "a-b", "v")):
                state[name].mul_(group["pair"][at % 2]).add_(sum(state["past"]), alpha=at + 1)
                p.sub_(
                    state[name].float(), alpha=group["lr"] / state["n"] / int(state["count"].sum())
                )


class Wrapper(torch.optim.Optimizer):
    """Shares its groups and its state with the optimizer that takes its steps."""

    def __init__(self, params):
        self.inner = torch.optim.Adam(params := list(params), lr=0.05)
        super().__init__(params, {})
        self.param_groups, self.state = self.inner.param_groups, self.inner.state

    def step(self):
        self.inner.step()


OPTIMIZERS = {
    "odd": Odd,
    "wrapper": Wrapper,
    "adam": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
}


def in_layouts(path, name, with_graph):
    reference = net()
    optimizer = OPTIMIZERS[name](reference.parameters())
    for _ in range(6):
        plain_step(reference, optimizer)
    for total, stages in ((2, 2), (4, 1), (6, 2)):
        mesh = Mesh("cpu", pipeline=stages, data=-1)
        model = lay_out(net(), mesh)
        graph = Train(model, optimizer := OPTIMIZERS[name](model.parameters()), squared)
        graph.config.enable_zero(stages == 1, shard_min_size=1)
        set_stages(graph.model, mesh)
        state = {"graph": graph} if with_graph else {"optimizer": optimizer, "model": model}
        for _ in flow.CheckpointManager(path, state, every=9).steps(total):
            graph(mesh.batch(X))
    assert_same_state(model, reference)


@pytest.mark.parametrize(
    ("name", "with_graph"), [("odd", True), ("adam", False), ("adagrad", True), ("wrapper", True)]
)
def test_slots_of_any_kind_follow_a_run_through_layouts(two_ranks, tmp_path, name, with_graph):
    two_ranks(in_layouts, tmp_path, name, with_graph)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, flow.optim.AdamW])
@pytest.mark.parametrize("when", ["at the step", "if absent", "once a process"])
def test_a_group_added_later_gets_its_moments_and_options(tmp_path, kind, when):
    def run(total, path):
        model, is_added = net(), False
        model[0].requires_grad_(False)
        optimizer = kind(model[2].parameters(), lr=0.05)
        scheduler = schedules.ExponentialLR(optimizer, 0.8)
        graph = Train(model, optimizer, squared, scheduler)
        state = {"optimizer": optimizer, "graph": graph}
        for step in flow.CheckpointManager(path, state, every=9).steps(total):
            is_due = {"if absent": len(optimizer.param_groups) == 1, "once a process": not is_added}
            if step >= 1 and is_due.get(when, step == 1):
                optimizer.add_param_group(
                    {"params": model[0].requires_grad_().parameters(), "lr": 0.2}
                )
                is_added = True
            graph(X)
        return model

    run(3, tmp_path / "broken")
    assert_same_state(run(6, tmp_path / "broken"), run(6, tmp_path / "unbroken"), rtol=0, atol=0)


def unfreezing():
    model = net()
    model[0].requires_grad_(False)
    return model, torch.optim.AdamW(model[2].parameters(), lr=0.05)


def unfreeze(model, optimizer):
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.2})


@pytest.mark.parametrize("when", ["at the step", "once a process"])
def test_a_later_group_comes_back_without_a_graph(tmp_path, when):
    def run(total, path):
        (model, optimizer), is_added = unfreezing(), False
        state = {"optimizer": optimizer, "model": model}
        for step in flow.CheckpointManager(path, state, every=9).steps(total):
            if step == 1 or (step > 1 and when == "once a process" and not is_added):
                unfreeze(model, optimizer)
                is_added = True
            plain_step(model, optimizer)
        return model

    run(3, tmp_path / "broken")
    assert_same_state(run(6, tmp_path / "broken"), run(6, tmp_path / "unbroken"), rtol=0, atol=0)


def test_a_scheduler_beside_the_graph_waits_for_a_later_group(tmp_path):
    def rates(total, path):
        model, optimizer = unfreezing()
        scheduler = schedules.LambdaLR(optimizer, lambda step: 0.5**step)
        state = {"scheduler": scheduler, "graph": Train(model, optimizer, squared)}
        for step in flow.CheckpointManager(path, state, every=9).steps(total):
            if step >= 1 and len(optimizer.param_groups) == 1:
                unfreeze(model, optimizer)
                scheduler.base_lrs.append(0.2), scheduler.lr_lambdas.append(lambda step: 0.9**step)
            state["graph"](X), scheduler.step()
            yield scheduler.get_last_lr(), scheduler.base_lrs[:]

    broken = [*rates(3, tmp_path / "broken"), *rates(5, tmp_path / "broken")]
    assert broken == [*rates(5, tmp_path / "unbroken")]


def test_rolling_back_removes_a_group_that_was_added_since():
    (model, optimizer), (reference, theirs) = unfreezing(), unfreezing()
    graph = Train(model, optimizer, squared)
    graph(X), plain_step(reference, theirs)
    saved = copy.deepcopy(graph.state_dict())
    unfreeze(model, optimizer), graph(X * 9)
    graph.load_state_dict(saved)
    assert len(optimizer.param_groups) == 1 and not model[0].weight.requires_grad
    graph(X), plain_step(reference, theirs)
    unfreeze(model, optimizer), unfreeze(reference, theirs)
    graph(X), plain_step(reference, theirs)
    assert_same_state(model, reference)


def through_one_rank(path):
    mesh, graphs = Mesh("cpu", data=-1), []
    for _ in range(2):
        model = lay_out(net(), mesh)
        optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.1))
        graphs.append(Train(model, optimizer, squared, schedules.ExponentialLR(optimizer, 0.5)))
    graphs[0](mesh.batch(X))
    flow.save(graphs[0].state_dict(), path, global_dst_rank=0)
    graphs[1].load_state_dict(flow.load(path, global_src_rank=0))
    assert type(optimizer.param_groups[0]["lr"]) is torch.Tensor
    assert_close(*([graph(mesh.batch(X)).item() for _ in range(3)] for graph in graphs))


def test_a_rate_that_is_a_tensor_goes_through_one_rank(two_ranks, tmp_path):
    two_ranks(through_one_rank, tmp_path)


def test_groups_that_cannot_be_matched_are_refused():
    def graph_of(*layers):
        model = net()
        groups = [{"params": model[layer].parameters()} for layer in layers]
        return Train(model, optimizer := torch.optim.SGD(groups, lr=0.1), squared), optimizer

    graph, optimizer = graph_of(2)
    with pytest.raises(CheckpointError, match="other parameter groups"):
        graph_of(2, 0)[0].load_state_dict(graph.state_dict())
    graph_of(2, 0)[0].load_state_dict(graph.state_dict(), strict=False)
    graph.load_state_dict(graph_of(2, 0)[0].state_dict())
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(CheckpointError, match="group 1 did not exist"):
        graph(X)


@pytest.mark.parametrize("others", [(), ("optimizer",), ("scheduler", "optimizer")])
def test_a_run_saved_with_flat_names_alone_resumes(tmp_path, others):
    def run(path):
        model = torch.nn.Linear(2, 1)
        torch.nn.init.ones_(model.weight), torch.nn.init.zeros_(model.bias)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        parts = {"optimizer": optimizer, "scheduler": schedules.ExponentialLR(optimizer, 0.5)}
        graph = Train(model, optimizer, squared, parts["scheduler"])
        state = {name: parts[name] for name in others} | {"graph": graph}
        steps = flow.CheckpointManager(path, state, every=1, keep=1).steps(5)
        return [graph(torch.ones(1, 2)).item() for _ in steps]

    shutil.copytree(Path(__file__).with_name("run_version_1"), tmp_path / "old")
    assert run(tmp_path / "old") == run(tmp_path / "new")[2:]
    assert os.listdir(tmp_path / "old") == ["step-5"]


class Tally:
    def __init__(self):
        self.seen = []

    def state_dict(self):
        return {"same": 1, "seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def draws(path, total, names="pnrtxsm"):
    rank = flow.env.get_rank()
    random.seed(rank), np.random.seed(rank)
    state = {
        "p": random.Random(rank),
        "n": np.random.default_rng(rank),
        "r": np.random.RandomState(rank),
        "t": torch.Generator().manual_seed(rank),
        "x": torch.zeros(2),
        "s": Tally(),
        "m": torch.nn.BatchNorm1d(4),
    }
    found = []
    manager = flow.CheckpointManager(path, {n: state[n] for n in names}, every=2, background=True)
    for _ in manager.steps(total):
        numbers = [state[n].random() for n in "pnr"] + [random.gauss(), np.random.randn()]
        state["x"] += torch.rand(2, generator=state["t"])
        state["s"].seen += [torch.tensor(numbers)] * (rank + 1)
        state["m"](X * rank)
        tensors = (state["x"], sum(state["s"].seen), state["m"].running_mean)
        found.append(numbers + torch.cat(tensors).tolist())
    return found


def on_other_ranks(path):
    with pytest.raises(CheckpointError, match="s/seen was different on each of 2 ranks, and 3 run"):
        draws(path, 6, "s")
    return draws(path, 5, "m")


@pytest.mark.filterwarnings("ignore:.*only rank 0's is read")
def test_what_differs_by_rank_comes_back_to_its_rank(two_ranks, three_ranks, tmp_path):
    expected = two_ranks(draws, tmp_path / "unbroken", 5)
    first, second = (two_ranks(draws, tmp_path / "broken", total) for total in (2, 4))
    assert [a + b for a, b in zip(first, second, strict=True)] == [e[:4] for e in expected]
    assert_close(flow.load(tmp_path / "broken/step-4")["x"].tolist(), expected[0][3][5:7])
    defaults = [found[0][3:5] for found in three_ranks(on_other_ranks, tmp_path / "broken")]
    assert defaults[:2] == [e[4][3:5] for e in expected]
    assert len({*itertools.chain(*defaults)}) == 6


def read_version_2():
    state = flow.load(Path(__file__).with_name("version_2"))
    return state["rank"], state["own"].tolist(), state["same"].tolist()


def test_version_2_keeps_opening(two_ranks):
    assert two_ranks(read_version_2) == [(0, [0], [7]), (1, [0, 1], [7])]
    assert read_version_2() == (0, [0], [7])


def test_a_lost_manifest_stops_a_run_and_an_unfinished_save_does_not(tmp_path, monkeypatch):
    manager = flow.CheckpointManager(tmp_path, {"x": torch.ones(2)}, every=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def interrupt(*args):
            raise KeyboardInterrupt

        patch.setattr(tensor_files, "checksums", interrupt)
        manager.save(1)
    with pytest.warns(UserWarning, match="step-1: it has no braidflow.json: the save did not"):
        assert list(manager.steps(1)) == [0]
    os.remove(tmp_path / "step-1/braidflow.json")
    with pytest.raises(CheckpointError, match=r"step-1: its braidflow\.json is missing"):
        manager.resume()


def diverge(path, bad):
    mesh = Mesh("cpu", data=-1)
    state = {"w": mesh.batch(torch.ones(3)), "mask": torch.tensor([0, -torch.inf])}
    for total in (5, 8):
        for step in flow.CheckpointManager(path, state, every=1, background=True).steps(total):
            state["w"] *= mesh.batch(torch.tensor([1, 1, bad if step == 3 else 2]))
    return whole(flow.load(path / "step-3")["w"]).tolist()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_pruning_spares_the_last_finite_checkpoint(two_ranks, tmp_path, bad):
    assert two_ranks(diverge, tmp_path, bad)[0] == [1, 1, 8]
    assert sorted(os.listdir(tmp_path)) == ["step-3", "step-7", "step-8"]
