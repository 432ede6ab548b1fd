"""Mixtures of experts share their work and their state, and give one PyTorch process's numbers."""

import contextlib
import copy
import math
from collections import Counter
from typing import NamedTuple
from unittest import mock

import fused_tier
import pytest
import torch
from devices import device_type, on_every_device
from layouts import Transformer, accumulate, recompute, token_batches, token_loss, zero
from mixtures import ARCHITECTURES, EXPERTS, HIDDEN, TOP, WIDTH, HandWritten, hub_loss, hub_model
from torch.testing import assert_close
from training import B, S, Train, assert_same_state, collectives, op_types, sgd, train_plain, whole

import braidflow as flow
from braidflow._compiler.ir.job import op_type
from braidflow._tensor import routing
from braidflow.errors import LayoutError
from braidflow.parallel import Mesh, lay_out, simulate, split_in_units

ROWS, LENGTH = 5, 5
BY_WIDTH = {"*.up": S(2), "*.experts.bias": S(1), "*.down": S(1)}


class Run(NamedTuple):
    graph: Train
    optimizer: torch.optim.Optimizer
    rows: list[int]


@contextlib.contextmanager
def rows_computed(size=lambda matrices: 1):
    """Collect how many rows this rank gives to each product with its experts' matrices."""
    counts, mm = [], routing.Route.mm

    def counting(route, x, weight, *rest):
        counts.append(len(x) * size(weight))
        return mm(route, x, weight, *rest)

    with mock.patch.object(routing.Route, "mm", counting):
        yield counts


def train(model, axes, patterns=None, batches=None, configure=None, amp=None, atol=1e-4):
    """Compare the losses and weights of SGD, which hides no wrong scale."""
    loss_of = hub_loss if hasattr(model, "config") else token_loss
    batches, reference = batches or token_batches(ROWS, steps=2), copy.deepcopy(model)
    plain_loss = torch.autocast(device_type(), amp, enabled=amp is not None)(loss_of)
    expected = train_plain(reference, sgd(reference.parameters()), plain_loss, batches)
    mesh = Mesh(device_type(), **axes)
    optimizer = sgd(lay_out(model, mesh, patterns).parameters())
    graph = Train(model, optimizer, loss_of)
    if amp:
        graph.config.enable_amp(dtype=amp)
    if configure:
        configure(graph)
    with rows_computed() as rows:
        losses = [whole(graph(*mesh.batch(batch))).mean() for batch in batches]
    assert_close(losses, expected, rtol=0, atol=atol)
    assert_same_state(model, reference, rtol=0, atol=atol)
    return Run(graph, optimizer, rows)


def experts_held(run):
    """The share of each stack of experts that this rank holds, and that of its momentum."""
    named = run.graph.model.to(torch.nn.Module).named_parameters()
    stacks = [p for name, p in named if ".experts." in name and p.ndim > 1]
    held = [*stacks, *(run.optimizer.state[p]["momentum_buffer"] for p in stacks)]
    return {each.to_local().numel() / each.numel() for each in held}


def moves(run):
    """Count the steps that take rows to their experts and back, and the sorts and gathers left."""
    kinds = ("route", "dispatch", "collect", "sort", "all_gather", "reduce_scatter", "all_to_all")
    return Counter(name for name in op_types(run.graph) if name.partition("+")[0] in kinds)


def own(axis_size, index, length):
    return len(range(index, length, axis_size))


def there_and_back(dispatches=2, travels=True, layers=1):
    """Forward and backward each send the rows once, and get them back once."""
    steps = {"route": 1, "dispatch": dispatches, "collect": 2}
    return {name + "+all_to_all" * travels: count * layers for name, count in steps.items()}


def built(name, **options):
    torch.manual_seed(0)
    return (hub_model if name in ARCHITECTURES else HandWritten)(name, **options)


def along(axis, name):
    run, rank = train(built(name), {axis: 2}), flow.env.get_rank()
    count = 6 if name == "DeepseekV3" else EXPERTS
    assert experts_held(run) == {1 if axis == "data" else own(2, rank, count) / count}
    has_biases = name not in ARCHITECTURES or name == "GptOss"  # Their column of ones goes too.
    assert moves(run) == there_and_back(2 + has_biases, travels=axis == "expert")
    if axis == "data":
        assert set(run.rows) == {own(2, rank, ROWS) * LENGTH * TOP}
    return run.rows


