"""The signatures that only a context axis takes give the unsplit op's result."""

import random

import pytest
import torch
import torch.nn.functional as F
from devices import on_every_device
from simulated_calls import calls_of, check_on_mesh

from braidflow._tensor.layout.layout import B, SequenceSplit, Split
from braidflow._tensor.layout.rules.attention import by_queries
from braidflow._tensor.layout.rules.views import along_sequence

FOLDED = SequenceSplit(1, folded=True)


def test_every_index_is_on_one_rank():
    draw = random.Random(0)
    for _ in range(300):
        outer, middle, inner, ranks = (draw.randint(1, most) for most in (3, 12, 2, 5))
        margins = draw.randint(0, 4), draw.randint(1 - middle, 4)
        split = SequenceSplit(0, outer, inner, margins, draw.random() < 0.5)
        length = outer * middle * inner
        runs = [run for rank in range(ranks) for run in split.held(length, [(ranks, rank)])]
        assert sorted(index for run in runs for index in range(*run)) == list(range(length))


@pytest.mark.parametrize(("length", "ranks"), [(64, 4), (4099, 3), (131072, 64)])
def test_folded_queries_look_at_as_many_keys_on_each_rank(length, ranks):
    held = (SequenceSplit(0, folded=True).held(length, [(ranks, rank)]) for rank in range(ranks))
    work = [sum(sum(range(start + 1, stop + 1)) for start, stop in runs) for runs in held]
    assert max(work) - min(work) <= (2 * length if length % (2 * ranks) else 0)


@on_every_device
@pytest.mark.parametrize("length", [3, 11])
@pytest.mark.parametrize("mask", [None, "causal", "square", "keys"])
def test_attention_on_some_of_the_queries(length, mask):
    torch.manual_seed(0)
    keys = length if mask == "causal" else 16
    shapes = (4, length), (2, keys), (2, keys)
    q, k, v = (torch.randn(2, *shape, 8, requires_grad=True) for shape in shapes)
    bias = {"square": torch.randn(length, keys), "keys": torch.randn(2, 1, 1, keys)}.get(mask)
    options = {"attn_mask": bias, "is_causal": mask == "causal"}
    if q.is_cuda:  # Only half-precision kernels share key heads.
        k, v = (x.repeat(1, 2, 1, 1) for x in (k, v))
    calls = calls_of(
        lambda *xs: F.scaled_dot_product_attention(*xs, **options, enable_gqa=not q.is_cuda),
        [q, k, v],
    )
    calls = {call: tensors for call, tensors in calls.items() if "attention" in call.op.name()}
    assert len(calls) == 2
    for call, tensors in calls.items():
        signature = by_queries(call, folded=mask in ("causal", "square"))
        assert signature.inputs[call["key"].index] == B
        for ranks in (2, 4):
            check_on_mesh(call, tensors, (ranks,), [signature])


@pytest.mark.parametrize(
    "function",
    [lambda x: x[:, 1:], lambda x: x[:, :-1], lambda x: x[:, 5:6], torch.tril, lambda x: x.triu(2)],
)
def test_slices_and_triangles_move_nothing(function):
    checked = 0
    for call, tensors in calls_of(function, [torch.randn(6, 7, requires_grad=True)]).items():
        for split in (Split(0), Split(1), SequenceSplit(1, margins=(2, 1)), FOLDED):
            if signature := along_sequence(call, split):
                check_on_mesh(call, tensors, (3,), [signature])
                checked += 1
    assert checked >= 2
