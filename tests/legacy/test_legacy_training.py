"""Optimizers, views and placements against the same steps in PyTorch."""

import numpy as np
import pytest
import torch
from devices import cpu_only
from legacy_support import close, configured, fixed, leaves, like, normal, variables
from torch.nn import functional as F

import braidflow as flow
from braidflow import typing as tp
from braidflow.errors import FunctionError, VariableError

X, o, split = normal(5, 4), flow.optimizer, flow.distribute.split


def weight(name, shape, **options):
    return flow.get_variable(name, shape, initializer=flow.random_normal_initializer(), **options)


def net(x, **options):
    return (flow.math.tanh(flow.matmul(x, weight("w", (4, 3), **options))) + weight("b", (3,))) ** 2


def plain(w, x):
    return ((torch.from_numpy(x) @ w["w"]).tanh() + w["b"]) ** 2


def sgd(w, g, s, rate, t, name):
    s["v"] = 0.9 * s.get("v", 0) - rate * g
    return w + s["v"]


def adam(w, g, s, rate, t, name, corrected=False):
    s["m"], s["v"] = 0.9 * s.get("m", 0) + 0.1 * g, 0.999 * s.get("v", 0) + 0.001 * g * g
    m, v = (s["m"] / (1 - 0.9**t), s["v"] / (1 - 0.999**t)) if corrected else (s["m"], s["v"])
    return w - rate * m / (v.sqrt() + 1e-8)


def rmsprop(w, g, s, rate, t, name):
    s["m"], s["v"] = 0.9 * s.get("m", 0) + 0.1 * g, 0.9 * s.get("v", 0) + 0.1 * g * g
    return w - rate * g / (s["v"] - s["m"] ** 2 + 1e-8).sqrt()


def lamb(w, g, s, rate, t, name):
    direction = w - adam(w, g, s, 1, t, name, corrected=True)
    return w - rate * direction * w.norm() / direction.norm()


def lars(w, g, s, rate, t, name):
    return sgd(w, g * 0.1 * w.norm() / g.norm(), s, rate, t, name)


def decayed(rule, only):
    return lambda w, g, s, r, t, name: rule(w, g, s, r, t, name) - r * 0.5 * w * (name == only)


RATES = [0.1, 0.02, 0.05]
CLIP = {"grad_clipping": o.grad_clipping.by_global_norm(0.1)}
RULES = {
    "SGD": (o.SGD, {"loss_scale_factor": 128, **CLIP}, sgd),
    "SGDW": (o.SGDW, {"weight_decay": 0.5, "weight_decay_excludes": "b", **CLIP},
             decayed(sgd, "w")),
    "Adam": (o.Adam, {"do_bias_correction": True}, lambda *args: adam(*args, corrected=True)),
    "AdamW": (o.AdamW, {"weight_decay": 0.5, "weight_decay_includes": ["b"]}, decayed(adam, "b")),
    "RMSProp": (o.RMSProp, {"decay_rate": 0.9, "centered": True}, rmsprop),
    "LAMB": (o.LAMB, {"epsilon": 1e-8}, lamb),
    "LARS": (o.LARS, {"lars_coefficient": 0.1}, lars),
    "only b": (o.SGD, {"variables": ["b"]}, lambda w, *a: sgd(w, *a) if a[-1] == "b" else w),
}  # fmt: skip


def check_optimizer(key, mirrored):
    kind, options, rule = RULES[key]
    view = flow.scope.mirrored_view() if mirrored else flow.scope.consistent_view()

    @flow.global_function("train", configured(default_logical_view=view))
    def train(x: like(X)) -> tp.Numpy:
        loss = net(x, distribute=split(1), regularizer=flow.regularizers.l1_l2(0.25, 0.5))
        kind(o.PiecewiseConstantScheduler([0, 1], RATES), **options).minimize(loss)
        return loss

    w, slots = leaves(), {"w": {}, "b": {}}
    for step, rate in enumerate(RATES, 1):
        close(train(X), loss := plain(w, X))
        mean = (loss[:3].mean() + loss[3:].mean()) / 2 if mirrored else loss.mean()
        g = dict(zip(w, torch.autograd.grad(mean, list(w.values())), strict=True))
        g["w"] = g["w"] + (0.25 * w["w"].sign() + 0.5 * w["w"]).detach()
        norm = torch.cat([each.ravel() for each in g.values()]).norm()
        factor = min(0.1 / norm, 1) if "grad_clipping" in options else 1
        w = {n: rule(w[n].detach(), g[n] * factor, slots[n], rate, step, n) for n in w}
        for name, value in variables().items():
            close(value, w[name].requires_grad_(), name)


