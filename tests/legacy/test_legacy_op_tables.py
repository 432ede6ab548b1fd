"""The ops that OneFlow 0.4's own tests use, against NumPy and PyTorch."""

import copy
import inspect
import operator

import numpy as np
import pytest
import torch
from legacy_support import close, configured, fixed, like, normal, variables
from torch.nn import functional as F

import braidflow as flow
from braidflow import typing as tp
from braidflow._oneflow.global_function import indexing
from braidflow.errors import ArgumentError

X, Y, IMAGES = normal(5, 4), normal(5, 4, seed=1), normal(5, 4, 3, 2)
IDS = np.array([7, 2, 7, 0, 2], np.int32)
T, math, nn = torch.from_numpy, flow.math, flow.nn


def compare(cases):
    arrays, expected = (X, Y, IMAGES, IDS), []

    @flow.global_function()
    def job(blobs: tuple[*map(like, arrays)]) -> tp.Bundle[tp.Numpy]:
        pairs = cases(*blobs)
        expected.extend(reference for _, reference in pairs)
        return [blob for blob, _ in pairs]

    for index, (found, reference) in enumerate(zip(job(arrays), expected, strict=True)):
        close(found, np.atleast_1d(reference() if callable(reference) else reference), index)


def math_cases(x, y, images, ids):
    wholes = np.floor(X)
    return [
        (math.reciprocal_no_nan(math.floor(x)), np.where(wholes, 1 / (wholes + (wholes == 0)), 0)),
        (math.xdivy(x * 0, math.floor(x)), X * 0),
        (math.mod(x, y), np.fmod(X, Y)),
        (math.floor_mod(x, y), X % Y),
        (math.floordiv(x, y), X // Y),
        (math.squared_difference(x, 2), (X - 2) ** 2),
        (math.reduce_prod(images, [0, 2]), IMAGES.prod((0, 2))),
        (math.reduce_std(x, 0), X.std(0)),
        (math.reduce_variance(x, []), X * 0),
        (math.reduce_all(ids), np.int8(0)),
        (math.reduce_euclidean_norm(x), np.linalg.norm(X)),
        (math.l2_normalize(x, 0), X / np.linalg.norm(X, axis=0)),
        (math.polyval([2, 0, -1], x), 2 * X**2 - 1),
        (math.tril(ids[:, None] + ids, -1), np.tril(IDS[:, None] + IDS, -1)),
        (flow.multi_count_not_finite([math.log(x), y / 0]), (X <= 0).sum() + Y.size),
        (nn.moments(images, [0, 3], True)[1], IMAGES.var((0, 3), keepdims=True)),
        (nn.swish(x, 2), X / (1 + np.exp(-2 * X))),
        (flow.range(1, 7, 3, flow.int32, "r"), np.int32([1, 4])),
        (flow.range(3), np.arange(3)),
        (x + flow.ones(shape=(4,), name="one"), X + 1),
        (flow.constant_like(ids, 2.5, flow.float32), np.full(5, 2.5, np.float32)),
        (flow.stack([x, y], axis=-1), np.stack([X, Y], -1)),
        # The eager arguments still work.
        (flow.stack([x, y], dim=1) + flow.zeros(2, 4), np.stack([X, Y], 1)),
    ]


def position_cases(x, y, images, ids):
    sums, updated, by_sample = np.zeros((8, 4), np.float32), X.copy(), np.zeros((5, 2), np.float32)
    np.add.at(sums, IDS, X)
    np.add.at(by_sample, (np.arange(5)[:, None], (Y > 0) * 1), X)
    updated[::-2] = Y[:3]
    distinct, places, counts, count = indexing.unique_with_counts(ids)
    signs = flow.cast(y > 0, flow.int32)
    return [
        (distinct, np.int32([0, 2, 7, 0, 0])),
        (places, np.int32([2, 1, 2, 0, 1])),
        (counts, np.int32([1, 2, 2, 0, 0])),
        (count, np.int32(3)),
        (indexing.indexed_slices_reduce_sum(ids, x)[1], sums[[0, 2, 7, 1, 1]]),
        (flow.unsorted_segment_sum(flow.transpose(x), ids, 8, axis=1), sums.T),
        (math.unsorted_batch_segment_sum(x, signs, 2), by_sample),
        (flow.dim_gather(x, 1, signs), np.take_along_axis(X, (Y > 0) * 1, 1)),
        (flow.slice_update(x, y[:3], [(None, None, -2)]), updated),
        (flow.reverse(x, 0), X[::-1]),  # The update has left `x` as it was.
        (flow.argsort(ids, 0, "DESCENDING"), np.int32([0, 2, 1, 4, 3])),
        (flow.sort(x, 0), np.sort(X, 0)),
        (math.top_k(x, k=2), np.argsort(-X)[:, :2].astype(np.int32)),
        (
            flow.reflection_pad2d(images, [1, 0, 0, 2]),
            np.pad(IMAGES, [(0, 0), (0, 0), (0, 2), (1, 0)], "reflect"),
        ),
        (flow.layers.upsample_2d(images, (2, 3)), IMAGES.repeat(2, 2).repeat(3, 3)),
    ]


def layer_cases(x, y, images, ids):
    def same(function, *arrays, **options):
        return lambda: function(*map(T, arrays), **options).numpy()

    p, q, chances = math.sigmoid(x), math.sigmoid(y), [1 / (1 + np.exp(-a)) for a in (X, Y)]
    slope = flow.constant_initializer(0.25)
    return [
        (nn.L1Loss(x, y, "sum", name="l1"), same(F.l1_loss, X, Y, reduction="sum")),
        (nn.MSELoss(input=x, target=y), same(F.mse_loss, X, Y)),
        (nn.MSELoss()(x, y), same(F.mse_loss, X, Y)),
        (nn.BCELoss(p, q, p), same(F.binary_cross_entropy, *chances, chances[0])),
        (nn.BCELoss(p)(p, q), same(F.binary_cross_entropy, *chances, chances[0])),
        (nn.KLDivLoss(x, q, reduction="sum"), same(F.kl_div, X, chances[1], reduction="sum")),
        (nn.TripletMarginLoss(x, y, p, p=1), same(F.triplet_margin_loss, X, Y, chances[0], p=1)),
        (nn.GroupNorm(images, 2), same(F.group_norm, IMAGES, num_groups=2)),
        (nn.InstanceNorm2d(images, affine=False), same(F.instance_norm, IMAGES)),
        (nn.PixelShuffle(images, 2), same(F.pixel_shuffle, IMAGES, upscale_factor=2)),
        (flow.layers.prelu(x, slope), same(F.leaky_relu, X, negative_slope=0.25)),
        (
            flow.layers.upsample_2d(images, 1.5, interpolation="bilinear"),
            same(F.interpolate, IMAGES, scale_factor=1.5, mode="bilinear"),
        ),
    ]


@pytest.mark.parametrize("cases", [math_cases, position_cases, layer_cases])
def test_ops_give_the_reference_results(on_two_devices, cases):
    on_two_devices(compare, cases)


def test_slices_are_pythons():
    rng = np.random.default_rng(0)

    def bounds():
        return *rng.choice([None, *range(-7, 8)], 2), rng.choice([None, -3, -1, 2])

    drawn = [[bounds(), bounds()] for _ in range(40)]
    compare(lambda x, *_: [(flow.slice_v2(x, [a, b]), X[slice(*a), slice(*b)]) for a, b in drawn])


def test_statistics_with_all_axes_are_broadcast_as_they_are():
    def cases(x, y, images, ids):
        last = images[:, :2]  # As high as it has channels.
        pixels = IMAGES[:, :2]
        expected = (pixels - pixels.mean((0, 1, 2))) / np.sqrt(pixels.var((0, 1, 2)) + 1e-5)
        with pytest.raises(ArgumentError, match="axis 1"):
            nn.batch_normalization(x, x[0, :1], y[0])
        return [(nn.batch_normalization(last, *nn.moments(last, [0, 1, 2], True)), expected)]

    compare(cases)


def test_saturated_probabilities_have_finite_gradients():
    logits, labels = np.float32([30, -120, 30, 0.5]), np.float32([1, 0, 0, 1])

    @flow.global_function("train")
    def train(y: like(labels)) -> tp.Numpy:
        w = flow.get_variable("w", (4,), initializer=flow.zeros_initializer())
        flow.optimizer.SGD(fixed(1), momentum=0).minimize(loss := nn.BCELoss(math.sigmoid(w), y))
        return loss

    flow.load_variables({"w": logits})
    w = T(logits).clone().requires_grad_()
    (loss := F.binary_cross_entropy(w.sigmoid(), T(labels))).backward()
    close(train(labels), loss[None])
    close(variables()["w"], w - w.grad)


@pytest.mark.parametrize("loss", ["nn.BCELoss", "nn.KLDivLoss", "nn.L1Loss", "smooth_l1_loss"])
def test_losses_do_not_broadcast_a_column_against_a_row(loss):
    with pytest.raises(ArgumentError, match="differ"):
        compare(lambda x, *_: operator.attrgetter(loss)(flow)(x[:, :1], x[:, 0]))


def test_norms_keep_their_variables_precise_and_apart():
    @flow.global_function(function_config=configured(enable_auto_mixed_precision=True))
    def job(images: like(IMAGES)) -> tp.Numpy:
        return nn.InstanceNorm2d(nn.GroupNorm(flow.amp_white_identity(images), 2), name=None)

    job(IMAGES)
    assert [each.dtype for each in variables().values()] == [np.float32] * 4


def test_the_classes_stay_classes():
    compare(lambda x, *_: [(nn.MSELoss(x, x), np.float32(0))])
    assert copy.deepcopy(nn.GroupNorm(2, 4)).num_groups == 2
    assert next(iter(inspect.signature(nn.GroupNorm).parameters)) == "num_groups"
