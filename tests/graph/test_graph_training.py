"""Optimizers, schedulers, clipping and autograd inside a graph."""

import copy
import functools

import pytest
import torch
from devices import on_every_device
from graph_helpers import mlp, rows, squared
from torch import nn
from torch.testing import assert_close
from training import (
    Train,
    assert_same_state,
    assert_trains_like_pytorch,
    op_types,
    sgd,
    train_plain,
)

import braidflow as flow

pytestmark = on_every_device


@pytest.mark.parametrize(
    ("kind", "options", "fused"),
    [
        (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True}, True),
        (torch.optim.AdamW, {"maximize": True}, True),
        (torch.optim.AdamW, {"fused": True}, True),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}, False),
        (torch.optim.NAdam, {}, False),
        (torch.optim.Adafactor, {}, False),
        (flow.optim.SGD, {"momentum": 0.9, "dampening": 0.1}, True),
        (flow.optim.AdamW, {"weight_decay": 0.1}, True),
        (flow.optim.RMSprop, {"centered": True}, True),
        (flow.optim.Adagrad, {"lr_decay": 0.1}, True),
        (flow.optim.Adadelta, {}, True),
        (flow.optim.LAMB, {"weight_decay": 0.1}, False),
    ],
)
def test_optimizers_step_as_in_eager_code(kind, options, fused):
    optimizer = functools.partial(kind, lr=0.01, **options)
    graph = assert_trains_like_pytorch(mlp(), squared, rows(5, 5, 3, 5), optimizer)
    assert any(name.endswith("_update") for name in op_types(graph)) == fused


@pytest.mark.parametrize("order", [2.0, 1.0, float("inf")])
def test_several_optimizers_with_groups_schedulers_and_clipping(order):
    def set_up(model):
        clipped = {"clip_grad_max_norm": 0.01, "clip_grad_norm_type": order}
        groups = [{"params": [model[0].weight], "lr": 0.5}, {"params": [model[0].bias], **clipped}]
        first = torch.optim.SGD(groups, lr=0.1, weight_decay=0.1)
        second = torch.optim.AdamW([{"params": model[2].parameters(), **clipped}], lr=0.01)
        return {
            first: torch.optim.lr_scheduler.StepLR(first, 2),
            second: flow.optim.lr_scheduler.CosineDecayLR(second, 5),
        }

    model = mlp()
    reference = copy.deepcopy(model)
    (first, schedule), (second, other) = set_up(model).items()
    graph, plain = Train(model, first, squared, schedule), set_up(reference)
    graph.add_optimizer(second, lr_sch=other)
    for (x,) in rows(5, 5, 5, 5):
        reference.zero_grad()
        squared(reference, x).backward()
        for optimizer, scheduler in plain.items():
            nn.utils.clip_grad_norm_(optimizer.param_groups[-1]["params"], 0.01, order)
            optimizer.step(), scheduler.step()
        graph(x)
        assert_same_state(model, reference)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model, optimizer: optimizer.param_groups[0].update(lr=0.5, betas=(0.5, 0.6)),
        lambda model, optimizer: optimizer.add_param_group({"params": model[2].parameters()}),
        lambda model, optimizer: optimizer.param_groups[0].update(params=[*model[2].parameters()]),
        lambda model, optimizer: model[0].bias.requires_grad_(False),
        lambda model, optimizer: optimizer.state.clear(),
        lambda model, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
        lambda model, optimizer: optimizer.register_step_post_hook(
            lambda *_: model[0].bias.data.zero_()
        ),
        lambda model, optimizer: model[0].weight.register_hook(lambda grad: -grad),
        lambda model, optimizer: model[1].register_forward_hook(lambda m, x, y: y * 3),
    ],
)
def test_edits_between_calls_take_effect(edit):
    model, batches = mlp(), rows()
    reference = copy.deepcopy(model)
    ours, theirs = (torch.optim.Adam(m[0].parameters(), lr=0.1) for m in (model, reference))
    graph = Train(model, ours, squared)
    for index, batch in enumerate(batches):
        if index == 1:
            edit(model, ours), edit(reference, theirs)
        reference.zero_grad()
        assert_close([graph(*batch)], train_plain(reference, theirs, squared, [batch]))
    assert_same_state(model, reference)


def test_a_plateau_scheduler_is_left_to_the_program():
    model = mlp()
    optimizer = sgd(model.parameters())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    Train(model, optimizer, squared, scheduler)(torch.randn(2, 4))
    assert scheduler.last_epoch == 0


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, factor):
        ctx.save_for_backward(x, weight)
        ctx.factor = factor
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight * ctx.factor, (grad * x).sum(0).sign(), None


def custom_function(model, x):
    return Scaled.apply(model(x), model[2].bias, 3.0).square().sum()


def two_backward_calls(model, x):
    model(x).sum().backward()
    return squared(model, x * 2)


def gradient_penalty(model, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().sum()


def hooked_activation(model, x):
    hidden = model[0](x)
    hidden.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return squared(model[1:], hidden)


def weight_penalty(model, x):
    return squared(model, x) + sum(parameter.abs().sum() for parameter in model.parameters())


def substituted_weights(model, x):
    doubled = {name: parameter * 2 for name, parameter in model.named_parameters()}
    return torch.func.functional_call(model, doubled, (x,)).sum()


def common_losses(model, x):
    y, labels, weight = model(x), torch.tensor([0, 1, 2, 0, 1]), torch.tensor([1.0, 2.0, 3.0])
    return (
        nn.functional.cross_entropy(y, labels, weight, label_smoothing=0.1)
        + nn.functional.binary_cross_entropy(y.sigmoid(), torch.ones(5, 3))
        + torch.cdist(y, -y).mean()
        + torch.distributions.Normal(y, 1.0, validate_args=False).rsample().square().mean()
    )


def detached_target(model, x):
    with torch.no_grad():
        target = model(x.flip(0))
    return (model(x) - target).square().mean() + model(x).detach().sum()


@pytest.mark.parametrize(
    "loss_of",
    [
        *(custom_function, two_backward_calls, gradient_penalty),
        *(hooked_activation, weight_penalty, detached_target, substituted_weights, common_losses),
    ],
)
def test_autograd_features(loss_of):
    assert_trains_like_pytorch(mlp(), loss_of, rows())


def test_a_custom_function_given_the_real_parameter():
    model, batches = mlp(), rows()
    reference = copy.deepcopy(model)
    expected = train_plain(reference, sgd(reference.parameters()), custom_function, batches)
    graph = Train(model, sgd(model.parameters()), lambda block, x: custom_function(model, x))
    assert_close([graph(*batch) for batch in batches], expected)
    assert_same_state(model, reference)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_gradients_can_be_edited_and_returned_in_build(clip):
    def step(model, x):
        model.zero_grad()
        squared(model, x).backward()
        clip(model.parameters(), 0.01)
        return model[0].weight.grad

    class Clipping(Train):
        def build(self, x):
            return step(self.model, x)

    model = mlp()
    reference = copy.deepcopy(model)
    graph, optimizer = Clipping(model, sgd(model.parameters()), None), sgd(reference.parameters())
    for (x,) in rows():
        assert_close(graph(x), step(reference, x))
        optimizer.step()
    assert_same_state(model, reference)


def test_vmap_is_recorded_as_the_ops_on_whole_tensors():
    def loss_of(model, x):
        products = torch.vmap(lambda row, own: (row * own[:3]).sum())(model(x), x * 2)
        return products.square().mean() + torch.vmap(torch.sum)(next(model.parameters())).prod()

    assert_trains_like_pytorch(mlp(), loss_of, rows(4, 5, 6))