@pytest.mark.parametrize("key", RULES)
def test_optimizers(on_two_devices, key):
    on_two_devices(check_optimizer, key, False)


@pytest.mark.parametrize("key", ["SGD", "SGDW", "LAMB"])
def test_mirrored_devices_average_their_gradients(on_two_devices, key):
    on_two_devices(check_optimizer, key, True)


def check_idle_rank(mirrored):
    flow.config.cpu_device_num(1)
    view = flow.scope.mirrored_view() if mirrored else flow.scope.consistent_view()

    @flow.global_function("train", configured(default_logical_view=view))
    def train(x: like(X)) -> tp.Numpy:
        o.SGD(fixed()).minimize(loss := net(x))
        return loss

    loss = plain(w := leaves(), X)
    close(train(X), loss)
    loss.mean().backward()
    close(variables()["w"], w["w"] - 0.1 * w["w"].grad)


@cpu_only
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_rank_without_a_device_gets_the_results_too(on_two_devices, mirrored):
    on_two_devices(check_idle_rank, mirrored)


def check_lists():
    @flow.global_function("train", configured(default_logical_view=flow.scope.mirrored_view()))
    def train(x: tp.ListNumpy.Placeholder((5, 4))) -> tp.ListNumpy:
        loss = net(flow.layers.batch_normalization(x, momentum=0.5, center=False, scale=False))
        o.SGD(fixed(), momentum=0).minimize(loss)
        return flow.math.reduce_mean(loss)

    for parts in ([X, X[:2]], [X[1:4], X], [X, X[:2]]):
        w = leaves()
        normalized = [
            F.batch_norm(torch.tensor(p), None, None, None, None, True, 0, 1e-3) for p in parts
        ]
        losses = [plain(w, each.numpy()).mean() for each in normalized]
        close(np.concatenate(train(parts)), torch.stack(losses))
        (sum(losses) / 2).backward()
        close(variables()["w"], w["w"] - 0.1 * w["w"].grad)
        moving = (w["BatchNorm-moving_mean"].detach().numpy() + parts[0].mean(0)) / 2
        close(variables()["BatchNorm-moving_mean"], moving)
    with pytest.raises(AssertionError, match="one for each device"):
        train([X])
    with pytest.raises(AssertionError, match="no more elements"):
        train([X, normal(6, 4)])


def test_mirrored_devices_take_batches_of_any_size(on_two_devices):
    on_two_devices(check_lists)


def check_placed(first, second, options, stages, accumulation):
    x = normal(6, 4)

    def placed(x):
        hints = [{"pipeline_stage_id_hint": n} if stages else {} for n in range(2)]
        with flow.scope.placement("gpu", *first), flow.scope.config(**hints[0]):
            x = flow.math.tanh(flow.matmul(x, weight("w", (4, 3), **options)))
        with flow.scope.placement("cpu", *second), flow.scope.config(**hints[1]):
            return (x + weight("b", (3,))) ** 2

    @flow.global_function("train", configured(num_gradient_accumulation_steps=accumulation))
    def train(x: like(x)) -> tp.Numpy:
        o.SGD(fixed(), momentum=0).minimize([loss := placed(x), loss])
        return loss

    @flow.global_function()
    def predict(x: like(x, batch_axis=None)) -> tp.Numpy:
        return net(x)

    for _ in range(2):
        loss = plain(w := leaves(), x)
        close(train(x), loss)
        loss.mean().backward()
        close(predict(x), plain({name: w[name] - 0.2 * w[name].grad for name in w}, x))


@pytest.mark.parametrize(
    "case",
    [
        (["0:0"], ["0:1"], {}, False, 1),
        (["0:0"], ["0:1"], {}, True, 3),
        (["0:0-1", (1, 2)], ["0:0-1", (2, 1)], {"nd_sbp": ["B", "S(1)"]}, False, 1),
        (["0:0-1"], ["0:1"], {"parallel_distribution": ["S(0)"]}, False, 2),
    ],
)
def test_placements_hierarchies_and_accumulation(on_two_devices, case):
    on_two_devices(check_placed, *case)


