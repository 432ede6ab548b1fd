"""Which rate an update uses, when the program also steps or loads the scheduler."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler as theirs
from training import B, S, everyone, spread

import braidflow as flow
from braidflow._oneflow.alias.graph_conventions import Graph as OneFlowGraph
from braidflow.errors import ArgumentError, GraphSetupError
from braidflow.optim import lr_scheduler as ours

HALVING = [0.5**step for step in range(8)]
SCHEDULES = {
    "ours": lambda optimizer: ours.StepLR(optimizer, 1, 0.5),
    "torch": lambda optimizer: theirs.ExponentialLR(optimizer, 0.5),
    "chained": lambda optimizer: theirs.ChainedScheduler([theirs.ExponentialLR(optimizer, 0.5)]),
}


class CustomSGD(flow.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["params"][0].sub_(group["params"][0].grad * group["lr"])


class Run:
    """One weight whose gradient is 1, so that it moves by the rate."""

    def __init__(self, base, kind=flow.optim.SGD, schedule=SCHEDULES["ours"], **options):
        self.base, self.model, self.x = base, flow.nn.Linear(1, 1, bias=False), flow.ones(1, 1)
        self.optimizer = kind([{"params": [self.model.weight], **options}], lr=1.0)
        self.scheduler = schedule(self.optimizer)
        self.graph = self.new_graph()

    def new_graph(self):
        class Train(self.base):
            def build(self, x):
                self.model(x).mean().backward()

        graph = Train()
        graph.model = self.model
        graph.add_optimizer(self.optimizer, lr_sch=self.scheduler)
        return graph

    def rates(self, count, extra_steps=0, graph=None):
        found = []
        for _ in range(count):
            before = self.model.weight.item()
            (graph or self.graph)(self.x)
            found.append(before - self.model.weight.item())
            for _ in range(extra_steps):
                self.scheduler.step()
        return pytest.approx(found, abs=1e-6)

    def eager_step(self):
        self.model(self.x).sum().backward()
        self.optimizer.step(), self.optimizer.zero_grad(), self.scheduler.step()


either_graph = pytest.mark.parametrize("base", [flow.nn.Graph, OneFlowGraph], ids=["own", "alias"])
any_pair = pytest.mark.parametrize(
    ("kind", "schedule"),
    [
        pytest.param(flow.optim.SGD, SCHEDULES["ours"], id="ours"),
        pytest.param(torch.optim.SGD, SCHEDULES["ours"], id="torch-optimizer"),
        pytest.param(flow.optim.SGD, SCHEDULES["torch"], id="torch-scheduler"),
        pytest.param(torch.optim.SGD, SCHEDULES["chained"], id="chained"),
    ],
)


@any_pair
def test_stepping_the_scheduler_twice_is_refused(kind, schedule):
    run = Run(flow.nn.Graph, kind, schedule)
    run.rates(2), run.scheduler.step()
    before = run.model.weight.item()
    with pytest.raises(GraphSetupError, match="is stepped twice"):
        run.rates(1)
    assert run.model.weight.item() == before


@any_pair
@either_graph
def test_other_graphs_and_eager_steps_share_the_schedule(base, kind, schedule):
    run = Run(base, kind, schedule)
    assert run.rates(1) == HALVING[:1]
    assert run.rates(2, graph=run.new_graph()) == HALVING[1:3]
    run.eager_step()
    assert run.rates(2) == HALVING[4:6]


@any_pair
@either_graph
def test_loading_moves_the_schedule_either_way(base, kind, schedule):
    ahead, run = Run(base, kind, schedule), Run(base, kind, schedule)
    ahead.rates(4), run.rates(1)
    early = copy.deepcopy(run.graph.state_dict())
    run.optimizer.load_state_dict(ahead.optimizer.state_dict())
    run.scheduler.load_state_dict(ahead.scheduler.state_dict())
    assert run.rates(1) == HALVING[4:5]
    run.graph.load_state_dict(early)
    assert run.rates(1) == HALVING[1:2]
    run.graph.load_state_dict({k: v for k, v in ahead.graph.state_dict().items() if "Opt" not in k})
    assert run.rates(1) == HALVING[4:5]


@either_graph
def test_the_program_steps_a_plateau_scheduler(base):
    run = Run(base, schedule=lambda each: ours.ReduceLROnPlateau(each, factor=0.5, patience=0))
    for rate in (1, 1, 0.5, 0.25):
        assert run.rates(1) == [rate]
        run.scheduler.step(1.0)


@pytest.mark.parametrize("kind", [flow.optim.SGD, CustomSGD])
@pytest.mark.parametrize("extra_steps", [0, 1, 3])
def test_oneflows_graph_follows_its_count_and_leaves_the_scheduler_alone(kind, extra_steps):
    run = Run(OneFlowGraph, kind)
    run.scheduler.step()
    assert run.rates(4, extra_steps) == HALVING[:4]
    shown = 0.5 ** (1 + 4 * extra_steps)
    assert run.scheduler.get_last_lr() == [shown] == [run.optimizer.param_groups[0]["lr"]]


def test_oneflows_graph_refuses_extra_steps_of_a_scheduler_that_it_must_step():
    with pytest.raises(GraphSetupError, match="ExponentialLR is stepped twice"):
        Run(OneFlowGraph, schedule=SCHEDULES["torch"]).rates(2, extra_steps=1)


@either_graph
def test_a_new_schedule_for_a_used_optimizer_starts_at_its_beginning_and_resumes(base):
    run = Run(OneFlowGraph)
    run.rates(3)
    run.scheduler = SCHEDULES["ours"](run.optimizer)
    run.graph = run.new_graph()
    assert run.rates(2) == HALVING[:2]
    resumed = Run(base)
    resumed.graph.load_state_dict(run.graph.state_dict())
    assert resumed.rates(2) == HALVING[2:4]


def test_a_skipped_update_does_not_count():
    run = Run(OneFlowGraph)
    run.graph.set_grad_scaler(flow.amp.GradScaler())
    run.graph(run.x * torch.inf), run.scheduler.step()
    assert run.rates(2) == HALVING[:2]


@any_pair
def test_lr_scale_multiplies_the_scheduled_rate(kind, schedule):
    run = Run(OneFlowGraph, kind, schedule, lr_scale=0.1)
    assert run.rates(3) == [0.1, 0.05, 0.025]


@pytest.mark.parametrize(("base", "rates"), [(OneFlowGraph, [0.1, 0.3]), (flow.nn.Graph, [1, 1])])
def test_lr_scale_is_read_at_each_step_and_only_by_oneflows_graph(base, rates):
    run = Run(base, schedule=lambda optimizer: None, lr_scale=0.1)
    assert run.rates(1) == rates[:1]
    run.optimizer.param_groups[0]["lr_scale"] = 0.3
    assert run.rates(1) == rates[1:] and run.optimizer.param_groups[0]["lr"] == 1


@pytest.mark.parametrize("scale", [-1, "0.1", float("nan")])
def test_a_bad_lr_scale_is_refused(scale):
    with pytest.raises(ArgumentError, match="lr_scale"):
        Run(OneFlowGraph, lr_scale=scale).rates(1)


def rates_while_one_rank_logs():
    run = Run(OneFlowGraph, lr_scale=0.5)
    run.model.to_global(everyone(), B)
    run.x = spread(torch.ones(3, 1), S(0))
    assert run.rates(3, extra_steps=flow.env.get_rank()) == HALVING[1:4]


def test_one_rank_alone_may_step_the_scheduler_of_oneflows_graph(two_ranks):
    two_ranks(rates_while_one_rank_logs)


def test_oneflows_graph_goes_on_from_a_scheduler_that_was_given_its_position():
    def third(optimizer):
        optimizer.param_groups[0]["initial_lr"] = 1.0
        return ours.StepLR(optimizer, 1, 0.5, last_step=2)

    assert Run(OneFlowGraph, schedule=third).rates(2, extra_steps=2) == HALVING[3:5]
    first, second = Run(OneFlowGraph), Run(OneFlowGraph)
    for _ in range(3):
        first.eager_step()
    second.scheduler.load_state_dict(first.scheduler.state_dict())
    assert second.rates(2) == HALVING[3:5]


@pytest.mark.parametrize("kind", [flow.optim.SGD, CustomSGD])
def test_oneflows_graph_resumes_a_graph_that_stepped_its_scheduler(kind):
    first, second = Run(flow.nn.Graph, kind), Run(OneFlowGraph, kind)
    first.rates(3)
    first.scheduler._move_to(1)
    second.graph.load_state_dict(first.graph.state_dict())
    assert second.rates(2) == HALVING[1:3]


def test_a_later_state_from_memory_is_no_second_step():
    run = Run(flow.nn.Graph, torch.optim.SGD, SCHEDULES["torch"])
    states = []
    for count in (1, 3):
        run.rates(count)
        states.append((run.optimizer.state_dict(), run.scheduler.state_dict()))
    for (optimizer, scheduler), step in zip(states, (1, 4), strict=True):
        run.optimizer.load_state_dict(optimizer), run.scheduler.load_state_dict(scheduler)
        assert run.rates(1) == [HALVING[step]]


def test_a_second_step_between_two_graphs_is_refused():
    run = Run(flow.nn.Graph, CustomSGD)
    other = run.new_graph()
    run.rates(1, extra_steps=1)
    with pytest.raises(GraphSetupError, match="stepped twice"):
        other(run.x)
