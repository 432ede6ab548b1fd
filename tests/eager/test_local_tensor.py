import copy
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.utils.tensor import from_torch, to_torch


def test_results_stay_braidflow_tensors():
    x = flow.randn(4, 3, requires_grad=True)
    x.sum().backward()
    results = [x + 1, torch.ones(3) * x, x.T, x.data, x.grad, x[0], *x.max(0), *x.chunk(2), *x]
    results += [torch.cat([torch.ones(1, 3), x]), torch.nn.Linear(3, 1)(x), np.float32(2) * x]
    assert {type(result) for result in results} == {flow.Tensor}


def test_the_callers_plain_tensors_keep_their_class():
    x, plain = flow.ones(3), torch.ones(3)
    plain.add_(x)
    plain.to(x)
    torch.add(x, x, out=plain)
    torch.broadcast_tensors(plain, x)
    flow.zeros(3, out=plain)
    flow.div_(plain, 2)
    assert plain.view_as(x)._base is plain
    assert type(flow.as_tensor(plain)) is type(flow.Tensor(plain)) is flow.Tensor
    assert type(plain) is torch.Tensor


def test_another_librarys_subclass_handles_mixed_ops():
    class Other(torch.Tensor):
        pass

    other = torch.ones(2).as_subclass(Other)
    assert type(flow.ones(2) + other) is type(other + flow.ones(2)) is Other


def test_numpy_ignores_autograd_and_shares_memory():
    x = flow.zeros(2, requires_grad=True)
    x.numpy()[0] = 3
    np.array(x)[1] = 4
    assert np.asarray(x, dtype=np.float64).tolist() == [3, 0]


def test_flags_and_layout_of_a_local_tensor():
    x = flow.ones(1)
    assert (x.is_local, x.is_eager) == (True, True)
    assert (x.is_global, x.is_consistent, x.is_lazy) == (False, False, False)
    assert x.device == flow.device("cpu:0") and isinstance(x.device, flow.device)
    for name in ("placement", "sbp"):
        with pytest.raises(RuntimeError, match="local tensor"):
            getattr(x, name)


def test_repr():
    x = flow.tensor([1.0, 2.0], requires_grad=True)
    assert repr(x) == "tensor([1., 2.], dtype=oneflow.float32, requires_grad=True)"
    assert repr(flow.nn.Parameter(x)) == repr(x)
    assert str(x * 2) == "tensor([2., 4.], dtype=oneflow.float32, grad_fn=<scalar_mul_backward>)"
    assert repr(flow.zeros(0, 3)) == "tensor([], size=(0, 3), dtype=oneflow.float32)"
    assert repr(flow.tensor(1)) == "tensor(1, dtype=oneflow.int64)"
    assert "device='meta', size=(2,)" in repr(flow.empty(2, device="meta"))
    assert f"{x.sum():.2f}" == "3.00"


@pytest.mark.parametrize(
    ("make", "dtype", "shape"),
    [
        (lambda: flow.Tensor([[1, 2]]), flow.float32, (1, 2)),
        (lambda: flow.Tensor(np.arange(3)[::-1]), flow.float32, (3,)),
        (lambda: flow.Tensor(2, 3), flow.float32, (2, 3)),
        (lambda: flow.Tensor(flow.Size([2, 3])), flow.float32, (2, 3)),
        (lambda: flow.Tensor(), flow.float32, (0,)),
        (lambda: flow.LongTensor(np.array([1.5])), flow.int64, (1,)),
        (lambda: flow.tensor([np.float64(1)]), flow.float32, (1,)),
        (lambda: flow.tensor(np.float64(1)), flow.float32, ()),
        (lambda: flow.tensor([np.ones(2), np.ones(2)]), flow.float32, (2, 2)),
        (lambda: flow.tensor(np.ones(2)), flow.float64, (2,)),
        (lambda: flow.tensor([np.int32(1)]), flow.int32, (1,)),
        (lambda: flow.tensor(torch.ones(2, requires_grad=True)), flow.float32, (2,)),
        (lambda: flow.normal(0, 1, size=2), flow.float32, (2,)),
        (lambda: flow.zeros_like(torch.ones(2).int()), flow.int32, (2,)),
        (lambda: flow.ones(2, 3).double().new_ones(), flow.float64, (2, 3)),
        (lambda: flow.new_full(torch.ones(1), (2,), 5), flow.float32, (2,)),
        (lambda: flow.ones(2).type(flow.LongTensor), flow.int64, (2,)),
        (lambda: flow.ones(2).type("oneflow.IntTensor"), flow.int32, (2,)),
        (lambda: flow.ones(2).cast(flow.int8), flow.int8, (2,)),
    ],
)
def test_construction(make, dtype, shape):
    made = make()
    assert (type(made), made.dtype, made.shape) == (flow.Tensor, dtype, shape)


def test_bad_construction():
    with pytest.raises(TypeError, match=r"not \(str\)"):
        flow.Tensor("three")
    with pytest.raises(TypeError, match="takes a tensor"):
        flow.nn.Parameter([1.0])
    with pytest.raises(NotImplementedError, match="bfloat16"):
        flow.convert_oneflow_dtype_to_numpy_dtype(flow.bfloat16)


