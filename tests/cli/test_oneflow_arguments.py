"""Calls that only programs which import `oneflow` may make. The values are OneFlow 0.9's."""

import pytest
import torch

import braidflow as flow

PROGRAM = """
    import copy, pickle
    import numpy as np, pytest, torch
    import braidflow
    import oneflow as flow
    from oneflow.core.operator.op_conf_pb2 import kNone
    from oneflow.framework.balanced_splitter import BalancedRanges
    from oneflow.framework.check_point_v2 import _broadcast_py_object
    from oneflow.utils.data._utils.worker import ExceptionWrapper

    def assigned(x, index):
        x = x.clone()
        x[index] = 0.0
        return x

    F32, I64, BOOL = flow.float32, flow.int64, flow.bool
    STATIC = [
        (lambda x, b, m: 1 - b, [0, 1, 0], I64),
        (lambda x, b, m: 1.0 - b, [0, 1, 0], F32),
        (lambda x, b, m: b - 1, [0, -1, 0], I64),
        (lambda x, b, m: b - b, [False] * 3, BOOL),
        (lambda x, b, m: m - b, [1, 0, 0], flow.int8),
        (lambda x, b, m: flow.sub(x, b), [2, 4, 4], F32),
        (lambda x, b, m: x.clone().sub_(b), [2, 4, 4], F32),
        (lambda x, b, m: 1 - x - x, [-5, -7, -9], F32),
        (lambda x, b, m: x.masked_fill(m.int(), 9.0), [9, 4, 9], F32),
        (lambda x, b, m: flow._C.masked_fill(x, mask=m, value=9.0), [9, 4, 9], F32),
        (lambda x, b, m: flow.masked_fill_(x.clone(), m.long(), 9.0), [9, 4, 9], F32),
        (lambda x, b, m: m.where(x, -x), [3, -4, 5], F32),
        (lambda x, b, m: b.where(1.0, x), [1, 4, 1], F32),
        (lambda x, b, m: x.where(b, -x), [3, -4, 5], F32),
        (lambda x, b, m: assigned(x, m), [0, 4, 0], F32),
        (lambda x, b, m: m.logical_and(1), [True, False, True], BOOL),
        (lambda x, b, m: flow.logical_xor(m, 1.5), [False, True, False], BOOL),
        (lambda x, b, m: flow.bernoulli(b.float(), dtype=I64), [1, 0, 1], I64),
        (lambda x, b, m: flow.bernoulli(x, p=0.0, dtype=BOOL), [False] * 3, BOOL),
        (lambda x, b, m: x.new_full((2,), 3, flow.int32), [3, 3], flow.int32),
        (lambda x, b, m: x.new_tensor([1, 2], flow.int8), [1, 2], flow.int8),
        (lambda x, b, m: flow.scatter(x, dim=0, index=m[:2].long(), src=9.0), [9, 4, 9], F32),
        (lambda x, b, m: x.clone().scatter_(0, m[:1].long(), src=9), [3, 4, 9], F32),
        (lambda x, b, m: x.scatter(0, m.long(), src=x), [4, 5, 3], F32),
        (lambda x, b, m: flow.cat(inputs=x.split(split_size_or_sections=2)[::-1]), [5, 3, 4], F32),
        (lambda x, b, m: flow.broadcast_to(flow.dot(x, other=x), shape=[2]), [50, 50], F32),
        (lambda x, b, m: flow.searchsorted(x, values=x + 0.5), [1, 2, 3], I64),
        (lambda x, b, m: flow.isclose(x, x * 0, 4.5, 0), [True, True, False], BOOL),
    ]
    DYNAMIC = [
        (lambda x, b, m: x[m], [3, 5], F32),
        (lambda x, b, m: x[None][:, m], [[3, 5]], F32),
        (lambda x, b, m: x[m.int()], [5, 3, 4], F32),
        (lambda x, b, m: flow.masked_select(x, m), [3, 5], F32),
        (lambda x, b, m: flow.nonzero(m, True)[0], [0, 2], I64),
    ]

    def check(cases, results):
        for number, ((_, values, dtype), found) in enumerate(zip(cases, results, strict=True)):
            assert (found.numpy().tolist(), found.dtype) == (values, dtype), (number, found)

    m = flow.tensor([2, 0, 1], dtype=flow.int8)
    local = flow.tensor([3.0, 4.0, 5.0]), m.bool(), m
    assert local[0][m[0]].tolist() == 5
    assert (m + 4).where(m.byte(), -m).tolist() == [6, 0, 5]
    both = flow.placement("cpu", [0, 1])
    split = [t.to_global(both, flow.sbp.broadcast).to_global(sbp=flow.sbp.split(0)) for t in local]
    for given in (local, split):
        check(STATIC + DYNAMIC, [case[0](*given) for case in STATIC + DYNAMIC])
        check(STATIC, flow.nn.Graph.trace(lambda *xs: [case[0](*xs) for case in STATIC])(*given))
    assert (torch.ones(3) - local[0]).tolist() == [-2, -3, -4]
    with pytest.raises(RuntimeError, match="bool"):
        1 - torch.tensor([True])

    assert (np.float32(2) - local[1]).tolist() == [1, 2, 1]
    for function in (flow.sub, flow.roi_align, flow.Tensor.masked_fill):
        assert pickle.loads(pickle.dumps(function)) is function

    gumbel, logits = flow.nn.functional.gumbel_softmax, flow.zeros(2, 3)
    assert flow.allclose(gumbel(logits, 1.0, 0).sum(0), flow.ones(3))
    assert gumbel(logits, 1.0, 0, True).round().sum() == 3
    assert gumbel(logits, 1.0, True).round().sum() == 2

    twin = copy.deepcopy(flow.ones(1, requires_grad=True) * 2)
    assert twin.tolist() == [2] and not twin.requires_grad
    fill = flow.nn.Graph.trace(lambda x: flow.full((2,), x.sum()))
    assert [fill(x).tolist() for x in (local[0], -local[0])] == [[12, 12], [-12, -12]]
    assert flow.full((1,), flow.tensor(0.1, dtype=flow.float64)).tolist() == [0.1]
    for value in (local[0].sum(), split[0].sum()):
        filled = flow.full((3,), value, dtype=I64, placement=both, sbp=flow.sbp.split(0))
        assert (filled.tolist(), filled.dtype) == ([12] * 3, I64)
    assert not flow.nn.Parameter(m).requires_grad
    weight = flow.nn.Parameter(flow.ones(1))
    weight._register_post_grad_accumulation_hook(lambda gradient: 2 * gradient + 1)
    (weight + 2 * weight).backward()
    assert weight.grad.tolist() == [7]
    assert isinstance(flow.default_generator, flow.Generator)
    draws = [flow.rand(2, generator=g.manual_seed(1)) for g in map(flow.Generator, ("auto", "cpu"))]
    assert flow.equal(*draws)
    flat = flow._utils._flatten_dense_tensors([local[0], weight[None]])
    assert flow._utils._unflatten_dense_tensors(flat, [local[0], weight[None]])[1].tolist() == [[1]]
    assert bool(flow.sysconfig.get_cuda_version()) == flow.sysconfig.with_cuda()
    optimizer = flow.optim.Adam(flow.nn.ReLU().parameters())
    optimizer.step()
    assert optimizer.state_dict()["state"] == {"step": 1}

    images, boxes = flow.randn(1, 2, 8, 8), flow.tensor([[0.0, 1, 2, 9, 12]])
    expected = braidflow.roi_align(images, boxes, (3, 4), 0.5, 2, True)
    for found in (
        flow.roi_align(images, boxes, 0.5, 3, 4, 2, True),
        flow._C.roi_align(images, boxes, 0.5, 3, pooled_w=4, sampling_ratio=2, aligned=True),
        flow.roi_align(images, boxes, (3, 4), 0.5, 2, True),
    ):
        assert flow.equal(found, expected)

    rank = flow.env.get_rank()
    for data in (b"", b"a\\0c" * 50_000):
        assert flow._oneflow_internal.cpu_broadcast(data if rank else None, 1) == data
    assert _broadcast_py_object({"rank": rank}, 0) == {"rank": 0}
    assert BalancedRanges(5, 3) == [(0, 2), (2, 4), (4, 5)] and kNone == 0
    assert ExceptionWrapper is flow.utils.data._utils.worker.ExceptionWrapper
    steps = flow._C.global_arange(start=1, end=4, placement=both, sbp=flow.sbp.split(0))
    assert steps.numpy().tolist() == [1, 2, 3]
    with pytest.raises(RuntimeError, match="mix local and global"):
        steps + flow.ones(3)
    assert hasattr(flow._oneflow_internal.autograd.Function.FunctionCtx, "saved_tensors")
"""


def test_oneflows_calls_work_locally_globally_and_in_graphs(shell):
    shell.write("calls.py", PROGRAM)
    result = shell.run("--ranks", "2", "calls.py")
    assert result.returncode == 0, result.stderr


def test_braidflow_alone_keeps_pytorchs_refusals():
    with pytest.raises(RuntimeError, match="bool"):
        1 - flow.tensor([True])
    with pytest.raises(ValueError, match="empty"):
        flow.optim.SGD(torch.nn.ReLU().parameters())
