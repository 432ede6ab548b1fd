"""The rewrites of a plan take place, and leave PyTorch's numbers."""

import copy
import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from devices import cpu_only, device_type, on_every_device
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from training import (
    B,
    S,
    Train,
    assert_same_state,
    assert_trains_like_pytorch,
    at_any_size,
    everyone,
    op_types,
    sgd,
    spread,
    train_plain,
    whole,
)

import braidflow as flow
from braidflow._compiler.passes.lowering import lower
from braidflow._compiler.runtime import attention, cross_entropy, kernels, matmul, rewrites
from braidflow._compiler.runtime.binding import run_setup
from braidflow._compiler.runtime.program import Program
from braidflow._tensor.layout.calls import TensorSpec

pytestmark = on_every_device
WORDS = 11


def source(graph):
    return graph._latest.executable.program.source


class Head(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 6, padding_idx=2)
        self.head, self.kind = nn.Linear(6, WORDS, bias=kind in ("bias", "frozen")), kind
        if kind == "tied":
            self.head.weight = self.embed.weight
        if kind == "columns":
            self.head = nn.ParameterList([torch.randn(6, WORDS)])
        if kind == "frozen":
            self.head.weight.requires_grad_(False)

    def forward(self, tokens):
        x = self.embed(tokens).tanh()
        return (x @ self.head[0] if self.kind == "columns" else self.head(x)).flatten(0, 1)


class Score(flow.nn.Graph):
    def __init__(self, model, loss_of):
        super().__init__()
        self.model, self.loss_of = model, loss_of

    def build(self, *batch):
        return self.loss_of(self.model, *batch)


def batches(rows, ignored=-100, share=0.3):
    tokens, labels = torch.randint(WORDS, (2, 3, rows, 3))
    labels = labels.masked_fill(torch.rand(labels.shape) < share, ignored)
    return list(zip(tokens, labels, strict=True))


def token_loss(model, tokens, labels):
    return F.cross_entropy(model(tokens), labels.flatten())


@settings(max_examples=20)
@given(
    kind=st.sampled_from(["plain", "bias", "tied", "columns", "frozen"]),
    reduction=st.sampled_from(["mean", "sum"]),
    ignored=st.sampled_from([-100, 0, 4]),
    rows=st.integers(3, 7),
    chunk=st.sampled_from([1, 4, 5, 100]),
)
def check_chunked_loss(kind, reduction, ignored, rows, chunk):
    def loss(model, tokens, labels):
        options = {"reduction": reduction, "ignore_index": ignored}
        return 0.7 * F.cross_entropy(model(tokens), labels.flatten(), **options)

    torch.manual_seed(rows)
    with at_any_size(chunk):
        graph = assert_trains_like_pytorch(Head(kind), loss, batches(rows, ignored))
    assert ("projected_loss" if chunk < 100 else "logits_gradient") in source(graph)
    if kind == "tied" and device_type() == "cpu":
        assert "embedding_gradient" in source(graph)


def test_cross_entropy_in_chunks_or_in_place():
    check_chunked_loss()


def under_autocast(dtype, model, tokens, labels):
    """The logits are widened between two reshapes, as in Hugging Face's models."""
    with torch.autocast(device_type(), dtype):
        logits = model(tokens).view(*tokens.shape, -1)
    return 0.7 * F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("chunk", [4, 100])
@pytest.mark.parametrize("kind", ["bias", "tied", "columns", "frozen"])
def test_a_bfloat16_projection_is_chunked_too(kind, chunk, monkeypatch):
    monkeypatch.setattr(kernels, "_CACHED_LOGITS", 3 * WORDS)
    torch.manual_seed(0)
    loss, data = functools.partial(under_autocast, torch.bfloat16), batches(5)
    model = Head(kind)
    first = copy.deepcopy(model)
    with at_any_size(chunk):
        found = Train(first, sgd(first.parameters()), loss)(*data[0])
        assert_close(whole(found), whole(loss(model, *data[0])))  # To float32's precision.
        graph = assert_trains_like_pytorch(model, loss, data, atol=2e-4, rtol=2e-3)
    assert "projected_loss" in source(graph)


def rounded_on_the_way(model, tokens, labels):
    return F.cross_entropy(model(tokens).bfloat16().float(), labels.flatten())


@pytest.mark.parametrize(
    "loss", [functools.partial(under_autocast, torch.float16), rounded_on_the_way]
)
def test_other_roundings_of_the_logits_are_kept(loss):
    torch.manual_seed(0)
    with at_any_size():
        graph = assert_trains_like_pytorch(Head("plain"), loss, batches(5), atol=2e-4, rtol=2e-3)
        (score := Score(Head("plain"), loss))(*batches(5)[0])
    assert "projected_loss" not in source(graph) + source(score)


