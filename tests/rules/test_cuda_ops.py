"""The ops that PyTorch calls only on CUDA. Fake tensors and the CPU stand in for a GPU."""

import contextlib
from unittest import mock

import pytest
import torch
from devices import needs_gpus, on_every_device
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from training import B, S, assert_trains_like_pytorch, spread, whole

import braidflow as flow
from braidflow._base.context import this_thread
from braidflow._compiler.trace.capture import Capture
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor import inference
from braidflow._tensor.layout.signatures import base_name, rule_for

aten = torch.ops.aten
ROWS, SEQUENCE, IMAGE = (5, 8), (3, 5, 8), (3, 8, 6, 6)


@contextlib.contextmanager
def recording_on_cuda():
    """Gives the recorder, in which tensors can be made on "cuda:0" without a GPU."""
    recorder = Recorder("on_cuda", variables={})
    recorder.reader = mock.Mock(side_effect=AssertionError("a value was read"))
    with mock.patch("torch.cuda._lazy_init"), Capture(recorder), this_thread.using(lazy_mode=True):
        yield recorder


def on_cuda(*shape, **options):
    return torch.empty(shape, device="cuda:0", **options)


def classes_of(x):
    return x.new_zeros(x.shape[:-1], dtype=torch.long)


def attention_kernels(x):
    """Which of these `scaled_dot_product_attention` picks depends on the GPU."""
    x = x.bfloat16()
    return [
        aten._scaled_dot_product_flash_attention(x, x, x)[0],
        aten._scaled_dot_product_efficient_attention(x, x, x, x, True)[0],
        aten._scaled_dot_product_cudnn_attention(x, x, x, None, True)[0],
    ]


LAYERS = {
    "lstm": (lambda: nn.LSTMCell(8, 3), ROWS),
    "gru": (lambda: nn.GRUCell(8, 3), ROWS),
    "whole lstm": (lambda: nn.LSTM(8, 3, 2, dropout=0.1, proj_size=2), SEQUENCE),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 4, activation="gelu"), SEQUENCE),
    "attention": (lambda: attention_kernels, (3, 2, 8, 8)),
    "convolution": (lambda: nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.MaxPool2d(2)), IMAGE),
    "norms": (lambda: nn.Sequential(nn.LayerNorm(8), nn.RMSNorm(8)), SEQUENCE),
    "batch norm": (lambda: nn.Sequential(nn.BatchNorm2d(8), nn.GroupNorm(2, 8)), IMAGE),
    "dense": (lambda: nn.Sequential(nn.Linear(8, 4), nn.GELU(), nn.Dropout(), nn.Softmax(1)), ROWS),
    "resizing": (lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.AvgPool2d(2)), IMAGE),
    "embedding": (lambda: lambda x: F.embedding(classes_of(x), x), ROWS),
    "cross entropy": (lambda: lambda x: F.cross_entropy(x, classes_of(x)), ROWS),
}
# Autograd, `contiguous` and a few fake kernels ask CUDA for its stream or its current device.
ON_GPU = [pytest.mark.cuda, needs_gpus(1)]
NEED_GPU = ("whole lstm", "transformer", "batch norm")
CASES = [(name, "forward") for name in LAYERS if name not in NEED_GPU]
CASES += [pytest.param(name, last, marks=ON_GPU) for name in LAYERS for last in ("backward", "amp")]


@pytest.mark.parametrize(("name", "last_pass"), CASES)
def test_every_op_of_a_usual_layer_has_a_fake_kernel_and_a_rule(name, last_pass):
    make, shape = LAYERS[name]
    layer, trains = make(), last_pass != "forward"
    state = layer.state_dict(keep_vars=True) if isinstance(layer, nn.Module) else {}
    specs = {key: (t.shape, t.dtype, t.requires_grad and trains) for key, t in state.items()}
    with recording_on_cuda() as recorder:
        x = on_cuda(*shape, requires_grad=trains)
        state = {key: on_cuda(*s, dtype=d, requires_grad=g) for key, (s, d, g) in specs.items()}
        with torch.autocast("cuda") if last_pass == "amp" else contextlib.nullcontext():
            results = torch.func.functional_call(layer, state, x) if state else layer(x)
        if trains:
            sum(result.sum() for result in tree_leaves(results)).backward()
    calls = [op.call for op in recorder.ops if op.call and op.call.inputs]
    assert {call.outputs[0].device.type for call in calls} == {"cuda"}
    # Batch norm is decomposed once its input is split.
    ops = {call.op for call in calls if not inference.is_batch_norm(call.op)}
    assert sorted(base_name(op) for op in ops if rule_for(op) is None) == []


def test_views_are_taken_in_place_on_cuda():
    with recording_on_cuda():
        assert (on_cuda(3) @ on_cuda(3, 4)).shape == (4,)  # This ends in `squeeze_`.
        x = on_cuda(2, 3).t_().unsqueeze_(0)
        assert (x.shape, x.stride()[1:], x.device.type) == ((1, 3, 2), (1, 3), "cuda")


@on_every_device
def test_a_global_tensor_changes_its_shape_in_place():
    vector, matrix, out = torch.randn(5), torch.randn(5, 3), spread(torch.zeros(0), B)
    assert_close(whole(spread(vector, S(0)) @ spread(matrix, S(0))), vector @ matrix)
    torch.add(spread(matrix, S(0)), 1, out=out)
    assert_close(whole(out.t_()[1:]), (matrix + 1).T[1:])


