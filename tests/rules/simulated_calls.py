"""Run an ATen call shard by shard in one process, and compare with the unsplit call."""

import functools
import itertools
import math
import random

import torch
from devices import device_type
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from braidflow._tensor import inference
from braidflow._tensor.layout import choice
from braidflow._tensor.layout.calls import Operand, filled
from braidflow._tensor.layout.layout import B, Layout, P, Partial, Placement, Split
from braidflow._tensor.layout.signatures import base_name, rule_name

COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class _Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        honest, honest_args = inference.with_honest_schema(op, args)
        if rule_name(honest) and torch.Tag.inplace_view not in op.tags:
            copies = tree_map_only(torch.Tensor, torch.clone, (honest_args, kwargs or {}))
            self.calls.append((honest, *copies))
        return op(*args, **(kwargs or {}))


def calls_of(function, operands):
    """The calls with a rule that a function makes, forward and backward, with their tensors."""
    with _Capture() as capture:
        results = function(*operands)
    results = results if isinstance(results, (tuple, list)) else [results]
    if results := [r for r in results if r.requires_grad]:
        seeds = [torch.randn_like(result) for result in results]
        with capture:
            torch.autograd.backward(results, seeds)
    found = {}
    for op, args, kwargs in capture.calls:
        call, tensors = inference.infer(op, args, kwargs)
        found.setdefault(call, [tensor.detach() for tensor in tensors])
    return found


def all_signatures(call):
    """The signatures on offer when any one input arrives in any layout, factored ones included."""
    plain = [B] * len(call.inputs)
    found = dict.fromkeys(choice.signatures(call, plain))
    for index, spec in enumerate(call.inputs):
        for sbp in (P, *_splits(spec.shape)):
            found |= dict.fromkeys(
                choice.signatures(call, [*plain[:index], sbp, *plain[index + 1 :]])
            )
    return list(found)[1:]


def _splits(shape):
    for dim, length in enumerate(shape):
        for outer, inner in itertools.product((1, 2, 3), repeat=2):
            if length % (outer * inner) == 0 and (length > outer * inner or outer * inner == 1):
                yield Split(dim, outer, inner)


def check_signatures(call, tensors, pairs=4):
    """Check each signature on 2 and 5 ranks, and some pairs on a mesh. Returns the signatures."""
    signatures = all_signatures(call)
    expected = _run(call, call.op, call.args, call.kwargs, [t.clone() for t in tensors])
    cases = [((ranks,), [signature]) for signature in signatures for ranks in (2, 5)]
    meshed = [p for p in itertools.product(signatures, repeat=2) if choice._combines(p[0], p[1:])]
    cases += [((2, 3), pair) for pair in random.Random(0).sample(meshed, min(pairs, len(meshed)))]
    for mesh, chosen in cases:
        try:
            _check(call, tensors, expected, mesh, chosen)
        except Exception as error:
            layouts = [[vars(sbp) for sbp in (*s.inputs, *s.outputs)] for s in chosen]
            error.add_note(f"{call.op}{call.args} of {[*map(str, call.inputs)]}, {mesh} {layouts}")
            raise
    return signatures


def check_on_mesh(call, tensors, mesh, chosen):
    """Check one signature for each axis of a mesh."""
    _check(call, tensors, _run(call, call.op, call.args, call.kwargs, tensors), mesh, chosen)


def _check(call, tensors, expected, mesh, chosen):
    placement = _placement(mesh)
    inputs, outputs = (
        tuple(Layout(placement, sbp) for sbp in zip(*side, strict=True))
        for side in zip(*chosen, strict=True)
    )
    decided = choice.Choice(inputs, outputs, outputs)
    shards = [_scattered(*pair) for pair in zip(tensors, inputs, strict=True)]
    results = [
        _run(call, *choice.kernel(call, decided, rank), [each[rank] for each in shards])
        for rank in range(math.prod(mesh))
    ]
    has_values = not call.is_random and "empty" not in base_name(call.op)
    for index, (whole, layout) in enumerate(zip(expected, outputs, strict=True)):
        terms = {}
        for rank, result in enumerate(results):
            assert result[index].shape == layout.local_shape(whole.shape, rank)
            assert result[index].dtype == whole.dtype
            replicas = terms.setdefault(layout.region(whole.shape, rank), {})
            term = layout.coordinates(rank, layout.partial_axes)
            if has_values and replicas.setdefault(term, result[index]) is not result[index]:
                assert torch.equal(replicas[term], result[index]) or result[index].isnan().any()
        kind = next((s.reduction for s in layout.sbp if isinstance(s, Partial)), "sum")
        for region, parts in terms.items() if has_values else ():
            total, wanted = functools.reduce(COMBINE[kind], parts.values()), _cut(whole, region)
            if not torch.equal(total, wanted):
                assert_close(total, wanted, equal_nan=True)


@functools.cache
def _placement(mesh):
    return Placement(device_type(), range(math.prod(mesh)), mesh)


def _run(call, function, args, kwargs, tensors):
    result = function(*filled(args, tensors), **filled(kwargs, tensors))
    if isinstance(call.returns, Operand):
        return [result]
    return [tensor for tensor, wanted in zip(result, call.returns, strict=True) if wanted]


def _scattered(whole, layout):
    terms = {layout.coordinates(rank, layout.partial_axes): None for rank in layout.members}
    terms = dict(zip(terms, _terms(whole, len(terms)), strict=True))
    return [
        _cut(
            terms[layout.coordinates(r, layout.partial_axes)], layout.region(whole.shape, r)
        ).clone()
        for r in layout.members
    ]


def _terms(whole, count):
    """Unequal terms of mixed sign, since equal ones would let `abs` pass as linear."""
    if whole.dtype == torch.bool:
        owner = torch.randint(count, whole.shape)
        return [whole & (owner == term) for term in range(count)]
    others = [torch.randint(-3, 4, whole.shape).to(whole.dtype) for _ in range(count - 1)]
    return [*others, whole - sum(others) if others else whole]


def _cut(tensor, region):
    for dim, runs in enumerate(region):
        pieces = [tensor.narrow(dim, start, stop - start) for start, stop in runs or [(0, 0)]]
        tensor = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
    return tensor