@pytest.mark.parametrize(("width", "rows"), [(8, 256), (384, 384), (1024, 512)])
def test_a_narrow_layer_has_smaller_chunks(width, rows):
    weight = TensorSpec.dense([width, 50_000], torch.float32, torch.device("cpu"))
    assert cross_entropy._chunk_rows(weight) == rows


@pytest.mark.parametrize("chunk", [4, 100])
def test_a_batch_without_labels_has_no_loss_and_no_gradient(chunk):
    with at_any_size(chunk):
        assert_trains_like_pytorch(Head("bias"), token_loss, batches(4, share=1), equal_nan=True)


@cpu_only
@pytest.mark.parametrize("library", ["aten", "onednn"])
def test_rows_without_a_label_are_not_projected(library, monkeypatch):
    monkeypatch.setenv("BRAIDFLOW_MATMUL", library)
    data = batches(30, share=0.9)
    with (
        at_any_size(rows=40),
        mock.patch.object(kernels, "_loss_in_chunks", wraps=kernels._loss_in_chunks) as chunks,
    ):
        assert_trains_like_pytorch(Head("bias"), token_loss, data)
    labelled = [int((labels != -100).sum()) for _, labels in data]
    rows = [len(call.args[3]) for call in chunks.call_args_list]
    assert rows == (labelled if library == "aten" else [16] * len(data))


@cpu_only
@pytest.mark.parametrize("kind", ["bias", "tied", "columns"])
def test_onednn_sees_few_shapes_of_a_size_that_varies(kind, monkeypatch):
    monkeypatch.setenv("BRAIDFLOW_MATMUL", "onednn")
    layers = [Head(kind), nn.Linear(WORDS, WORDS), nn.Tanh(), nn.Linear(WORDS, WORDS)]
    data = [batches(rows, share=rows % 3 / 4)[0] for rows in (3, 4, 5, 7, 8, 9, 10)]
    with (
        at_any_size(rows=20),
        mock.patch.object(matmul, "_is_safe", wraps=matmul._is_safe) as products,
    ):
        assert_trains_like_pytorch(nn.Sequential(*layers), token_loss, data)
    sizes = {size for call in products.call_args_list for size in call.args[1].shape}
    assert sizes - {6, WORDS, 3 * 3} == {16, 32}  # The first batch has a plan of its own.


def with_penalty(model, tokens, labels):
    logits = model(tokens)
    return F.cross_entropy(logits, labels.flatten()) + logits.square().mean()


def with_hook(model, tokens, labels):
    logits = model(tokens)
    logits.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return F.cross_entropy(logits, labels.flatten())


def with_class_weights(model, tokens, labels):
    return F.cross_entropy(model(tokens), labels.flatten(), torch.linspace(1, 2, WORDS))


def with_smoothing(model, tokens, labels):
    return F.cross_entropy(model(tokens), labels.flatten(), label_smoothing=0.1)


