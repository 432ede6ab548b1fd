import copy
import importlib
import math
import pickle

import numpy as np
import pytest
import torch
from devices import cpu_only, on_every_device
from torch.testing import assert_close

import braidflow as flow
from braidflow import nn
from braidflow.utils import data

pytestmark = on_every_device


@pytest.fixture(autouse=True)
def _seed():
    flow.manual_seed(0)


def test_every_layer_is_a_module_of_both_libraries():
    for name in set(torch.nn.modules.__all__) - {"Container", "NLLLoss2d"}:
        assert issubclass(getattr(nn, name), nn.Module), name
        assert issubclass(getattr(nn, name), getattr(torch.nn, name)), name


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.Linear(4, 2),
        lambda nn: nn.Sequential(nn.Conv1d(3, 2, 1), nn.BatchNorm1d(2), nn.AvgPool2d(2)),
        lambda nn: nn.LSTM(4, 2),
        lambda nn: nn.TransformerEncoderLayer(4, 2, 8, 0.0),
        lambda nn: nn.RMSNorm(4, 1e-5),
        lambda nn: nn.LazyBatchNorm1d(),
    ],
)
def test_layers_compute_as_pytorchs_with_braidflow_tensors(build):
    x, outputs = flow.randn(2, 3, 4), []
    for library in (torch.nn, nn):
        flow.manual_seed(1)
        layer = build(library)
        outputs.append(layer(x))
    assert_close(*outputs)
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer.double()):
        assert isinstance(twin, nn.Module)
        assert {type(p) for p in twin.parameters()} == {nn.Parameter}
        assert {type(b) for b in twin.buffers()} <= {flow.Tensor}


def test_what_the_caller_passes_in_keeps_its_class():
    plain, weight = torch.nn.Linear(1, 1), torch.ones(2)
    nn.Sequential(plain)
    nn.CrossEntropyLoss(weight)
    nn.ParameterList(parameters=[plain.bias])
    assert (type(plain.bias), type(weight)) == (torch.nn.Parameter, torch.Tensor)


def test_a_layer_takes_another_layers_parameter():
    weight = nn.Linear(2, 3).weight
    assert nn.Embedding.from_pretrained(weight).weight.data_ptr() == weight.data_ptr()


def test_state_dicts_hold_the_parameters_and_load_arrays():
    net = nn.Sequential(nn.BatchNorm1d(2), torch.nn.Linear(2, 1))
    state = net.state_dict()
    assert state["0.weight"] is net[0].weight and state["1.bias"] is net[1].bias
    arrays = {key: value.detach().cpu().numpy() * 0 + 3 for key, value in state.items()}
    net.load_state_dict(arrays)
    assert all((value == 3).all() for value in state.values())
    assert isinstance(arrays["0.weight"], np.ndarray)
    with pytest.raises(RuntimeError, match="size mismatch"):
        net.load_state_dict({**arrays, "0.bias": np.ones(5)})


def test_zero_grad_fills_with_zeros():
    layer = nn.Linear(1, 1)
    layer(flow.ones(1)).backward()
    layer.zero_grad()
    assert layer.weight.grad.tolist() == [[0]]


def test_loss_arguments_shift():
    x, labels = flow.randn(3, 2), flow.tensor([0, 1, 1], dtype=flow.int32)
    assert_close(nn.MSELoss("sum")(x, x + 1), flow.tensor(6.0))
    expected = torch.nn.CrossEntropyLoss(ignore_index=0, reduction="sum", label_smoothing=0.1)
    assert_close(nn.CrossEntropyLoss(None, 0, "sum", 0.1)(x, labels), expected(x, labels.long()))
    assert nn.SmoothL1Loss("none", 0.5).beta == 0.5


@cpu_only
@pytest.mark.parametrize(
    ("layer", "ndim"), [(nn.Dropout, 3), (nn.Dropout1d, 3), (nn.Dropout2d, 4), (nn.Dropout3d, 5)]
)
def test_dropout_draws_from_its_generator(layer, ndim):
    x = flow.ones(4, 8, *[2] * (ndim - 2))
    state = flow.get_rng_state()
    first, second = (layer(0.5, False, flow.Generator().manual_seed(1))(x) for _ in range(2))
    assert first.equal(second) and state.equal(flow.get_rng_state())
    assert first.unique().tolist() == [0, 2]
    whole_channels = first.flatten(2).std(2).max() == 0
    assert whole_channels == (layer is not nn.Dropout)
    assert layer(0.5, generator=flow.Generator()).eval()(x).equal(x)


@pytest.mark.parametrize("name", ["Hardshrink", "Softshrink", "Softsign"])
def test_activations_in_place(name):
    leaf = flow.randn(9, requires_grad=True)
    x = leaf.clone()
    assert getattr(nn, name)(inplace=True)(x) is x
    expected = getattr(torch.nn, name)()(leaf)
    assert_close(x, expected)
    assert_close(flow.autograd.grad(x.sum(), leaf), flow.autograd.grad(expected.sum(), leaf))


def test_defaults_that_differ():
    assert nn.ConstantPad1d(1)(flow.ones(1, 1)).tolist() == [[0, 1, 0]]
    assert nn.RMSNorm(2).eps == 1e-5
    assert nn.AvgPool3d(2, divisor_override=0)(flow.ones(1, 1, 2, 2, 2)).item() == 1