@pytest.mark.parametrize("as_lengths", [tuple, torch.tensor])
def test_ctc_loss_is_recorded_on_cuda(as_lengths):
    with recording_on_cuda():
        scores, labels = on_cuda(5, 2, 4), on_cuda(2, 2, dtype=torch.long)
        loss = F.ctc_loss(scores, labels, as_lengths([5, 4]), as_lengths([2, 1]))
        assert (loss.shape, loss.device.type) == ((), "cuda")


@on_every_device
def test_ctc_loss_trains_with_lengths_that_are_numbers():
    def loss_of(model, x, labels):
        return F.ctc_loss(model(x).log_softmax(2), labels, (5, 4), (2, 1))

    batches = [(torch.randn(5, 2, 3), torch.randint(1, 4, (2, 2))) for _ in range(2)]
    assert_trains_like_pytorch(nn.Linear(3, 4), loss_of, batches)


def fused_lstm(x, hidden, cell, by_input, by_hidden, *biases):
    return aten._thnn_fused_lstm_cell(x @ by_input.T, hidden @ by_hidden.T, cell, *biases)[:2]


def plain_lstm(x, hidden, cell, *weights):
    return torch.lstm_cell(x, (hidden, cell), *weights)


def fused_gru(x, hidden, by_input, by_hidden, *biases):
    return aten._thnn_fused_gru_cell(x @ by_input.T, hidden @ by_hidden.T, hidden, *biases)[0]


def batch_norms(training):
    def through(op):
        def normalized(x, weight, bias):
            mean, variance = torch.zeros_like(bias), torch.ones_like(bias)
            y = op(x, weight, bias, mean, variance, training, 0.1, 1e-5)[0]
            return y, y * variance[:, None] + mean[:, None]

        return normalized

    return through(aten.cudnn_batch_norm), through(aten.native_batch_norm), [(5, 2, 3), (2,), (2,)]


def only(index, function):
    return lambda *operands: function(*operands)[index]


LSTM = [(5, 3), (5, 2), (5, 2), (8, 3), (8, 2), (8,), (8,)]
GRU = [(5, 3), (5, 2), (6, 3), (6, 2), (6,), (6,)]
# What PyTorch calls on CUDA, the same on the CPU, and the operands. A batch has 5 rows.
FORMS = {
    "lstm": (fused_lstm, plain_lstm, LSTM),
    "lstm's hidden state, no bias": (only(0, fused_lstm), only(0, plain_lstm), LSTM[:-2]),
    "lstm's cell state": (only(1, fused_lstm), only(1, plain_lstm), LSTM),
    "gru": (fused_gru, torch.gru_cell, GRU),
    "gru, no bias": (fused_gru, torch.gru_cell, GRU[:-2]),
    "batch norm": batch_norms(training=True),
    "batch norm in evaluation": batch_norms(training=False),
}


def results_and_gradients(function, operands):
    results = tree_leaves(function(*(x.requires_grad_() for x in operands)))
    return results, torch.autograd.grad(sum(y.sin().sum() for y in results), operands)


def check_form(name):
    on_gpu, on_cpu, shapes = FORMS[name]
    torch.manual_seed(0)
    operands = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    parts = [spread(x, S(0) if len(x) == 5 else B) for x in operands]
    results, grads = results_and_gradients(on_gpu, parts)
    assert all(y.sbp == (S(0),) for y in results)
    expected = tree_leaves(results_and_gradients(on_cpu, operands))
    assert_close([whole(x) for x in (*results, *grads)], expected)


@pytest.mark.parametrize("name", FORMS)
def test_an_op_of_cudas_keeps_rows_split_and_gives_the_cpus_numbers(two_ranks, name):
    two_ranks(check_form, name)


def strict_attention(query, key, value, mask, *_, **__):
    """The memory-efficient kernel's demands on its mask."""
    assert mask.stride(3) == 1 and not any(step % 8 for step in mask.stride()[:3]), mask.stride()
    result = F.scaled_dot_product_attention(query, key, value, mask)
    state = torch.zeros((), dtype=torch.long)
    return result, query.new_zeros(*query.shape[:2], 0), state, state.clone()


def attend_with_padded_mask(query, mask):
    mask = F.pad(mask, (0, 1))[..., :7].expand(3, 2, 7, 7)  # As PyTorch prepares it.
    return aten._scaled_dot_product_efficient_attention(query, query, query, mask, False)[0]


class Attend(flow.nn.Graph):
    def build(self, query, mask):
        return attend_with_padded_mask(query, mask)


def check_masks():
    torch.manual_seed(0)
    query, mask = torch.randn(3, 2, 7, 8), torch.randn(3, 1, 7, 7)
    expected = F.scaled_dot_product_attention(query, query, query, mask)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", strict_attention, "CPU")
        for of_query, of_mask in ((S(1), B), (S(0), B), (B, S(2))):
            for attend in (attend_with_padded_mask, Attend()):
                result = attend(spread(query, of_query), spread(mask, of_mask))
                assert_close(whole(result), expected)


def test_a_boxed_attention_mask_is_aligned_again(two_ranks):
    two_ranks(check_masks)
