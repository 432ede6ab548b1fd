"""What `build` does with `param.grad` happens once, to the whole step's unscaled gradients."""

import copy

import pytest
import step_losses
import torch
from devices import on_every_device
from layouts import Settings
from step_losses import Tagger, tagged_batch
from torch import nn
from torch.testing import assert_close
from training import S, assert_same_state, op_types, sgd, whole

import braidflow as flow
from braidflow._compiler.ir.job import op_type
from braidflow.errors import GraphSetupError
from braidflow.parallel import lay_out

pytestmark = on_every_device
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def backward(model, *batch):
    step_losses.mean_of_sequences(model, *batch).backward()


def torch_norm(model, *batch):
    backward(model, *batch)
    return nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def flow_norm(model, *batch):
    backward(model, *batch)
    return flow.nn.utils.clip_grad_norm_(model.parameters(), 0.3, norm_type="inf")


def by_value(model, *batch):
    backward(model, *batch)
    nn.utils.clip_grad_value_(model.parameters(), 0.05)
    return model.embed.weight.grad.abs().sum()


def by_hand(model, *batch):
    backward(model, *batch)
    with torch.no_grad():
        for p in model.parameters():
            p.grad = p.grad.sign() * p.norm() / 50
        model.position.weight.grad = None
        model.layers[1][0].bias.grad[:2] = 0
    return model.layers[0][0].bias.grad.sum()


def two_backward_passes(model, tokens, labels):
    backward(model, tokens, labels)
    backward(model, tokens.flip(1), labels)
    first = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    backward(model, tokens, labels.flip(1))
    return first + nn.utils.clip_grad_norm_(model.parameters(), 2.0)


def assigned(model, *batch):
    loss, params = step_losses.mean_of_sequences(model, *batch), list(model.parameters())
    for p, grad in zip(params, torch.autograd.grad(loss, params), strict=True):
        p.grad = grad
    return loss.detach()


def sharpness_aware(model, *batch):
    norm, params = torch_norm(model, *batch), list(model.parameters())
    with torch.no_grad():
        steps = [p.grad * 0.3 for p in params]
        for p, step in zip(params, steps, strict=True):
            p.add_(step)
            p.grad = None
    backward(model, *batch)
    with torch.no_grad():
        for p, step in zip(params, steps, strict=True):
            p.sub_(step)
    return norm


def graph_of(model, step, settings, exact=True):
    graph = settings.graph(model, sgd(model.parameters()))
    graph.config.set_gradient_accumulation_steps(settings.accumulate, exact=exact)
    graph.build = lambda *batch: step(graph.model, *batch)
    return graph


def compare(step, settings, exact=True):
    torch.manual_seed(0)
    model, mesh = Tagger(), settings.mesh()
    reference = copy.deepcopy(model)
    patterns = {"layers.0.0.*": S(0), "layers.1.0.weight": S(1)} if settings.tensor > 1 else None
    graph = graph_of(lay_out(model, mesh, patterns), step, settings, exact)
    optimizer = sgd(reference.parameters())
    for batch in map(tagged_batch, (6, 6, 5) if exact else (6, 6)):
        optimizer.zero_grad()
        expected = step(reference, *batch)
        optimizer.step()
        got = whole(graph(*map(mesh.batch, batch)))
        assert got.shape == (settings.accumulate,) * (settings.accumulate > 1)
        assert_close(got.mean(), whole(expected), **CLOSE)
    assert_same_state(model, reference, **CLOSE)
    moves = [op for op in graph._compiled_job.ops if "transfer" in op_type(op)]
    return sum(op.origin.phase == "update" and op.inputs[0].spec.ndim > 1 for op in moves)


ONCE = [torch_norm, flow_norm, by_value, by_hand, two_backward_passes, assigned]


@pytest.mark.parametrize("step", [*ONCE, sharpness_aware])
def test_with_accumulation_a_loss_scale_and_any_layout(two_ranks, step):
    compare(step, Settings(scale=True))
    two_ranks(compare, step, Settings(data=2, zero=2, accumulate=2, scale=True))
    two_ranks(compare, step, Settings(pipeline=2, accumulate=3))


@pytest.mark.parametrize("step", ONCE)
def test_with_averaged_micro_batches(two_ranks, step):
    two_ranks(compare, step, Settings(pipeline=2, accumulate=2, scale=True), False)


@pytest.mark.parametrize("step", [torch_norm, flow_norm])
@pytest.mark.parametrize("count", [1, 2])
def test_clipping_moves_no_gradient_between_stages(two_ranks, step, count):
    tied_weight = count > 1  # Without accumulation it comes back during backward.
    assert two_ranks(compare, step, Settings(pipeline=2, accumulate=count)) == [tied_weight] * 2
    two_ranks(compare, step, Settings(tensor=2, accumulate=count))


def test_averaged_micro_batches_cannot_run_the_model_again():
    graph = graph_of(Tagger(), sharpness_aware, Settings(accumulate=2), exact=False)
    with pytest.raises(GraphSetupError, match=r"\.py:\d+: embedding mixes .*exact=True"):
        graph(*tagged_batch(4))


def test_clipping_does_not_hide_an_overflow():
    def overflow(model, x):
        (model.layers[0][0].bias * x).sum().backward()
        nn.utils.clip_grad_value_(model.parameters(), 1.0)

    model = Tagger()
    before = copy.deepcopy(model)
    graph_of(model, overflow, Settings(scale=True))(torch.tensor(3e38))
    assert_same_state(model, before, rtol=0, atol=0)


def test_gradients_that_build_leaves_alone_are_summed_and_reduced_once():
    def twice(model, *batch):
        backward(model, *batch)
        backward(model, *batch)

    model = Tagger()
    graph = graph_of(model, twice, Settings(accumulate=2))
    graph(*tagged_batch(4))
    assert op_types(graph).count("accumulate_micro_batches") == len(list(model.parameters()))


@pytest.mark.parametrize("kind", [torch.optim.SGD, flow.optim.SGD])
def test_a_group_s_largest_norm_alone_clips_by_the_2_norm(kind):
    model = nn.ParameterList([torch.zeros(2)])
    optimizer = kind([{"params": model.parameters(), "clip_grad_max_norm": 1.0}], lr=1.0)
    graph = Settings().graph(model, optimizer, lambda m, x: (m[0] * x).sum(), lambda model: [])
    graph(torch.tensor([3.0, 4.0]))
    assert_close(whole(model[0]), torch.tensor([-0.6, -0.8]))


@pytest.mark.parametrize("kind", [torch.optim.SGD, flow.optim.SGD])
@pytest.mark.parametrize("option", ["clip_grad_max_nrom", "weight_deacy", "clip_grad_norm_type"])
def test_a_group_option_that_would_do_nothing_is_refused(kind, option):
    def step(**options):
        model = nn.ParameterList([torch.zeros(2)])
        optimizer = kind([{"params": model.parameters(), **options}], lr=1.0)
        Settings().graph(model, optimizer, lambda m: m[0].sum(), lambda model: [])()

    step(name="head", lr_scale=1.0, max_momentum=0.9, weight_decay_scale=2)
    with pytest.raises(ValueError, match=option):
        step(**{option: 1.0})


def test_a_setting_of_the_graph_cannot_be_assigned():
    with pytest.raises(AttributeError, match=r"call set_gradient_accumulation_steps"):
        flow.nn.Graph().config.gradient_accumulation_steps = 4
