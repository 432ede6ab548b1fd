"""Ops in place, on global tensors and through their views, change what they change in PyTorch."""

import pytest
import torch
from devices import device_type, on_every_device
from hypothesis import example, given, settings
from hypothesis import strategies as st
from rule_checks import Apply, check, laid_out, randn
from torch.testing import assert_close
from training import B, P, S, whole

import braidflow as flow
from braidflow._tensor.layout.layout import Split
from braidflow.errors import LayoutError

pytestmark = on_every_device

LAYOUTS = [
    *(([0, 1, 2, 3], sbp) for sbp in (S(0), S(1), B, P, Split(1, 2, 1))),
    ([2, 0, 3], S(1)),
    *(([[0, 1], [2, 3]], sbp) for sbp in ((S(0), S(1)), (S(1), S(1)), (P, S(0)))),
]
VIEWS = {
    "select": lambda x, dim, n: x.select(dim, n % x.shape[dim]),
    "tail": lambda x, dim, n: x.narrow(dim, n % x.shape[dim], x.shape[dim] - n % x.shape[dim]),
    "every other": lambda x, dim, n: x[(slice(None),) * dim + (slice(None, None, 2),)],
    "chunk": lambda x, dim, n: (parts := x.chunk(2, dim))[n % len(parts)],
    "unbind": lambda x, dim, n: x.unbind(dim)[n % x.shape[dim]],
    "transpose": lambda x, dim, n: x.transpose(dim, n % x.ndim),
    "flatten": lambda x, dim, n: x.view(-1) if x.is_contiguous() else x.detach(),
    "unflatten": lambda x, dim, n: x.unflatten(dim, (2 - x.shape[dim] % 2, -1)),
    "unsqueeze": lambda x, dim, n: x.unsqueeze(dim),
    "diagonal": lambda x, dim, n: x.diagonal() if x.ndim > 1 else x.squeeze(),
}
WRITES = {
    "add": lambda x, source, n: x.add_(n + 1),
    "scale": lambda x, source, n: x.mul_(-2),
    "zero": lambda x, source, n: x.zero_(),
    "fill": lambda x, source, n: x.fill_(source.sum()),
    "copy": lambda x, source, n: x.copy_(source.flatten()[: x.numel()].view(x.shape)),
    "add tensor": lambda x, source, n: x.add_(source.flatten()[: x.numel()].view(x.shape)),
    "clamp": lambda x, source, n: x.clamp_(max=n),
    "mask": lambda x, source, n: x.masked_fill_(x > n, 0),
    "assign": lambda x, source, n: x.__setitem__(x < n, 3),
    "scan": lambda x, source, n: x.cumsum_(0),
    "out": lambda x, source, n: torch.neg(x, out=x),
}
small = st.integers(0, 7)
programs = st.lists(
    st.tuples(st.sampled_from([*VIEWS, *WRITES]), small, small, small), min_size=3, max_size=10
)
layouts = st.integers(0, len(LAYOUTS) - 1)


def run_program(program, x, source):
    """Take views and write through them. Returns a copy of every view at the end."""
    tensors = [x]
    for name, which, dim, n in program:
        tensor = tensors[-1 - which % len(tensors)]
        if name in WRITES:
            WRITES[name](tensor, source, n)
        elif tensor.ndim:
            tensors.append(VIEWS[name](tensor, dim % tensor.ndim, n))
    return [tensor.clone() for tensor in tensors]


def compare_program(program, layout, mode):
    ranks, sbp = LAYOUTS[layout]
    placement = flow.placement(device_type(), ranks)
    plain, source = torch.arange(30.0).view(5, 6) - 9, torch.arange(30.0).view(10, 3)
    x = laid_out(plain, sbp, placement)
    spread_source = laid_out(source, [S(0)] * placement.ranks.ndim, placement)
    function = lambda *operands: run_program(program, *operands)  # noqa: E731
    results = (Apply(function) if mode == "graph" else function)(x, spread_source)
    assert_close([whole(t) for t in (*results, x)], [*function(plain, source), plain])


@pytest.mark.parametrize("mode", ["eager", "graph"])
@settings(max_examples=50)
@given(program=programs, layout=layouts)
@example(program=[("select", 0, 0, 3), ("tail", 1, 0, 2), ("add", 0, 0, 0)], layout=0)
def test_random_views_and_writes(four_ranks, mode, program, layout):
    four_ranks(compare_program, program, layout, mode)


def gradients_through_writes(mode):
    def written(x, y):
        out = x * 2
        out[3].mul_(y)
        out[:, 1:3] = y[:2].sin()
        out.t()[0].add_(1).tanh_()
        return out

    torch.manual_seed(0)
    for sbp in (S(0), S(1), P):
        check(written, [randn(5, 4), randn(4)], [sbp, S(0)], mode)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_gradients_pass_through_writes_to_views(four_ranks, mode):
    four_ranks(gradients_through_writes, mode)


def storage_tricks():
    plain = torch.arange(20.0).view(5, 4)
    x = laid_out(plain, S(0))
    for tensor in (plain, x):
        tensor.as_strided((2, 2), (5, 1), 3).add_(100)
        tensor[0].as_strided((2,), (2,)).neg_()
    assert_close(whole(x), plain)
    with pytest.raises(LayoutError, match="clone the view first"):
        x[:, 1:][2].as_strided((2,), (1,), 9)
    with pytest.raises(LayoutError, match="cannot change the storage"):
        x.resize_(3)
    with pytest.raises(RuntimeError, match="more than one element"):
        laid_out(plain[:, :1], S(0)).expand(5, 3).add_(1)
    with pytest.raises(RuntimeError, match="more than one element"):
        laid_out(plain[:2, :1], S(0)).expand(2, 3)[1, 0].add_(1)
    assert_close(whole(x), plain)
    pairs = torch.complex(x, x + 1)
    conjugate = pairs.conj()
    pairs.mul_(2)
    assert_close(whole((conjugate * 1j).real), 2 * (plain + 1))
    with pytest.raises(LayoutError, match="conj"):
        conjugate.add_(1)


def test_writes_that_address_memory_are_right_or_refused_on_every_rank(four_ranks):
    four_ranks(storage_tricks)