def test_pixel_shuffle_with_two_factors():
    x = flow.randn(2, 12, 4, 5)
    y = nn.PixelShuffle(h_upscale_factor=2, w_upscale_factor=3)(x)
    assert_close(y[:, 1, 1::2, 2::3], x[:, 6 + 3 + 2])
    with pytest.raises(ValueError, match="positive factor"):
        nn.PixelShuffle(h_upscale_factor=2)


def test_fused_batch_norm():
    x, addend, fused = flow.randn(4, 2), flow.randn(4, 2), nn.FusedBatchNorm1d(2)
    assert_close(fused(x, addend), (nn.BatchNorm1d(2)(x) + addend).relu())
    state = dict(fused.state_dict())
    assert list(state) == ["weight", "bias", "running_mean", "running_var"]
    assert not nn.FusedBatchNorm1d(2).load_state_dict(state).unexpected_keys


def test_fused_mlp():
    x, mlp = flow.randn(8, 2), nn.FusedMLP(2, [5], 3, [0.5], skip_final_activation=True)
    expected = (x @ mlp.weight_0.T + mlp.bias_0).relu() @ mlp.weight_1.T + mlp.bias_1
    assert not flow.allclose(mlp(x), expected, 1e-3)
    assert_close(mlp.eval()(x), expected)


def test_small_extra_layers():
    x = flow.tensor([[0.5, 0.1]])
    margin = nn.CombinedMarginLoss(2.0, 0.5, 0.1)(x, flow.tensor([0]))
    assert_close(margin, flow.tensor([[math.cos(2 * math.acos(0.5) + 0.5) - 0.1, 0.1]]))
    assert_close(nn.QuickGELU()(x), x / (1 + (-1.702 * x).exp()))
    assert_close(nn.RMSLayerNorm(2, eps=0.12)(x), 2 * x)


@pytest.mark.parametrize(
    "name", ["xavier_uniform_", "xavier_normal_", "kaiming_uniform_", "kaiming_normal_"]
)
def test_initializers_find_the_channels_in_either_format(name):
    options = {"mode": "fan_out"} if "kaiming" in name else {}
    flow.manual_seed(1)
    expected = getattr(torch.nn.init, name)(torch.empty(2, 5, 3, 4), **options).flatten()
    for shape, data_format in (((2, 5, 3, 4), "NCHW"), ((2, 3, 4, 5), "NHWC")):
        flow.manual_seed(1)
        drawn = getattr(nn.init, name)(flow.empty(shape), data_format=data_format, **options)
        assert_close(drawn.flatten(), expected)
    with pytest.raises(ValueError, match="data_format"):
        getattr(flow.empty(2, 2), name)(data_format="HWCN")


@pytest.mark.parametrize("norm_type", [1, 2.0, "inf"])
def test_clipping_matches_pytorch(norm_type):
    ours, theirs = nn.Linear(3, 2), torch.nn.Linear(3, 2)
    for layer in (ours, theirs):
        layer(torch.arange(3.0)).sum().backward()
    norm = nn.utils.clip_grad_norm_(ours.parameters(), 0.5, norm_type)
    assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5, norm_type))
    assert_close(ours.weight.grad, theirs.weight.grad)
    nn.utils.clip_grad_value_(ours.weight, 0.01)
    assert ours.weight.grad.max() == 0.01
    ours.bias.grad.fill_(math.nan)
    with pytest.raises(RuntimeError, match="is nan"):
        nn.utils.clip_grad_norm_(ours.parameters(), 1, norm_type, error_if_nonfinite=True)


@pytest.mark.parametrize(
    ("path", "name", "expected"),
    [
        ("nn.modules.batchnorm", "BatchNorm2d", nn.BatchNorm2d),
        ("nn.modules.module", "Module", nn.Module),
        ("nn.parameter", "Parameter", nn.Parameter),
        ("nn.common_types", "_size_2_t", torch.nn.common_types._size_2_t),
        ("nn.utils.rnn", "pad_sequence", torch.nn.utils.rnn.pad_sequence),
        ("utils.data.dataloader", "default_collate", data.default_collate),
        ("autograd.function", "Function", flow.autograd.Function),
        ("backends.cudnn", "is_available", torch.backends.cudnn.is_available),
        ("linalg", "inv", torch.linalg.inv),
    ],
)
def test_inner_paths_import(path, name, expected):
    assert getattr(importlib.import_module(f"braidflow.{path}"), name) is expected


@cpu_only
@pytest.mark.parametrize("workers", [0, 1])
def test_loader_gives_braidflow_tensors(workers):
    rows = [{"array": np.full(2, i), "pair": (flow.tensor(i), float(i))} for i in range(4)]
    *_, batch = data.DataLoader(rows, batch_size=2, num_workers=workers, prefetch_factor=2)
    assert {type(x) for x in (batch["array"], *batch["pair"])} == {flow.Tensor}
    assert batch["pair"][0].tolist() == [2, 3]


@cpu_only
def test_samplers():
    sampler = data.DistributedSampler(range(3), shuffle=False)
    assert list(sampler) == [0, 1, 2] and isinstance(sampler, data.Sampler)
    assert list(data.DistributedSampler(range(3), 2, 1, shuffle=False)) == [1, 0]
    assert data.Sampler([7]).data_source == [7]
