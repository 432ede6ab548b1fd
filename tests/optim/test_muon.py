"""Each of Muon's matrices is orthogonalized by one rank, with PyTorch's numbers."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from devices import device_type, on_every_device
from torch import nn
from training import S, Train, assert_same_state, train_plain

from braidflow._base import torch_internals
from braidflow.parallel import Mesh, lay_out

pytestmark = on_every_device
WIDTHS = (5, 16, 7, 11, 9, 3)


def squared(model, x):
    return model(x).square().mean()


def muon(model):
    first, *others = model.parameters()
    own = {"params": [first], "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}
    return torch.optim.Muon([own, {"params": others}], lr=0.05)


def train(axis, zero):
    torch.manual_seed(0)
    layers = (nn.Linear(*pair, bias=False) for pair in itertools.pairwise(WIDTHS))
    # In float64, no difference in the order of sums changes a rounding to bfloat16.
    model, mesh = nn.Sequential(*layers).double(), Mesh(device_type(), **{axis: -1})
    batches = [(torch.randn(10, WIDTHS[0], dtype=torch.float64),) for _ in range(3)]
    reference = copy.deepcopy(model)
    train_plain(reference, muon(reference), squared, batches)
    lay_out(model, mesh, {"0.weight": S(0), "1.weight": S(1)} if axis == "tensor" else None)
    graph = Train(model, muon(model), squared)
    graph.config.enable_zero(zero, stage=3, shard_min_size=1)
    graph.config.set_gradient_accumulation_steps(2 if axis == "pipeline" else 1)
    with mock.patch.object(
        torch_internals, "muon_direction", wraps=torch_internals.muon_direction
    ) as orthogonalize:
        for (x,) in batches:
            graph(mesh.batch(x))
    assert_same_state(model, reference)
    return orthogonalize.call_count / len(batches)


@pytest.mark.parametrize(
    ("axis", "zero"), [("data", False), ("data", True), ("tensor", False), ("pipeline", False)]
)
def test_each_matrix_is_handled_once(three_ranks, axis, zero):
    assert three_ranks(train, axis, zero) == [2, 2, 1]