def test_parameters_are_pytorchs_too():
    p = flow.nn.Parameter(torch.ones(2))
    assert isinstance(p, torch.nn.Parameter) and isinstance(p, flow.Tensor)
    assert type(p.detach()) is type(p * 2) is flow.Tensor
    assert not isinstance(p.detach(), flow.nn.Parameter)
    for data in (p, flow.ones(2)):
        rewrapped = torch.nn.Parameter(data)
        assert isinstance(rewrapped, flow.nn.Parameter)
        assert rewrapped.data_ptr() == data.data_ptr()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_class_attributes_and_ties(duplicate):
    p, x = flow.nn.Parameter(flow.ones(2)), flow.arange(3)
    p.note = "kept"
    first, second, y = duplicate([p, p, x])
    assert first is second and type(first) is flow.nn.Parameter
    assert (first.note, first.requires_grad, first.is_leaf) == ("kept", True, True)
    y += 1
    assert (type(y), y.tolist(), x.tolist()) == (flow.Tensor, [1, 2, 3], [0, 1, 2])


def test_torch_save_writes_files_that_torch_load_trusts():
    layer, file = flow.nn.BatchNorm1d(2), io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert type(loaded["running_var"]) is torch.Tensor
    assert torch.equal(loaded["weight"], layer.weight)


def test_exchange_with_torch_shares_memory():
    plain = torch.zeros(2)
    ours = from_torch(plain)
    back = to_torch(ours)
    back += 1
    assert (type(plain), type(ours), type(back)) == (torch.Tensor, flow.Tensor, torch.Tensor)
    assert plain.tolist() == ours.tolist() == [1, 1]


def test_leaves_can_be_initialized_without_no_grad():
    p = flow.nn.Parameter(flow.zeros(2, 2))
    assert p.copy_(np.eye(2)).tolist() == [[1, 0], [0, 1]]
    assert p.uniform_(a=2, b=3).min() >= 2
    assert p.normal_(-9, 0.1).max() < -8
    assert p.trunc_normal_(a=-0.1, b=0.1).abs().max() <= 0.1
    assert flow.allclose(p.orthogonal_() @ p.T, flow.eye(2), 1e-5)
    assert p.is_leaf and p.requires_grad
    with pytest.raises(RuntimeError, match="leaf"):
        p.add_(1)


def test_extra_methods():
    x = flow.randn(2, 3)
    for name in ("gelu", "silu", "mish", "selu", "softplus", "softsign"):
        expected = getattr(torch.nn.functional, name)(to_torch(x))
        assert torch.equal(getattr(x, name)(), expected)
        assert torch.equal(getattr(flow, name)(x), expected)
    assert torch.equal(x.softmax(), x.softmax(1))
    assert torch.equal(x[None].log_softmax(), flow.zeros(1, 2, 3))
    assert torch.equal(x.flip(dims=0), x.flip([0]))
    turned = x.T
    assert turned.contiguous_() is turned and turned.is_contiguous() and turned.equal(x.T)


def test_backward_code_sees_braidflow_tensors():
    seen = []

    class Double(flow.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            seen.extend([grad, grad * 2])
            return grad * 2

    x = flow.ones(2, requires_grad=True)
    x.register_hook(seen.append)
    flow.utils.checkpoint.checkpoint(Double.apply, x).sum().backward()
    assert [type(grad) for grad in seen] == [flow.Tensor] * 3
    assert x.grad.tolist() == [2, 2]


def test_a_recomputed_forward_sees_braidflow_tensors():
    x = flow.randn(3, requires_grad=True)
    y = flow.utils.checkpoint.checkpoint(lambda x: (x * 2).gelu().sum(), x)
    (slope,) = flow.autograd.grad(y, x)
    assert type(slope) is flow.Tensor
    assert slope.equal(flow.autograd.grad((x * 2).gelu().sum(), [x])[0])


def test_a_used_leaf_shows_its_accumulator_unless_it_is_a_parameter():
    x, p = flow.ones(1, requires_grad=True), flow.nn.Parameter(flow.ones(1))
    assert x.grad_fn is None
    (x * p).backward()
    assert x.is_leaf and x.grad_fn.variable is x and p.grad_fn is None
    assert repr(x).endswith("requires_grad=True)")


def test_a_refused_backward_is_a_runtime_error_with_oneflows_name():
    with pytest.raises(RuntimeError, match="scalar outputs") as caught:
        (flow.ones(2, requires_grad=True) * 2).backward()
    assert caught.type.__name__ == "Exception"
    assert type(pickle.loads(pickle.dumps(caught.value))) is caught.type


def test_import_leaves_torch_alone():
    program = """
import sys, torch
owners = torch, torch.Tensor, torch.nn, torch.nn.Module, torch.nn.functional, torch.utils.data
before = [dict(vars(owner)) for owner in owners]
import braidflow
assert all(vars(o)[k] is v for o, old in zip(owners, before) for k, v in old.items())
assert "torch._dynamo" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
