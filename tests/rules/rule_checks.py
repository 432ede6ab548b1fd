"""Compare a function on global tensors with plain PyTorch, and see what the ranks send."""

import contextlib
from unittest import mock

import torch
from torch.testing import assert_close
from training import B, P, collectives, everyone, op_types, spread, whole

import braidflow as flow
from braidflow._tensor.comm import groups


class _Watched:
    def __init__(self, group, sent):
        self._group, self._sent = group, sent

    def all_reduce(self, tensor, *args):
        self._sent.append(("all_reduce", tensor.numel()))
        return self._group.all_reduce(tensor, *args)

    def exchange(self, sends, receives, *args):
        self._sent.append(("exchange", sum(tensor.numel() for tensor in receives.values())))
        return self._group.exchange(sends, receives, *args)

    def __getattr__(self, name):
        return getattr(self._group, name)


@contextlib.contextmanager
def traffic():
    """Collect the kind and the number of elements of each eager collective."""
    sent, group = [], groups.group
    with mock.patch.object(groups, "group", lambda *args: _Watched(group(*args), sent)):
        yield sent


def planned_traffic(graph):
    """The same for a compiled graph, with one entry for each tensor of a bucket."""
    kinds = set(collectives(graph))
    return [
        (name, value.spec.numel)
        for op, name in zip(graph._compiled_job.ops, op_types(graph), strict=True)
        if kinds & set(name.split("+"))
        for value in op.inputs
    ]


def laid_out(x, sbp, placement=None):
    """A global tensor with the value of `x`. Partial terms are unequal and of mixed sign."""
    placement = placement or everyone()
    if sbp != P:
        replicas = [B] * placement.ranks.ndim
        return spread(x, replicas, placement).to_global(sbp=sbp).detach()
    rank, ranks = flow.env.get_rank(), flow.env.get_world_size()
    term = x * 2 if rank == 0 else -x if rank == ranks - 1 else x * 0
    return flow.tensor(term.detach().cpu().numpy()).to(x.device).to_global(placement, P)


class Apply(flow.nn.Graph):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def build(self, *operands):
        return self.function(*operands)


def with_gradients(function):
    """Extend a function's results by the gradients of their squares' sum."""

    def extended(*operands):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in operands]
        with torch.enable_grad():
            results = function(*leaves)
            results = list(results) if isinstance(results, (tuple, list)) else [results]
            ends = [result for result in results if result.requires_grad]
            wanted = [leaf for leaf in leaves if leaf.requires_grad]
            seeds = [2 * end.detach() for end in ends]
            grads = torch.autograd.grad(ends, wanted, seeds, allow_unused=True) if ends else []
        return [t.detach() for t in (*results, *grads) if t is not None]

    return extended


def check(function, operands, sbps, mode="eager", placement=None):
    """Compare values and gradients with plain PyTorch. Returns them, and what was sent."""
    function = with_gradients(function)
    expected = function(*operands)
    spread_out = [laid_out(x, sbp, placement) for x, sbp in zip(operands, sbps, strict=True)]
    if mode == "eager":
        with traffic() as sent:
            results = function(*spread_out)
    else:
        results = (graph := Apply(function))(*spread_out)
        sent = planned_traffic(graph)
    assert_close([whole(result) for result in results], expected, equal_nan=True)
    return results, sent


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)
