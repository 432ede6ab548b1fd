"""Every op against NumPy or PyTorch. Five rows make the two ranks' shares uneven."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from legacy_support import close, fixed, leaves, like, normal, variables
from torch.nn import functional as F

import braidflow as flow
from braidflow import typing as tp
from braidflow.errors import ArgumentError

X, Y, IMAGES, FILTERS = normal(5, 4), normal(5, 4, seed=1), normal(5, 2, 5, 6), normal(4, 2, 2, 3)
CUBE, LABELS = normal(5, 3, 4), np.array([3, 0, 1, 1, 2], np.int32)
PLACES = np.array([[0, -1], [2, 1], [1, 1], [0, 2], [2, 0]])
T, m, nn = torch.from_numpy, flow.math, flow.nn
NHWC = (0, 2, 3, 1)


def evaluate(body, *arrays):
    @flow.global_function()
    def job(blobs: tuple[*map(like, arrays)]) -> tp.Bundle[tp.Numpy]:
        return body(*blobs)

    return job(arrays)


def compare(cases, *arrays):
    expected = {}

    def body(*blobs):
        pairs = cases(*blobs)
        expected.update(enumerate(reference for _, reference in pairs))
        return [blob for blob, _ in pairs]

    with_values = evaluate(body, *arrays)
    for index, found in enumerate(with_values):
        close(found, expected[index](), f"case {index}")


def math_cases(x, y, labels):
    size = m.abs(x)
    return [
        (m.add(x, 2), lambda: X + 2),
        (m.subtract(1, y), lambda: 1 - Y),
        (m.multiply(x, m.reduce_max(y, 0)), lambda: X * Y.max(0)),
        (m.divide(x, y), lambda: X / Y),
        (m.divide(labels, 2), lambda: LABELS // 2),
        (m.maximum(x, y) - m.minimum(x, 0.5), lambda: np.maximum(X, Y) - np.minimum(X, 0.5)),
        (m.equal(labels, 1), lambda: np.int8(LABELS == 1)),
        (m.not_equal(labels, 1), lambda: np.int8(LABELS != 1)),
        (m.less(x, y), lambda: np.int8(X < Y)),
        (m.greater(x, y), lambda: np.int8(X > Y)),
        (m.less_equal(labels, 1), lambda: np.int8(LABELS <= 1)),
        (m.greater_equal(labels, 1), lambda: np.int8(LABELS >= 1)),
        (m.pow(size, y), lambda: abs(X) ** Y),
        (m.add_n([x, y, x * 2]), lambda: 3 * X + Y),
        (m.relu(x), lambda: X.clip(0)),
        (m.gelu(x), lambda: F.gelu(T(X))),
        (m.sigmoid(x), lambda: 1 / (1 + np.exp(-X))),
        (m.tanh(x), lambda: np.tanh(X)),
        (m.exp(x), lambda: np.exp(X)),
        (m.log(size), lambda: np.log(abs(X))),
        (m.sqrt(size), lambda: abs(X) ** 0.5),
        (m.rsqrt(size), lambda: abs(X) ** -0.5),
        (m.square(x), lambda: X * X),
        (m.argmax(x), lambda: np.int32(X.argmax(-1))),
        (m.argmax(labels), lambda: np.int32([0])),
        (m.reduce_sum(x), lambda: X.sum().reshape(1)),
        (m.reduce_sum(labels), lambda: np.int32([7])),
        (m.reduce_mean(x, [0], keepdims=True), lambda: X.mean(0, keepdims=True)),
        (m.reduce_min(x, -1), lambda: X.min(-1)),
    ]


def array_cases(x, y, cube, labels, places):
    return [
        (flow.matmul(x, y, transpose_a=True, alpha=2), lambda: 2 * X.T @ Y),
        (flow.matmul(cube, y, transpose_b=True), lambda: CUBE @ Y.T),
        (flow.matmul(cube, cube, False, True), lambda: CUBE @ CUBE.swapaxes(1, 2)),
        (flow.reshape(cube, (-1, 6)), lambda: CUBE.reshape(-1, 6)),
        (flow.flatten(cube, 1), lambda: CUBE.reshape(5, 12)),
        (flow.flatten(cube, end_dim=1), lambda: CUBE.reshape(15, 4)),
        (flow.transpose(cube, perm=[2, 0, 1]), lambda: CUBE.transpose(2, 0, 1)),
        (flow.concat([x, y], axis=1), lambda: np.hstack([X, Y])),
        (flow.cast(x, flow.int32), lambda: np.int32(X)),
        (flow.expand_dims(x, -1), lambda: X[..., None]),
        (flow.squeeze(flow.expand_dims(x, 1), [1]), lambda: X),
        (flow.identity(x, name="same"), lambda: X),
        (flow.constant(3, flow.int64, (2,)), lambda: np.array([3, 3])),
        (x + flow.constant(1.5), lambda: X + 1.5),
        (flow.pad(x, [(1, 0), (0, 2)]), lambda: np.pad(X, [(1, 0), (0, 2)])),
        (flow.gather(x, places), lambda: X.take(PLACES, 0)),
        (flow.gather(cube, places, axis=1), lambda: CUBE.take(PLACES, 1)),
        (flow.gather(cube, places, batch_dims=1), lambda: CUBE[np.arange(5)[:, None], PLACES]),
        (flow.slice(cube, [None, 1, -3], [None, -1, 2]), lambda: CUBE[:, 1:, 1:3]),
        (flow.one_hot(labels, 4), lambda: np.eye(4, dtype=np.int32)[LABELS]),
        (flow.one_hot(labels, 4, 2.0, -1, 0), lambda: np.float32(np.eye(4)[LABELS].T * 3 - 1)),
        (x.with_distribute(flow.distribute.split(1)) + y, lambda: X + Y),
    ]


def neural_cases(x, y, labels, images, filters):
    last, kernel = flow.transpose(images, NHWC), flow.transpose(filters, NHWC)

    def conv(cells, **options):
        return lambda: F.conv2d(F.pad(T(IMAGES), cells), T(FILTERS), **options)

    def mean_of_real_cells():
        padded = F.pad(T(IMAGES), (0, 0, 1, 0), value=np.nan)
        return padded.unfold(2, 2, 2).unfold(3, 2, 2).nanmean((-1, -2))

    return [
        (nn.conv2d(images, filters, 1, "VALID", dilations=2), conv((0,) * 4, dilation=2)),
        (nn.conv2d(images, filters, 2, "SAME"), conv((1, 0, 1, 0), stride=2)),
        (nn.conv2d(images, filters, [2, 2], "SAME_UPPER"), conv((0, 1, 0, 1), stride=2)),
        (nn.conv2d(images, filters, 1, [0, 0, 1, (2, 0)]), conv((2, 0, 1, 1))),
        (
            flow.transpose(nn.conv2d(last, kernel, 1, [0, 1, 2, 0], "NHWC"), (0, 3, 1, 2)),
            conv((2, 2, 1, 1)),
        ),
        (nn.max_pool2d(images, 3, 1, "SAME"), lambda: F.max_pool2d(T(IMAGES), 3, 1, 1)),
        (
            nn.max_pool2d(last, 2, 2, "SAME_UPPER", "NHWC"),
            lambda: F.max_pool2d(T(IMAGES), 2, ceil_mode=True).permute(NHWC),
        ),
        (nn.avg_pool2d(images, 2, 2, "SAME"), mean_of_real_cells),
        (
            nn.avg_pool2d(images, 2, 2, "VALID", ceil_mode=True),
            lambda: F.avg_pool2d(T(IMAGES), 2, ceil_mode=True),
        ),
        (nn.bias_add(images, flow.constant(1.0, shape=(2,))), lambda: IMAGES + 1),
        (nn.bias_add(x, m.reduce_sum(y, 0), "NC"), lambda: X + Y.sum(0)),
        (nn.relu(x), lambda: X.clip(0)),
        (nn.softmax(x, axis=0), lambda: T(X).softmax(0)),
        (nn.dropout(x, 0.5), lambda: X),
        (
            nn.sparse_softmax_cross_entropy_with_logits(labels, x),
            lambda: F.cross_entropy(T(X), T(LABELS).long(), reduction="none"),
        ),
        (
            nn.softmax_cross_entropy_with_logits(nn.softmax(y), x),
            lambda: F.cross_entropy(T(X), T(Y).softmax(1), reduction="none"),
        ),
        (nn.sigmoid_cross_entropy_with_logits(y, x), lambda: np.logaddexp(0, X) - X * Y),
    ]


def mixed_precision_cases(x, y, labels):
    x, y = flow.cast(x, flow.float16), flow.cast(y, flow.float16)
    with torch.autocast(x.device.type, torch.float16):
        return [
            (
                nn.sparse_softmax_cross_entropy_with_logits(labels, x),
                lambda: F.cross_entropy(T(X).half().float(), T(LABELS).long(), reduction="none"),
            ),
            (
                nn.softmax_cross_entropy_with_logits(y, x),
                lambda: F.cross_entropy(*(T(a).half().float() for a in (X, Y)), reduction="none"),
            ),
            (nn.sparse_cross_entropy(labels, x * 0), lambda: np.full(5, -np.log(1e-20), "float32")),
            (nn.BCELoss(x * 0 + 0.5, y * 0), lambda: np.log(np.float32([2]))),
            (nn.MarginRankingLoss(x, x, y, margin=0.1), lambda: np.float32([0.1])),
        ]


@pytest.mark.parametrize(
    "case",
    [
        (math_cases, X, Y, LABELS),
        (array_cases, X, Y, CUBE, LABELS, PLACES),
        (neural_cases, X, Y, LABELS, IMAGES, FILTERS),
        (mixed_precision_cases, X, Y, LABELS),
    ],
    ids=lambda case: case[0].__name__,
)
def test_ops(on_two_devices, case):
    on_two_devices(compare, *case)


def check_layers():
    layers, start = flow.layers, flow.random_normal_initializer()

    def net(x):
        x = layers.conv2d(x, 4, 3, padding="SAME", data_format="NHWC", groups=2, use_bias=False)
        x = layers.batch_normalization_add_relu(x, x, momentum=0.8)
        x = layers.batch_normalization_relu(x, center=False, trainable=False, name="frozen")
        return layers.dense(layers.layer_norm(x), 3, m.tanh, kernel_initializer=start)

    def plain(w, training):
        x = F.conv2d(T(IMAGES), w["Conv2d-weight"].permute(0, 3, 1, 2), padding=1, groups=2)
        moving = [w[f"BatchNorm-moving_{each}"].detach() for each in ("mean", "variance")]
        affine = w["BatchNorm-gamma"], w["BatchNorm-beta"]
        x = (F.batch_norm(x, *moving, *affine, training, 0.2, 1e-3) + x).relu() / 1.001**0.5
        x = F.layer_norm(x.permute(NHWC), (5, 6, 4)) * w["LayerNorm-gamma"] + w["LayerNorm-beta"]
        return F.linear(x, w["Dense-weight"], w["Dense-bias"]).tanh()

    images = IMAGES.transpose(NHWC)

    @flow.global_function("train")
    def train(x: like(images)) -> tp.Numpy:
        flow.optimizer.SGD(fixed(), momentum=0).minimize(y := net(x))
        return y

    @flow.global_function()
    def predict(x: like(images)) -> tp.Numpy:
        return net(x)

    w = leaves()
    close(train(images), expected := plain(w, True))
    expected.mean().backward()
    for name, value in variables().items():
        close(value, w[name] if w[name].grad is None else w[name] - 0.1 * w[name].grad, name)
    close(predict(images), plain(leaves(), False))


def test_layers_train_and_predict(on_two_devices):
    on_two_devices(check_layers)


def test_dropout_drops_in_training_and_dense_starts_at_zero():
    ones = np.ones((100, 40), np.float32)

    @flow.global_function("train")
    def train(x: like(ones)) -> tuple[tp.Numpy, tp.Numpy]:
        flow.optimizer.SGD(fixed()).minimize(y := flow.layers.dense(x, 2))
        return nn.dropout(x, 0.75), y

    dropped, y = train(ones)
    assert set(dropped.flat) == {0, 4} and abs(dropped.mean() - 1) < 0.15 and not y.any()


@settings(max_examples=12)
@given(st.integers(1, 7), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_same_padding_puts_the_odd_cell_where_it_says(length, span, stride, upper):
    flow.clear_default_session()
    row, padding = normal(1, 1, 1, length), "SAME_UPPER" if upper else "SAME"
    count = -(-length // stride)
    first = -((max((count - 1) * stride + span - length, 0) + (not upper)) // 2)
    cells = [row.ravel()[max(at, 0) : at + span] for at in first + stride * np.arange(count)]
    pools = nn.max_pool2d, nn.avg_pool2d
    largest, mean = evaluate(lambda x: [p(x, (1, span), (1, stride), padding) for p in pools], row)
    close(largest.ravel(), [each.max() for each in cells])
    close(mean.ravel(), [each.mean() for each in cells])


def test_shared_names_keep_their_eager_meaning_outside_a_body():
    x = flow.tensor(X)
    close(flow.transpose(x, 0, 1).numpy(), X.T)
    close(flow.gather(x, 1, flow.zeros(5, 1, dtype=flow.int64)).numpy(), X[:, :1])
    close(flow.pad(x, (1, 0)).numpy(), np.pad(X, [(0, 0), (1, 0)]))


@pytest.mark.parametrize(
    "op, message",
    [
        (lambda x: flow.reshape(x, (3, -1)), "cannot reshape"),
        (lambda x: flow.matmul(x, x), "cannot multiply"),
        (lambda x: flow.squeeze(x, [0]), "cannot squeeze"),
        (lambda x: flow.transpose(x, [0, 0]), "not an order"),
        (lambda x: flow.slice(x, [3, 0], [3, 1]), "outside"),
        (lambda x: flow.gather(x, x), "integers"),
        (lambda x: flow.pad(x, [1, 1]), "a pair for each"),
        (lambda x: m.reduce_sum(x, 2), "out of range"),
        (lambda x: nn.max_pool2d(x, 2, 2, "VALID"), "4 axes"),
        (lambda x: nn.max_pool2d(x[None, None], 2, 2, "FULL"), "padding is"),
        (lambda x: nn.max_pool2d(x[None, None], 2, 2, [1, 0, 0, 0]), "0 for N and C"),
        (lambda x: nn.dropout(x, 1), "dropout rate"),
        (lambda x: nn.softmax_cross_entropy_with_logits(x[0], x), "labels come first"),
    ],
)
def test_bad_arguments_are_named(op, message):
    with pytest.raises(ArgumentError, match=message):
        evaluate(op, X)
