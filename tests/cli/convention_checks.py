"""What `import oneflow` changes in sorting and layers. `test_conventions.py` runs it on 2 ranks."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import braidflow
import oneflow as flow
from oneflow import nn

EVERYONE, B, S = flow.placement.all("cpu"), flow.sbp.broadcast, flow.sbp.split
KEYS = np.random.RandomState(0).randint(0, 3, (3, 51))
UP, DOWN = np.argsort(KEYS, kind="stable"), np.argsort(-KEYS, kind="stable")


def plain(x):
    return torch.tensor(x.numpy())


def orders(x):
    """Return pairs of indices and what they must be."""
    return [
        (flow.sort(x)[1], UP),
        (flow.argsort(x, descending=True), DOWN),
        (flow.topk(x, 20).indices, DOWN[:, :20]),
        (x.sort(1, True).indices, DOWN),
        (x.argsort(), UP),
        (flow._C.topk(x, 9)[1], DOWN[:, :9]),
        (x.topk(20, largest=False)[1], UP[:, :20]),
        (x.t().topk(99, dim=0)[1], DOWN.T),
    ]


@pytest.mark.parametrize("dtype", [flow.int64, flow.float32])
@pytest.mark.parametrize("layout", [{}, {"placement": EVERYONE, "sbp": S(1)}])
def test_ties_stay_in_order(dtype, layout):
    x = flow.tensor(KEYS, dtype=dtype, **layout)
    in_graph = nn.Graph.trace(lambda x: [found for found, _ in orders(x)])(x)
    for (eager, expected), compiled in zip(orders(x), in_graph, strict=True):
        assert eager.tolist() == compiled.tolist() == expected.tolist()


def test_results_go_to_out():
    x, out = flow.tensor([2.0, 1, 2]), (flow.empty(0), flow.empty(0, dtype=flow.int64))
    assert flow.sort(x, out=out).indices is out[1]
    assert [each.tolist() for each in out] == [[1, 2, 2], [1, 0, 2]]
    assert flow.topk(x, 2, out=out).values is out[0]
    assert [each.tolist() for each in out] == [[2, 2], [0, 2]]
    assert flow.argsort(x, out=out[1]).tolist() == [1, 0, 2]
    with pytest.raises(ValueError, match="own dtype"):
        flow.sort(x, out=out[::-1])


def test_topk_has_a_gradient_and_refuses_a_negative_count():
    x = flow.tensor([1.0, 2, 2, 2], requires_grad=True)
    x.topk(2).values.sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 0]
    with pytest.raises(ValueError, match="at least 0"):
        flow.topk(x, -1)


@pytest.fixture
def nhwc(monkeypatch):
    monkeypatch.setenv("ONEFLOW_ENABLE_NHWC", "1")
    torch.manual_seed(0)


def test_pytorch_is_unchanged(nhwc):
    assert braidflow.topk is torch.topk and "topk" not in vars(torch.Tensor)
    assert torch.nn.Conv2d(2, 5, 3).weight.shape == (5, 2, 3, 3)
    assert torch.nn.MaxPool2d(2)(flow.ones(1, 4, 4, 2)).shape == (1, 4, 2, 1)


def network(layers):
    return layers.Sequential(
        layers.Conv2d(4, 6, (3, 2), padding=1, groups=2, padding_mode="reflect"),
        layers.BatchNorm2d(6),
        layers.MaxPool2d(2, ceil_mode=True),
        layers.Conv2d(6, 3, 1),
        layers.AvgPool2d(2, 1),
    )


def last(x):
    return x.detach().movedim(1, -1).contiguous() if x.ndim == 4 else x.detach()


@pytest.mark.parametrize("mode", ["eager", "graph", "global eager", "global graph"])
def test_a_network_trains_with_channels_last(nhwc, mode):
    def step(model, x):
        (y := model(x)).square().mean().backward()
        return y

    class Train(nn.Graph):
        def build(self, x):
            return step(self.model, x)

    model, reference, x = network(nn), network(torch.nn), torch.randn(5, 4, 7, 6)
    model.load_state_dict({name: last(value) for name, value in reference.state_dict().items()})
    batch, graph = flow.tensor(last(x).numpy()), Train()
    if "global" in mode:
        model, batch = model.to_global(EVERYONE, B), batch.to_global(EVERYONE, B)
        batch = batch.to_global(sbp=S(0))
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference))
    graph.model = model
    graph.add_optimizer(ours)
    for _ in range(2):
        y = graph(batch) if "graph" in mode else step(model, batch)
        assert_close(plain(y), last(step(reference, x)))
        for optimizer in (theirs,) if "graph" in mode else (theirs, ours):
            optimizer.step(), optimizer.zero_grad()
    for name, value in reference.state_dict().items():
        assert_close(plain(model.state_dict()[name]), last(value))


def test_a_layer_keeps_the_order_that_it_was_made_with(monkeypatch):
    class Pool(nn.modules.pooling.MaxPool2d):
        pass

    x, first = flow.arange(32.0).reshape(1, 4, 4, 2), nn.MaxPool2d(2)
    monkeypatch.setenv("ONEFLOW_ENABLE_NHWC", "1")
    pool, norm = Pool(2, return_indices=True), nn.FusedBatchNorm2d(2).eval()
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm2d(2))).eval()
    assert first(x).shape == (1, 4, 2, 1)
    monkeypatch.setenv("ONEFLOW_ENABLE_NHWC", "0")
    values, indices = copy.deepcopy(pool)(x)
    assert values.tolist() == indices.tolist() == [[[[10, 11], [14, 15]], [[26, 27], [30, 31]]]]
    close = functools.partial(assert_close, atol=1e-3, rtol=0)
    close(pickle.loads(pickle.dumps(norm))(x, addend=x - 9), (2 * x - 9).relu())
    close(synced(x), x)
    with pytest.raises(RuntimeError, match=r"takes \(N, H, W, C\)"):
        pool(x[0])


def test_initializers_find_the_fans_of_a_channels_last_weight(nhwc):
    weight = nn.Conv2d(100, 64, 3).weight
    assert weight.shape == (64, 3, 3, 100) and type(weight) is nn.Parameter
    assert weight.abs().max().item() == pytest.approx(900**-0.5, rel=0.01)
    nn.init.kaiming_normal_(weight, mode="fan_out")
    assert weight.std().item() == pytest.approx((2 / (64 * 9)) ** 0.5, rel=0.02)


@pytest.mark.parametrize(
    ("name", "value", "unused"),
    [
        ("ONEFLOW_DISABLE_VIEW", "true", "cosh"),
        ("ONEFLOW_DRY_RUN", "", "sinh"),
        ("ONEFLOW_DEBUG_KERNEL_SYNC_CHECK_NUMERICS", "1", "acos"),
        ("ONEFLOW_DATA_FILE_SYSTEM_TYPE", "hdfs", "asin"),
    ],
)
def test_a_variable_set_after_the_import_is_refused(monkeypatch, name, value, unused):
    monkeypatch.setenv(name, value)
    with pytest.raises(NotImplementedError, match=f"{name}={value} is not supported"):
        getattr(flow, unused)


def test_padded_pooling_and_the_batch_norm_function_with_channels_last(nhwc):
    assert (nn.AvgPool2d(2, 1, 1)(flow.ones(1, 2, 2, 1)) == 1).all()
    x, mean, variance = torch.randn(2, 3, 3, 3), torch.randn(3), torch.rand(3) + 1
    found = nn.functional.batch_norm(flow.tensor(last(x).numpy()), mean, variance)
    assert_close(plain(found), last(torch.nn.functional.batch_norm(x, mean, variance)))
