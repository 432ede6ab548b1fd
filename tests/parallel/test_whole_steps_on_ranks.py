"""Traced step functions give one process's numbers in every layout."""

import pytest
import torch
import whole_steps
from devices import device_type, on_every_device
from torch.nn import Module
from torch.testing import assert_close
from training import S, collectives, whole
from whole_steps import assert_traces_like_eager, batches, net

import braidflow as flow
from braidflow.parallel import Mesh, lay_out

pytestmark = on_every_device
SPLITS = {"0.0.*": S(0), "1.weight": S(1)}


def compare(name, layout):
    axis = {"zero": "data", "search": "data"}.get(layout, layout)
    mesh = Mesh(device_type(), **{axis: 2})

    def configure(graph):
        graph.config.enable_zero(layout == "zero", stage=3, shard_min_size=1)
        graph.config.set_gradient_accumulation_steps(2 if layout == "pipeline" else 1)
        graph.config.enable_auto_parallel(layout == "search")

    graph = assert_traces_like_eager(
        getattr(whole_steps, name),
        batches(5, 5, 6),
        lambda model: lay_out(model, mesh, SPLITS if layout == "tensor" else {}),
        mesh.batch,
        configure,
    )
    trained = graph.generator if name == "gan" else graph.model
    weight = trained.to(Module)[1].weight
    assert weight.grad is None or weight.grad.to_local().shape == weight.to_local().shape
    return weight.to_local().numel() / weight.numel(), collectives(graph, floating_only=True)


CASES = {
    "data": ["only_backward", "never_clearing", "twice", "on_plateau"],
    "tensor": ["gan", "scaled", "only_backward"],
    "zero": ["usual", "gan", "weight_average", "never_clearing", "scaled"],
    "pipeline": ["usual", "gan", "weight_average", "filling_with_zeros", "scaled"],
}


@pytest.mark.parametrize(("layout", "name"), [(key, name) for key in CASES for name in CASES[key]])
def test_a_step_in_a_layout(two_ranks, name, layout):
    shares = [share for share, _ in two_ranks(compare, name, layout)]
    assert shares == {"data": [1, 1], "pipeline": [0, 1]}.get(layout, [0.5, 0.5])


def test_gradients_are_reduced_once(two_ranks):
    for _, kinds in two_ranks(compare, "usual", "data"):
        assert kinds == ["all_reduce"]  # The count of labels travels with them.


def test_the_layout_search(two_ranks):
    two_ranks(compare, "usual", "search")


def evaluate_an_argument():
    torch.manual_seed(0)
    mesh, model, x = Mesh(device_type(), pipeline=2), net(), torch.randn(5, 4)
    expected = model(x)
    evaluate = flow.nn.Graph.trace(torch.no_grad()(lambda model, x: model(x)))
    assert_close(whole(evaluate(lay_out(model, mesh), mesh.batch(x))), expected)


def test_a_pipeline_may_be_an_argument_of_an_evaluation(two_ranks):
    two_ranks(evaluate_an_argument)
