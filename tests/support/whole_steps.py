"""Ordinary PyTorch step functions, and a comparison of each, traced, with itself run eagerly.

A maker takes `place`, which lays a model out, and returns the function with the objects whose state
is compared after every call.
"""

import copy
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler, swa_utils
from torch.testing import assert_close
from training import whole

import braidflow as flow


def net(outputs=3, inputs=4):
    layers = [nn.Sequential(nn.Linear(inputs, 6), nn.Tanh()), nn.Linear(6, outputs)]
    return nn.Sequential(*layers)


def usual(place):
    model = place(net())
    optimizer = AdamW(model.parameters(), lr=0.05)
    scheduler = lr_scheduler.StepLR(optimizer, 2, 0.5)

    def step(x, y):
        optimizer.zero_grad()
        logits = model(x)
        loss = F.cross_entropy(logits, y)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.4)
        optimizer.step()
        scheduler.step()
        return loss.detach(), norm, (logits.argmax(1) == y).sum()

    return step, [model, optimizer, scheduler]


def clearing_last(place):
    model = place(net())
    optimizer = SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        model.zero_grad()
        return loss.item()

    return step, [model, optimizer]


def never_clearing(place):
    model = place(net())
    optimizer = SGD(model.parameters(), lr=0.1)

    def step(x, y):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    return step, [model]


def filling_with_zeros(place):
    model = place(net())
    optimizer = flow.optim.Adam(model.parameters(), lr=0.05)

    def step(x, y):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, [model]


def only_backward(place):
    model = place(net())
    return lambda x, y: F.cross_entropy(model(x), y).backward(), [model]


def without_optimizer(place):
    model = place(net())

    def step(x, y):
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            for param in model.parameters():
                param -= 0.1 * param.grad
                param.grad.zero_()

    return step, [model]


def gan(place):
    generator, critic = place(net(4)), place(net(1))
    optimizers = {
        "generator": Adam(generator.parameters(), lr=0.05),
        "critic": SGD(critic.parameters(), lr=0.3),
    }

    def step(x, y):
        fake = generator(x.flip(1))
        optimizers["critic"].zero_grad()
        first = F.softplus(-critic(x)).mean() + F.softplus(critic(fake.detach())).mean()
        first.backward()
        optimizers["critic"].step()

        optimizers["generator"].zero_grad()
        second = F.softplus(-critic(fake)).mean()
        second.backward()
        optimizers["generator"].step()
        return first.detach(), second.detach()

    return step, [generator, critic, *optimizers.values()]


def weight_average(place):
    model = net()
    average = place(copy.deepcopy(model).requires_grad_(False))
    optimizer = SGD(place(model).parameters(), lr=0.5)

    def step(x, y):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for mean, param in zip(average.parameters(), model.parameters(), strict=True):
                param.clamp_(-0.4, 0.4)
                mean.lerp_(param, 0.25)
        return model[1].bias.detach().clone()

    return step, [model, average]


def twice(place):
    model = place(net())
    optimizer = Adam(model.parameters(), lr=0.05)

    def step(x, y):
        features = x.t().tanh().t()[:, :4]
        for _ in range(2):
            optimizer.zero_grad()
            F.cross_entropy(model(features), y).backward()
            optimizer.step()
            features.mul_(0.5)

    return step, [model, optimizer]


def one_optimizer_for_each_half(place):
    model = place(net())
    first, second = SGD(model[0].parameters(), lr=0.2), AdamW(model[1].parameters(), lr=0.05)

    def step(x, y):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for optimizer in (first, second):
            optimizer.step()

    return step, [model]


def scaled(place):
    model = place(net())
    optimizer = AdamW(model.parameters(), lr=0.05)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.8)
    scaler = torch.amp.GradScaler(next(model.parameters()).device.type, growth_interval=2)

    def step(x, y):
        optimizer.zero_grad()
        # The third batch has six rows, and overflows in the last.
        overflow = torch.where(torch.ones_like(y).cumsum(0) == 6, 1e36, 1.0)
        loss = (F.cross_entropy(model(x), y, reduction="none") * overflow).mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
        return scaler.get_scale()

    return step, [model, optimizer, scheduler, scaler]


