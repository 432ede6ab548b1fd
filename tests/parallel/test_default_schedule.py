"""A pipeline that names no schedule takes the fuller one, where that needs no more memory."""

import copy

import pytest
import torch
from devices import device_type
from torch import nn
from torch.testing import assert_close
from training import Train, sgd, train_plain, whole

from braidflow.nn.graph import GraphModule
from braidflow.parallel import Mesh, lay_out, set_stages, simulate


def network(width):
    """The first stage has a large table, and so the higher peak."""
    layers = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(8)]
    return nn.Sequential(nn.Sequential(nn.Embedding(4096, width), layers[0]), *layers[1:])


def loss_of(model, tokens):
    return model(tokens).square().mean()


def pipeline(model):
    mesh = Mesh(device_type(), pipeline=2)
    graph = Train(lay_out(model, mesh), sgd(model.parameters()), loss_of)
    graph.config.set_gradient_accumulation_steps(4)
    set_stages(graph.model, mesh)
    return graph, mesh


def train():
    torch.manual_seed(0)
    model, batches = network(256), [(torch.randint(4096, (4, 250)),)] * 2
    reference = copy.deepcopy(model)
    expected = train_plain(reference, sgd(reference.parameters()), loss_of, batches)
    graph, mesh = pipeline(model)
    assert_close([whole(graph(mesh.batch(tokens))).mean() for (tokens,) in batches], expected)
    assert_close(model[3][0].weight.numpy(), reference[3][0].weight.detach().numpy())
    assert_close(model[7][0].weight.numpy(), reference[7][0].weight.detach().numpy())
    return {section[0] for section, _ in graph._compiled_job.order}


def test_weight_gradients_fill_the_idle_time(two_ranks):
    assert all("weights" in phases for phases in two_ranks(train))


@pytest.mark.parametrize("setting", [None, "named", "zero", "checkpointing"])
def test_a_named_schedule_rules_and_what_saves_memory_keeps_1f1b(setting):
    with simulate(2):
        graph, mesh = pipeline(network(256))
        if setting == "named":
            graph.config.set_pipeline_schedule("1f1b")
        graph.config.enable_zero(setting == "zero")
        for layer in graph.model:
            layer.to(GraphModule).activation_checkpointing = setting == "checkpointing"
        length = 20_000 if setting == "checkpointing" else 250
        report = graph.explain(mesh.batch(torch.zeros(4, length, dtype=torch.int64)))
    assert report.data["settings"]["schedule"] == ("1f1b" if setting else "zero_bubble")
