"""Creation functions and random draws, with a layout or under `global_mode`."""

import collections
import math

import pytest
import torch
from devices import cpu_only, device_type, on_every_device
from layout_cases import ALL, MESH, ODD, Traced, layouts_of, numbered
from torch.profiler import profile
from torch.testing import assert_close
from training import B, P, S, spread, whole

import braidflow as flow
from braidflow._tensor.creation import SHUFFLE_ROUNDS, shuffled
from braidflow.utils.global_view import current_global_mode, global_mode

pytestmark = on_every_device

CALLS = [
    ("zeros", (5, 3), {}),
    ("ones", ((),), {"dtype": torch.bool}),
    ("full", ((1, 3), 7), {}),
    ("tensor", ([[1.5, 2], [3, 4], [5, 6]],), {}),
    ("arange", (7,), {}),
    ("arange", (0,), {}),
    ("arange", (2**60, 2**60 - 9, -2), {}),
    ("arange", (0.5, 2.0), {"step": 0.25}),
    ("arange", (0.5, 7.5, 1.5), {"dtype": torch.int32}),
    ("arange", (2,), {"end": 7, "dtype": torch.bfloat16}),
    ("linspace", (-1, 0.3, 7), {}),
    ("linspace", (2, 5, 1), {}),
    ("linspace", (0.5, 10.5), {"steps": 5, "dtype": torch.int32}),
    ("logspace", (0, 2, 5), {"base": 2}),
    ("eye", (3,), {}),
    ("eye", (2, 5), {"dtype": torch.int64}),
]


def like_pytorch():
    for name, args, options in CALLS:
        expected = getattr(torch, name)(*args, **options)
        for placement, sbp in layouts_of(expected.ndim):
            made = getattr(flow, name)(*args, **options, placement=placement, sbp=sbp)
            assert (made.placement, list(made.sbp)) == (placement, sbp)
            assert_close(whole(made), expected, msg=f"{name}{args} {sbp}")
    first = flow.ones(2, placement=ODD, sbp=P).to_local().tolist()
    assert first == {3: [1, 1], 1: [0, 0]}.get(flow.env.get_rank(), [])


def in_a_graph():
    def build():
        layout = {"placement": MESH, "sbp": [S(0), B]}
        made = [getattr(flow, n)(*a, **o, **layout) for n, a, o in CALLS if n != "ones"]
        return made, flow.randperm(50, **layout), flow.rand(2, **layout)

    graph = Traced(build)
    (made, order, drawn), (_, next_order, next_drawn) = graph(), graph()
    expected = [getattr(torch, n)(*a, **o) for n, a, o in CALLS if n != "ones"]
    assert_close(list(map(whole, made)), expected)
    assert sorted(order.tolist()) == list(range(50)) and order.tolist() != next_order.tolist()
    assert len({*drawn.tolist(), *next_drawn.tolist()}) == 4


def from_other_tensors():
    x = spread(numbered(5, 3).double(), S(0))
    for made in (flow.ones_like(x), flow.randn_like(x), x.new_ones(5, 3), x.new_zeros()):
        assert (made.placement, made.sbp, made.dtype) == (ALL, (S(0),), x.dtype)
    for source in (x, flow.ones(1, dtype=flow.float64)):
        made = [
            source.new_ones(3, placement=ODD, sbp=S(0)),
            source.new_full((3,), 1, placement=ODD, sbp=S(0)),
            source.new_tensor([1, 1, 1], placement=ODD, sbp=S(0)),
        ]
        assert all((t.placement, t.dtype, t.tolist()) == (ODD, x.dtype, [1] * 3) for t in made)
    assert (x * x.new_tensor([1, 0, 0])).sum().item() == 35
    assert flow.tensor(x, placement=ODD, sbp=S(1)).tolist() == x.tolist()
    assert flow.Tensor(5, 2, placement=ALL, sbp=S(1)).shape == (5, 2)


def without_the_whole():
    size, layout = 1 << 16, {"placement": ALL, "sbp": S(0)}
    wide = {"dtype": torch.float64, **layout}
    for make in (
        lambda: flow.arange(size, **layout),
        lambda: flow.linspace(0, 1, size, **wide),
        lambda: flow.eye(math.isqrt(size), **wide),
        lambda: flow.zeros(size, **wide),
        lambda: flow.randn(size, **wide),
        lambda: flow.randint(9, (size,), **layout),
        lambda: flow.randperm(size, **layout),
    ):
        with profile(profile_memory=True) as profiler:
            make()
        events = profiler.profiler.kineto_results.events()
        assert max(event.nbytes() for event in events) == 8 * size // 4


def random_draws():
    def draws():
        flow.manual_seed(flow.env.get_rank())
        layout = {"placement": MESH, "sbp": [S(0), B]}
        return [
            flow.rand(64, **layout),
            flow.randn(64, **layout),
            flow.randint(3, 99, (64,), **layout),
            flow.normal(1, 2, size=(64,), **layout),
            flow.randperm(64, **layout),
            flow.nn.functional.dropout(flow.ones(64, **layout)),
        ]

    for drawn, again in zip(draws(), draws(), strict=True):
        pieces = drawn.to_local()[None].to_global(ALL, S(0)).tolist()
        assert pieces[0] == pieces[1] != pieces[2] == pieces[3]
        assert drawn.tolist() == again.tolist()
    for placement, sbp in layouts_of(1):
        for count in (0, 1, 3, 37):
            order = flow.randperm(count, placement=placement, sbp=sbp)
            assert sorted(order.tolist()) == list(range(count))


def under_global_mode():
    def written_for_one_device(x):
        with global_mode(True, placement=ODD, sbp=S(0)):
            steps = flow.arange(5, device=x.device)
            return x.to(x.device) * flow.tensor([2.0] * 5) + steps + flow.Tensor([1] * 5)

    x = spread(numbered(5), S(0), ODD)
    for function in (written_for_one_device, Traced(written_for_one_device)):
        assert function(x).tolist() == [3, 6, 9, 12, 15]
    with global_mode(True, ODD, S(0)):
        assert tuple(current_global_mode()) == (True, ODD, (S(0),))
        assert flow.ones(2, placement=ALL, sbp=B).placement == ALL
        with global_mode(False):
            assert flow.ones(2).is_local and not current_global_mode().is_enabled
        with global_mode(True, MESH, [B, B]):
            assert flow.randn(2).placement == MESH
        assert flow.zeros(2).sbp == (S(0),)
    assert flow.ones(2).is_local


@pytest.mark.parametrize(
    "check",
    [
        like_pytorch,
        in_a_graph,
        from_other_tensors,
        random_draws,
        under_global_mode,
    ],
)
def test_on_four_ranks(four_ranks, check):
    four_ranks(check)


@cpu_only  # CUDA's allocator rounds sizes up.
def test_no_rank_makes_the_whole(four_ranks):
    four_ranks(without_the_whole)


def test_a_split_permutation_takes_every_order_about_equally_often():
    generator = torch.Generator(device_type()).manual_seed(0)
    keys = torch.randint(2**62, (360, SHUFFLE_ROUNDS), generator=generator)
    counts = collections.Counter(tuple(shuffled(torch.arange(3), k, 3).tolist()) for k in keys)
    assert len(counts) == 6
    assert sum((count - 60) ** 2 / 60 for count in counts.values()) < 20.5  # Chi-squared, p = 0.001