def on_plateau(place):
    model = place(net())
    optimizer = SGD(model.parameters(), lr=0.5)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        for group in optimizer.param_groups:
            nn.utils.clip_grad_norm_(group["params"], 0.5)
        optimizer.step()
        scheduler.step(loss.item())

    return step, [model, optimizer, scheduler]


def gradient_penalty(place):
    generator, critic = place(net(4)), place(net(1))
    first, second = Adam(critic.parameters(), lr=0.05), SGD(generator.parameters(), lr=0.3)

    def step(x, y):
        for param in critic.parameters():
            param.requires_grad = True
        critic.zero_grad()
        mixed = (0.3 * x + 0.7 * generator(x).detach()).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        ((slope.norm(dim=1) - 1).square().mean() - critic(x).mean()).backward()
        first.step()

        critic.requires_grad_(False)
        generator.zero_grad()
        loss = -critic(generator(x)).mean()
        loss.backward()
        second.step()
        return loss.item()

    flags = SimpleNamespace(state_dict=lambda: [p.requires_grad for p in critic.parameters()])
    return step, [generator, critic, flags]


def average_in_a_hook(place):
    model = net()
    average = place(copy.deepcopy(model).requires_grad_(False))
    optimizer = AdamW(place(model).parameters(), lr=0.05)

    @torch.no_grad()
    def hook(*_):
        for mean, param in zip(average.parameters(), model.parameters(), strict=True):
            mean.lerp_(param, 0.5)
        optimizer.zero_grad()

    optimizer.register_step_post_hook(hook)

    def step(x, y):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        return average(x)

    return step, [model, average]


def averaged_model(place):
    model = net()
    average = swa_utils.AveragedModel(model)
    place(average.module)
    optimizer = SGD(place(model).parameters(), lr=0.5)

    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        average.update_parameters(model)

    return step, [model, average]


def options_that_the_step_computes(place):
    model = place(net())
    optimizer = Adam(model.parameters(), lr=torch.tensor(0.1))

    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"].mul_(0.5)
            group["betas"] = (x.sigmoid().mean().item(), 0.9)

    return step, [model, optimizer]


def shared_by_two_optimizers(place):
    model = place(net())
    optimizers = [Adam(model[1].parameters(), lr=0.05), Adam(model.parameters(), lr=0.02)]

    def step(x, y):
        for optimizer in optimizers:
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    return step, [model, *optimizers]


MAKERS = [
    *(gradient_penalty, average_in_a_hook, averaged_model, options_that_the_step_computes),
    *(usual, clearing_last, never_clearing, filling_with_zeros, only_backward, gan),
    *(weight_average, twice, one_optimizer_for_each_half, scaled, on_plateau),
]


def batches(*rows):
    return [(torch.randn(count, 4), torch.randint(3, (count,))) for count in rows]


def plain(value):
    if isinstance(value, nn.Module):
        return plain([value.state_dict(), [param.grad for param in value.parameters()]])
    if hasattr(value, "state_dict"):
        return plain(value.state_dict())
    if isinstance(value, dict):
        return {key: plain(x) for key, x in value.items() if not isinstance(x, str)}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    return whole(value).clone() if isinstance(value, torch.Tensor) else value


def assert_traces_like_eager(maker, calls=None, place=None, spread=None, configure=None):
    """Compare what each call returns and leaves. Returns the graph."""
    torch.manual_seed(0)
    calls = calls or batches(5, 5, 6, 5, 4)
    torch.manual_seed(1)
    eager, theirs = maker(lambda model: model)
    torch.manual_seed(1)
    function, ours = maker(place or (lambda model: model))
    graph = flow.nn.Graph.trace(function)
    if configure is not None:
        configure(graph)
    for arguments in calls:
        expected = plain([eager(*arguments), theirs])
        found = plain([graph(*(spread(arguments) if spread else arguments)), ours])
        assert_close(found, expected, rtol=1e-4, atol=1e-5)
    return graph
