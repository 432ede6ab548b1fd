"""Eager global tensors keep clear of cuDNN's own ops, which have no rules."""

import copy

import pytest
import torch
from devices import on_stand_in
from stand_in import device
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from training import B, S, everyone, spread, whole

import braidflow as flow

pytestmark = on_stand_in


def results_and_gradients(layer, x):
    result = tree_leaves(layer(x))[0]
    return result, *torch.autograd.grad(result.sin().sum(), list(layer.parameters()))


def check_layer(name, options):
    torch.manual_seed(0)
    plain, x = getattr(nn, name)(3, **options), torch.randn(5, 3, 3)
    expected = results_and_gradients(plain, x)
    layer = flow.to_global(copy.deepcopy(plain), everyone(), B)
    with device.claiming_cudnn():
        with pytest.raises(RuntimeError, match=r"cudnn|DispatchStub"):
            plain(x)
        found = results_and_gradients(layer, spread(x, S(0)))
    # An RNN adds its input to its first state in place, and that state is broadcast.
    assert found[0].sbp == (B if name == "RNN" else S(0),)
    assert_close(list(map(whole, found)), list(expected))


RECURRENT = {"hidden_size": 4, "batch_first": True}
LAYERS = [
    ("LSTM", RECURRENT | {"bidirectional": True}),
    ("GRU", RECURRENT | {"num_layers": 2}),
    ("RNN", RECURRENT),
    ("RNN", RECURRENT | {"nonlinearity": "relu"}),
    ("BatchNorm1d", {}),
]


@pytest.mark.parametrize(("name", "options"), LAYERS)
def test_rows_stay_split_where_pytorch_would_call_cudnn(two_ranks, name, options):
    two_ranks(check_layer, name, options)
