"""Conversions and their gradients on four processes, eagerly and in graphs."""

import copy
import pickle

import pytest
import torch
from devices import cpu_only, needs_gpus, on_every_device
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from layout_cases import (
    ALL,
    MESH,
    ODD,
    Traced,
    assert_pieces_make,
    conversions,
    joined,
    layouts_of,
    numbered,
    sbps,
)
from torch.testing import assert_close
from training import B, P, S, Train, spread, whole

import braidflow as flow

pytestmark = on_every_device

DTYPES = (
    """bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"""
)


@st.composite
def cases(draw):
    shape, source, target = draw(conversions(4))
    return shape, source, target, draw(st.none() | sbps(source[0], shape))


def convert_eagerly(shape, source, target, grad_sbp):
    value = numbered(*shape)
    x = joined(value, *source).requires_grad_()
    middle, seen = x.clone(), []
    middle.register_hook(lambda grad: seen.append((grad.placement, list(grad.sbp))))
    y = middle.to_global(*target, grad_sbp=grad_sbp)
    assert (y.placement, list(y.sbp), y.shape) == (*target, shape)
    (y * y).sum().backward()
    assert_close([whole(y), whole(x.grad)], [value, 2 * value], rtol=0, atol=0)
    assert (x.grad.placement, list(x.grad.sbp)) == source
    assert grad_sbp is None or seen == [(source[0], grad_sbp)]
    return y.to_local().numpy()


@settings(max_examples=40, phases=[Phase.generate])
@given(cases())
def test_random_conversions(four_ranks, case):
    shape, _, target, _ = case
    pieces = [torch.as_tensor(piece) for piece in four_ranks(convert_eagerly, *case)]
    assert_pieces_make(numbered(*shape), pieces, *target)
    for rank in set(range(4)) - set(target[0].ranks.flat):
        assert not any(pieces[rank].shape)


def convert_in_a_graph(shape, source, target, grad_sbp):
    value, model = numbered(*shape), flow.nn.Module()
    y = Traced(lambda x: x.to_global(*target))(joined(value, *source))
    assert (y.placement, list(y.sbp)) == target
    model.weight = flow.nn.Parameter(spread(value, [B] * len(source[1]), source[0]))

    def loss_of(model):
        return model.weight.to_global(*source).to_global(*target, grad_sbp=grad_sbp).square().sum()

    loss = Train(model, flow.optim.SGD(model.parameters(), lr=0.25), loss_of)()
    assert_close([whole(loss), whole(model.weight)], [value.square().sum(), value / 2])
    return y.to_local().numpy()


@settings(max_examples=20, phases=[Phase.generate])
@given(cases())
def test_random_conversions_in_graphs(four_ranks, case):
    pieces = [torch.as_tensor(piece) for piece in four_ranks(convert_in_a_graph, *case)]
    assert_pieces_make(numbered(*case[0]), pieces, *case[2])


def tour(name):
    for value in (numbered(5, 3) % 4, torch.tensor(3.0)):
        value = value.to(getattr(torch, name))
        x = flow.tensor(value, placement=ALL, sbp=P)
        for layout in layouts_of(value.ndim):
            x = x.to_global(*layout)
            assert x.dtype == value.dtype and x.tolist() == value.tolist()


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_dtype_and_scalars(four_ranks, name):
    four_ranks(tour, name)


def factored_splits():
    value = numbered(5, 3, 2)
    for dim in (0, 1):
        flat = spread(value, S(dim)).reshape(15, 2)
        assert_close(whole(flat.to_global(ODD, S(1))), value.reshape(15, 2))
        if flat.sbp == (S(0),):
            own = value.reshape(15, 2).tensor_split(4)[flow.env.get_rank()]
            assert_close(whole(flat.to_local()), own)


def local_pieces():
    rank = flow.env.get_rank()
    piece = flow.full((2,), float(rank))
    assert piece.to_global(ODD, B).tolist() == [3, 3] and piece.tolist() == [rank, rank]
    assert piece.to_global(ODD, S(0)).tolist() == [3, 3, 1, 1]
    assert piece.to_global(MESH, [P, S(0)]).tolist() == [2, 2, 4, 4]
    shared, copied = piece.to_global(ALL, S(0)), piece.to_global(ALL, S(0), copy=True)
    shared.to_local(copy=True).add_(100)
    shared.to_local().add_(1)
    assert shared.tolist() == [1, 1, 2, 2, 3, 3, 4, 4] == (copied + 1).tolist()


def gradients_of_local_pieces():
    rank = flow.env.get_rank()
    x = spread(numbered(2), B).requires_grad_()
    (x.to_local() * (rank + 1)).sum().backward()
    assert x.grad.tolist() == [10, 10]
    # The ranks outside pass something unrelated, and still take part in backward.
    piece = flow.ones(2, requires_grad=True) if rank % 2 else flow.zeros(7, dtype=flow.int8)
    (piece.to_global(ODD, S(0)).to_global(ALL, B) * spread(numbered(4), B)).sum().backward()
    assert rank % 2 == 0 or piece.grad.tolist() == {3: [1, 2], 1: [3, 4]}[rank]


