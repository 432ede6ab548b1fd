import math

import numpy as np
import pytest
import torch
from devices import device_type, on_every_device
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import braidflow as flow
import braidflow.nn.functional as F
from braidflow import _C

pytestmark = on_every_device

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.integers(1, 4), min_size=1, max_size=4).map(tuple)


@pytest.fixture(autouse=True)
def _seed():
    flow.manual_seed(0)


def counted(shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


@quick
@given(shapes, shapes, st.data())
def test_raw_gather_is_numpy_take(shape, index_shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    indices = counted(index_shape).astype(np.int32) * 3 % shape[axis]
    taken = _C.gather(flow.tensor(counted(shape)), flow.tensor(indices), axis)
    np.testing.assert_array_equal(taken.numpy(), np.take(counted(shape), indices, axis))


@quick
@given(shapes, st.data())
def test_gather_nd_and_scatter_nd_agree_with_numpy(shape, data):
    depth = data.draw(st.integers(1, len(shape)))
    point = st.tuples(*(st.integers(0, size - 1) for size in shape[:depth]))
    index = np.array(data.draw(st.lists(point, min_size=1, max_size=5)), dtype=np.int32)
    picked = flow.gather_nd(flow.tensor(counted(shape)), flow.tensor(index))
    np.testing.assert_array_equal(picked.numpy(), counted(shape)[tuple(index.T)])
    summed = np.zeros(shape, np.float32)
    np.add.at(summed, tuple(index.T), picked.numpy())
    np.testing.assert_array_equal(flow.scatter_nd(flow.tensor(index), picked, shape), summed)


@quick
@given(st.lists(st.tuples(*[st.integers(0, 4)] * 4), max_size=8), st.sampled_from([0.0, 0.3, 0.6]))
def test_nms_drops_exactly_the_boxes_that_a_better_kept_one_overlaps(corners, threshold):
    cells = [
        {(i, j) for i in range(x, x + w + 1) for j in range(y, y + h + 1)} for x, y, w, h in corners
    ]
    expected = []
    for index, own in reversed(list(enumerate(cells))):
        if all(len(own & cells[k]) / len(own | cells[k]) <= threshold for k in expected):
            expected.append(index)
    boxes = flow.Tensor([[x, y, x + w + 1, y + h + 1] for x, y, w, h in corners]).reshape(-1, 4)
    assert flow.nms(boxes, flow.arange(len(corners)), threshold).tolist() == expected


def test_arguments_that_pytorch_lacks():
    a, b = flow.randn(2, 3, 4), flow.randn(2, 5, 3)
    assert_close(flow.matmul(a, b, True, True, 2.0), 2 * a.mT @ b.mT)
    assert_close(flow.transpose(a, (2, 0, 1)), a.permute(2, 0, 1))
    assert_close(_C.transpose(a, perm=[2, 0, 1]), a.permute(2, 0, 1))
    assert_close(flow.transpose(a, 0, 2), a.transpose(0, 2))
    assert_close(flow.flip(a, 1), a.flip(1))
    assert_close(flow.softmax(a), a.softmax(0))
    assert_close(flow.where(flow.tensor([0, 2]), 1.0, 5.0), flow.tensor([5.0, 1.0]))


def test_index_dtypes():
    x = flow.tensor([[3.0, 0.0, 2.0]])
    values, indices = flow.sort(x)
    assert indices.dtype == flow.argsort(x).dtype == flow.argwhere(x).dtype == flow.int32
    assert x.sort().indices.dtype == flow.nonzero(x).dtype == flow.int64
    assert_close(flow.gather(x, 1, indices), values)


def test_slices_and_updates():
    x = flow.arange(6).reshape(2, 3)
    assert flow.slice(x, [(1, None, None), (None, None, 2)]).tolist() == [[3, 5]]
    assert _C.slice(x, [1, 0], [2, 3], [1, 2]).tolist() == [[3, 5]]
    updated = flow.tensor_scatter_nd_update(x, flow.tensor([[0, 1]]), flow.tensor([9]))
    assert updated.tolist() == [[0, 9, 2], [3, 4, 5]]
    assert flow.slice_update(x, flow.tensor([[7], [8]]), [(None,) * 3, (0, 1, 1)]) is x
    assert x.tolist() == [[7, 1, 2], [8, 4, 5]]


def test_broadcast_like_and_batch_gather():
    like = flow.zeros(2, 2)
    assert flow.broadcast_like(flow.arange(2), like).tolist() == [[0, 1], [0, 1]]
    assert flow.broadcast_like(flow.arange(2), like, [1]).tolist() == [[0, 0], [1, 1]]
    picked = flow.batch_gather(flow.arange(12).reshape(2, 3, 2), flow.tensor([[2], [0]]))
    assert picked.tolist() == [[[4, 5]], [[6, 7]]]


def test_in_top_k_with_ties_bad_classes_and_nan():
    scores = flow.tensor([[1.0, 1, 1], [2, 1, 1], [1, 2, 3], [math.nan, 0, 0]])
    assert flow.tensor([1, 1, 5, 0]).in_top_k(scores, 1).tolist() == [True, False, False, False]


def test_one_hot_values():
    classes = flow.tensor([1, 0], dtype=flow.int32)
    assert_close(F.one_hot(classes, 2, 5, 1), flow.tensor([[1, 5], [5, 1]]))
    assert_close(F.one_hot(classes, on_value=0.5), flow.tensor([[0, 0.5], [0.5, 0]]))


def test_cross_entropies_agree():
    logits, labels = flow.randn(4, 3), flow.tensor([0, 2, 1, 2], dtype=flow.int32)
    expected = torch.nn.functional.cross_entropy(logits, labels.long(), reduction="none")
    assert_close(F.cross_entropy(logits, labels, None, -100, "none"), expected)
    assert_close(F.nll_loss(logits.log_softmax(), labels, reduction="none"), expected)
    assert_close(F.sparse_softmax_cross_entropy(labels, logits), expected)
    assert_close(_C.sparse_softmax_cross_entropy(logits, labels), expected)
    assert_close(_C.softmax_cross_entropy(logits, F.one_hot(labels).float()), expected)
    assert_close(_C.sparse_cross_entropy(logits.softmax(), labels, 3), expected)


def test_cross_entropies_are_float32_under_autocast():
    logits, labels = flow.randn(4, 3).half(), flow.tensor([0, 2, 1, 2])
    chances = logits.softmax()
    with flow.autocast(logits.device.type, flow.float16):
        expected = torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none")
        assert_close(F.sparse_softmax_cross_entropy(labels, logits), expected)
        assert_close(_C.softmax_cross_entropy(logits, F.one_hot(labels).half()), expected)
        expected = torch.nn.functional.nll_loss(chances.float().log(), labels, reduction="none")
        assert_close(_C.sparse_cross_entropy(chances, labels, 3), expected)
    assert F.sparse_softmax_cross_entropy(labels, logits).dtype == flow.float16


def test_raw_norms():
    x, gamma, beta = flow.randn(2, 3, 4), flow.randn(4), flow.randn(4)
    for axis, dims in ((1, (1, 2)), (-1, (2,))):
        spread = (x.var(dims, correction=0, keepdim=True) + 0.1).sqrt()
        normalized = (x - x.mean(dims, keepdim=True)) / spread
        assert_close(_C.layer_norm(x, axis, 2, 0.1), normalized)
        assert_close(_C.layer_norm_affine(x, gamma, beta, axis, 2, 0.1), normalized * gamma + beta)
    scaled = x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * gamma
    assert_close(_C.rms_layer_norm(x, gamma, 0.1), scaled)


def test_amp_identities_force_a_precision_only_under_autocast():
    x = flow.ones(2)
    assert _C.amp_white_identity(x).dtype == flow.float32
    with flow.autocast(device_type(), dtype=flow.bfloat16):
        assert _C.amp_white_identity(x).dtype == flow.bfloat16
        assert _C.amp_black_identity(x.bfloat16()).dtype == flow.float32


def test_fused_formulas():
    x, bias = flow.randn(2, 3, 3), flow.randn(3)
    keep = flow.ones(3, 3, dtype=flow.bool).tril()
    assert_close(_C.fused_bias_add_gelu(x, bias, axis=1), F.gelu(x + bias[:, None]))
    assert_close(_C.fused_bias_add_dropout(x, bias, p=0.0, axis=-1), x + bias)
    filled = torch.where(keep, x * 2, -9.0)
    assert_close(_C.fused_scale_tril(x, 0, -9, 2), filled)
    pairs = [
        _C.fused_scale_mask_softmax_dropout(x, keep, fill_value=-9.0, scale=2.0),
        _C.fused_scale_tril_softmax_mask_scale(
            x, diagonal=0, tril_scale_value=2.0, tril_fill_value=-9.0
        ),
    ]
    for dropped, weights in pairs:
        assert_close(weights, filled.softmax(-1))
        assert_close(dropped, 2 * weights * (dropped != 0))


def test_fused_self_attention_reads_q_k_v_within_each_head():
    hidden = flow.randn(5, 2, 2 * 3 * 4)
    scores, values = _C.fused_self_attention(hidden, head_size=4, alpha=0.5)
    q, k, v = hidden[:, 0, 12:].split(4, -1)
    assert_close(scores[0, 1], 0.5 * q @ k.T)
    assert_close(values[0, 1], v)


def test_raw_table_falls_back_to_the_public_functions():
    assert (_C.matmul, _C.conv2d, _C.zeros) == (flow.matmul, F.conv2d, flow.zeros)
    with pytest.raises(AttributeError, match="no_such_op"):
        _ = _C.no_such_op


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_convolution_with_channels_last(dims):
    x, weight, bias = flow.randn(2, 4, *[5] * dims), flow.randn(6, 2, *[3] * dims), flow.randn(6)
    convolve, options = getattr(F, f"conv{dims}d"), (bias, 2, 1, 1, 2)
    expected = getattr(torch, f"conv{dims}d")(x, weight, *options)
    assert_close(convolve(x, weight, *options, channel_pos="channels_first"), expected)
    x, weight, expected = (t.movedim(1, -1) for t in (x, weight, expected))
    assert_close(convolve(x, weight, *options, "channels_last"), expected)
    assert_close(convolve(x[0], weight, *options, "channels_last"), expected[0])
    with pytest.raises(ValueError, match="NHWC"):
        convolve(x, weight, channel_pos="NHWC")


def test_average_pool_with_channels_last():
    x = flow.randn(2, 3, 4, 6)
    pooled = F.avg_pool2d(x.movedim(1, -1), 2, data_format="channels_last")
    assert_close(pooled.movedim(-1, 1), torch.nn.functional.avg_pool2d(x, 2))


def test_max_pool_with_channels_last():
    x = flow.randn(1, 2, 4, 4)
    pooled, _ = F.max_pool2d(x.movedim(1, -1), 2, None, 0, 1, True, data_format="channels_last")
    assert_close(pooled.movedim(-1, 1), F.max_pool2d(x, 2))


@pytest.mark.parametrize("sampling_ratio", [-1, 2])
def test_roi_align_of_a_plane_gives_the_centre_of_each_bin(sampling_ratio):
    plane = 10 * flow.arange(8.0)[:, None] + flow.arange(8.0)
    images = flow.stack([plane, -plane])[:, None]
    boxes = [flow.tensor([[2.0, 4, 14, 8]]), flow.tensor([[2.0, 2, 4, 4]])]
    pooled = flow.roi_align(images, boxes, (1, 2), 0.5, sampling_ratio, aligned=True)
    assert_close(pooled, flow.tensor([[[[27.0, 30.0]]], [[[-10.75, -11.25]]]]))


def test_deform_conv2d_with_whole_offsets_is_a_shifted_convolution():
    x, weight, bias = flow.randn(2, 4, 7, 6), flow.randn(6, 2, 3, 2), flow.randn(6)
    window = {"stride": (2, 1), "dilation": (1, 2)}
    # The second group of channels reads one row further down.
    shifted = flow.cat([x[:, :2], F.pad(x[:, 2:, 1:], (0, 0, 0, 1))], 1)
    expected = F.conv2d(shifted / 2, weight, bias, groups=2, **window)
    offset = flow.zeros(2, 2 * 2 * 6, *expected.shape[2:])
    offset[:, 12::2] = 1
    mask = flow.full((2, 2 * 6, *expected.shape[2:]), 0.5)
    assert_close(flow.deform_conv2d(x, offset, weight, bias, mask=mask, **window), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: flow.transpose(x, 0), TypeError, "permutation"),
        (lambda x: flow.slice(x, [(0, 1)]), ValueError, "triples"),
        (lambda x: flow.broadcast_like(x[0], x, [1]), RuntimeError, "does not broadcast"),
        (lambda x: flow.gather_nd(x, x.long()), RuntimeError, "1 to 2 coordinates"),
        (lambda x: flow.batch_gather(x, x.T.long()), RuntimeError, "batch dimensions"),
        (lambda x: flow.nms(x, x[:, 0], 0.5), RuntimeError, r"\(n, 4\)"),
        (lambda x: flow.roi_align(x, x, 2), RuntimeError, r"\(k, 5\)"),
        (lambda x: _C.bias_add(x, x[0], 0), RuntimeError, r"shape \(2,\)"),
        (lambda x: _C.gather(x, x.long(), 2), IndexError, "out of range"),
        (lambda x: F.sparse_softmax_cross_entropy(x[0].long(), x), RuntimeError, "need labels"),
        (lambda x: F.mse_loss(x, x, size_average=False), TypeError, "size_average"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(flow.ones(2, 3))