class Reversing(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        return grad @ -weight.t(), x.t() @ grad


def with_own_backward(model, tokens, labels):
    logits = Reversing.apply(model.embed(tokens).flatten(0, 1), model.head.weight.t())
    return F.cross_entropy(logits, labels.flatten())


@pytest.mark.parametrize(
    "loss", [with_penalty, with_hook, with_class_weights, with_smoothing, with_own_backward]
)
def test_logits_that_something_else_needs_are_kept(loss):
    with at_any_size():
        graph = assert_trains_like_pytorch(Head("bias"), loss, batches(5))
    assert "projected_loss" not in source(graph)


def test_labels_may_be_bytes():
    data = [(tokens, labels.byte()) for tokens, labels in batches(5, share=0)]
    assert_trains_like_pytorch(Head("bias"), token_loss, data)


def test_a_label_whose_chance_underflows_keeps_its_loss():
    model = Head("bias")
    model.head.bias.data[0] = 300
    with at_any_size():
        graph = assert_trains_like_pytorch(model, token_loss, batches(5))
    assert "projected_loss" in source(graph)


@pytest.mark.parametrize("name", ["gelu", "silu", "tanh", "relu", "log_softmax"])
@pytest.mark.parametrize("turn", [(0, 1), (1, 2)])
def test_large_transposed_operands_are_not_overwritten_in_another_order(name, turn):
    function = getattr(F, name) if name != "log_softmax" else nn.LogSoftmax(-1)

    def loss(model, x, weights):
        before = function(model(x).transpose(*turn).roll(1, 0))
        return ((function(model(x)).transpose(*turn) + before) * weights).mean()

    torch.manual_seed(0)
    x = torch.randn(16, 32, 64)
    weights = torch.randn(x.transpose(*turn).shape)
    assert_trains_like_pytorch(nn.Linear(64, 64), loss, [(x, weights)] * 2)


@cpu_only
def test_short_attention_runs_as_matmuls(monkeypatch):
    skip_without("onednn")
    monkeypatch.setenv("BRAIDFLOW_MATMUL", "onednn")
    monkeypatch.setattr(attention, "FEWEST_SCORES", 1)
    monkeypatch.setattr(kernels, "MOST_SCORES", 50)
    sizes, kinds = st.integers(1, 7), st.sampled_from(["plain", "causal", "masked"])

    @settings(max_examples=20)
    @given(sizes, sizes, st.integers(1, 3), kinds, st.sampled_from([None, 0.3]))
    def check(rows, columns, heads, kind, scale):
        options = {"is_causal": kind == "causal", "scale": scale}
        options["attn_mask"] = torch.randn(rows, columns) if kind == "masked" else None

        def loss(model, x):
            q, k, v = (t.unflatten(2, (heads, 4)).transpose(1, 2) for t in model(x).chunk(3, -1))
            q, k, v = q[:, :, :rows], k[:, :, :columns], v[:, :, :columns]
            return F.scaled_dot_product_attention(q, k, v, **options).square().mean()

        torch.manual_seed(0)
        with at_any_size():
            data = torch.randn(2, 1, 3, 7, 5)
            graph = assert_trains_like_pytorch(nn.Linear(5, 12 * heads), loss, data)
        assert ("matmul_attention_backward" in source(graph)) == (kind != "masked")

    check()


@cpu_only
@pytest.mark.parametrize("kind", ["causal", "masked", "grouped", "itself"])
def test_short_bfloat16_attention_takes_its_gradients_in_float32(kind, monkeypatch):
    monkeypatch.setattr(matmul, "has_matrix_units", lambda: False)
    torch.manual_seed(0)
    options = {"is_causal": kind == "causal", "enable_gqa": kind == "grouped"}
    options["attn_mask"] = torch.randn(7, 7) if kind == "masked" else None

    def loss(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            q, k, v = (t.unflatten(2, (2, 4)).transpose(1, 2) for t in model(x).chunk(3, -1))
            k, v = {"grouped": (k[:, :1], v[:, :1]), "itself": (q, q)}.get(kind, (k, v))
            return F.scaled_dot_product_attention(q, k, v, **options).float().square().mean()

    data = torch.randn(3, 1, 3, 7, 5)
    graph = assert_trains_like_pytorch(nn.Linear(5, 24), loss, data, atol=2e-4, rtol=2e-3)
    plan = graph._latest.executable.program.plan
    (backward,) = (each for each in plan.instructions if each.name.endswith("cpu_backward"))
    assert {register.spec.dtype for register in backward.inputs} == {torch.float32}


@pytest.mark.parametrize(("family", "is_padded"), [("25", False), ("26", True)])
def test_only_from_zen_5_on_are_varying_sizes_padded_for_onednn(family, is_padded, monkeypatch):
    monkeypatch.delenv("BRAIDFLOW_MATMUL", raising=False)
    monkeypatch.setattr(matmul, "_for_this_cpu", lambda: "onednn")
    monkeypatch.setattr(matmul, "_cpu", {"cpu family": family}.get)
    assert matmul.library_with((False, False, False)) is matmul.ONEDNN
    assert (matmul.library_with((True, False, False)).usual_size(17) == 32) == is_padded


@cpu_only
def test_pointwise_convolutions_run_as_matmuls(monkeypatch):
    skip_without("onednn")
    monkeypatch.setenv("BRAIDFLOW_MATMUL", "onednn")
    monkeypatch.setattr(rewrites, "FEWEST_PIXELS", 1)
    others = [{"stride": 2}, {"padding": 1}, {"groups": 2}, {"kernel_size": 3, "padding": "same"}]
    shapes = st.lists(st.integers(1, 4), min_size=2, max_size=4)

    @settings(max_examples=25)
    @given(shapes, st.sampled_from([1, 4]), st.sampled_from(others), st.booleans(), st.booleans())
    def check(shape, channels, other, bias, frozen):
        torch.manual_seed(0)
        conv = getattr(nn, f"Conv{len(shape) - 1}d")
        model = nn.Sequential(
            conv(channels, 6, 1, bias=bias),
            conv(6, 4, **{"kernel_size": 1} | other),
            conv(4, channels, 1, dilation=2, bias=bias),
        )
        model[2].weight.requires_grad_(not frozen)
        data = torch.randn(2, 1, shape[0], channels, *shape[1:])
        with at_any_size():
            graph = assert_trains_like_pytorch(model, lambda m, x: m(x).square().mean(), data)
        assert source(graph).count("pointwise_conv_backward") == 2

    check()


@cpu_only
@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("of_weights", [torch.contiguous_format, torch.channels_last])
def test_pointwise_convolutions_take_any_strides(monkeypatch, form, of_weights):
    skip_without("onednn")
    monkeypatch.setenv("BRAIDFLOW_MATMUL", "onednn")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 5, 1), nn.Conv2d(5, 4, 1)).to(memory_format=of_weights)

    def loss(model, x):
        x = x.contiguous(memory_format=form)
        return model(x[..., ::2]).mean() + model(x).permute(0, 2, 3, 1).flatten(1).square().mean()

    with at_any_size():
        graph = assert_trains_like_pytorch(model, loss, torch.randn(2, 1, 3, 3, 12, 26))
    assert ("pointwise_conv" in source(graph)) == (form == of_weights == torch.contiguous_format)


