"""A call follows the Python state that `build` has read, and no other."""

import argparse
import collections
import configparser
import contextlib
import contextvars
import copy
import dataclasses
import functools
import gc
import io
import itertools
import operator
import os
import queue
import random
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import transformers as hf
from graph_helpers import Infer, graph_of, rows, squared
from torch import nn
from torch.testing import assert_close
from training import assert_trains_like_pytorch

import braidflow as flow
from braidflow._compiler.graph.config import Conventions
from braidflow.errors import GraphAttributeError, JobError, RecompileError
from braidflow.nn.graph import GraphModule, GraphTensor

pytestmark = pytest.mark.filterwarnings("ignore:.*runs `build` again")
X = torch.ones(3)
SCALE = 1.0
THIS = sys.modules[__name__]


class Holder(nn.Module):
    """Multiplies by whatever `read` finds in it."""

    def __init__(self, read, **attributes):
        super().__init__()
        self.read = read
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return x * self.read(self)


@dataclasses.dataclass
class Options:
    scale: float = 1.0
    unread: int = 0

    @property
    def itself(self):
        return self


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Dotted(dict):
    __getattr__ = dict.get

    def __deepcopy__(self, memo):
        return Dotted(self)


def assign(path):
    return lambda m, value: exec(f"m.{path} = {'[0] * ' * (':' in path)}value", {**locals()})


def scale_of(options):
    return options.scale


NAME, FIRST = "scale", 0
STATES = {
    "attribute": (1.0, lambda m: m.held, "held"),
    "computed name": (1.0, lambda m: getattr(m, "he" + "ld"[FIRST:]), "held"),
    "absent at first": (None, lambda m: getattr(m, "other", 1.0), "other"),
    "vars": (Options(), lambda m: vars(m.held)["scale"], "held.scale"),
    "getattr of an item": ([Options()], lambda m: getattr(m.held[FIRST], NAME), "held[0].scale"),
    "dict": ({"scale": 1.0}, lambda m: m.held["scale"], "held['scale']"),
    "dict.get": ({}, lambda m: m.held.get("scale", 1.0), "held['scale']"),
    "computed key": ({"scale": 1.0}, lambda m: m.held[NAME], "held['scale']"),
    "values": ({"scale": 1.0}, lambda m: sum(m.held.values()), "held['scale']"),
    "len": ([0], lambda m: len(m.held), "held[:]"),
    "list": ([1.0], lambda m: m.held[-1], "held[0]"),
    "nested": ([{"a": [1.0]}], lambda m: m.held[FIRST]["a"][0], "held[0]['a'][0]"),
    "dataclass": (Options(), lambda m: m.held.scale, "held.scale"),
    "helper": (Options(), lambda m: scale_of(m.held), "held.scale"),
    "property": (Options(), lambda m: m.held.itself.scale, "held.scale"),
    "getattr": (Options(), lambda m: getattr(m.held, NAME), "held.scale"),
    "asdict": (Options(), lambda m: dataclasses.asdict(m.held)["scale"], "held.scale"),
    "loop": ([Options()], lambda m: sum([o.scale for o in m.held]), "held[0].scale"),
    "in a tuple": ((Options(),), lambda m: m.held[FIRST].scale, "held[0].scale"),
    "slots": (Slotted(), lambda m: m.held.scale, "held.scale"),
    "namespace": (types.SimpleNamespace(scale=1.0), lambda m: m.held.scale, "held.scale"),
    "argparse": (argparse.Namespace(scale=1.0), lambda m: m.held.scale, "held.scale"),
    "dotted dict": (Dotted(scale=1.0), lambda m: m.held.scale, "held['scale']"),
    "UserDict": (collections.UserDict(scale=1.0), lambda m: m.held["scale"], "held['scale']"),
    "array": (np.ones(2), lambda m: float(m.held[1]), "held[1]"),
    "partial": (functools.partial(scale_of, Options()), lambda m: m.held(), "held.args[0].scale"),
    "child": (nn.Dropout(1.0), lambda m: m.held.p, "held.p"),
    "children": (nn.Dropout(1.0), lambda m: max(c.p for c in m.children()), "held.p"),
    "ModuleList": (nn.ModuleList([nn.Dropout(1.0)]), lambda m: next(iter(m.held)).p, "held[0].p"),
    "config": (hf.GPT2Config(n_embd=1), lambda m: m.held.hidden_size * 1.0, "held.n_embd"),
}