@on_every_device
@pytest.mark.parametrize(
    ("axis", "name"),
    [
        *(("expert", name) for name in (*ARCHITECTURES, "index_add", "inverse")),
        ("data", "Mixtral"),
        ("data", "index_add"),
        ("tensor", "Mixtral"),
    ],
)
def test_every_row_is_computed_once_and_only_a_layers_ends_travel(two_ranks, axis, name):
    first, second = two_ranks(along, axis, name)
    assert {a + b for a, b in zip(first, second, strict=True)} == {ROWS * LENGTH * TOP}


def written_as(style):
    run = train(
        built(style, count=2 if style in ("loop", "modules") else 5),
        {"expert": 2},
        None,
        token_batches(ROWS, 1),
    )
    assert max(experts_held(run)) <= 3 / 5
    return set(moves(run))


@pytest.mark.parametrize("style", ["scatter", "unproved", "dense", "picked", "loop", "modules"])
def test_other_ways_to_write_a_mixture_keep_their_state_split(two_ranks, style):
    kinds, _ = two_ranks(written_as, style)
    assert ("sort" in kinds) == (style == "unproved")
    assert (kinds == set(there_and_back())) == (style == "scatter")


def lopsided(favourite, rows):
    """All tokens pick one expert. With one row, all but one rank have no tokens either."""
    model = built("inverse", count=4, top=1)
    with torch.no_grad():
        model.layers[0].router.bias[favourite] = 8
    return train(model, {"expert": 3}, batches=token_batches(rows, steps=2)).rows


@pytest.mark.parametrize(("favourite", "rows", "owner"), [(1, 4, 0), (3, 1, 2)])
def test_one_rank_may_get_all_rows_and_the_others_none(three_ranks, favourite, rows, owner):
    found = [set(counts) for counts in three_ranks(lopsided, favourite, rows)]
    assert found == [{rows * LENGTH * (rank == owner)} for rank in range(3)]


def _zero_bubble(graph):
    accumulate(graph)
    graph.config.set_pipeline_schedule("zero_bubble")


EXPERT = {"expert": 2}
RECOMPUTED = {"route+all_to_all": 2, "dispatch+all_to_all": 3, "collect+all_to_all": 3}
# The mesh, the arguments of `train`, and the largest share of a stack of four experts on a rank.
SETTINGS = {
    "data": ({"data": 2, **EXPERT}, {}, 1 / 2),
    "tensor by width": ({**EXPERT, "tensor": 2}, {"patterns": BY_WIDTH}, 1 / 4),
    "tensor by expert": ({**EXPERT, "tensor": 2}, {"patterns": {"*.experts.*": S(0)}}, 1 / 4),
    "context": ({**EXPERT, "context": 2}, {}, 1 / 2),
    "pipeline": ({"pipeline": 2, **EXPERT}, {"configure": accumulate}, 1 / 2),
    "zero bubble": ({"pipeline": 2, **EXPERT}, {"configure": _zero_bubble}, 1 / 2),
    "zero1": (EXPERT, {"configure": zero(1)}, 1 / 2),
    "zero3": ({"data": 2, **EXPERT}, {"configure": zero(3)}, 1 / 4),
    "accumulate": (EXPERT, {"configure": accumulate}, 1 / 2),
    "recompute": (EXPERT, {"configure": recompute}, 1 / 2),
}


def with_setting(name):
    axes, options, share = SETTINGS[name]
    layers = axes.get("pipeline", 1)
    run = train(
        built("inverse", layers=layers, count=4), axes, batches=token_batches(8, 2), **options
    )
    assert max(experts_held(run)) == share
    found = moves(run)
    trips = {kind: count for kind, count in found.items() if kind.endswith("+all_to_all")}
    if name == "recompute":
        assert trips == RECOMPUTED | {"dispatch+all_to_all": 5}
    else:
        assert trips == there_and_back(3, layers=layers)
    gathered = [op.inputs[0] for op in run.graph._compiled_job.ops if op_type(op) == "all_gather"]
    assert any(value.spec.ndim == 3 for value in gathered) == (name == "zero3")
    assert gathered or name != "zero1"
    if options.get("configure") in (accumulate, _zero_bubble):
        assert max(run.rows) <= 4 * LENGTH * TOP and len(run.rows) == 2 * 2 * 5


