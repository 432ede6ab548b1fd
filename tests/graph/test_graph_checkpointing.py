"""Activation checkpointing recomputes, and changes no number."""

import pytest
import torch
import torch.utils.checkpoint
from devices import on_every_device
from graph_helpers import rows, squared
from torch import nn
from training import assert_trains_like_pytorch, op_types

pytestmark = on_every_device


def model():
    def block():
        layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Dropout(0.3), nn.Linear(4, 4)
        return nn.Sequential(*layers)

    return nn.Sequential(block(), block())


@pytest.mark.parametrize(
    ("marked", "repeats"), [((), 0), (("0",), 1), (("0", "1"), 2), (("", "1"), 2)]
)
def test_marked_blocks_are_recomputed_with_the_same_masks_and_statistics(marked, repeats):
    def configure(graph):
        for name in marked:
            graph.model.get_submodule(name).config.activation_checkpointing = True

    graph = assert_trains_like_pytorch(model(), squared, rows(), configure=configure)
    assert op_types(graph).count("gelu") == 2 + repeats


@pytest.mark.parametrize("reentrant", [False, True])
def test_pytorchs_checkpoint_function_sees_the_forwards_masks(reentrant):
    def loss_of(model, x):
        y = torch.utils.checkpoint.checkpoint(model[1], model[0](x), use_reentrant=reentrant)
        return (y * torch.rand_like(y)).square().mean()

    assert_trains_like_pytorch(model(), loss_of, rows())