@pytest.mark.parametrize("by_closure", [False, True])
@pytest.mark.parametrize("name", STATES)
def test_what_a_module_holds_is_followed_and_old_plans_are_reused(name, by_closure):
    held, read, path = STATES[name]
    model, builds = Holder(read, held=copy.deepcopy(held)), []
    graph = graph_of(lambda x: builds.append(1) or model(x)) if by_closure else Infer(model)
    assert_close(graph(X), X)
    for value in (2, 3, 2, 3, 3):
        assign(path)(model, value)
        assert_close(graph(X), X * value)
    assert (len(builds) if by_closure else graph.builds) == 3


def test_state_that_was_not_read_changes_nothing():
    class Branching(nn.Module):
        def forward(self, x):
            if self.verbose:
                print(self.step, SCALE)
            return x * self.options.scale * self.table["scale"] * (2 if self.a else self.b)

    model = Branching()
    vars(model).update(verbose=False, step=0, options=Options(), table={"scale": 1}, a=1, b=0)
    graph = Infer(model)
    for step in range(3):
        model.step = model.b = model.new = graph.step = graph.other = step
        model.options.unread = model.table["loss"] = step
        model.train(step == 1)
        assert_close(graph(X), X * 2)
    assert graph.builds == 1


def global_scale():
    return SCALE


