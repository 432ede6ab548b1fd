"""Bad input raises on every rank, names the values, and leaves the ranks in step."""

import re

import pytest
from layout_cases import ALL, MESH, ODD, Traced, numbered
from training import B, P, S, spread

import braidflow as flow
from braidflow.nn.parallel import DistributedDataParallel
from braidflow.utils.global_view import global_mode

RUNTIME, ASSERTION = "RuntimeError", "AssertionError"


def rank():
    return flow.env.get_rank()


def rows():
    return spread(numbered(5, 3), S(0))


def on(*ranks):
    return flow.placement("cpu", ranks)


def beside_another():
    return rows(), spread(numbered(5, 3), B, ODD)


CASES = {
    "rank outside": (lambda: rows().to_global(on(0, 7), B), RUNTIME, "rank 7.*has 4"),
    "created outside": (lambda: flow.ones(2, placement=on(4), sbp=B), RUNTIME, "rank 4.*has 4"),
    "repeated rank": (lambda: on(1, 2, 1), RUNTIME, r"repeated.*\[1, 2, 1\]"),
    "axis": (lambda: rows().to_global(sbp=S(2)), RUNTIME, r"dim=2.*\(5, 3\)"),
    "axis of pieces": (lambda: flow.ones(2).to_global(ODD, S(1)), RUNTIME, r"dim=1.*\(2,\)"),
    "axis of a scalar": (lambda: flow.tensor(1, placement=ALL, sbp=S(0)), RUNTIME, r"dim=0.*\(\)"),
    "axis of a gradient": (lambda: rows().to_global(grad_sbp=S(3)), RUNTIME, "dim=3"),
    "axis in a graph": (lambda: Traced(lambda x: x.to_global(sbp=S(2)))(rows()), RUNTIME, "dim=2"),
    "too few sbp": (lambda: rows().to_global(MESH, B), RUNTIME, "2 axes.*broadcast"),
    "too many sbp": (lambda: flow.ones(2).to_global(ALL, [B, P]), RUNTIME, "1 axes.*partial"),
    "not an sbp": (lambda: rows().to_global(sbp="S0"), "TypeError", "'S0'"),
    "no sbp": (lambda: flow.ones(2).to_global(ALL), "ValueError", "both"),
    "mode without sbp": (lambda: global_mode(True, ALL), "ValueError", "both"),
    "device too": (lambda: flow.ones(2, device="cpu", placement=ALL, sbp=B), RUNTIME, "not both"),
    "device index": (lambda: rows().to("cuda:0"), RUNTIME, "'cuda:0'"),
    "cuda index": (lambda: rows().cuda(1), RUNTIME, "not to 1"),
    "local operand": (
        lambda: rows() + flow.ones(()) * flow.env.get_rank(),
        RUNTIME,
        r"test_bad_layouts.py:\d+: add.*\[5,3\] S\(0\).*\[\] local",
    ),
    "local in a graph": (lambda: Traced(flow.add)(rows(), flow.ones(3)), RUNTIME, r"\[3\] local"),
    "two placements": (
        lambda: flow.add(*beside_another()),
        RUNTIME,
        r"test_bad_layouts.py:\d+: add.*\[0,1,2,3\].*\[3,1\]",
    ),
    "two placements in a graph": (lambda: Traced(flow.add)(*beside_another()), RUNTIME, r"\[3,1\]"),
    "to_local of local": (lambda: flow.ones(2).to_local(), ASSERTION, "not a local"),
    "joined twice": (lambda: rows().local_to_global(ALL, B), ASSERTION, "not a global"),
    "explain local": (lambda: flow.sbp.explain(flow.ones(2)), ASSERTION, "local"),
    "unbalanced pieces": (
        lambda: flow.ones(1 if rank() == 3 else 5).to_global(ODD, S(0)),
        RUNTIME,
        r"\{3: \(1,\), 1: \(5,\)\}.*\{3: \(3,\), 1: \(3,\)\}",
    ),
    "unequal replicas": (lambda: flow.ones(rank()).to_global(ALL, B), RUNTIME, r"2: \(2,\)"),
    "unequal ndim": (lambda: flow.ones([1] * (4 - rank())).to_global(ALL, S(2)), RUNTIME, "shapes"),
    "unequal dtypes": (
        lambda: flow.ones(1, dtype=flow.int32 if rank() else None).to_global(ALL, P),
        RUNTIME,
        "float32.*int32",
    ),
    "unequal sbp": (lambda: flow.ones(1).to_global(ALL, P if rank() else B), RUNTIME, "B@.*P@"),
    "checked sbp": (
        lambda: rows().to_global(sbp=S(rank() % 2), check_meta=True),
        RUNTIME,
        "differ",
    ),
    "unequal data": (lambda: flow.tensor([rank()], placement=ODD, sbp=B), RUNTIME, "differs"),
    "unequal terms": (lambda: flow.comm.all_reduce(flow.ones(rank())), ASSERTION, r"\[2\].*\[3\]"),
    "unequal roots": (lambda: flow.comm.broadcast(flow.ones(1), rank()), ASSERTION, "differ"),
    "no such root": (lambda: flow.comm.reduce(flow.ones(1), 4), ASSERTION, "no rank 4"),
    "root's list": (lambda: flow.comm.scatter(flow.ones(1), [], 2), ASSERTION, "rank 2.*has 0"),
    "global term": (lambda: flow.comm.all_reduce(rows()), ASSERTION, "local tensor"),
    "send to self": (lambda: flow.comm.send(flow.ones(1), rank()), ASSERTION, "another rank"),
    "recorded barrier": (lambda: Traced(flow.comm.barrier)(), RUNTIME, "cannot be recorded"),
    "unequal modules": (
        lambda: DistributedDataParallel(flow.nn.Linear(2, 1 + rank())),
        ASSERTION,
        r"weight.*\[4, 2\]",
    ),
}


def refusal(case):
    with pytest.raises(Exception) as caught:
        CASES[case][0]()
    assert rows().sum().item() == 120
    builtin = next(k for k in caught.type.__mro__ if k.__module__ == "builtins")
    return builtin.__name__, str(caught.value)


@pytest.mark.parametrize("case", CASES)
def test_every_rank_raises(four_ranks, case):
    _, kind, pattern = CASES[case]
    for name, message in four_ranks(refusal, case):
        assert name == kind and re.search(pattern, message), message
