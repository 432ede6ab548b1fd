"""Observers and quantizers follow their formulas: eagerly, in graphs and on split tensors."""

import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from training import B, P, S, Train, assert_same_state, everyone, sgd, spread, train_plain, whole

import braidflow as flow
from braidflow import nn

KINDS = [("google", 8, "symmetric"), ("google", 3, "affine"), ("cambricon", 6, "affine")]


def expected(x, formula, bits, scheme, per_layer):
    """The scale, zero point, levels and rounded values of a matrix."""
    axis = None if per_layer or formula == "cambricon" else 1
    low, high = x.min(axis, keepdims=True), x.max(axis, keepdims=True)
    largest, half = np.maximum(-low, high), 2 ** (bits - 1)
    zero, limits = 0 * low, (-half, half - 1)
    if formula == "cambricon":
        scale = np.floor(np.log2(largest)) - (bits - 2)
    elif scheme == "affine":
        scale = (high - low) / (2 * half - 1)
        zero, limits = -np.rint(low / scale), (0, 2 * half - 1)
    else:
        scale = largest / (half - 1)
    step = 2**scale if formula == "cambricon" else scale
    levels = np.rint(x / step + zero).clip(*limits)
    return [*map(torch.tensor, (scale.ravel(), zero.ravel(), levels, (levels - zero) * step))]


def quantized(x, kind, per_layer=True):
    found = nn.MinMaxObserver(*kind, per_layer)(x)
    return *found, nn.Quantization(*kind)(x, *found), nn.FakeQuantization(*kind)(x, *found)


@pytest.mark.parametrize("per_layer", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_the_formulas_hold_for_ranges_on_either_side_of_zero(kind, per_layer):
    random = np.random.RandomState(0)
    for offset in (0, 9, -9):
        x = random.randn(4, 7) + offset
        found = quantized(flow.tensor(x, requires_grad=True), kind, per_layer)
        assert_close([*map(whole, found)], expected(x, *kind, per_layer))
        assert [each.requires_grad for each in found] == [False, False, False, True]


@pytest.mark.parametrize("kind", KINDS)
def test_zeros_and_constants_come_back(kind):
    for x in (flow.zeros(2, 2), flow.tensor([[0.0, 0], [3, 3], [-2, -2]]), flow.tensor([2.0, -1])):
        assert_close(quantized(x, kind, per_layer=False)[-1], x)


def test_ties_round_to_even_and_the_gradient_passes_the_clamp():
    x = flow.tensor([0.25, 0.75, 90, -torch.inf], dtype=flow.bfloat16, requires_grad=True)
    y = flow._C.fake_quantization(x, flow.tensor([0.5]), flow.zeros(1), *KINDS[0])
    assert y.dtype == x.dtype and y.tolist() == [0, 1, 63.5, -64]
    y.mul_(2).backward(flow.ones_like(y))
    assert x.grad.tolist() == [2] * 4


def test_moving_averages_follow_finite_training_batches_up_to_their_last_step():
    observer = nn.MovingAverageMinMaxObserver(2, quantization_scheme="affine", momentum=0.75)
    for values, step, training, averages in [
        ([-4, 8], 0, True, (-4, 8)),
        ([-8, 16], 1, False, (-4, 8)),
        ([-8, torch.inf], 1, True, (-4, 8)),
        ([-8, 16], 2, True, (-5, 10)),
        ([-8, 16], 3, True, (-5, 10)),
    ]:
        scale, zero = observer.train(training)(flow.Tensor(values), flow.tensor([step]))
        assert (observer.moving_min.item(), observer.moving_max.item()) == averages
        assert scale.item() == pytest.approx(np.ptp(averages) / 255) and zero.item() == 85
    observer.reset_running_stats()
    assert observer.moving_min.item() == observer.moving_max.item() == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Quantization("other"), "quantization_formula"),
        (lambda: nn.MinMaxObserver(quantization_bit=1), "from 2 to 32"),
        (lambda: nn.QatConv1d(1, 1, 1, quantization_scheme="signed"), "quantization_scheme"),
        (lambda: nn.MinMaxObserver()(flow.ones(0, 2)), "no range"),
        (lambda: nn.Quantization()(flow.ones(2, 3), flow.ones(3), flow.ones(3)), "first axis"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(flow.errors.BraidflowError, match=message):
        call()


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_a_convolution_rounds_its_input_and_its_weight(dims):
    layer = getattr(nn.qat.conv, f"QatConv{dims}d")(2, 3, 2, 1, 1, 1, 1, True, "zeros", *KINDS[1])
    assert isinstance(layer, getattr(nn, f"Conv{dims}d"))
    x = flow.randn(2, 2, *[3] * dims)
    rounded = [quantized(each, KINDS[1])[-1] for each in (x, layer.weight)]
    assert_close(layer(x), getattr(torch, f"conv{dims}d")(*rounded, layer.bias, padding=1))
    assert_close(copy.deepcopy(layer).eval()(x), layer(x))
    assert len(layer.state_dict()) == 5


def mean_square(model, x):
    return model(x).square().mean()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_is_no_new_batch(use_reentrant):
    def loss(model, x):
        y = flow.utils.checkpoint.checkpoint(model, x, use_reentrant=use_reentrant)
        return y.square().mean()

    model = nn.QatConv1d(2, 2, 2, quantization_bit=3, input_quant_momentum=0.5)
    reference = copy.deepcopy(model)
    batches = [(flow.randn(2, 2, 3).mul(size).requires_grad_(),) for size in (1, 4, 2)]
    train_plain(reference, sgd(reference.parameters()), mean_square, batches)
    train_plain(model, sgd(model.parameters()), loss, batches)
    assert_same_state(model, reference)


def observe_and_train():
    x = np.random.RandomState(0).randn(2, 5)  # One rank has no row.
    for kind, sbp in zip(KINDS, (S(0), S(1), P), strict=True):
        found = quantized(spread(torch.tensor(x), sbp), kind, sbp == S(1))
        assert_close([*map(whole, found)], expected(x, *kind, sbp == S(1)))
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.QatConv2d(2, 3, 2, quantization_scheme="affine", weight_quant_per_layer=False),
        nn.QatConv2d(3, 2, 2, quantization_bit=4, input_quant_momentum=0.5),
    ).double()
    reference, batches = copy.deepcopy(model), torch.randn(3, 1, 8, 2, 4, 4).double()
    train_plain(reference, sgd(reference.parameters()), mean_square, batches)
    graph = Train(model.to_global(everyone(), B), sgd(model.parameters()), mean_square)
    graph.config.set_gradient_accumulation_steps(2)  # An observer sees the whole batch, too.
    for (batch,) in batches:
        graph(spread(batch, S(0)))
    assert_same_state(model, reference)
    layer = flow.to_global(nn.QatConv1d(1, 1, 1), everyone(), B)
    layer(spread(torch.arange(5.0).reshape(5, 1, 1), S(0))).sum().backward()
    assert layer.input_min_max_observer.moving_max.to_local().item() == 4
    assert layer.weight.grad.item() == pytest.approx(10, abs=0.05)


def test_observers_see_the_whole_of_a_split_tensor(three_ranks):
    three_ranks(observe_and_train)
