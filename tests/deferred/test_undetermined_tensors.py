"""OneFlow 0.4's `Tensor(...)`, which is a description until its first use."""

import copy
import io
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from training import B, S, everyone

import braidflow as flow
from braidflow._oneflow.alias.names import MODULES
from braidflow._tensor.first_use import WAITING

inner = SimpleNamespace(**MODULES["framework.tensor"])

LARGE = (4096, 4096)


@pytest.mark.parametrize("shape", [(2, 3), (1 << 20, 1 << 20)])
def test_descriptions_and_fills_leave_it_undetermined(shape):
    x = flow.Tensor(*shape, dtype=flow.float64)
    assert (x.shape, x.size(), x.ndim, x.numel()) == (shape, shape, 2, math.prod(shape))
    assert (x.dtype, x.device, x.grad) == (flow.float64, flow.device("cpu"), None)
    assert x.is_leaf and not (x.is_cuda or x.is_lazy or x.is_consistent or x.requires_grad)
    assert x._undetermined_tensor.data_initializer == flow.empty_initializer(dtype=flow.float64)
    x.requires_grad = True
    x.uniform_().kaiming_normal_().kaiming_uniform_().xavier_normal_().xavier_uniform_()
    flow.nn.init.normal_(x, 1, 2)
    assert x._undetermined_tensor.data_initializer == flow.random_normal_initializer(1, 2)
    x.fill_(3)
    assert x._undetermined_tensor.data_initializer == flow.constant_initializer(3)
    assert x._undetermined_tensor.requires_grad
    assert not x.is_determined and x._local_or_consistent_tensor is None


class Double(flow.nn.Graph):
    def build(self, x):
        return x * 2


USES = [
    lambda x: x.determine(), lambda x: x.numpy(), lambda x: x[0].tolist(), lambda x: x.data,
    lambda x: x.detach(), lambda x: x.copy_(x), lambda x: x[0], repr, lambda x: flow.ones(1) + x,
    lambda x: flow.cat([x, x]), copy.deepcopy, pickle.dumps, lambda x: torch.save(x, io.BytesIO()),
    lambda x: Double()(x), flow.nn.Parameter, lambda x: x.to_global(everyone(), B),
]  # fmt: skip


@pytest.mark.parametrize("shape", [(2, 3), LARGE])
@pytest.mark.parametrize("use", USES)
def test_any_use_determines(use, shape):
    x = flow.Tensor(*shape).normal_().fill_(2)
    use(x)
    assert x.is_determined and x._undetermined_tensor is None
    assert x._local_or_consistent_tensor.min() == x.max() == 2
    assert type(x) is flow.Tensor and not vars(x)


def test_nothing_else_can_tell():
    data = np.arange(6).reshape(2, 3)
    x, other = flow.Tensor(data), torch.zeros(2, 3)
    assert x._undetermined_tensor.numpy_data.dtype == np.float32
    data[0, 0] = 9
    other.data = x
    assert type(x) is flow.Tensor and other.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert flow.Tensor([1, 2]).resize_(100).shape == (100,)
    flow.manual_seed(0)
    drawn = flow.Tensor(3, 3).normal_()
    flow.manual_seed(0)
    assert flow.equal(drawn, flow.empty(3, 3).normal_())


def test_ops_stop_looking_once_no_tensor_waits():
    before = set(WAITING)
    used, dropped = flow.Tensor(2), flow.Tensor(2)
    assert len(WAITING - before) == 2
    del dropped
    used.determine()
    assert before >= WAITING


@pytest.mark.parametrize(
    ("method", "argument"),
    [
        ("set_placement", flow.placement("cpu", [0])), ("set_sbp", B), ("set_is_consistent", True),
        ("set_is_lazy", True), ("set_data_initializer", None), ("determine", None),
    ],
)  # fmt: skip
def test_setters_need_an_undetermined_tensor(method, argument):
    x = flow.Tensor(2)
    x.determine()
    with pytest.raises(AssertionError, match=method):
        getattr(x, method)(argument)


def test_lazy_and_consistent_are_not_ignored():
    x = flow.Tensor(2)
    x.set_is_lazy(True)
    assert x.is_lazy
    with pytest.raises(RuntimeError, match="job"):
        x.determine()
    with pytest.raises(ValueError, match="placement"):
        flow.Tensor(2, is_consistent=True).determine()


def become_global():
    x = flow.Tensor(np.arange(5), requires_grad=True)
    x.set_placement(everyone())
    assert x.placement == everyone() and not x.is_consistent
    x.set_sbp(S(0))
    x.set_is_consistent(True)
    assert x.is_consistent and x.sbp == (S(0),) and x.requires_grad and not x.is_determined
    for shape in (5, 3), LARGE:
        y = flow.Tensor(*shape, placement=everyone(), is_consistent=True)
        y.set_data_initializer(flow.constant_initializer(7))
        y.set_sbp(S(1))
        assert not y.normal_().fill_(4).is_determined
        assert y.min().item() == y.max().item() == 4 and y.is_determined
    return x.to_local().tolist(), x.is_determined


