"""`Graph.trace` of an ordinary step function leaves everything as the function itself would."""

import copy
import functools
import gc
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import whole_steps
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.testing import assert_close
from training import at_any_size
from whole_steps import assert_traces_like_eager, batches, net, plain

import braidflow as flow
from braidflow.errors import GraphArgumentError, GraphSetupError, JobError

trace = flow.nn.Graph.trace
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


def parts(graph):
    return len(graph._latest.executable.parts)


@pytest.mark.parametrize("maker", whole_steps.MAKERS)
def test_a_step_is_as_in_eager_code(maker):
    assert_traces_like_eager(maker)


@pytest.mark.parametrize("name", ["usual", "never_clearing", "twice", "without_optimizer"])
def test_accumulation_changes_no_result(name):
    def configure(graph):
        graph.config.set_gradient_accumulation_steps(2)

    graph = assert_traces_like_eager(getattr(whole_steps, name), batches(5, 5), configure=configure)
    assert graph.explain().data["settings"]["micro-batches"] == 2


@pytest.mark.parametrize(
    ("name", "count"),
    [("usual", 1), ("one_optimizer_for_each_half", 1), ("gan", 2), ("twice", 2)],
)
def test_a_step_is_divided_only_where_it_uses_updated_weights(name, count):
    graph = assert_traces_like_eager(getattr(whole_steps, name), batches(5))
    assert parts(graph) == count


@pytest.mark.parametrize("name", ["usual", "clearing_last", "only_backward", "gan", "on_plateau"])
def test_changing_rates_and_rows_need_two_plans(name):
    calls = batches(3, 4, 5, 6, 7, 3)
    assert len(assert_traces_like_eager(getattr(whole_steps, name), calls)._called) == 2


def test_accumulation_by_hand():
    def maker(place):
        model = net()
        optimizer = AdamW(model.parameters(), lr=0.05)

        def step(x, y, is_last):
            (F.cross_entropy(model(x), y) / 3).backward()
            if is_last:
                nn.utils.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
                optimizer.zero_grad()

        return step, [model, optimizer]

    ends = [False, False, True, False, False, True, True]
    calls = [(*batch, end) for batch, end in zip(batches(*[4] * 7), ends, strict=True)]
    assert len(assert_traces_like_eager(maker, calls)._called) == 3


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_a_gradient_is_computed_onto_the_earlier_one():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 7))
    model[3].weight, tokens = model[0].weight, torch.tensor([1, 5, 1])
    reference = copy.deepcopy(model)

    def backward(model, tokens, scale):
        (model(tokens).square().sum() * scale.sum()).backward()

    graph = trace(functools.partial(backward, model))
    with at_any_size():
        for turn in range(5):
            for each, step in ((model, graph), (reference, functools.partial(backward, reference))):
                if turn == 3:  # The plan cannot add to a transposed gradient.
                    each[1].weight.grad = each[1].weight.grad.t().contiguous().t()
                kept = each[1].bias.grad
                step(tokens, kept if turn == 4 else torch.ones(4))
                assert turn == 0 or each[1].bias.grad is kept
            for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                assert_close(plain(ours.grad), theirs.grad)
    assert "add_to_total" in graph._latest.executable.parts[0].program.source


def test_two_functions_share_the_gradients():
    model, (batch,) = net(), batches(4)
    reference = copy.deepcopy(model)
    optimizer = SGD(model.parameters(), lr=0.1)
    backward = trace(lambda x, y: F.cross_entropy(model(x), y).backward())
    update = trace(lambda: (optimizer.step(), optimizer.zero_grad()))
    for _ in range(2):
        backward(*batch)
        F.cross_entropy(reference(batch[0]), batch[1]).backward()
    update()
    SGD(reference.parameters(), lr=0.1).step()
    assert_close(model.state_dict(), reference.state_dict())
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("as_tensor", [False, True])
def test_rates_that_are_set_by_hand(as_tensor):
    def maker(place):
        model = net()
        optimizer = Adam(model.parameters(), lr=0.1)

        def step(x, y, rate):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for group in optimizer.param_groups:
                group["lr"] = rate if not as_tensor else rate.item()
            optimizer.step()
            optimizer.param_groups[0]["eps"] = 0.01

        return step, [model, optimizer]

    rates = [torch.tensor(rate) if as_tensor else rate for rate in (0.1, 0.01, 0.1, 0.01)]
    calls = [(*batch, rate) for batch, rate in zip(batches(4, 4, 4, 4), rates, strict=True)]
    assert len(assert_traces_like_eager(maker, calls)._called) == (1 if as_tensor else 2)


