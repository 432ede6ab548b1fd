"""Recurrent layers on global inputs, with no first state given."""

import torch
from torch.testing import assert_close

import braidflow as flow

LAYERS = [
    ("RNN", {"num_layers": 2}, (2, 5, 3), 1),
    ("GRU", {"batch_first": True, "bidirectional": True}, (5, 2, 3), 0),
    ("GRU", {"batch_first": True}, (3, 3), 1),
    ("LSTM", {"proj_size": 2}, (2, 5, 3), 1),
    ("RNNCell", {}, (3,), 0),
    ("GRUCell", {}, (5, 3), 0),
    ("LSTMCell", {}, (5, 3), 0),
]


def compare_with_pytorch():
    both, whole = flow.placement("cpu", [0, 1]), flow.sbp.broadcast
    for name, options, shape, axis in LAYERS:
        torch.manual_seed(0)
        plain, x = getattr(torch.nn, name)(3, 4, **options), torch.randn(shape)
        layer = getattr(flow.nn, name)(3, 4, **options)
        layer.load_state_dict(plain.state_dict())
        layer.to_global(both, whole)
        split = flow.tensor(x.numpy(), placement=both, sbp=flow.sbp.split(axis))
        expected, found = (y[0] if isinstance(y, tuple) else y for y in (plain(x), layer(split)))
        assert_close(found.numpy(), expected.detach().numpy())
        expected.sum().backward()
        found.sum().backward()
        for ours, theirs in zip(layer.parameters(), plain.parameters(), strict=True):
            assert_close(ours.grad.numpy(), theirs.grad.numpy())


def test_the_first_state_of_a_global_input_is_global(two_ranks):
    two_ranks(compare_with_pytorch)
