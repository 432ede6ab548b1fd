"""Stand-ins against the same ops on real tensors."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from braidflow._checkpoint.stand_ins import StandIn
from braidflow._tensor.formulas import Data, evaluate
from braidflow._tensor.layout.regions import indices_of
from braidflow.errors import CheckpointError

CPU = torch.device("cpu")


def factors(draw, count):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, count + 1) if not count % n])))
        count //= shape[-1]
    return [*shape, count]


def any_op(draw, shape):
    rank = len(shape)
    axis, other = (draw(st.integers(-rank, rank - 1)) for _ in range(2))
    at, new = draw(st.integers(0, shape[axis] - 1)), factors(draw, math.prod(shape))
    ops = [
        lambda x: x.reshape(new),
        lambda x: x.reshape(new).transpose(0, -1).flatten(),
        lambda x: x.transpose(axis, other).contiguous(),
        lambda x: x.movedim(axis, other),
        lambda x: x.narrow(axis, at, shape[axis] - at),
        lambda x: x.select(axis, at)[None],
        lambda x: x.unbind(axis)[at].unsqueeze(-1),
        lambda x: x.chunk(2, axis)[-1],
        lambda x: x.split([at, shape[axis] - at], axis)[1],
        lambda x: torch.cat([x, x.narrow(axis, 0, at), x.double()], axis),
        lambda x: torch.stack([x, -x], axis),
        lambda x: torch.cat([x[::2], x[[0]], x]),
    ]
    return draw(st.sampled_from(ops))


@given(st.data(), st.lists(st.integers(1, 6), min_size=1, max_size=3))
def test_any_region_of_any_moves_is_right(data, shape):
    expected = torch.arange(float(math.prod(shape))).view(shape)
    stand_in = StandIn.of(Data.copied(expected))
    for _ in range(3):
        op = any_op(data.draw, expected.shape)
        expected, stand_in = op(expected), op(stand_in)
    region = []
    for axis, length in enumerate(expected.shape):
        cuts = sorted(data.draw(st.sets(st.integers(0, length), min_size=2, max_size=4)))
        region.append(tuple(zip(cuts[::2], cuts[1::2], strict=False)))
        expected = expected.index_select(axis, indices_of(region[-1], CPU))
    torch.testing.assert_close(evaluate(stand_in.formula, tuple(region), CPU), expected)


def test_a_write_that_would_be_lost_is_refused():
    stand_in = StandIn.of(Data.copied(torch.ones(2, 2)))
    for write in lambda: stand_in[0].copy_(torch.zeros(2)), stand_in.zero_:
        with pytest.raises(CheckpointError, match="cannot apply"):
            write()