def repeated_ops():
    """From its third run on, a call skips the choice of layouts."""
    ops = [
        lambda x: x + x,
        lambda x: x + 1,
        lambda x: x * 1.0,
        lambda x: 1 / (x * -0.0),
        lambda x: 1 / (x * 0.0),
        lambda x: x.sum(),
        lambda x: x.T @ x,
        lambda x: x.T.neg().contiguous().view(-1),
    ]
    for placement, sbp in layouts_of(2):
        for dtype in (torch.float32, torch.int64):
            for step in range(4):
                value = (numbered(3, 2) + step).to(dtype)
                x = spread(value, sbp, placement)
                for op in ops if P not in sbp else ops[:3] + ops[5:]:
                    assert_close(whole(op(x)), op(value))


def values_and_names():
    x = flow.tensor([0.0, 1.0], placement=ODD, sbp=S(0), requires_grad=True)
    fields = (
        'placement=oneflow.placement(type="cpu", ranks=[3, 1]), sbp=(oneflow.sbp.split(dim=0),)'
    )
    start = f"tensor([0., 1.], {fields}, dtype=oneflow.float32, "
    assert " ".join(repr(x).split()) == start + "requires_grad=True)"
    assert " ".join(repr(x * 1).split()) == start + "grad_fn=<scalar_mul_backward>)"
    assert repr(x.to_global(sbp=B)).endswith("grad_fn=<global_to_global_backward>)")
    assert x.sum().item() == 1 and x.is_consistent and x.device == torch.device("cpu")
    for same in (x.cpu(), x.to("cpu"), x.to(x.device), pickle.loads(pickle.dumps(x))):
        assert (same.placement, same.sbp, same.tolist()) == (ODD, (S(0),), [0, 1])
    assert x.to("cpu", flow.float64).dtype == flow.float64 and copy.deepcopy(x).tolist() == [0, 1]
    assert flow.to_consistent(x, ALL, B).placement == x.to_consistent(ALL).placement == ALL
    replicated = spread(numbered(2), B)
    replicated.numpy()[0] = 9
    assert replicated.tolist() == [1, 2]


def explanations():
    drawing = flow.sbp.explain(spread(numbered(5, 4), [S(0), S(1)], MESH))
    assert drawing.splitlines() == [
        "float32[5,4] S(0),S(1)@cpu[[0,1],[2,3]]",
        "            dim 1 0:2   dim 1 2:4",
        "          +-----------+-----------+",
        "dim 0 0:3 | rank 0    | rank 1    |",
        "          +-----------+-----------+",
        "dim 0 3:5 | rank 2    | rank 3    |",
        "          +-----------+-----------+",
    ]
    assert flow.sbp.explain(spread(numbered(), [P, B], MESH)).endswith("\nrank 0,1 + 2,3")
    assert flow.sbp.explain(spread(numbered(2), S(0))).endswith("\nnothing on rank 2,3")
    flat = spread(numbered(2, 4), S(1)).flatten()
    assert "\nrank 1: [1:2 5:6]\n" in flow.sbp.explain(flat)
    for shape in [(0, 3), (1,), (2, 3, 4)]:
        for layout in layouts_of(len(shape)):
            assert "rank" in flow.sbp.explain(joined(numbered(*shape), *layout))
    plan = flow.sbp.plan(spread(numbered(8, 8), S(0)), sbp=S(1))
    assert plan.bytes_moved == 192
    assert str(plan).endswith("1. all_to_all S(0)@cpu[0,1,2,3] -> S(1)@cpu[0,1,2,3]: 192 bytes")


@pytest.mark.parametrize(
    "check",
    [
        factored_splits,
        local_pieces,
        gradients_of_local_pieces,
        repeated_ops,
    ],
)
def test_on_four_ranks(four_ranks, check):
    four_ranks(check)


@cpu_only
@pytest.mark.parametrize("check", [values_and_names, explanations])
def test_texts(four_ranks, check):
    four_ranks(check)


def between_device_types():
    value, gpus = numbered(5, 3), flow.placement.all("cuda")
    x = spread(value, S(0)).requires_grad_()
    for moved in (x.cuda(), x.to("cuda"), x.to_global(gpus, S(1)).to_global(sbp=S(0))):
        assert (moved.placement, moved.sbp) == (gpus, (S(0),))
        assert moved.to_local().device == torch.device("cuda", flow.env.get_local_rank())
        assert moved.cpu().placement == x.placement
        moved.square().sum().backward()
    assert_close(whole(x.grad), 6 * value)


@cpu_only  # It starts from the CPU.
@pytest.mark.cuda
@needs_gpus(2)
def test_cuda_placements(two_ranks):
    two_ranks(between_device_types)
