"""The fused tier. `scripts/test --fused` runs every other test of graphs in it as well."""

import collections
import contextlib
import copy
import functools
import os
import random
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import fused_tier
import pytest
import torch
import torch.nn.functional as F
from devices import cpu_only, device_type, on_every_device
from torch import nn
from torch.testing import assert_close
from training import (
    Train,
    assert_same_state,
    assert_trains_like_pytorch,
    collectives,
    sgd,
    train_plain,
    whole,
)

import braidflow as flow
from braidflow._base import torch_internals, watch
from braidflow._base.collector import live_instances
from braidflow._compiler.runtime.fusion import (
    cuda_graphs,
    fused_regions,
    inductor,
    native,
    region_sizes,
)
from braidflow._compiler.runtime.memory import overlap
from braidflow._tensor.comm import groups, health, hosts, shared_memory
from braidflow.parallel import Mesh, lay_out, set_stages

pytestmark = [
    on_every_device,
    pytest.mark.skipif(inductor.cpp_compiler() is None, reason="needs a C++ compiler"),
    pytest.mark.filterwarnings("error:.*(ATen's kernels|CUDA graph)"),
]
needs_a_library = pytest.mark.skipif(
    os.environ.get(fused_tier.VARIABLE) == "interpreted", reason="needs compiled kernels"
)


def fuse(graph):
    graph.config.enable_kernel_fusion(True)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.GELU(), nn.Linear(7, 3))


def class_loss(model, x, labels):
    return F.cross_entropy(model(x), labels)


def batches(steps=4):
    torch.manual_seed(1)
    return [(torch.randn(5, 5), torch.tensor([0, 2, -100, 1, n % 3])) for n in range(steps)]


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-4)


def train(parallel=False):
    graph = assert_trains_like_pytorch(network(), class_loss, batches(), adamw, parallel, fuse)
    return graph._latest.executable.program.source


def test_a_small_step_is_one_kernel_with_the_update_inside(device):
    source = train()
    assert source.count("fused") == 1 + (device == "cuda")
    assert ("update" in source) == ("nll_loss" in source) == (device == "cuda")
    assert ("cuda_graph" in source) == (device == "cuda")


def test_uneven_shards(two_ranks):
    assert all("fused" in source for source in two_ranks(train, True))


def train_in_stages_with_zero():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(5, 7), nn.Tanh()), nn.Linear(7, 3))
    data = torch.randn(3, 1, 8, 5)
    reference, mesh = copy.deepcopy(model), Mesh(device_type(), pipeline=2, data=2)

    def loss(model, x):
        return model(x).square().mean()

    expected = train_plain(reference, sgd(reference.parameters()), loss, data)
    lay_out(model, mesh)
    fuse(graph := Train(model, sgd(model.parameters()), loss))
    graph.config.enable_zero(stage=3, shard_min_size=1)
    graph.config.set_gradient_accumulation_steps(2)
    set_stages(list(graph.model), mesh)
    lookups = mock.Mock(wraps=inductor.kernel)
    with mock.patch.multiple(inductor, kernel=lookups, warn_once=fused_tier.refuse_to_fall_back):
        assert_close([whole(graph(mesh.batch(x))).mean() for (x,) in data], expected)
    assert_same_state(model, reference)
    assert {"all_gather", "reduce_scatter", "transfer"} <= set(collectives(graph))
    return lookups.call_count


def test_compiled_kernels_under_zero_and_a_pipeline(four_ranks):
    assert all(four_ranks(train_in_stages_with_zero))


@contextlib.contextmanager
def counted_kernels():
    """Yield a list that gets a number for each kernel that is loaded, and one for each call."""
    load, loads, calls = inductor._load, [], []

    def counting(*args):
        run, guards = load(*args)
        loads.append(number := len(loads))
        return lambda tensors: calls.append(number) or run(tensors), guards

    changes = {"_load": counting, "_kernels": {}, "warn_once": fused_tier.refuse_to_fall_back}
    with mock.patch.multiple(inductor, **changes):
        yield loads, calls


def test_one_compiled_kernel_takes_all_lengths_and_the_first_shape_keeps_its_own():
    def function(x):
        shares = (x * 2).softmax(1) / x.shape[1]
        return shares.transpose(0, 1).reshape(-1, 4)[1:].tanh(), shares.sum((0, 1))

    fuse(graph := flow.nn.Graph.trace(function))
    with counted_kernels() as (loads, calls):
        for length in 5, 7, 2, 4, 33, 300, 5:
            assert_close(graph(x := torch.randn(3, length, 4)), function(x))
    assert loads == [0, 1] and calls == [0, 1, 1, 1, 1, 1, 0]
    # A tensor that stayed behind for each length would fragment the heap.
    before = len(live_instances(torch.Tensor))
    for length in range(8, 20):
        graph(torch.randn(3, length, 4))
    assert len(live_instances(torch.Tensor)) <= before