@cpu_only
def test_a_label_out_of_range_is_still_an_error():
    model, ((tokens, labels), *_) = Head("plain"), batches(5)
    with at_any_size(), pytest.raises(IndexError, match="out of bounds"):
        Train(model, sgd(model.parameters()), token_loss)(tokens, labels.fill_(-1))


def test_a_loss_without_backward_is_chunked_too():
    model, ((tokens, labels), *_) = Head("bias"), batches(5)

    graph = Score(model, token_loss)
    with at_any_size():
        assert_close(whole(graph(tokens, labels)), token_loss(model, tokens, labels))
    assert "projected_loss" in source(graph)


def train_uneven_shards(micro_batches, zero):
    def configure(graph):
        graph.config.set_gradient_accumulation_steps(micro_batches, exact=True)
        graph.config.enable_zero(zero, stage=3, shard_min_size=1)

    torch.manual_seed(0)
    with at_any_size():
        return source(accumulated(Head("bias"), batches(5 * micro_batches), configure))


def accumulated(model, data, configure):
    reference = copy.deepcopy(model)
    expected = train_plain(reference, sgd(reference.parameters()), token_loss, data)
    flow.to_global(model, everyone(), B)
    configure(graph := Train(model, sgd(model.parameters()), token_loss))
    assert_close([whole(graph(*(spread(x, S(0)) for x in b))).mean() for b in data], expected)
    assert_same_state(model, reference)
    return graph


@pytest.mark.parametrize(("micro_batches", "zero"), [(1, False), (1, True), (2, False), (2, True)])
def test_chunked_loss_on_uneven_shards(two_ranks, micro_batches, zero):
    for text in two_ranks(train_uneven_shards, micro_batches, zero):
        assert "projected_loss" in text


def train_with_library(library, micro_batches, more_rows=0):
    def configure(graph):
        graph.config.set_gradient_accumulation_steps(micro_batches, exact=True)

    torch.manual_seed(0)
    with at_any_size(100), mock.patch.dict("os.environ", BRAIDFLOW_MATMUL=library):
        return source(accumulated(Head("bias"), batches(5 * micro_batches + more_rows), configure))


@cpu_only
@pytest.mark.parametrize("library", ["aten", "onednn", "openblas"])
def test_gradients_go_straight_into_buckets_and_totals(two_ranks, library):
    skip_without(library)
    for text in two_ranks(train_with_library, library, 1):
        assert "into_" in text and "embedding_gradient" in text
    for text in two_ranks(train_with_library, library, 3):
        assert text.count("add_to_total") == 2
    for text in two_ranks(train_with_library, library, 3, 1):  # A second sweep adds to them.
        assert text.count("add_to_total") == 4


def skip_without(library):
    try:
        with mock.patch.dict("os.environ", BRAIDFLOW_MATMUL=library):
            return matmul.library()
    except flow.errors.ArgumentError as error:
        pytest.skip(str(error))


def matrix(draw, rows, columns):
    whole = torch.randint(-4, 5, (2 * rows, 2 * columns)).float()
    forms = [
        whole[:rows, :columns].contiguous(),
        whole.t().contiguous().t()[:rows, :columns],
        whole[rows:, columns:],
        whole[::2, ::2],
        whole[:1, :columns].expand(rows, -1),
    ]
    return forms[draw(st.integers(0, len(forms) - 1))]


