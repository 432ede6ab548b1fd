"""How gradients travel: in buckets that overlap backward, and an embedding's as its rows."""

import copy
import random
from unittest import mock

import context_cases
import pytest
import torch
import torch.nn.functional as F
from devices import device_type, on_every_device
from layouts import CLIP, Settings, train_both
from torch import nn
from torch.testing import assert_close
from training import S, Train, assert_same_state, op_types, sgd, train_plain, whole

import braidflow as flow
from braidflow._compiler.ir.job import Bucket
from braidflow._compiler.passes import lookups
from braidflow._compiler.passes.driver import compile_job
from braidflow._compiler.runtime import executable
from braidflow._compiler.runtime.dead_rows import live, step
from braidflow.parallel import Mesh, lay_out, simulate

WORDS, WIDTH, LENGTH = 211, 6, 3


class Words(nn.Module):
    def __init__(self, tied=False, twice=False, words=WORDS, width=WIDTH, layers=1, **options):
        super().__init__()
        self.embed, self.twice = nn.Embedding(words, width, **options), twice
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        self.head = nn.Linear(width, words, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens) * self.embed(tokens // 2) if self.twice else self.embed(tokens)
        return self.head(self.layers(x).tanh())


def loss_of(model, tokens):
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten() + 1)


def token_batches(*rows):
    """Few different tokens, so that ranks and rows share them."""
    return [(torch.randint(5, (count, LENGTH)),) for count in rows]


def table_traffic(graph):
    """Return how often the rows of the lookups travel, and how many whole gradients of tables."""
    kinds = list(zip(op_types(graph), graph._compiled_job.ops, strict=True))
    gathered = [op.inputs[0] for kind, op in kinds if kind in ("all_gather", "all_to_all")]
    summed = [v for kind, op in kinds if "reduce" in kind for v in op.inputs]
    return (
        sum(value.spec.shape[1:] == (LENGTH, WIDTH) for value in gathered),
        sum(value.spec.shape == (WORDS, WIDTH) for value in summed),
    )


def train(rows, options, tensor=1, split=0, zero=0, accumulate=1):
    torch.manual_seed(0)
    model, batches = Words(**options), token_batches(*rows)
    reference, mesh = copy.deepcopy(model), Mesh(device_type(), data=-1, tensor=tensor)
    expected = train_plain(reference, sgd(reference.parameters()), loss_of, batches)
    lay_out(model, mesh, {"embed.weight": S(split)} if tensor > 1 else None)
    graph = Train(model, sgd(model.parameters()), loss_of)
    graph.config.enable_zero(zero > 0, stage=zero or 1, shard_min_size=8)
    graph.config.set_gradient_accumulation_steps(accumulate)
    with mock.patch.object(lookups, "SMALLEST_TABLE_BYTES", 0):
        losses = [whole(graph(mesh.batch(tokens))).mean() for (tokens,) in batches]
    assert_close(losses, expected)
    assert_same_state(model, reference)
    return table_traffic(graph)


@on_every_device
@pytest.mark.parametrize("zero", [0, 1, 3])
@pytest.mark.parametrize("tied", [False, True])
def test_a_lookup_sends_its_rows_and_only_the_output_layer_a_table(two_ranks, tied, zero):
    assert two_ranks(train, [5, 5], {"tied": tied, "padding_idx": 2}, 1, 0, zero) == [(1, 1)] * 2