@pytest.mark.parametrize("reader", ["before", "group", "scheduler"])
def test_a_rate_that_is_returned(reader):
    def maker(place):
        model = net()
        optimizer = SGD(model.parameters(), lr=0.1)
        inner = [lr_scheduler.ConstantLR(optimizer, 0.5, 9), lr_scheduler.StepLR(optimizer, 2)]
        scheduler = lr_scheduler.SequentialLR(optimizer, inner, [2])

        def step(x, y):
            rate = optimizer.param_groups[0]["lr"] if reader == "before" else len(inner)
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if reader == "group":
                return optimizer.param_groups[0]["lr"]
            if reader == "scheduler":
                return scheduler.get_last_lr()[0]
            return rate

        return step, [model, optimizer, scheduler]

    with pytest.warns(UserWarning, match="runs `build` again"):
        assert_traces_like_eager(maker, batches(*[4] * 6))


def test_autocast_and_dropout():
    def maker(place):
        model = nn.Sequential(nn.Dropout(0.3), net(), nn.BatchNorm1d(3))
        optimizer = SGD(model.parameters(), lr=0.1)

        def step(x, y):
            model.train()
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step, model

    results = []
    for wrap in (trace, lambda function: function):
        torch.manual_seed(0)
        step, model = maker(None)
        step, losses = wrap(step), []
        for batch in batches(4, 4, 4):
            model.eval()
            losses.append(step(*batch))
            assert model.training and model[0].training
        results.append(plain([losses, model]))
    assert_close(*results)


def test_counters_and_logs_are_kept_up():
    def maker(place):
        model, steps, rows, state = net(), 0, 0, {"total": 0.0, "losses": []}
        optimizer = SGD(model.parameters(), lr=0.1)

        def step(x, y):
            nonlocal steps, rows
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
            rows += x.shape[0]
            state["total"] += loss.detach()
            state["latest"] = {"loss": loss.detach()}
            state["losses"].append(loss.detach())

        return step, [model, state, SimpleNamespace(state_dict=lambda: [steps, rows])]

    with pytest.warns(UserWarning, match="runs `build` again"):  # Once, as the total is a tensor.
        graph = assert_traces_like_eager(maker, batches(3, 3, 4, 5, 6, 7, 8))
    assert len(graph._called) == 3


