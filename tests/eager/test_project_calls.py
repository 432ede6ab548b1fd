"""Ops, arguments and optimizers that OneFlow's model libraries use, against plain PyTorch."""

import collections

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import braidflow as flow


def plain(tensor):
    return torch.from_numpy(tensor.numpy())


def split(tensor):
    whole = flow.tensor(tensor).to_global(flow.placement.all("cpu"), flow.sbp.broadcast)
    return whole.to_global(sbp=flow.sbp.split(0))


def check_interactions(convert):
    torch.manual_seed(0)
    dense, sparse = torch.randn(5, 4), torch.randn(5, 2, 4)
    vectors = [dense, *sparse.unbind(1)]

    def dots(own):
        pairs = [(vectors[i] * vectors[j]).sum(1) for i in range(3) for j in range(i + own)]
        return torch.stack(pairs, 1)

    def interactions(x, y):
        interact, features = flow._C.fused_dot_feature_interaction, [x.unsqueeze(1), y]
        return interact(features), interact(features, x, True, 2), interact(features, pooling="sum")

    pooled = dots(0).sum(1, keepdim=True)
    expected = dots(0), torch.cat([dense, dots(1), torch.zeros(5, 2)], 1), pooled
    for run in (interactions, flow.nn.Graph.trace(interactions)):
        assert_close(tuple(map(plain, run(convert(dense), convert(sparse)))), expected)


def test_dot_interactions(two_ranks):
    check_interactions(flow.tensor)
    two_ranks(check_interactions, split)


def test_other_fused_ops():
    x, y, w, b = flow.randn(5, 3), flow.randn(5, 3), flow.randn(3, 3), flow.randn(3)
    cross = flow._C.fused_cross_feature_interaction
    assert_close(cross(x, w, y, b, "matrix"), y * (x @ w.T + b) + x)
    assert_close(cross(x, w[:1], y, b, "vector"), y * (x @ w[0])[:, None] + b + x)
    assert_close(flow._C.fused_fast_gelu_mul(x, y), F.gelu(x, approximate="tanh") * y)
    weights, _ = flow._C.fused_bias_add_scale_mask_softmax_dropout(
        x, b, y > 0, fill_value=-9.0, scale=2, p=0.0
    )
    assert_close(weights, ((x + b) * 2).masked_fill(y <= 0, -9).softmax(-1))
    assert_close(flow.nn.SquareReLU()(x), x * x * (x > 0))
    assert_close(flow.lerp_(x.clone(), y, 0.25), 0.75 * x + 0.25 * y)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_column_of_labels(reduction):
    logits, labels, weight = flow.randn(4, 3), flow.tensor([0, 2, 1, 1]), flow.rand(3)
    options = {"reduction": reduction, "ignore_index": 2, "label_smoothing": 0.1}
    expected = F.cross_entropy(logits, labels, weight, **options)
    found = flow.nn.CrossEntropyLoss(weight, **options)(logits, labels.int()[:, None])
    assert_close(found, expected[:, None] if reduction == "none" else expected)


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8, np.bool_])
def test_a_list_of_0d_arrays(dtype):
    found = flow.tensor([[np.array(1, dtype), np.array(0, dtype)]]).numpy()
    assert (found.tolist(), found.dtype) == ([[1, 0]], dtype)


def test_settings_in_a_librarys_containers_load_again(tmp_path):
    def build(last):
        group = {"params": flow.nn.Linear(2, 2).parameters()}
        group["notes"] = collections.UserDict(sizes=collections.UserList([last]))
        optimizer = flow.optim.AdamW([group], betas=collections.UserList([0.8, last / 10]))
        steps = flow.optim.lr_scheduler.MultiStepLR(optimizer, [1])
        steps.milestones = collections.UserList([1, last])
        return optimizer, flow.optim.lr_scheduler.WarmupLR(steps)

    flow.save([each.state_dict() for each in build(9)], tmp_path)
    optimizer, schedule = resumed = build(5)
    for each, state in zip(resumed, flow.load(tmp_path), strict=True):
        each.load_state_dict(state)
    assert optimizer.param_groups[0]["betas"] == [0.8, 0.9]
    assert optimizer.param_groups[0]["notes"] == {"sizes": [9]}
    assert schedule.schedulers[0].milestones == [1, 9]


