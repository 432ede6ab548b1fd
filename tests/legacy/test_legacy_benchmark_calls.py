"""The further ops and settings that OneFlow-Benchmark's programs use, against PyTorch."""

import copy

import numpy as np
import pytest
import torch
from legacy_support import close, configured, fixed, like, normal, variables
from torch.nn import functional as F

import braidflow as flow
from braidflow import typing as tp
from braidflow.errors import ArgumentError, FunctionError

IMAGES, FILTERS, BIAS = normal(5, 2, 5, 6), normal(4, 2, 2, 3), normal(4)
CUBE, PLACES = normal(5, 3, 4), np.array([[0, 2], [2, 1], [1, 1], [0, 2], [2, 0]], np.int32)
T, nn, NHWC = torch.from_numpy, flow.nn, (0, 2, 3, 1)


def compare(cases, *arrays):
    expected = []

    @flow.global_function()
    def job(blobs: tuple[*map(like, arrays)]) -> tp.Bundle[tp.Numpy]:
        pairs = cases(*blobs)
        expected.extend(reference for _, reference in pairs)
        return [blob for blob, _ in pairs]

    for index, (found, reference) in enumerate(zip(job(arrays), expected, strict=True)):
        close(found, reference(), f"case {index}")


def convolution_cases(images, filters, bias):
    def upper(x):
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), T(FILTERS), stride=2)

    def transposed():
        return torch.autograd.functional.vjp(upper, T(IMAGES), upper(T(IMAGES)))[1]

    def biased():
        return F.conv2d(T(IMAGES), T(FILTERS), T(BIAS))

    last, kernel = flow.transpose(images, NHWC), flow.transpose(filters, NHWC)
    small = nn.compat_conv2d(images, filters, 2, "SAME")
    small_last = flow.transpose(small, NHWC)
    return [
        (nn.conv2d(images, filters, 1, "VALID", bias, "NCHW", 1), biased),
        (nn.conv2d(images, filters, 1, "VALID", "NCHW", 1, bias=bias), biased),
        (nn.conv2d(last, kernel, 1, "VALID", bias, "NHWC"), lambda: biased().permute(NHWC)),
        (small, lambda: upper(T(IMAGES))),
        (nn.conv2d_transpose(small, filters, IMAGES.shape, 2, "SAME"), transposed),
        (
            nn.conv2d_transpose(small_last, kernel, last.shape, 2, "SAME", "NHWC"),
            lambda: transposed().permute(NHWC),
        ),
    ]


def other_cases(x, places, bias):
    rows, split = np.arange(5)[:, None], flow.distribute.split(2)

    def causal():
        return (T(CUBE) * 2).masked_fill(torch.ones(3, 4).triu(1).bool(), -9)

    labels, flat = flow.slice(places, [0, 0], [5, 1]), flow.reshape(x, (5, 12))
    return [
        (flow.gather(x, places, axis=2, batch_dims=2), lambda: CUBE[rows, PLACES]),
        (flow.gather(flat, places, batch_dims=2), lambda: CUBE.reshape(5, 12)[rows, PLACES]),
        (flow.clip_by_value(x, 0, 0.5), lambda: CUBE.clip(0, 0.5)),
        (flow.math.clip_by_value(places, max_value=1.0), lambda: PLACES.clip(None, 1)),
        (nn.leaky_relu(x, 0.3), lambda: F.leaky_relu(T(CUBE), 0.3)),
        (nn.layer_norm(x, bias, bias, 2), lambda: F.layer_norm(T(CUBE), [4], T(BIAS), T(BIAS))),
        (nn.layer_norm(x, bias), lambda: F.layer_norm(T(CUBE), [3, 4]) * T(BIAS)),
        (nn.fused_bias_add_gelu(x, bias, "NHC"), lambda: F.gelu(T(CUBE + BIAS))),
        (nn.fused_bias_add_dropout(x, bias, "NHC", rate=0.5), lambda: CUBE + BIAS),
        (flow.math.fused_scale_tril(x, fill_value=-9, scale=2), causal),
        (flow.math.fused_scale_tril_softmax_dropout(x, 0, -9, 2), lambda: causal().softmax(-1)),
        (
            nn.sparse_cross_entropy(labels, nn.softmax(flat)),
            lambda: F.cross_entropy(T(CUBE).flatten(1), T(PLACES)[:, 0].long(), reduction="none"),
        ),
        (
            nn.fused_self_attention_query_mul_key_and_value(flow.reshape(x, (5, 2, 6)), 2)[1],
            lambda: CUBE.reshape(5, 2, 1, 6)[..., 4:].transpose(1, 2, 0, 3),
        ),
        (flow.concat(values=[x, x * 2], axis=1), lambda: np.concatenate([CUBE, CUBE * 2], 1)),
        (flow.identity_n([bias, flow.amp_white_identity(x)])[1], lambda: CUBE),
        (flow.parallel_cast(flow.cast_to_static_shape(x), distribute=split), lambda: CUBE),
    ]