@cpu_only
def test_equal_regions_keep_their_own_sizes_and_dtypes():
    def function(*tensors):
        return [(x.exp() * x.shape[0]).cumsum(0) for x in tensors]

    fuse(graph := flow.nn.Graph.trace(function))
    with fused_tier.interpreted_kernels():
        for n, m in (3, 4), (5, 7), (9, 2), (6, 6):
            tensors = torch.randn(n), torch.randn(m), torch.randn(m).double(), torch.randn(n, 2)
            assert_close(graph(*tensors), function(*tensors))


def train_on_many_sizes(parallel):
    torch.manual_seed(1)
    sizes = (6, 3), (7, 4), (5, 9), (9, 2), (3, 5), (2, 4), (1, 6), (12, 1), (11, 8), (6, 3)
    data = [(torch.randn(*size, 5), torch.randint(3, size)) for size in sizes]

    def loss(model, x, labels):
        return F.cross_entropy(model(x).flatten(0, 1), labels.flatten())

    with fused_tier.interpreted_kernels(), counted_kernels():
        graph = assert_trains_like_pytorch(network(), loss, data, adamw, parallel, fuse)
        with mock.patch.object(inductor, "_load", side_effect=AssertionError("compiles again")):
            lookups = mock.patch.object(fused_regions.FusedRegion, "_unfused", None)
            with lookups:  # A new size must not run on ATen either.
                batch = torch.randn(13, 7, 5), torch.randint(3, (13, 7))
                graph(*(map(Mesh(device_type(), data=-1).batch, batch) if parallel else batch))
    return graph._latest.executable.program.source.count("fused")


@cpu_only
def test_training_on_many_sizes():
    assert train_on_many_sizes(False) >= 3


@cpu_only
def test_training_on_uneven_and_empty_shards_of_many_sizes(two_ranks):
    assert all(two_ranks(train_on_many_sizes, True))