def check_lbfgs(convert, path):
    torch.manual_seed(0)
    rows, start = torch.randn(7, 5), torch.randn(5)

    def step(optimizer, x, w):
        def closure():
            optimizer.zero_grad()
            (loss := (x @ w - 1).square().mean()).backward()
            return loss

        optimizer.step(closure)

    reference, w = torch.nn.Parameter(start.clone()), flow.nn.Parameter(convert(start))
    theirs = torch.optim.LBFGS([reference], lr=0.5, max_iter=2)
    for turn in range(3):
        ours = flow.optim.LBFGS([w], lr=0.5, max_iter=2)
        if turn:
            ours.load_state_dict(flow.load(path))
        step(theirs, rows, reference)
        step(ours, convert(rows), w)
        flow.save(ours.state_dict(), path)
        assert_close(plain(w), reference.detach(), rtol=1e-4, atol=1e-4)


def test_lbfgs_steps_and_resumes_as_pytorchs(two_ranks, tmp_path):
    check_lbfgs(flow.tensor, tmp_path / "local")
    two_ranks(check_lbfgs, split, tmp_path / "global")


def test_auto_memory_names_the_way_to_use_less():
    config = flow.nn.Graph().config
    config.enable_auto_memory()
    with pytest.raises(flow.errors.UnsupportedError, match="memory_limit"):
        config.enable_auto_memory("HeavyMemoryDown")


def test_integers_that_do_not_fit_their_dtype_are_refused():
    for data in ([300], [np.array(300)]):
        with pytest.raises(RuntimeError, match="overflow"):
            flow.tensor(data, dtype=flow.uint8)


def test_tensors_in_a_list_keep_their_axes_as_in_oneflow():
    assert flow.tensor([torch.tensor([1]), torch.tensor([2])]).shape == (2, 1)
    assert flow.tensor([torch.tensor(1), torch.tensor(2)]).shape == (2,)


def check_raw_ops(convert):
    torch.manual_seed(0)
    x, y, weight, bias = 9 * torch.randn(5, 4), torch.randn(5, 4), torch.randn(4, 4), torch.randn(4)
    a, b, w, c = map(convert, (x, y, weight, bias))
    updated = x.clone()
    updated[1:5:2] = y[:2]
    for found, expected in [
        (flow._C.fused_matmul_bias(a, w, c), x @ weight.T + bias),
        (flow._C.fused_matmul_bias(a, w, c, b), x @ weight.T + bias + y),
        (flow._C.fused_weighted_sum([a, b], [2, -1], 0.5), x - y / 2),
        (flow._C.reduce_sum_like(a, b[:, :1], axis=(1,)), x.sum(1, keepdim=True)),
        (flow._C.reduce_sum_like(a, b, axis=()), x),
        (flow._C.trunc_divide(a, 2), (x / 2).trunc()),
        (flow._C.slice_update(a, b[:2], [1, 0], [5, 4], [2, 1]), updated),
        (a, x),
    ]:
        assert_close(plain(found), expected, atol=1e-4, rtol=1e-5)
    assert flow._C.slice_update(a, b[:2], [1, 0], [5, 4], [2, 1], inplace=True) is a
    assert_close(plain(a), updated)


def test_raw_ops_are_their_formulas(two_ranks):
    check_raw_ops(flow.tensor)
    two_ranks(check_raw_ops, split)


def check_whole_copies():
    values = torch.arange(10.0).reshape(5, 2)
    for x in (split(values), split(values).to_global(sbp=flow.sbp.broadcast)):
        as_plain, as_local = flow.utils.tensor.to_torch(x), flow.Tensor(x, device="cpu")
        assert type(as_plain) is torch.Tensor and as_local.is_local
        for copy in (as_plain, as_local):
            assert copy.tolist() == values.tolist()
            copy.zero_()
        assert_close(plain(x), values)


def test_a_global_tensor_can_be_copied_whole(two_ranks):
    two_ranks(check_whole_copies)


@pytest.mark.parametrize("row", [[1, 2], [1], [True, False], [0.5]])
def test_tensors_in_a_list_are_its_rows(row):
    assert flow.tensor([flow.tensor(row)] * 3).tolist() == [row] * 3
    assert flow.tensor([[torch.tensor(row)]], dtype=flow.float32).tolist() == [[row]]


def test_a_tensor_of_none_is_a_scalar_placeholder():
    made = flow.Tensor(None)
    assert (made.shape, made.dtype, made.isnan().item()) == ((), flow.float32, True)