def test_setters_make_a_global_tensor(four_ranks):
    assert four_ranks(become_global) == [([0, 1], True), ([2], True), ([3], True), ([4], True)]


def test_determining_initializers():
    def doubled(tensor):
        return inner._numpy_initializer_for_determining(tensor) * 2

    assert (flow.Tensor([1, 2], determining_initializer=doubled) + 1).tolist() == [3, 5]
    x = flow.Tensor(2, data_initializer=flow.ones_initializer())
    assert x._determining_initializer is inner._default_initializer_for_determining
    x.determine(lambda tensor: inner._default_initializer_for_determining(tensor) + 4)
    assert x.is_determined and x.tolist() == [5, 5]
    with pytest.raises(TypeError, match="not a tensor"):
        flow.Tensor(2).determine(lambda tensor: 3)


def test_inner_names():
    described = inner.UndeterminedTensor(iter([2, 3]), flow.int32)
    assert isinstance(described.shape, flow.Size) and described.shape == (2, 3)
    assert described.device == flow.device("cpu") and described.numpy_data is None
    assert described.data_initializer.HasField("empty_conf")
    data = np.array([1.5, 2.5])
    assert inner._input_args_is_numpy(data) and not inner._input_args_is_numpy(data, data)
    assert inner._input_args_is_tuple_or_list([1]) and not inner._input_args_is_tuple_or_list(1, 2)
    made = inner._initialized_job(shape=(2,), dtype=flow.int32, numpy_data=data)
    assert made.is_determined and made.is_local and made.tolist() == [1, 2]
    assert flow.convert_oneflow_dtype_to_numpy_dtype(flow.int32) is np.int32
    assert flow.convert_numpy_dtype_to_oneflow_dtype(np.dtype("float16")) is flow.float16
    x = flow.Tensor()
    x._construct_with_data([[1, 2]], dtype=flow.int64)
    assert not x.is_determined and x.dtype == flow.int64 and x.tolist() == [[1, 2]]
    x._construct_determined_tensor_with_numpy(
        dtype=flow.float64, requires_grad=True, numpy_data=data
    )
    assert x.is_determined and x.requires_grad and x.tolist() == [1.5, 2.5]


@pytest.mark.parametrize(
    "make",
    [
        lambda: flow.Tensor("2"), lambda: flow.Tensor(2, colour=1), lambda: flow.Tensor([1], 2),
        lambda: flow.Tensor(2, data_initializer=1),
        lambda: flow.Tensor([1], data_initializer=flow.ones_initializer()),
    ],
)  # fmt: skip
def test_other_arguments_are_type_errors(make):
    with pytest.raises(TypeError):
        make()


SHAPE = (64, 32, 3, 3)


@pytest.mark.parametrize(
    ("make", "mean", "variance", "reach"),
    [
        (flow.zeros_initializer, 0, 0, 0),
        (lambda: flow.constant_initializer(3, flow.int32), 3, 0, 0),
        (lambda: flow.random_uniform_initializer(1, 3), 2, 1 / 3, 1),
        (lambda: flow.random_uniform_initializer(0, 3, flow.int32), 1, 2 / 3, 1),
        (lambda: flow.random_normal_initializer(1, 2), 1, 4, 12),
        (lambda: flow.truncated_normal_initializer(1, 2), 1, 4 * 0.7737, 4),
        (lambda: flow.variance_scaling_initializer(2), 0, 2 / 288, 0.19),
        (lambda: flow.variance_scaling_initializer(1, "fan_out", "random_normal", "NHWC"),
         0, 1 / 6144, 1),
        (flow.glorot_uniform_initializer, 0, 2 / 864, 0.084),
        (flow.glorot_normal_initializer, 0, 2 / 864, 1),
        (lambda: flow.kaiming_initializer(SHAPE), 0, 2 / 288, 1),
        (lambda: flow.kaiming_initializer(SHAPE, "random_uniform", "fan_out"), 0, 2 / 576, 0.103),
    ],
)  # fmt: skip
def test_initializers(make, mean, variance, reach):
    flow.manual_seed(0)
    x = flow.Tensor(*SHAPE, data_initializer=make()).numpy()
    assert x.mean() == pytest.approx(mean, abs=0.04 * variance**0.5)
    assert x.var() == pytest.approx(variance, rel=0.04)
    assert abs(x - mean).max() <= reach


def test_bad_initializer_arguments_are_named():
    with pytest.raises(ValueError, match="mode"):
        flow.variance_scaling_initializer(mode="fan")
    with pytest.raises(ValueError, match="minval"):
        flow.random_uniform_initializer(2, 1)
    with pytest.raises(ValueError, match="floating"):
        flow.Tensor(2, dtype=flow.int32, data_initializer=flow.random_normal_initializer())