SIZED = {
    "sizes of 0 and 1 inside": lambda x: (x[:, 2:] * 2 + x[:, :1]).exp(),
    "a clamped slice": lambda x: x[:, :6].tanh() + x[:, -6:].sin(),
    "padding": lambda x: F.pad(x, (0, 0, 0, 1), value=-1)[:, 1:].exp(),
    "halves": lambda x: torch.cat([x[:, x.shape[1] // 2 :] * 2, x[:, : x.shape[1] // 2]], 1),
    "sizes that must fit": lambda x: x[:, : x.shape[1] // 2 * 2].reshape(3, -1, 8).exp() + 1,
    "a float of the size": lambda x: (x * x.shape[1] ** -0.5).exp() + 1,
    "a size in low precision": lambda x: (x.bfloat16() * (x.shape[1] + 256)).float() + 1,
    "a free stride": lambda x: (x.diagonal(0, 0, 2)[0] * 2).exp() + x.unfold(1, 2, 1)[:, 0].sum(),
}


@cpu_only
@pytest.mark.parametrize("name", SIZED)
def test_what_a_kernel_assumes_of_its_sizes_is_checked(name):
    fuse(graph := flow.nn.Graph.trace(function := SIZED[name]))
    with fused_tier.interpreted_kernels(), counted_kernels() as (loads, calls):
        for length in (9, 12, *range(2, 30)):
            assert_close(graph(x := torch.randn(3, length, 4)), function(x))
    assert len(loads) <= 10 and len(calls) >= 26


@cpu_only
def test_guards_that_admit_one_size_each_end_in_atens_kernels():
    def examples(symbols):
        return [torch.empty(int(symbols[0]))]

    def lookup(size):
        cpu = torch.device("cpu")
        return inductor.kernel(inductor.Request(lambda x: [x + 1], examples, "", cpu, [size]))

    with fused_tier.interpreted_kernels():
        found = [lookup(size) is not None for size in (*range(2, 12), 3)]
    assert found == [True] * 5 + [False] * 5 + [True]


@cpu_only
def test_a_packing_gives_back_the_strides_of_any_view():
    draw = random.Random(0)
    for _ in range(300):
        x = torch.empty([draw.randint(1, 5) for _ in range(4)]).permute(draw.sample(range(4), 4))
        x = x[
            tuple(slice(None, draw.choice([None, 1, 3]), draw.choice([1, 1, 2])) for _ in x.shape)
        ]
        x = x.expand([draw.choice([n, 3]) if n == 1 else n for n in x.shape])
        packed = region_sizes.packing(x.shape, x.stride())
        strides = packed.strides(x.shape, map(x.stride, packed.loose))
        assert all(n == 1 or a == b for n, a, b in zip(x.shape, strides, x.stride(), strict=True))
        assert not (x.is_contiguous() and packed.loose)


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.each = nn.ParameterList(torch.randn(3, 4) for _ in range(6))

    def forward(self, x):
        return sum((weight * x).square().sum() for weight in self.each)


def optimizers(model):
    a, b, c, d, e, f = ([weight] for weight in model.each)
    return [
        flow.optim.SGD(a, lr=0.01, weight_decay=0.1, maximize=True),
        flow.optim.SGD(b, lr=0.01, momentum=0.9, nesterov=True),
        flow.optim.SGD(c, lr=0.01, momentum=0.5, dampening=0.2),
        flow.optim.Adam(d, lr=0.1, weight_decay=0.1, amsgrad=True, betas=(0.8, 0.5)),
        flow.optim.AdamW(e, lr=0.1, weight_decay=0.1, do_bias_correction=False),
        torch.optim.Adam(f, lr=0.1, weight_decay=0.1, maximize=True),
    ]


def test_fused_updates_follow_their_options_without_compiling_again(monkeypatch):
    # A warm cache would hide a second compilation, but not the lookup that comes before it.
    monkeypatch.setattr(inductor, "kernel", lookups := mock.Mock(wraps=inductor.kernel))
    model, reference = Weights(), Weights()
    ours, theirs = optimizers(model), optimizers(reference)
    fuse(graph := Train(model, ours[0], lambda model, x: model(x)))
    for optimizer in ours[1:]:
        graph.add_optimizer(optimizer)
    for x in torch.randn(5, 3, 4):
        graph(x)
        reference.zero_grad()
        reference(x).backward()
        for optimizer in theirs:
            optimizer.step()
        for optimizer in ours + theirs:
            optimizer.param_groups[0]["lr"] *= 0.8
    assert_same_state(model, reference)
    for mine, other in zip(ours, theirs, strict=True):
        (state,), (expected,) = mine.state.values(), other.state.values() or [{}]
        assert_close(
            {n: whole(t) for n, t in state.items()}, {n: whole(expected[n]) for n in state}
        )
    assert lookups.call_count == 1


@cpu_only
def test_a_bad_label_is_an_error_and_changes_nothing():
    model, (x, labels) = network(), batches()[0]
    before = copy.deepcopy(model)
    fuse(graph := Train(model, adamw(model.parameters()), class_loss))
    for label in -1, 3:
        with pytest.raises(IndexError, match="out of bounds") as caught:
            graph(x, labels.where(labels != 1, label))
        assert "the forward part" in caught.value.__notes__[0]
    assert_same_state(model, before)


@cpu_only
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_small_class_loss_skips_the_ignored_rows(reduction):
    def function(x, labels):
        made = F.nll_loss(x * 2, labels - labels // 2, reduction=reduction)
        return made, F.nll_loss(x + 1, labels, ignore_index=1, reduction=reduction)

    fuse(graph := flow.nn.Graph.trace(function))
    x = torch.randn(4, 3)
    x[0, 0], x[1, 1] = torch.nan, -torch.inf
    with fused_tier.interpreted_kernels():
        for labels in torch.tensor([[1, 0, 2, 2], [1, 1, 1, 1], [2, 2, 0, 1]]):
            assert_close(graph(x, labels), function(x, labels), equal_nan=True)
    assert graph._latest.executable.program.source.count("nll_loss") == 1 + (reduction == "none")


@cpu_only
def test_a_cold_step_runs_the_compiler_once_and_a_warm_one_repeats_its_bits(
    monkeypatch, tmp_path, capsys
):
    def loss(model, x, labels):
        return model(x.exp().sin().cumsum(1)).square().mean()

    def weights():
        monkeypatch.setattr(inductor, "_kernels", {})
        fuse(graph := Train(model := network(), adamw(model.parameters()), loss))
        for batch in batches():
            graph(*batch)
        return model.state_dict()

    monkeypatch.setenv("BRAIDFLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(inductor, "_foreseen", {})
    monkeypatch.setattr(native, "build", build := mock.Mock(wraps=native.build))
    cold = weights()
    assert [len(call.args[0]) for call in build.call_args_list] == [2] and not inductor._foreseen
    capsys.readouterr()
    monkeypatch.delattr(torch_internals, "inductor_code")
    assert_close(weights(), cold, rtol=0, atol=0)
    assert capsys.readouterr().err == ""


@cpu_only
def test_an_upcoming_kernel_that_fails_spoils_no_other(monkeypatch, tmp_path):
    def request(text):
        return inductor.Request(lambda: text, lambda _: [], text, torch.device("cpu"))

    def code(function, examples):
        return function().encode("ascii")

    def build(codes, folder):
        assert b"bad C++" not in codes.values()
        (path := tmp_path / "library").write_bytes(b" ".join(codes.values()))
        return str(path)

    monkeypatch.setenv("BRAIDFLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch_internals, "inductor_code", code)
    with (
        mock.patch.multiple(inductor, _kernels={}, _foreseen={}),
        mock.patch.multiple(native, build=build, load=lambda path, _: Path(path).read_text()),
    ):
        for texts, held in (("a", "né", "b"), "a b"), (("c", "bad C++", "d"), "c"), ("bd", "a b"):
            first, *others = map(request, texts)
            assert inductor._load(first, (), others).kernel == held


@cpu_only
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions always use it")
@pytest.mark.parametrize(
    ("function", "runs"),
    [
        (lambda x, y: [F.silu(x.bfloat16()).T.reshape(-1)[1:].float().clone()], 0),
        (lambda x, y: [x.copy_(y.exp()) + 1], 1),
        (lambda x, y: [x * (2 / y.shape[0])], 1),
    ],
)
def test_only_writes_and_symbolic_floats_need_aot_autograd(function, runs):
    from torch._dynamo.backends import common

    def examples(sizes):
        return [torch.empty(*sizes, 3), torch.empty(*sizes, 3)]

    request = inductor.Request(function, examples, "", torch.device("cpu"))
    real = common.aot_module_simplified
    with mock.patch.object(common, "aot_module_simplified", autograd := mock.Mock(wraps=real)):
        code, _ = request.compiled([63], torch_internals.inductor_code)
    assert autograd.call_count == runs
    assert ("BFloat16" in code.text) == (runs == 0)


@cpu_only
def test_small_matmuls_of_any_shape_and_layout():
    draw, cases = random.Random(0), []
    torch.manual_seed(0)

    def matrix(rows, columns):
        is_turned, gap = draw.random() < 0.5, draw.choice([0, 3])
        made = torch.randint(-9, 9, (columns, rows + gap) if is_turned else (rows, columns + gap))
        return is_turned, gap, made.float()

    def view(is_turned, gap, made):
        kept = made[:, : made.shape[1] - gap]
        return kept.T if is_turned else kept

    sizes = (32, 64, 64), (5, 7, 3), (33, 17, 100), (2, 256, 2), (18, 257, 65), (64, 48, 81)
    for m, k, n in sizes * 3:
        bias = draw.choice([(), (), (n,), (n,), (m, n), (m, 1)])
        cases.append((matrix(m, k), matrix(k, n), torch.randint(9, bias).float()))

    def function(operands):
        results = []
        for (a, b, _), (x, y, bias) in zip(cases, operands, strict=True):
            x, y = view(*a[:2], x), view(*b[:2], y)
            results.append(torch.addmm(bias, x, y) if bias.ndim else x @ y)
        return [*results, torch.addmm(y[0], x, y, alpha=2), x.double() @ y.double()]

    fuse(graph := flow.nn.Graph.trace(function))
    operands = [(a[2], b[2], bias) for a, b, bias in cases]
    with counted_kernels() as (_, calls):
        assert_close(graph(operands), function(operands), rtol=0, atol=0)
    assert calls


@cpu_only
@needs_a_library
def test_a_library_tells_layouts_and_overlaps_as_python_does():
    train()
    draw, memory, seen = random.Random(0), torch.empty(12, 4), {}
    for _ in range(500):
        tensors = [
            memory[(top := draw.randrange(11)) : top + draw.randint(1, 2), :: draw.randint(1, 2)]
            for _ in range(2)
        ]
        tensors[0] = draw.choice([tensors[0], tensors[0].T, tensors[0].view(torch.int32)])
        written = tuple(draw.sample(range(2), draw.randint(0, 2)))
        layouts = native.layouts(tensors, written)
        assert (layouts is None) == (overlap(tensors, set(written)) is not None)
        facts = [(each.shape, each.stride(), each.dtype) for each in tensors]
        assert layouts is None or seen.setdefault(layouts, facts) == facts
    assert len(seen) == len(set(map(str, seen.values())))
    with pytest.raises(RuntimeError, match="is no tensor"):
        native.layouts([None], ())


@cpu_only
@needs_a_library
def test_the_native_watch_answers_as_python_does():
    train()
    assert watch.compare is not watch.compare_in_python
    draw, things, answers = random.Random(0), [[] for _ in range(3)], set()

    def some():
        return draw.choices(things, k=draw.randrange(3))

    def entries():
        return zip(draw.sample("ab", 2), some(), strict=False)

    def state():
        contents = [
            [*each.items()] if isinstance(each, dict) else [*enumerate(each)] for each in held
        ]
        return [[(key, id(item)) for key, item in each] for each in contents], id(read.get("a"))

    for _ in range(2000):
        held = [
            some(),
            dict(entries()),
            collections.OrderedDict(entries()),
            collections.deque(some()),
        ]
        read = dict(entries())
        reads = [watch.current(read.get, "a"), (functools.partial(max, 1, 2, key=abs), 2)]
        made, before = watch.Watch(reads, held), state()
        changed = draw.choice([*held, read])
        changed.clear()
        changed.update(entries()) if isinstance(changed, dict) else changed.extend(some())
        assert made.holds() == watch.compare_in_python(made._parts) == (state() == before)
        answers.add(made.holds())
    assert answers == {True, False}
    with pytest.raises(ZeroDivisionError):
        watch.Watch([(lambda: 1 / 0, None)]).holds()


@cpu_only
def test_a_kernel_shares_its_temporaries_with_no_result_and_no_other_thread():
    def function(x):
        return (x @ x).tanh() @ x, ((x + 1) @ x).flatten()

    graphs, inputs = [flow.nn.Graph.trace(function) for _ in range(2)], torch.randn(2, 200, 48, 48)
    for graph in graphs:
        fuse(graph)
        with torch.inference_mode():
            graph(inputs[0, 0])
        graph(inputs[0, 0])
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda graph, xs: list(map(graph, xs)), graphs, inputs))
    assert_close(found, [list(map(function, xs)) for xs in inputs], rtol=1e-4, atol=1e-3)


def sum_natively():
    train(parallel=True)
    rank, group, native_form = flow.env.get_rank(), groups.group([0, 1]), shared_memory.swap_and_add
    outcomes = []

    def noted(*args):
        outcomes.append(outcome := native_form(*args))
        return outcome

    with mock.patch.object(shared_memory, "swap_and_add", noted):
        for turn, count in enumerate([1, 7, 8, 1003, 1 << 17, 0] * 4):
            terms = torch.randn(2, count, generator=torch.Generator().manual_seed(turn))
            time.sleep(0.02 * (turn % 2 == rank and turn < 12))  # Longer than the peer spins.
            for dtype, reduction in (torch.float32, "sum"), (torch.float32, "max"), (int, "sum"):
                group.all_reduce(own := terms[rank].to(dtype).clone(), reduction)()
                expected = terms.to(dtype).sum(0) if reduction == "sum" else terms.amax(0)
                assert torch.equal(own, expected)
    return {has_added for has_added, _ in outcomes}


needs_shared_memory = pytest.mark.skipif(not hosts.identity(), reason="needs shared memory")


@cpu_only
@needs_a_library
@needs_shared_memory
def test_native_sums_with_a_prompt_or_a_late_peer(two_ranks):
    assert set.union(*two_ranks(sum_natively)) == {True, False}


@cpu_only
@needs_a_library
@needs_shared_memory
@pytest.mark.parametrize(
    ("count", "tag", "problem"), [(3, 8, "out_of_step"), (4, 7, "out_of_step"), (0, 7, "lost")]
)
def test_a_native_sum_leaves_a_diverged_or_dead_peer_to_python(count, tag, problem):
    train()
    own, peers = links = shared_memory.Link(1), shared_memory.Link(0)
    own.connect(peers.address), peers.connect(own.address)
    own.close_setup_files(), peers.close_setup_files()
    if count:
        peers.send(shared_memory.Message(torch.ones(count), tag))
    os.close(peers._outgoing)
    total, native_form = torch.ones(3), mock.Mock(wraps=shared_memory.swap_and_add)
    with (
        mock.patch.multiple(shared_memory, _busy=set(), swap_and_add=native_form),
        mock.patch.object(health, problem, return_value=LookupError(problem)),
        pytest.raises(LookupError, match=problem),
    ):
        own.swap(total, 7, torch.add)
    for pipe in own._outgoing, *(link.incoming for link in links):
        os.close(pipe)
    assert native_form.called and total.tolist() == [1, 1, 1]


def warnings_of_training():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(), train()
    return [str(each.message) for each in caught if each.category is RuntimeWarning]


@cpu_only
def test_without_a_compiler_it_says_so_once(monkeypatch):
    monkeypatch.setattr(inductor, "_warned", set())
    monkeypatch.setenv("CXX", "no-such-compiler")
    (message,) = warnings_of_training()
    assert "needs a C++ compiler" in message and "fused" not in train()


@cpu_only
def test_a_region_that_inductor_cannot_compile_runs_on_aten(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("BRAIDFLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(inductor, "_kernels", {})
    monkeypatch.setattr(inductor, "_warned", set())
    monkeypatch.setattr(torch_internals, "inductor_code", lambda *_: 1 / 0)
    (message,) = warnings_of_training()
    assert "Inductor failed: ZeroDivisionError" in message
    assert "compiling fused kernel 1 of 1 for Train" in capsys.readouterr().err


def test_results_that_inductor_finds_equal_stay_apart():
    fuse(graph := flow.nn.Graph.trace(lambda x: (x * 1, x.exp() + 0, x.exp().clone())))
    x = torch.ones(3)
    for number, result in enumerate(results := graph(x)):
        result.fill_(number + 2)
    assert [whole(t)[0].item() for t in (x, *results)] == [1, 2, 3, 4]


def test_casts_to_lower_precision_round():
    def function(x):
        third = x.double() / 3
        lost = (third - third.float().double()) * 1e7
        return torch.stack([x - x.bfloat16().float(), x - x.half().float(), lost.float()]) * 1000

    fuse(graph := flow.nn.Graph.trace(function))
    assert_close(whole(graph(x := torch.randn(64))), function(x))


@cpu_only
def test_a_layer_norm_of_mixed_precision_gives_aten_its_statistics():
    def loss(model, x):
        with torch.autocast("cpu"):
            return model(x).float().square().mean()

    torch.manual_seed(0)
    first, last = (nn.Linear(256, 256, bias=False) for _ in range(2))
    model = nn.Sequential(first, nn.LayerNorm(256), last.requires_grad_(False))
    data = torch.randn(2, 1, 64, 256)
    assert_trains_like_pytorch(model, loss, data, configure=fuse, rtol=1e-2, atol=1e-3)


def test_an_infinite_bias_stays_as_it_is():
    model = network()
    model[3].bias.data[2] = -torch.inf
    data = [(x, labels.clamp(max=1)) for x, labels in batches()]
    assert_trains_like_pytorch(model, class_loss, data, adamw, configure=fuse)


@cpu_only
def test_the_bookkeeping_of_cuda_graphs_with_a_recorder_that_repeats_the_call(monkeypatch):
    recordings = []

    def recorded(job, call):
        recordings.append(results := [torch.zeros_like(each) for each in call()])
        return lambda: list(map(torch.Tensor.copy_, results, call())), results

    monkeypatch.setattr(cuda_graphs, "_recorded", recorded)
    monkeypatch.setattr(cuda_graphs, "_is_on_gpu", lambda register: True)
    monkeypatch.setattr(inductor, "is_usable", lambda: False)
    assert "cuda_graph" in train() and len(recordings) == 1

    model, (x, labels) = network(), batches()[0]
    fuse(graph := Train(model, torch.optim.Adam(model.parameters(), lr=0), class_loss))
    for scale in (1, 1, 1, 2, 1, 1):
        if scale != 1:
            model[3].weight.data = model[3].weight.data * scale
        assert_close(whole(graph(x, labels)), class_loss(model, x, labels))
    assert len(recordings) == 3


@pytest.mark.parametrize("fused", [False, True])
def test_state_that_is_cleared_starts_anew(fused):
    model, reference = network(), network()
    ours, theirs = adamw(model.parameters()), adamw(reference.parameters())
    graph = Train(model, ours, class_loss)
    graph.config.enable_kernel_fusion(fused)
    for batch in batches():
        graph(*batch)
        train_plain(reference, theirs, class_loss, [batch])
        ours.state.clear(), theirs.state.clear()
    assert_same_state(model, reference)
