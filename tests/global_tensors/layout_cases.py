"""Random layouts, and a reference for what each rank holds that shares no code with braidflow."""

import itertools

import numpy as np
import torch
from devices import device_type
from hypothesis import strategies as st
from training import B, P, S

import braidflow as flow
from braidflow._tensor.layout.layout import Split

MESHES = [(1,), (2,), (3,), (4,), (2, 2), (1, 3), (2, 1), (5,), (8,), (2, 3), (4, 2), (2, 2, 2)]
ALL, MESH = (
    flow.placement(device_type(), [0, 1, 2, 3]),
    flow.placement(device_type(), [[0, 1], [2, 3]]),
)
ODD = flow.placement(device_type(), [3, 1])
shapes = st.lists(st.sampled_from([1, 2, 3, 5, 6, 8, 12, 0]), max_size=3).map(tuple)


def layouts_of(ndim):
    """Uneven or empty shards, a mesh, other rank orders, and ranks outside."""
    rows, columns = (S(0), S(ndim - 1)) if ndim else (B, P)
    return [
        (ALL, [rows]),
        (ALL, [B]),
        (ALL, [P]),
        (MESH, [rows, rows]),
        (MESH, [columns, rows]),
        (MESH, [P, columns]),
        (MESH, [rows, B]),
        (ODD, [columns]),
    ]


@st.composite
def placements(draw, world):
    mesh = draw(st.sampled_from([mesh for mesh in MESHES if np.prod(mesh) <= world]))
    ranks = draw(st.permutations(range(world)))[: np.prod(mesh)]
    return flow.placement(device_type(), np.reshape(ranks, mesh))


@st.composite
def sbps(draw, placement, shape, factored=False):
    splits = []
    for dim, size in enumerate(shape):
        pairs = itertools.product((1, 2, 3), repeat=2) if factored and size else [(1, 1)]
        outer, inner = draw(st.sampled_from([(o, i) for o, i in pairs if size % (o * i) == 0]))
        splits.append(Split(dim, outer, inner))
    return [draw(st.sampled_from([*splits, *splits, B, P])) for _ in range(placement.ranks.ndim)]


@st.composite
def conversions(draw, world, factored=False):
    shape, first = draw(shapes), draw(placements(world))
    second = draw(st.just(first) | placements(world))
    source, target = (draw(sbps(placement, shape, factored)) for placement in (first, second))
    return shape, (first, source), (second, target)


def position_of(rank, placement):
    found = np.argwhere(placement.ranks == rank)
    return tuple(found[0]) if len(found) else None


def indices_held(shape, placement, sbp, rank):
    """The flat indices of a rank's shard, in the shard's shape."""
    held = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    position = position_of(rank, placement)
    for entry, parts, index in zip(sbp, placement.ranks.shape, position, strict=True):
        if isinstance(entry, Split):
            length = held.shape[entry.dim]
            middle = length // (entry.outer * entry.inner)
            factors = np.arange(length).reshape(entry.outer, middle, entry.inner)
            held = held.take(np.array_split(factors, parts, axis=1)[index].ravel(), entry.dim)
    return torch.as_tensor(held)


def term_of(rank, placement, sbp):
    return tuple(i for i, s in zip(position_of(rank, placement), sbp, strict=True) if s == P)


def pieces_of(value, placement, sbp):
    """Each member's piece. Partial terms are whole numbers, unequal and of mixed sign."""
    members = placement.ranks.ravel().tolist()
    first, *others = dict.fromkeys(term_of(rank, placement, sbp) for rank in members)
    generator = torch.Generator(device_type()).manual_seed(1)
    terms = {t: torch.randint(-9, 9, value.shape, generator=generator).to(value) for t in others}
    terms[first] = value - sum(terms.values())
    return {
        rank: terms[term_of(rank, placement, sbp)].flatten()[
            indices_held(value.shape, placement, sbp, rank)
        ]
        for rank in members
    }


def assert_pieces_make(value, pieces, placement, sbp):
    """Replicas agree, and the terms add up to the value."""
    terms = {}
    for rank in placement.ranks.ravel().tolist():
        held = indices_held(value.shape, placement, sbp, rank)
        assert pieces[rank].shape == held.shape
        term = terms.setdefault(term_of(rank, placement, sbp), {})
        for index, number in zip(
            held.flatten().tolist(), pieces[rank].flatten().tolist(), strict=True
        ):
            assert term.setdefault(index, number) == number
    total = [sum(term[index] for term in terms.values()) for index in range(value.numel())]
    assert total == value.flatten().tolist()


def numbered(*shape):
    return torch.arange(1.0, np.prod(shape) + 1).reshape(shape)


def joined(value, placement, sbp):
    """A global tensor made from this rank's piece of `value`."""
    piece = pieces_of(value, placement, sbp).get(flow.env.get_rank(), torch.ones(7))
    return flow.to_global(piece, placement, sbp)


class Traced(flow.nn.Graph):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def build(self, *args):
        return self.function(*args)