@on_every_device
@pytest.mark.parametrize("name", SETTINGS)
def test_the_axis_composes_with_each_setting(request, name):
    ranks = math.prod(SETTINGS[name][0].values())
    request.getfixturevalue("two_ranks" if ranks == 2 else "four_ranks")(with_setting, name)


def balanced_in_micro_batches():
    """The balancing loss multiplies two sums over the whole batch, so it takes two sweeps."""
    run = train(built("Mixtral"), EXPERT, batches=token_batches(7, 2), configure=accumulate)
    assert max(run.rows) <= 4 * LENGTH * TOP and "all_gather" not in collectives(run.graph)


def test_a_router_loss_is_the_whole_batchs_under_accumulation(two_ranks):
    two_ranks(balanced_in_micro_batches)


def checkpointed_by_transformers():
    """Backward then reads the offsets of the first sort, and the rows of a second."""
    model = built("Qwen3Moe")
    model.gradient_checkpointing_enable()
    assert moves(train(model, EXPERT)) == RECOMPUTED


def test_a_layer_that_pytorch_recomputes_sends_only_its_rows(two_ranks):
    two_ranks(checkpointed_by_transformers)


def fused_in_mixed_precision():
    with fused_tier.everywhere("interpreted"):
        run = train(built("Qwen3Moe", num_experts=2), EXPERT, amp=torch.bfloat16, atol=4e-2)
    assert moves(run) == there_and_back()


def test_mixed_precision_and_fusion(two_ranks):
    two_ranks(fused_in_mixed_precision)


def of_changing_sizes():
    model, shapes = built("inverse"), [(6, 5), (9, 8), (2, 3), (3, 12), (7, 2)]
    run = train(model, EXPERT, batches=[token_batches(r, 1, n)[0] for r, n in shapes])
    assert moves(run) == there_and_back(3)
    return len(run.graph._cache._steps)


def test_one_plan_serves_all_sizes(two_ranks):
    assert two_ranks(of_changing_sizes) == [2, 2]


def eagerly(axis):
    model, batches = built("Mixtral"), token_batches(ROWS, steps=1)
    reference, mesh = copy.deepcopy(model), Mesh(device_type(), **{axis: 2})
    expected = train_plain(reference, sgd(reference.parameters()), hub_loss, batches)
    lay_out(model, mesh)
    with rows_computed(lambda matrices: matrices.shape[1:].numel()) as multiplications:
        losses = train_plain(model, sgd(model.parameters()), hub_loss, map(mesh.batch, batches))
    assert_close(list(map(whole, losses)), expected)
    assert_same_state(model, reference)
    return sum(multiplications)


@pytest.mark.parametrize("axis", ["data", "expert"])
def test_eager_ops_share_the_products_too(two_ranks, axis):
    forward = ROWS * LENGTH * TOP * 3 * WIDTH * HIDDEN
    assert sum(two_ranks(eagerly, axis)) == 2 * forward


def test_an_axis_that_does_not_suit_the_model_is_refused():
    with simulate(8):
        with pytest.raises(LayoutError, match="no weights named as experts: rename the axis"):
            lay_out(Transformer(), Mesh("cpu", expert=8))
        with pytest.raises(LayoutError, match=r"5 experts, too few .* at most 5"):
            lay_out(hub_model("Mixtral"), Mesh("cpu", expert=8))
        dense = lay_out(Transformer(), Mesh("cpu", expert=8), {"*": {"expert": B}})
        assert dense.head.weight.sbp == (B,)


def test_patterns_name_the_experts_or_leave_them_to_the_plan():
    with simulate(4):
        model = lay_out(HandWritten("dense"), Mesh("cpu", expert=4), {"*.up": S(0)})
        assert [model.layers[0].experts.up.sbp, model.layers[0].experts.down.sbp] == [(S(0),), (B,)]
        heads = {"*.q_proj.*": split_in_units(0, 4)}
        model = lay_out(hub_model("Mixtral"), Mesh("cpu", expert=2, tensor=2), heads)
        layer = model.model.layers[0]
        assert layer.mlp.experts.down_proj.sbp == (S(0), B)
        assert layer.self_attn.q_proj.weight.sbp == (B, S(0))
