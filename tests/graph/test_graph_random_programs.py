"""Random programs of views and in-place ops give what eager PyTorch gives."""

import pytest
import torch
from devices import on_every_device
from graph_helpers import graph_of
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

pytestmark = on_every_device

# Every tensor is 4 x 4, so any op takes any operands. Writes copy what they read first.
OPS = {
    "transpose": lambda a, b: a.t(),
    "detach": lambda a, b: a.detach(),
    "there and back": lambda a, b: a.unsqueeze(0).transpose(1, 2)[0],
    "unflatten": lambda a, b: a.unflatten(0, (2, 2)).flatten(0, 1),
    "add": lambda a, b: a + b,
    "tanh": lambda a, b: a.tanh(),
    "matmul": lambda a, b: a @ b / 4,
    "clone": lambda a, b: a.clone(),
    "broadcast": lambda a, b: a[1].expand(4, 4) * b,
    "constant": lambda a, b: torch.tensor([[1.0, 2.0, 3.0, 4.0]] * 4),
    "add_": lambda a, b: a.add_(b.clone()),
    "relu_": lambda a, b: a.relu_(),
    "copy_": lambda a, b: a.copy_(b.clone()),
    "copy a row": lambda a, b: a.copy_(b[0].clone()),
    "out": lambda a, b: torch.neg(b.clone(), out=a),
    "row": lambda a, b: (a[1].copy_(b[:, 2].clone()), a)[1],
    "strided": lambda a, b: (a[::2, 1:].mul_(0.5), a)[1],
    "diagonal": lambda a, b: (a.diagonal().fill_(1), a)[1],
    "chunk": lambda a, b: (a.chunk(2, 1)[1].sub_(1), a)[1],
    "unbind": lambda a, b: (a.unbind()[2].zero_(), a)[1],
    "masked": lambda a, b: a.masked_fill_(b > 0.123, 0.5),
    "indexed": lambda a, b: a.index_put_((torch.tensor([0, 3]),), b[:2].clone()),
    "triu_": lambda a, b: a.triu_(),
    "cumsum_": lambda a, b: a.cumsum_(0),
    "t_": lambda a, b: a[:].t_(),
    "foreach": lambda a, b: (torch._foreach_mul_([a], 0.5), a)[1],
}
STEP = st.tuples(st.sampled_from(sorted(OPS)), st.integers(0, 11), st.integers(0, 11))


def run(steps, *tensors):
    tensors = list(tensors)
    for name, first, second in steps:
        tensors.append(OPS[name](tensors[first % len(tensors)], tensors[second % len(tensors)]))
    return tensors[-3:]


@settings(max_examples=150)
@given(st.lists(STEP, min_size=3, max_size=10))
def test_random_programs(steps):
    torch.manual_seed(0)
    x, y, free = torch.randn(4, 4), torch.randn(4, 4).t(), torch.randn(5, 4)[1:].t()
    copies = [tensor.clone() for tensor in (x, y, free)]
    graph = graph_of(lambda x, y: run(steps, x, y, free))
    for _ in range(2):
        assert_close(graph(x, y), run(steps, *copies), rtol=1e-4, atol=1e-4)
        assert_close([x, y, free], copies, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.masked_fill_(x > 0, 1),
        lambda x: x.triu_(),
        lambda x: x.cumsum_(0),
        lambda x: x.bernoulli_(0.5),
        lambda x: x.uniform_(),
    ],
)
@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.t().view(-1),
        lambda x: x.t().view(torch.int16),
        lambda x: x.as_strided((5,), (2,), 1),
        lambda x: (x.as_strided((5,), (2,), 1).zero_(), x)[1],
    ],
)
def test_a_write_keeps_the_strides_that_views_rely_on(write, read):
    def program(x):
        return read(write(x.t() * 2))

    x = torch.randn(3, 4)
    torch.manual_seed(1)
    expected = program(x)
    torch.manual_seed(1)
    assert_close(graph_of(program)(x), expected)


def test_a_write_through_as_strided_of_a_view_is_refused():
    with pytest.raises(RuntimeError, match=rf"{__file__}:\d+: .*as_strided"):
        graph_of(lambda x: (x * 2).t().as_strided((2,), (2,)).zero_())(torch.ones(2, 2))