def check_ops():
    compare(convolution_cases, IMAGES, FILTERS, BIAS)
    flow.clear_default_session()
    flow.config.gpu_device_num(0)
    flow.config.cpu_device_num(2)
    compare(other_cases, CUBE, PLACES, BIAS)


def test_ops(on_two_devices):
    on_two_devices(check_ops)


def check_casts_and_random_batches():
    layouts = []

    @flow.global_function()
    def draw():
        digits = flow.random_uniform_initializer(3, 9, flow.int32)
        images = flow.data.decode_random((40,), flow.float, batch_size=5)
        moved = flow.hierarchical_parallel_cast(images, nd_sbp=["S(1)"], grad_mode="manual")
        layouts.extend(each.sbp for each in (images, moved) if each.is_global)
        with pytest.raises(ArgumentError, match="an sbp for each axis"):
            flow.hierarchical_parallel_cast(images, nd_sbp=["B", "B"])
        return [
            moved,
            flow.data.decode_random((), flow.int32, 101, digits),
            flow.data.decode_random((50,), flow.float, 21, flow.truncated_normal(3)),
        ]

    (images, labels, noise), (again, _, _) = draw().get(), draw().get()
    assert layouts in ([], [(flow.sbp.split(0),), (flow.sbp.split(1),)])
    assert images.shape == (5, 40) and 0 <= images.min() < images.max() < 1
    assert len({*images.ravel(), *again.ravel()}) > 390
    assert labels.dtype == np.int32 and set(labels.tolist()) == {3, 4, 5, 6, 7, 8}
    assert abs(noise.mean()) < 0.5 and 4 < abs(noise).max() <= 6
    return images.tolist()


def test_casts_and_random_batches(on_two_devices):
    first, *others = on_two_devices(check_casts_and_random_batches)
    assert all(each == first for each in others)


def check_accumulated_draws():
    @flow.global_function("train", configured(num_gradient_accumulation_steps=3))
    def train() -> tuple[tp.Numpy, tp.Numpy]:
        x = flow.data.decode_random((2,), flow.float, batch_size=6)
        w = flow.get_variable("w", (2,), initializer=flow.zeros_initializer())
        flow.optimizer.SGD(fixed(2), momentum=0).minimize(x * w)
        return x, x.with_distribute(flow.distribute.broadcast())

    drawn, whole = train()
    assert drawn.shape == (18, 2) and len({*drawn.ravel()}) == 36
    close(whole, drawn)
    close(variables()["w"], -drawn.mean(0))


def test_each_micro_batch_draws_its_own_samples(on_two_devices):
    on_two_devices(check_accumulated_draws)


def test_a_convolution_takes_names_for_its_variables_and_any_truth_value():
    @flow.global_function("train")
    def train(x: like(IMAGES)) -> tp.Numpy:
        with flow.scope.namespace("net"):
            y = flow.layers.conv2d(x, 4, (2, 3), trainable=object(), weight_name="w", bias_name="b")
        flow.optimizer.SGD(fixed(4), momentum=0).minimize(y)
        return y

    flow.load_variables({"net-w": FILTERS, "net-b": BIAS}, ignore_mismatch=False)
    close(train(IMAGES), F.conv2d(T(IMAGES), T(FILTERS), T(BIAS)))
    close(variables()["net-b"], BIAS - 1)


def test_a_fetched_blob_serves_as_its_array():
    @flow.global_function()
    def double(x=flow.FixedTensorDef((4,))):  # noqa: B008
        return x * 2

    blob = copy.deepcopy(double(BIAS).get())
    assert (blob.size, len(blob), blob.sum(), blob[1]) == (4, 4, (BIAS * 2).sum(), BIAS[1] * 2)
    for found in (blob.reshape(-1), np.asarray(blob), blob + 0, BIAS * 0 + blob):
        close(found, BIAS * 2)


def test_added_losses_count_once():
    @flow.global_function("train")
    def train() -> None:
        w = flow.get_variable("w", (1,), initializer=flow.ones_initializer())
        loss, extra = w * 2, w * 3
        for each in (loss, extra, extra):
            flow.losses.add_loss(each)
        flow.optimizer.SGD(fixed(0.1), momentum=0).minimize(loss)
        with pytest.raises(FunctionError, match="before minimize"):
            flow.losses.add_loss(w)

    train()
    close(variables()["w"], np.float32([0.5]))


def test_the_list_of_machines_sets_their_number():
    from braidflow._oneflow.scopes.session import default_session

    flow.env.log_dir("log")
    flow.env.ctrl_port(50051)
    flow.env.machine([{"addr": "127.0.0.1"}] * 3)
    assert default_session().resource.machine_num == 3
    with pytest.raises(ArgumentError, match="addr"):
        flow.env.machine(["127.0.0.1"])