@cpu_only
@pytest.mark.parametrize("library", ["aten", "onednn", "openblas"])
def test_large_matmuls_go_to_the_chosen_library(library, monkeypatch):
    skip_without(library)
    monkeypatch.setenv("BRAIDFLOW_MATMUL", library)
    model = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128, bias=False))
    data = torch.randn(2, 1, 2, 40, 128)
    graph = assert_trains_like_pytorch(model, lambda model, x: model(x).square().mean(), data)
    assert (f"{library}_addmm" in source(graph).lower()) == (library != "aten")


@cpu_only
@pytest.mark.parametrize("name", ["aten", "onednn", "openblas"])
def test_each_library_takes_any_strides(name):
    library = skip_without(name)

    @given(st.data(), *[st.integers(1, 9)] * 3, st.sampled_from([0, 1]))
    def check(data, rows, inner, columns, beta):
        a, b = matrix(data.draw, rows, inner), matrix(data.draw, inner, columns)
        bias = torch.arange(2.0 * columns)[::2]
        out = torch.full((rows, columns), 3.0 if beta else torch.nan)
        assert_close(library.mm(a, b), a @ b, rtol=0, atol=0)
        assert_close(library.addmm(bias, a, b), a @ b + bias, rtol=0, atol=0)
        assert library.into(out, a, b, 0.5, beta) is out
        assert_close(out, a @ b / 2 + 3 * beta, rtol=0, atol=0)

    check()


def test_an_unknown_library_is_refused(monkeypatch):
    monkeypatch.setenv("BRAIDFLOW_MATMUL", "blas")
    with pytest.raises(flow.errors.ArgumentError, match="auto, aten, onednn or openblas"):
        matmul.library()


def test_constants_are_computed_once_and_never_written_to():
    def function(x):
        table = torch.arange(6.0).sin()
        return (table * x).exp(), torch.ones(2).cumsum(0)

    graph = flow.nn.Graph.trace(function)
    for x in torch.randn(4, 6):
        results = graph(x)
        assert_close(list(map(whole, results)), list(function(x)))
        results[1].zero_()
    _, constants = run_setup(rewrites.fold_constants(lower(graph._compiled_job, 0)), {})
    table, _ = constants.values()
    assert_close(table, torch.arange(6.0).sin())


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:2], lambda x: x.unsafe_split(2)[0]])
def test_repeated_work_is_done_once_but_results_stay_apart(view):
    def function(x):
        return x.exp().sum() + x.exp().mean(), view(x.sin()), view(x.sin())

    graph, x = flow.nn.Graph.trace(function), torch.randn(5)
    total, first, second = graph(x)
    first.zero_()
    assert_close([whole(total), whole(second)], [function(x)[0], view(x.sin())])
    assert op_types(graph).count("exp") == 1


@cpu_only
def test_ops_that_only_copy_are_dropped_unless_their_result_is_returned():
    def function(x):
        return (x.pow(1) * 1 / 1.0).sin(), x * 1, (x.long() * 1.0).cos(), torch.div(1, x)

    graph, x = flow.nn.Graph.trace(function), torch.randn(3) * 4
    results = graph(x)
    assert_close(list(map(whole, results)), list(function(x)))
    assert [op_types(graph).count(name) for name in ("pow", "mul", "div")] == [0, 2, 1]
    assert results[1].data_ptr() != x.data_ptr()


@cpu_only
def test_frozen_weights_are_packed_once_for_all_batch_sizes():
    skip_without("onednn")
    model, other = nn.Linear(24, 40), torch.randn(40, 9)
    tensors = [model.weight.detach(), model.bias.detach(), other]
    graph = flow.nn.Graph.trace(lambda x, w, b, v: F.linear(x, w, b).relu() @ v)
    for rows in (1, 5, 64):
        x = torch.randn(rows, 24)
        with at_any_size():
            expected = graph(x, *tensors)
            job = graph._compiled_job
            feeds = [job.feeds[0], *(replace(f, kind="variable") for f in job.feeds[1:])]
            program = Program(replace(job, feeds=tuple(feeds)), frozen=tensors)
        assert_close(whole(program.run([x, *tensors])[0]), whole(expected))
        assert program.source.count("onednn_linear") == (0 if rows == 1 else 2)
    assert [len(kernels._packed[weight]) for weight in (tensors[0], other)] == [1, 1]