@pytest.mark.parametrize("seed", range(4))
def test_rows_under_random_options_with_uneven_and_empty_shards(three_ranks, seed):
    pick = random.Random(seed).choice
    options = {"tied": seed % 2, "twice": seed // 2, "padding_idx": pick([None, 0, 3])}
    rows = [pick([2, 4, 5])] * 2
    found = three_ranks(train, rows, options, 1, 0, pick([0, 2]))
    assert found == [(1 + options["twice"], 1)] * 3


@pytest.mark.parametrize(("split", "tied"), [(0, False), (0, True), (1, False)])
def test_rows_of_a_table_that_is_split(four_ranks, split, tied):
    assert four_ranks(train, [5, 5], {"tied": tied, "padding_idx": 1}, 2, split) == [(1, 1)] * 4


def test_gradients_that_are_scaled_by_frequency_count_the_whole_batch(two_ranks):
    two_ranks(train, [5, 5], {"scale_grad_by_freq": True})


def test_rows_when_sizes_vary(two_ranks):
    assert two_ranks(train, [4, 6, 7, 5], {}) == [(1, 1)] * 2


@pytest.mark.parametrize(("rows", "accumulate"), [(80, 1), (6, 2)])
def test_the_table_travels_for_many_rows_and_under_accumulation(two_ranks, rows, accumulate):
    assert two_ranks(train, [rows] * 2, {}, 1, 0, 0, accumulate) == [(0, 2)] * 2


def with_other_settings(settings):
    """The transformer's table is tied, and has fewer rows than a batch."""
    with (
        mock.patch.object(lookups, "_is_worth_it", return_value=True) as asked,
        mock.patch.object(step, "FEWEST_MULTIPLICATIONS", 0),
        mock.patch.object(live, "_ROW_STEP", 2),
    ):
        if settings is None:  # With learned positions, whose ids all ranks have.
            torch.manual_seed(0)
            batches = [context_cases.batch_of("padded")] * 2
            graph = context_cases.compare(context_cases.Gpt(), batches, data=2, context=2)
        else:
            graph = train_both(settings)
    assert asked.called
    return next(graph.model.to(nn.Module).parameters()).to_local().tolist()


@pytest.mark.parametrize(
    ("settings", "replica"),
    [
        (Settings(data=4, clip=CLIP, recompute=True), 1),
        (Settings(data=4, amp=torch.float16, scale=True), 1),
        (Settings(data=2, tensor=2, sequence=True), 2),
        (Settings(data=2, pipeline=2), 1),
        (None, 3),
    ],
    ids=["dead rows", "mixed precision", "sequence", "pipeline", "context"],
)
def test_replicas_keep_equal_bits_under_other_settings(four_ranks, settings, replica):
    tables = four_ranks(with_other_settings, settings)
    assert tables[0] == tables[replica] != []


def clip_and_read(tied):
    def backward(model, tokens):
        loss_of(model, tokens).backward()
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1), model.embed.weight.grad * 1

    torch.manual_seed(0)
    model, mesh = Words(tied, padding_idx=0), Mesh(device_type(), data=2)
    reference, traced = copy.deepcopy(model), flow.nn.Graph.trace(backward)
    lay_out(model, mesh)
    with mock.patch.object(lookups, "SMALLEST_TABLE_BYTES", 0):
        for (tokens,) in token_batches(5, 5, 5):  # Nothing clears the gradients in between.
            found = traced(model, mesh.batch(tokens))
            assert_close([*map(whole, found)], backward(reference, tokens))
            assert_close(whole(model.embed.weight.grad), reference.embed.weight.grad)
    return table_traffic(traced)


@pytest.mark.parametrize("tied", [False, True])
def test_a_gradient_made_from_rows_can_be_clipped_and_read(two_ranks, tied):
    assert two_ranks(clip_and_read, tied) == [(1, 1)] * 2


@pytest.mark.parametrize("tied", [False, True])
def test_buckets_leave_all_through_backward(tied):
    with simulate(2), mock.patch.object(executable, "compile_job", wraps=compile_job) as compiling:
        mesh = Mesh("cpu", data=2)
        model = lay_out(Words(tied, words=8192, width=256, layers=48), mesh)
        graph = Train(model, sgd(model.parameters()), loss_of)
        graph.explain(mesh.batch(torch.zeros(8, 16, dtype=torch.int64)))
        ops = compile_job(*compiling.call_args.args[:2]).ops
    products = [op for op in ops if op.call and op.call.op is torch.ops.aten.mm.default]
    sizes = {op: sum(v.spec.nbytes for v in op.inputs) for op in ops if type(op.action) is Bucket}
    table, *layers = (op for op, size in sizes.items() if size > 1024)
    assert sizes[table] == 8192 * 256 * 4 and ops.index(table) < ops.index(products[4])
    assert 6 <= len(layers) <= 12
    assert sum(size for op, size in sizes.items() if op in ops[ops.index(products[-1]) :]) < 2 << 20