def test_globals_cells_classes_and_the_graph_are_followed(monkeypatch):
    cell = inner = 1.0

    def decorated(function):
        return lambda *args: function(*args) * inner

    class Scaling(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * cell

    class Model(nn.Module):
        shared = 1.0

        @decorated
        def forward(self, x):
            return Scaling.apply(x) * global_scale() * self.shared

    class Run(Infer):
        def build(self, x):
            return super().build(x) * self.own

    graph = Run(Model())
    graph.own = 1.0
    assert_close(graph(X), X)
    monkeypatch.setattr(THIS, "SCALE", 2.0)
    assert_close(graph(X), X * 2)
    cell = 3.0
    assert_close(graph(X), X * 6)
    inner = 5.0
    assert_close(graph(X), X * 30)
    Model.shared = 7.0
    assert_close(graph(X), X * 210)
    graph.own = -1.0
    assert_close(graph(X), X * -210)
    graph.model.shared = 1.0  # The block's own attribute hides the module's.
    assert_close(graph(X), X * -30)
    assert_close(graph(X), X * -30)
    assert graph.builds == 7 and Model.shared == 7


def test_state_behind_native_code_is_followed(monkeypatch):
    cached, referent, named = functools.cache(Options), Options(), Options()
    weak, getter = weakref.ref(referent), operator.attrgetter("scale")
    variable = contextvars.ContextVar("scale", default=1.0)
    cached()

    def build(x):
        x = x * cached().scale * weak().scale * getter(named) * variable.get()
        return x * globals()["SCALE"] * float(os.getenv("FACTOR", "1"))

    graph = graph_of(build)
    for change in (
        lambda: None,
        *(functools.partial(setattr, x, "scale", 2.0) for x in (cached(), referent, named)),
        lambda: variable.set(2.0),
        lambda: monkeypatch.setattr(THIS, "SCALE", 2.0),
        lambda: monkeypatch.setenv("FACTOR", "2"),
    ):
        change()
        assert_close(graph(X), build(X))


def test_hooks_and_backward_are_watched_too(maybe_freeze):
    model, backward, forward = nn.Linear(1, 1, bias=False), 1, 1
    model.weight.register_hook(lambda grad: grad * backward)
    model.register_forward_hook(lambda module, args, y: y * forward)
    maybe_freeze()

    class Train(Infer):
        def build(self, x):
            self.model(x).sum().backward()

    graph = Train(model)
    graph.add_optimizer(flow.optim.SGD(model.parameters(), lr=1.0))
    for backward, forward in ((1.0, 1), (2.0, 1), (2.0, 3)):
        before = model.weight.item()
        graph(torch.ones(1))
        assert before - model.weight.item() == pytest.approx(backward * forward)


def test_another_free_tensor_reuses_the_program():
    shift = torch.zeros(3)
    graph = graph_of(lambda x: x + shift)
    graph.config.allow_recompile(False)
    graph(X)
    program, shift = graph._latest.executable.program, torch.arange(3.0)
    assert_close(graph(X), X + shift)
    assert graph._latest.executable.program is program


class Counting(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.n, self.table, self.log, self.flag = step, 0, {"n": 0}, [], False

    def forward(self, x):
        return x * self.step(self)

    def state(self):
        return {n: v for n, v in vars(self).items() if n in ("n", "table", "log", "flag", "new")}


def reads_count(m):
    m.n += 1
    return m.n


def only_counts(m):
    m.n += 2
    m.table["n"] += 1
    m.log.append("called")
    return 1


def counts_in_other_ways(m):
    m.n = m.n + 1
    m.table["n"] += 0.5
    return 1


def toggles(m):
    m.flag = not m.flag
    return 2 if m.flag else 3


def counts_then_reads_all(m):
    m.table["n"] += 1
    return (lambda: sum(m.table.values()))()


def counts_from_nothing(m):
    m.new = getattr(m, "new", 0) + 1
    return m.new


def reads_log(m):
    m.log.append(len(m.log))
    return m.log[-1]


def fills_new_objects(m):
    m.log, m.table = [], {}
    return (lambda: m.log.append(2) or m.table.update(n=3) or m.log[0] * m.table["n"])()


def counts_beside_a_cache(m):
    m.n += 1
    if not m.flag:
        m.cache = torch.ones(3)
    return m.cache * m.n


@pytest.mark.parametrize("by_closure", [False, True])
@pytest.mark.parametrize(
    ("step", "builds"),
    [
        (only_counts, 1),
        (counts_in_other_ways, 1),
        (toggles, 2),
        (fills_new_objects, 2),
        *((step, 5) for step in (reads_count, counts_then_reads_all, counts_from_nothing)),
        *((step, 5) for step in (reads_log, counts_beside_a_cache)),
    ],
)
def test_what_forward_changes_advances_as_in_eager(step, builds, by_closure):
    model, plain, runs = Counting(step), Counting(step), []
    graph = graph_of(lambda x: runs.append(1) or model(x)) if by_closure else Infer(model)
    for _ in range(5):
        assert_close(graph(X), plain(X))
        assert model.state() == plain.state()
    assert (len(runs) if by_closure else graph.builds) <= builds


def test_a_counter_advances_only_in_calls_that_succeed():
    model = Counting(reads_count)
    graph = Infer(model)
    graph.explain(X)
    with pytest.raises(TypeError):
        graph(X, X)
    assert model.n == 0
    assert_close(graph(X), X)


def test_a_counter_in_a_cell_or_on_the_graph_advances_if_it_is_read():
    n = 0

    class Run(Infer):
        def build(self, x):
            nonlocal n
            n += 1
            self.builds += 10
            return x * n + self.builds

    graph = Run(nn.Identity())
    assert [graph(X)[0].item() for _ in range(3)] == [11, 22, 33]


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.length, self.table = 0, None

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(len(x)).type_as(x)
        return x + self.table[: len(x), None]


def test_a_cache_is_kept_together_with_its_size():
    model = Rotary()
    graph = Infer(model)
    for (x,) in rows(5, 3, 5, 3):
        assert_close(graph(x), Rotary()(x))
    # One recording fills it, one is for each length, and one finds that `len` needs the number.
    assert (model.length, len(model.table), graph.builds) == (5, 5, 4)


class Stretched(nn.Module):
    """Its table depends on the longest input so far, as dynamic RoPE's does."""

    def __init__(self, keeps_a_tensor):
        super().__init__()
        self.longest, self.table, self.keeps_a_tensor = 4, torch.arange(4.0), keeps_a_tensor

    def forward(self, x):
        length = torch.arange(x.shape[0]).max() + 1 if self.keeps_a_tensor else x.shape[0]
        if length > self.longest:
            self.longest, self.table = length, torch.arange(x.shape[0]) / length
        return x + self.table[: x.shape[0], None]


@pytest.mark.parametrize("keeps_a_tensor", [False, True])
def test_a_cache_that_has_grown_reaches_the_next_steps(keeps_a_tensor):
    model, reference = Stretched(keeps_a_tensor), Stretched(keeps_a_tensor)
    graph = Infer(model)
    for (x,) in rows(3, 7, 5, 3, 9, 7, 7):
        assert_close(graph(x), reference(x))
    builds = graph.builds
    assert_close(graph(x), reference(x))
    assert model.longest == 9 and graph.builds == builds


def test_objects_that_hold_lazy_tensors_or_blocks_stay_out_of_the_module():
    def keeps(m):
        m.options, m.method, m.later = Options(torch.ones(3)), m.extra_repr, lambda: m
        return m.options.scale

    model = Holder(keeps)
    before, graph = dict(vars(model)), Infer(model)
    assert_close([graph(X), graph(X)], [X, X])
    assert vars(model) == before and graph.builds == 1


def first_by_none(m, x):
    if m.kept is None:
        m.kept = x.mean()
    return x - m.kept


def first_by_flag(m, x):
    if m.is_first:
        m.is_first, m.kept = False, x.mean()
    return x - m.kept


def previous(m, x):
    result, m.kept = x if m.kept is None else x - m.kept, x * 2
    return result


def previous_pair(m, x):
    result, m.kept = x if m.kept is None else m.kept[0] * m.kept[1], (x * 2, x + 1)
    return result


def in_a_dict(m, x):
    result = x + m.table.get("last", 0)
    m.table["last"] = x * 2
    return result


def memory_bank(m, x):
    m.bank.append(x * 2)
    return sum(m.bank)


def by_computed_key(m, x):
    result = x + m.table.get(NAME, 0)
    m.table[NAME] = x * 2
    return result


def average_by_key(m, x):
    for name in "ab":
        m.table[name] = m.table.get(name, 0) / 2 + x
    return sum(m.table.values())


def by_update(m, x):
    result = x + m.table.get("last", 0)
    m.table.update(last=x * 2)
    return result


def by_default(m, x):
    return x + m.table.setdefault("first", x * 2)


def ring(m, x):
    slot = m.count % 2
    m.table[slot] = x * 2
    m.count += 1
    return sum(m.table.values())


def bank_by_alias(m, x):
    bank = m.table.setdefault(NAME, [])
    bank.append(x * 2)
    return sum(bank)


def read_then_cleared(m, x):
    result = x + sum(m.bank)
    m.bank.clear()
    m.bank.append(x * 2)
    return result


class Keeping(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.kept, self.is_first = step, None, True
        self.bank, self.table = collections.deque(maxlen=2), {}
        self.count = 0

    def forward(self, x):
        return self.step(self, x)


@pytest.mark.parametrize(
    "step",
    [
        *(first_by_none, first_by_flag, previous, previous_pair, in_a_dict, memory_bank, ring),
        *(by_computed_key, average_by_key, by_update, by_default, bank_by_alias, read_then_cleared),
    ],
)
@pytest.mark.parametrize("by_closure", [False, True])
def test_a_tensor_kept_from_the_data_reaches_the_next_step(step, by_closure):
    model, plain = Keeping(step), Keeping(step)
    graph = graph_of(lambda x: model(x)) if by_closure else Infer(model)
    for (x,) in rows(2, 2, 2):
        assert_close(graph(x), plain(x))


@pytest.mark.parametrize("inside", [True, False])
def test_a_list_of_tensors_that_is_cleared_for_each_step_needs_one_plan(inside):
    def collects(m, x):
        if inside:
            m.bank.clear()
        return memory_bank(m, x)

    model = Keeping(collects)
    graph = Infer(model)
    for (x,) in rows(2, 2, 2):
        assert_close(graph(x), x * 2)
        if not inside:
            model.bank.clear()
    assert graph.builds == 1


def test_a_list_outside_the_modules_keeps_its_tensors_and_other_items():
    options = Options()
    bank = [options]
    graph = graph_of(lambda x: bank.append(x * 2) or sum(bank[1:]))
    assert [graph(X)[0] for _ in range(3)] == [2, 4, 6] and bank[0] is options


@pytest.mark.parametrize("exact", [True, False])
def test_terms_that_a_hook_collects_for_the_loss_need_one_plan_under_accumulation(exact):
    model, terms, x = nn.Linear(4, 3), [], torch.randn(4, 4)
    model.register_forward_hook(lambda module, args, y: terms.append(y.abs().mean()))
    plain = copy.deepcopy(model)

    class Train(Infer):
        def build(self, x):
            (super().build(x).mean() + sum(terms)).backward()

    graph, optimizer = Train(model), torch.optim.SGD(plain.parameters(), lr=0.1)
    graph.add_optimizer(torch.optim.SGD(model.parameters(), lr=0.1))
    graph.config.set_gradient_accumulation_steps(2, exact=exact)
    for _ in range(3):
        graph(x), terms.clear(), optimizer.zero_grad()
        (plain(x).mean() + sum(terms)).backward()
        optimizer.step(), terms.clear()
    assert_close(model.weight, plain.weight)
    assert graph.builds == 1


def test_a_copy_of_the_first_weights_stays_as_it_was():
    class Anchored(nn.Linear):
        anchor = None

        def forward(self, x):
            if self.anchor is None:
                self.anchor = self.weight.detach().clone()
            return super().forward(x) + 10 * (self.weight - self.anchor).sum()

    assert_trains_like_pytorch(Anchored(4, 3), squared, rows())


def test_tensors_that_a_helper_keeps_and_no_step_reads_again_need_two_recordings():
    def keeps(m, x):
        operator.setitem(m.table, NAME, x * 2)
        return m.table[NAME]

    model = Keeping(keeps)
    graph = Infer(model)
    for (x,) in rows(2, 2, 2, 2):
        assert_close([graph(x), model.table[NAME]], [x * 2, x * 2])
    assert graph.builds == 2


def test_activations_that_a_hook_passes_to_build_need_one_plan():
    model, found, name = nn.Sequential(nn.Tanh(), nn.ReLU()), {}, "any"

    def keep(module, args, y):
        found[name] = y
        found["named"] = y

    class Run(Infer):
        def build(self, x):
            y = super().build(x)
            return y + found["any"] + found["named"]

    model[0].register_forward_hook(keep)
    graph = Run(model)
    for (x,) in rows(2, 2, 2):
        assert_close(graph(x), x.tanh().relu() + 2 * x.tanh())
    assert graph.builds == 1


def test_a_sum_that_starts_as_none_is_refused():
    def summing(m, x):
        m.kept = x if m.kept is None else m.kept + x
        return m.kept

    graph = Infer(Keeping(summing))
    assert_close(graph(X), X)
    with pytest.raises(JobError, match=r"model\.kept is assigned a value made from its last one"):
        graph(X)


DRAWS = {
    "random": (lambda: random.seed(0), lambda m: random.random()),
    "numpy": (lambda: np.random.seed(0), lambda m: np.random.beta(1, 1)),
    "Random": (lambda: random.Random(0), lambda m: m.held.gauss(0, 1)),
    "Generator": (lambda: np.random.default_rng(0), lambda m: m.held.random()),
    "RandomState": (lambda: np.random.RandomState(0), lambda m: torch.tensor(m.held.rand(3))),
    "bound method": (lambda: random.Random(0).random, lambda m: m.held()),
    "iterator": (itertools.count, lambda m: next(m.held)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_those_of_eager(name):
    seeded, draw = DRAWS[name]
    plain = Holder(draw, held=seeded())
    expected = [plain(X) for _ in range(5)]
    model = Holder(draw, held=seeded())
    graph = Infer(model)
    assert_close([*(graph(X) for _ in range(4)), model(X)], expected)


@pytest.mark.parametrize("make", [random.Random, random.SystemRandom, np.random.default_rng])
def test_a_generator_without_a_seed_draws_anew(make):
    graph = graph_of(lambda x: x * make().random())
    assert len({graph(X)[0].item() for _ in range(3)}) == 3


def test_draws_outside_build_and_from_a_seeded_generator_inside_it_need_no_plan():
    graph = Infer(Holder(lambda m: random.Random(0).random() + np.random.default_rng(0).random()))
    for _ in range(3):
        graph(X), random.random(), np.random.rand()
    assert graph.builds == 1


def test_the_cause_is_told_once_and_equal_jobs_share_a_program():
    random.seed(0)
    graph, programs = Infer(Holder(lambda m: 1 + (random.random() < 0.5))), set()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(20):
            graph(X)
            programs.add(graph._latest.executable.program)
    (warning,) = caught
    assert "`build` draws from random" in str(warning.message) and len(programs) == 2


def test_a_forbidden_plan_names_the_attribute_and_changes_nothing():
    model = Counting(reads_count)
    graph = Infer(model)
    graph.config.allow_recompile(False)
    graph(X)
    with pytest.raises(RecompileError, match=r"model\.n was 0 and is now 1"):
        graph(X)
    assert model.n == 1


def test_a_progress_bar_in_build_needs_one_plan():
    with pytest.importorskip("tqdm").tqdm(file=io.StringIO()) as bar:
        graph = Infer(Holder(lambda m: bar.update() or 1))
        for _ in range(3):
            graph(X), bar.update()
    assert graph.builds == 1


def test_a_queue_an_event_and_a_parsed_config_are_followed():
    scales, event, parser = queue.Queue(), threading.Event(), configparser.ConfigParser()
    reads = (scales.get, event.is_set, lambda: parser.getfloat("model", "scale"))
    graphs = [Infer(Holder(lambda m: m.held(), held=read)) for read in reads]
    for value in (0, 1):
        scales.put(value)
        parser.read_dict({"model": {"scale": value}})
        assert [graph(X)[0] for graph in graphs] == [value] * 3
        event.set()


def test_a_debugger_keeps_its_hook_and_state_is_still_followed():
    model, seen = Holder(lambda m: m.held.scale, held=Options()), set()
    graph, outer = Infer(model), sys.gettrace()
    sys.settrace(lambda frame, *_: seen.add(frame.f_code.co_name))
    try:
        graph(X)
    finally:
        sys.settrace(outer)
    model.held.scale = 2.0
    assert_close(graph(X), X * 2)
    assert {"forward", "_append_call"} <= seen and sys.getprofile() is None


def test_state_is_still_followed_after_an_op_that_fails():
    def scale(model):
        with contextlib.suppress(flow.errors.ShapeError):
            torch.ones(2) + torch.ones(3)
        return model.held.scale

    graph = Infer(model := Holder(scale, held=Options()))
    for model.held.scale in (2.0, 3.0):
        assert_close(graph(X), X * model.held.scale)
        assert_close(graph(X), X * model.held.scale)
    assert graph.builds == 2


def test_what_the_garbage_collector_runs_is_no_part_of_build():
    collections_seen = []

    def note(phase, details):
        collections_seen.append(len(collections_seen))

    graph = Infer(Holder(lambda m: len([*map(list, [()] * 5000)])))
    gc.callbacks.append(note)
    try:
        graph(X), gc.collect(0), graph(X)
    finally:
        gc.callbacks.remove(note)
    assert graph.builds == 1 and collections_seen and gc.isenabled()


def moded():
    return Holder(lambda m: 2 if m.training else 1)


@pytest.mark.parametrize("make", [Infer, lambda model: graph_of(lambda x: model(x))])
def test_graphs_follow_the_mode_until_two_start_in_different_ones(make):
    model = moded()
    first, second = make(model), make(model)
    for mode in (True, False, True):
        model.train(mode)
        assert first(X)[0] == second(X)[0] == 1 + mode
    evaluate = make(model.eval())
    for mode in (False, True, False):
        model.train(mode)
        assert [graph(X)[0] for graph in (evaluate, first, second)] == [1, 2, 2]
        assert [graph(X[:2])[0] for graph in (evaluate, first)] == [1, 2]
        assert model.training == mode


def test_a_saved_model_has_the_modes_that_its_graph_keeps(tmp_path):
    class Run(Infer):
        def build(self, x):
            return self.model(x)

    model = moded()
    evaluate, train = Run(model), Run(model)
    model.eval(), evaluate(X), model.train(), train(X)
    flow.saved_model.save(evaluate, tmp_path / "net", X)
    with flow.serving.InferenceSession() as session:
        session.load_saved_model(tmp_path / "net")
        session.launch()
        assert session.run("net", x=X.numpy())[0].tolist() == [1, 1, 1]


def test_a_graph_that_is_gone_does_not_fix_the_modes_of_a_later_one(maybe_freeze):
    model = moded()
    Infer(model.eval())(X)
    maybe_freeze()
    graph = Infer(model.train())
    assert graph(X)[0] == 2
    model.eval()
    assert graph(X)[0] == 1


def test_frozen_modes_stay_while_attributes_are_followed():
    model = Holder(lambda m: m.held + m.training, held=1)
    graph = Infer(model)
    graph.config._conventions = Conventions(freezes_modes=True)
    graph(X)
    model.eval().held = 5
    assert graph(X)[0] == 6


def test_our_own_layer_is_followed_outside_the_blocks():
    shrink = flow.nn.Softshrink(0.5)
    graph = Infer(Holder(lambda m: shrink(X)))
    assert graph(X)[0] == 0.5
    shrink.lambd = 0.25
    assert graph(X)[0] == 0.75


def test_dropout_follows_its_rate_and_mode_in_training():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0))
    graph = assert_trains_like_pytorch(model, squared, rows(5))
    graph.model.origin[1].p = 1.0
    assert graph(*rows(5)[0]) == 0
    graph.model.origin.eval()
    assert graph(*rows(5)[0]) > 0


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=11, num_attention_heads=2, **sizes))


class Logits(Infer):
    def build(self, ids, **options):
        output = super().build(input_ids=ids, use_cache=False, **options)
        return output.hidden_states or output.logits


def test_peft_adapters_switch():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model, ids = peft.get_peft_model(llama(), config).eval(), torch.randint(11, (2, 4))
    model.add_adapter("other", copy.deepcopy(config))
    graph, builds = Logits(model), []
    for _ in range(3):
        for name in ("default", "other", None):
            model.set_adapter(name or "default")
            with contextlib.nullcontext() if name else model.disable_adapter():
                model.requires_grad_(False)  # Or else that alone would tell the plans apart.
                assert_close(graph(ids), model(input_ids=ids).logits)
        builds.append(graph.builds)
    assert builds[0] == builds[-1] == 3


def test_hooks_that_a_model_adds_for_one_build_leave_no_flag_behind():
    model, ids = llama().eval(), torch.randint(11, (2, 4))
    graph = Logits(model)
    found = [graph(ids, output_hidden_states=True) for _ in range(2)]
    assert graph.builds == 1
    assert_close(found[1], model(input_ids=ids, output_hidden_states=True).hidden_states)


def test_a_model_with_its_own_list_of_hooks_trains_on_one_plan():
    model = llama()
    model.gradient_checkpointing_enable()  # It keeps a list called `_require_grads_hooks`.
    batches = [(torch.randint(11, (2, 4)),) for _ in range(3)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs `build` again")
        assert_trains_like_pytorch(model, lambda m, ids: m(ids, labels=ids).loss, batches)


def test_a_misspelt_setting_of_a_block_raises():
    block = Infer(nn.Linear(2, 2)).model
    with pytest.raises(GraphAttributeError, match="did you mean 'activation_checkpointing'"):
        block.to(GraphModule).activation_checkpoint = True
    with pytest.raises(GraphAttributeError, match="GraphTensor has no setting 'stage_id'"):
        block.weight.to(GraphTensor).stage_id = 1


def test_a_cache_keeps_what_the_first_batch_has_put_there():
    class FirstLength(nn.Module):
        scale = None

        def forward(self, x):
            if self.scale is None:
                self.scale = torch.full((), 1 / x.shape[0])
            return x * self.scale

    graph = Infer(FirstLength())
    assert [graph(torch.ones(count))[0].item() for count in (2, 4, 5, 2)] == [0.5] * 4