def step_of_arguments(model, optimizer, scheduler, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    scheduler.step()


def test_arguments_may_be_other_models_at_each_call():
    def learners():
        torch.manual_seed(0)
        models = [net(), net()]
        optimizers = [Adam(model.parameters(), lr=0.1) for model in models]
        schedulers = [lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
        return [*zip(models, optimizers, schedulers, strict=True)]

    ours, theirs, graph = learners(), learners(), trace(step_of_arguments)
    for batch in batches(4, 4, 4):
        for own, other in zip(ours, theirs, strict=True):
            graph(*own, *batch)
            step_of_arguments(*other, *batch)
    assert_close(plain(ours), plain(theirs))
    assert {"model", "model_1"} <= graph.state_dict().keys()


def test_what_only_running_the_function_reveals():
    def maker(place):
        temperature = torch.tensor(2.0, requires_grad=True)
        model = net()
        optimizer = Adam([*model.parameters(), temperature], lr=0.05)
        held = {"model": model, "optimizer": optimizer, "temperature": temperature}
        held["scheduler"] = lr_scheduler.ExponentialLR(optimizer, 0.5)
        held["scaler"] = torch.amp.GradScaler("cpu", growth_interval=1)

        class Holder:
            def __call__(self, name):
                return held[name]

        get, counts = Holder(), {"steps": 0}

        def step(x, y):
            counts["steps"] += 1  # The recording starts again for each object that it meets.
            loss = F.cross_entropy(get("model")(x) / get("temperature"), y)
            get("scaler").scale(loss).backward()
            get("scaler").step(get("optimizer"))
            get("scaler").update()
            get("scheduler").step()
            get("optimizer").zero_grad()

        return step, [held, counts]

    assert_traces_like_eager(maker, batches(4, 4, 4))


def test_a_variable_may_be_given_another_model():
    model = net()
    optimizer = SGD(model.parameters(), lr=0.1)

    @trace
    def step(x, y):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    (batch,), first = batches(4), model
    step(*batch)
    before, model = copy.deepcopy(first.state_dict()), net()
    optimizer, reference = SGD(model.parameters(), lr=0.1), copy.deepcopy(model)
    step(*batch)
    F.cross_entropy(reference(batch[0]), batch[1]).backward()
    SGD(reference.parameters(), lr=0.1).step()
    assert_close([first.state_dict(), model.state_dict()], [before, reference.state_dict()])
    assert step.model.to(nn.Module) is model


@pytest.mark.parametrize("name", ["scaled", "gan", "shared_by_two_optimizers"])
def test_a_run_resumes_from_its_state(name, tmp_path):
    maker, data = getattr(whole_steps, name), batches(5, 6, 5, 5)
    function, expected = maker(lambda model: model)
    graph = trace(function)
    for number, batch in enumerate(data):
        graph(*batch)
        if number == 1:
            flow.save(graph.state_dict(), tmp_path / "run")
    function, found = maker(lambda model: model)
    flow.load(tmp_path / "run", into=(resumed := trace(function)))
    for batch in data[2:]:
        resumed(*batch)
    assert_close(plain(found), plain(expected))


def test_explain_covers_all_parts_and_changes_nothing(tmp_path):
    function, objects = whole_steps.gan(lambda model: model)
    graph, before, (batch,) = trace(function), plain(objects), batches(4)
    report = graph.explain(*batch)
    assert {"generator.1", "critic.1"} <= report.data["modules"].keys()
    assert report.data["stages"][0]["tasks"][-1]["end"] <= report.data["predicted_seconds"]
    assert_close(plain(objects), before)
    assert all("step" not in vars(each) for each in objects)
    graph.profile(tmp_path / "trace.json", *batch)
    assert "generator.1" in (tmp_path / "trace.json").read_text()


def test_a_block_is_checkpointed():
    def configure(graph):
        graph.model[0].to(flow.nn.graph.GraphModule).activation_checkpointing = True

    graph = assert_traces_like_eager(whole_steps.usual, batches(4), configure=configure)
    assert graph.explain().data["settings"]["checkpointed blocks"] == 1


def test_add_optimizer_leaves_the_step_to_the_graph():
    model, (batch,) = net(), batches(4)
    reference, graph = copy.deepcopy(model), trace(lambda x: model(x).sum().backward())
    graph.add_optimizer(SGD(model.parameters(), lr=0.1))
    graph(batch[0])
    reference(batch[0]).sum().backward()
    SGD(reference.parameters(), lr=0.1).step()
    assert_close(model.state_dict(), reference.state_dict())
    assert model[1].bias.grad is None


def test_a_state_may_lack_a_module_that_the_graph_has_only_found():
    model, teacher, other = net(), net(), net()
    graph = trace(lambda x: (model(x) - teacher(x).detach()).sum().backward())
    graph.model = model
    graph.add_optimizer(SGD(model.parameters(), lr=0.1))
    graph.load_state_dict({"model": other.state_dict()})
    assert_close(model.state_dict(), other.state_dict())
    with pytest.raises(GraphSetupError, match="lacks the graph's modules"):
        graph.load_state_dict({"teacher": other.state_dict()})


def test_refusals_leave_the_objects_as_they_were():
    model, (batch,) = net(), batches(4)
    optimizer = SGD(model.parameters(), lr=0.1)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer)
    looked_up, group = optimizer.step, optimizer.param_groups[0]

    def stale_backward(loss):
        optimizer.step()
        loss.backward()

    def branch_on_new_weights(loss):
        optimizer.step()
        return bool(model[1].bias.sum() > 0)

    def rate_after_metric(loss):
        scheduler.step(loss)
        return optimizer.param_groups[0]["lr"]

    def held_group(loss):
        optimizer.step()
        group["lr"] *= 0.5

    def state_after_step(loss):
        optimizer.step()
        return list(optimizer.state.values())

    endings = {
        "optimizer.state changes": state_after_step,
        "modified by an inplace": stale_backward,
        "runs only within the step": branch_on_new_weights,
        "depends on a scheduler's metric": rate_after_metric,
        "through optimizer.param_groups": held_group,
        "takes no closure": lambda loss: optimizer.step(lambda: loss),
        "looked up earlier": lambda loss: looked_up(),
    }
    before = plain([model, optimizer, scheduler])
    for message, ending in endings.items():

        def step(x, ending=ending):
            loss = model(x).sum()
            loss.backward(retain_graph=True)
            return ending(loss)

        with pytest.raises((JobError, RuntimeError), match=message):
            trace(step)(batch[0])
        assert_close(plain([model, optimizer, scheduler]), before)


def test_settings_that_follow_only_one_update_refuse_more():
    graph = trace(whole_steps.gan(lambda model: model)[0])
    graph.config.set_gradient_accumulation_steps(2, exact=False)
    with pytest.raises(GraphSetupError, match="exact=False cannot follow"):
        graph(*batches(4)[0])


def test_accumulation_refuses_batch_norm_around_an_update():
    graph = trace(whole_steps.gan(lambda model: model.insert(0, nn.BatchNorm1d(4)))[0])
    graph.config.set_gradient_accumulation_steps(2)
    with pytest.raises(JobError, match="call the model again after it"):
        graph(*batches(4)[0])


def test_a_scaler_that_is_not_updated_raises_as_in_eager_code():
    model, scaler = net(), torch.amp.GradScaler("cpu")
    optimizer = SGD(model.parameters(), lr=0.1)

    @trace
    def step(x):
        optimizer.zero_grad()
        scaler.scale(model(x).sum()).backward()
        scaler.step(optimizer)

    with warnings.catch_warnings(action="error"):
        step(torch.ones(2, 4))
        scaler.update()
        step(torch.full((2, 4), torch.nan))
    with pytest.raises(RuntimeError, match="already been called"):
        step(torch.ones(2, 4))
    scaler.update()
    assert scaler.get_scale() == 2**15 and model[1].bias.isfinite().all()


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.weights = net(), [1.0]
        self.optimizer = Adam(self.parameters(), lr=0.1)

    def step(self, x, y, weights=None):
        self.zero_grad()
        (F.cross_entropy(self.net(x), y) ** (weights or self.weights)[0]).backward()
        self.optimizer.step()

    @trace
    def traced_step(self, x, y):
        self.step(x, y)


@pytest.mark.parametrize("form", ["bound", "partial", "decorated"])
def test_a_method_or_a_partial(form):
    for learner in (Learner(), Learner()):
        reference = copy.deepcopy(learner)
        graph = {
            "bound": trace(learner.step),
            "partial": trace(functools.partial(Learner.step, learner, weights=learner.weights)),
            "decorated": learner.traced_step,
        }[form]
        assert {"model", "System-Train-Optimizer-0"} == graph.state_dict().keys()
        for number, batch in enumerate(batches(4, 4, 4)):
            learner.weights[0] = reference.weights[0] = 1.0 + number // 2
            with warnings.catch_warnings(action="ignore"):
                graph(*batch)
            reference.step(*batch)
        assert_close(plain([learner, learner.optimizer]), plain([reference, reference.optimizer]))


def test_a_helper_may_wrap_native_code():
    @functools.wraps(torch.neg)
    def negated(x):
        return -x

    assert trace(lambda x: negated(x))(torch.ones(())) == -1


def test_a_step_follows_the_modes_beside_an_evaluation():
    def maker(place):
        model = nn.Sequential(nn.BatchNorm1d(4), net())
        optimizer = SGD(model.parameters(), lr=0.1)

        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

        return model, place(step), place(torch.no_grad()(lambda x: model(x)))

    results, data = [], batches(4, 4, 4)
    for wrap in (trace, lambda function: function):
        torch.manual_seed(0)
        model, step, evaluate = maker(wrap)
        for number, (x, y) in enumerate(data):
            model.train()[0].train(number < 2)  # The statistics are frozen for the last step.
            with warnings.catch_warnings(action="ignore"):
                step(x, y)
            model.eval()
            results.append(plain([evaluate(x), model]))
    assert_close(results[:3], results[3:])


def test_weight_averages_need_two_recordings():
    with warnings.catch_warnings(action="error"):
        graph = assert_traces_like_eager(whole_steps.averaged_model, batches(4, 4, 4, 4))
    assert len(graph._called) == 2


def test_history_from_before_the_call_is_refused_unless_it_is_cut():
    model, x = net(), torch.ones(2, 4, requires_grad=True)
    features = x * 2
    with pytest.raises(GraphArgumentError, match="which an argument does not get"):
        trace(lambda x: model(x).sum().backward())(features)
    with pytest.raises(GraphArgumentError, match="history from before the call"):
        trace(lambda: model(features + 1).sum().backward())()
    assert model[1].bias.grad is None
    trace(lambda x: model(x.detach() + features.detach()).sum().backward())(x)
    assert model[1].bias.grad.tolist() == [2, 2, 2]


def test_what_an_optimizer_changes_by_itself_is_not_read_stale():
    class Counting(SGD):
        def step(self):
            super().step()
            self.param_groups[0]["count"] += 1
            self.zero_grad()

    model, x = net(), torch.ones(2, 4)
    optimizer = Counting([{"params": model.parameters(), "count": 0}], lr=0.1)

    @trace
    def step(x, key, times=1):
        for _ in range(times):
            model(x).sum().backward()
            optimizer.step()
        return optimizer.param_groups[0][key]

    assert step(x, "lr") == 0.1 and model[1].bias.grad is None
    with pytest.raises(JobError, match="has replaced a gradient"):
        step(x, "lr", 2)
    with pytest.raises(JobError, match="has changed 'count'"):
        step(x, "count")


def test_a_recording_keeps_no_gradient_alive():
    model, x = net(), torch.ones(2, 4)
    model(x).sum().backward()
    earlier, graph = weakref.ref(model[1].bias.grad), trace(lambda x: model(x).sum().backward())
    gc.disable()
    try:
        graph(x)
        model.zero_grad()
        assert earlier() is None
    finally:
        gc.enable()


def test_a_function_may_copy_its_model():
    model, x = net(), torch.ones(2, 4)
    assert_close(trace(lambda x: copy.deepcopy(model)(x))(x), model(x))


def test_switches_and_hooks_that_the_step_sets_on_a_module_take_effect():
    """PEFT's `disable_adapter` works so."""

    class Switched(torch.nn.Linear):
        is_off = False

        def forward(self, x):
            return x if self.is_off else super().forward(x)

    model = torch.nn.Sequential(Switched(2, 2))

    def step(x):
        on = model(x)
        model[0].is_off = True
        off = model(x)
        model[0].is_off = False
        with model[0].register_forward_hook(lambda module, inputs, output: output * 2):
            doubled = model(x)
        (on * off * doubled).sum().backward()
        return on.detach(), off.detach(), doubled.detach(), model(x).detach()

    graph = flow.nn.Graph.trace(step)
    for x in torch.randn(3, 2):
        torch.testing.assert_close(graph(x), step(x))