def check_shards():
    @flow.global_function()
    def job() -> tp.Numpy:
        return weight("w", (5, 3), distribute=split(0), random_seed=3)

    close(job(), torch.empty(5, 3).normal_(generator=torch.Generator().manual_seed(3)))
    tensor = job._recording().job.tensors["w"]
    return (tensor.to_local() if getattr(tensor, "is_global", False) else tensor).shape[0]


def test_each_rank_holds_its_part_of_a_split_variable(on_two_devices):
    assert on_two_devices(check_shards) in ([5], [3, 2])


def check_overflow(mirrored):
    view = flow.scope.mirrored_view() if mirrored else flow.scope.consistent_view()

    @flow.global_function("train", configured(default_logical_view=view))
    def train() -> tp.ListNumpy:
        w = flow.get_variable("w", (1,), initializer=flow.ones_initializer())
        policy = o.loss_scale.dynamic_loss_scale(2.0**127, multiplier=2)
        o.SGD(fixed(0.125), momentum=0, loss_scale_policy=policy).minimize(w * 4)
        return w

    assert [train()[0].item() for _ in range(5)] == [1, 1, 1, 0.5, 0]


@pytest.mark.parametrize("mirrored", [False, True])
def test_an_overflow_skips_the_step_and_lowers_the_scale(on_two_devices, mirrored):
    on_two_devices(check_overflow, mirrored)


def test_mixed_precision_computes_in_half_and_keeps_float_variables():
    @flow.global_function("train", configured(enable_auto_mixed_precision=True))
    def train(x: like(X)) -> tp.Numpy:
        y = flow.layers.dense(flow.matmul(x, weight("w", (4, 3))), 2, use_bias=False)
        policy = o.loss_scale.static_loss_scale(8)
        o.SGD(fixed(1), loss_scale_policy=policy).minimize(y)
        return y

    hidden = X @ variables()["w"]
    assert train(X).dtype == np.float16 and variables()["Dense-weight"].dtype == np.float32
    np.testing.assert_allclose(variables()["Dense-weight"][0], -hidden.mean(0) / 2, atol=1e-2)


@pytest.mark.parametrize(
    "scheduler, rates",
    [
        (o.PiecewiseScalingScheduler(2, [0, 2], [0.5, 0.25]), [2, 1, 1, 0.5]),
        (o.CosineScheduler(2, 2, alpha=0.5), [2, 1.5, 1, 1]),
        (o.PolynomialSchduler(5, 2, 1, power=2), [5, 2, 1, 1]),
        (o.PolynomialScheduler(4, 2, 0, cycle=True), [4, 2, 0, 1]),
        (o.ExponentialScheduler(1, 2, 0.25), [1, 0.5, 0.25, 0.125]),
        (
            o.ExponentialScheduler(1, 2, 0.25, True, o.warmup.linear(2, 0.5)),
            [0.5, 0.75, 0.25, 0.25],
        ),
        (o.PiecewiseConstantScheduler([2], [2, 1], o.warmup.constant(2, 0.25)), [0.5, 0.5, 2, 1]),
    ],
)
def test_schedules(scheduler, rates):
    @flow.global_function("train")
    def train() -> tp.Numpy:
        o.SGD(scheduler, momentum=0).minimize(w := weight("w", (1,)))
        return w

    close(-np.diff([train()[0] for _ in range(5)]), np.float32(rates))


def mirrored_inside(x):
    with flow.scope.placement("cpu", "0:0-1"), flow.scope.mirrored_view():
        net(x)


@pytest.mark.filterwarnings("ignore:one process")
@pytest.mark.parametrize(
    "kind, body, error, message",
    [
        ("train", net, FunctionError, "must call minimize"),
        ("predict", lambda x: o.SGD(fixed()).minimize(net(x)), FunctionError, "train"),
        ("train", lambda x: o.SGD(fixed()).minimize(x), FunctionError, "depends on no variable"),
        ("train", lambda x: o.SGD(0.1), AssertionError, "takes a scheduler"),
        ("train", lambda x: o.SGD(fixed(), variables=["v"]).minimize(x), VariableError, "'v'"),
        ("train", lambda x: [o.SGD(fixed()).minimize(net(x)) for _ in "12"], VariableError, "two"),
        ("predict", mirrored_inside, FunctionError, "same view"),
    ],
)
def test_misuse_is_named_and_leaves_no_variable(kind, body, error, message):
    @flow.global_function(kind)
    def job(x: like(X)):
        body(x)

    for _ in range(2):
        with pytest.raises(error, match=message):
            job(X)
    assert variables() == {}
