"""Data-parallel ranks swap sequences to even out their live rows, where no result can tell."""

import contextlib
import copy
import dataclasses
import itertools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from devices import device_type, on_every_device
from layouts import WIDTH, WORDS, Settings
from test_dead_rows import SIZES, Masked, batch, masked_loss, padded_causal, skipping
from torch import nn
from torch.testing import assert_close
from training import Train, assert_same_state, sgd, train_plain, whole

import braidflow as flow
from braidflow._compiler.runtime.dead_rows import evening, live, swaps
from braidflow.parallel import lay_out

UNEVEN = [9, 8, 2, 1]
"""On two ranks, 17 and 3 live rows. The best swap leaves 10 and 10."""


@contextlib.contextmanager
def counting():
    """Have small plans even out. Yields this rank's live rows in each step, by micro-batch."""
    counts, plain = [], live.Flags.live_rows

    def live_rows(flags, least_dead):
        counts.append(flags.seen.sum(1).tolist())
        return plain(flags, least_dead)

    with (
        skipping(),
        mock.patch.object(evening, "MULTIPLICATIONS_A_BYTE", 0),
        mock.patch.object(live.Flags, "live_rows", live_rows),
    ):
        yield counts


def small(dropout=0.0):
    torch.manual_seed(0)
    model = Masked(padded_causal, dropout)
    del model.layers[1:]
    return model


def train(model, loss_of, batches, settings):
    """Compare with one plain process, and return the counts of live rows."""
    reference, mesh = copy.deepcopy(model), settings.mesh()
    expected = train_plain(reference, sgd(reference.parameters()), loss_of, batches)
    lay_out(model, mesh)
    graph = settings.graph(model, sgd(model.parameters()), loss_of, lambda _: [])
    placed = [mesh.batch(copy.deepcopy(each)) for each in batches]
    with counting() as counts:
        assert_close([whole(graph(*each)).mean() for each in placed], expected)
    assert_same_state(model, reference)
    assert_close([list(map(whole, each)) for each in placed], list(map(list, batches)))
    return counts


def _llama(zero):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1, "head_dim": 8})

    def loss_of(model, tokens, present, labels):
        return model(tokens, attention_mask=present.long(), labels=labels).loss

    batches = [batch(UNEVEN), batch([3, 2, 11, 9], length=11), batch([7, 7, 3, 3], True, 7)]
    return train(transformers.LlamaForCausalLM(config), loss_of, batches, Settings(2, zero=zero))


@on_every_device
@pytest.mark.parametrize("zero", [0, 3])
def test_a_llama_with_lengths_that_vary(two_ranks, zero):
    # The last token of a sequence predicts nothing. A GPU skips rows once sizes have varied.
    counts = [sorted(each) for each in zip(*two_ranks(_llama, zero), strict=True)]
    assert counts == [[[8], [8]], [[10], [11]], [[8], [8]]][device_type() == "cuda" :]


def _with_lengths(settings, *lengths, most_ranks=8):
    model = small()
    with mock.patch.object(evening, "MOST_RANKS", most_ranks):
        return train(model, masked_loss, list(map(batch, lengths)), settings)


def test_uneven_and_empty_shards(three_ranks):
    lengths = [9, 8, 7, 1, 2, 6, 3], [9, 2, 1, 8], [8, 2]
    assert three_ranks(_with_lengths, Settings(3), *lengths) == [
        [[12], [3], [8]],
        [[11], [9], [2]],
        [[13], [8]],
    ]


def _with_more_sequences():
    return _with_lengths(Settings(2), UNEVEN, [9, 8, 7, 1, 2, 3], [1, 1, 2, 2, 7, 8, 9, 6])


def test_a_number_of_sequences_that_varies(two_ranks):
    assert two_ranks(_with_more_sequences) == [[[10], [16], [18]], [[10], [14], [18]]]


def _in_pairs():
    return _with_lengths(Settings(3), [*UNEVEN, 1, 1], most_ranks=2)


def test_ranks_swap_only_within_their_team(three_ranks):
    assert three_ranks(_in_pairs) == [[[10]], [[10]], [[2]]]


def _moves():
    lengths = [5, 4, 6, 3], [8, 1, 1, 1], UNEVEN
    with mock.patch.object(
        evening.Swaps, "make", autospec=True, side_effect=evening.Swaps.make
    ) as make:
        _with_lengths(Settings(2), *lengths)
    return make.call_count


def test_nothing_moves_unless_the_fullest_rank_gains(two_ranks):
    assert two_ranks(_moves) == [1, 1]


def _with_a_full_rank():
    model, mesh, has_computed, share = small(), Settings(2).mesh(), [], evening.Evener._share
    tokens, present, labels = batch([9, 9, 2, 1])
    labels[:2] = tokens[:2]
    expected = masked_loss(model, tokens, present, labels)
    graph = Train(lay_out(model, mesh), sgd(model.parameters()), masked_loss)

    def logged(*arguments):
        costs, wait = share(*arguments)
        return costs, lambda: (has_computed.append(bool(matmuls)), wait())

    with skipping() as matmuls, mock.patch.object(evening.Evener, "_share", logged):
        assert_close(whole(graph(*mesh.batch((tokens, present, labels)))), expected)
    return has_computed


def test_a_rank_whose_rows_all_have_labels_waits_only_after_its_step(two_ranks):
    assert two_ranks(_with_a_full_rank) == [[True], [False]]


def _in_micro_batches(exact):
    """Micro-batch 0 has the first two sequences of each rank, and its own loss."""
    model, data, mesh = small(), batch([9, 8, 1, 1, 2, 1, 7, 5]), Settings(2).mesh()
    reference, parts = copy.deepcopy(model), ([0, 1, 4, 5], [2, 3, 6, 7])
    losses = torch.stack([masked_loss(reference, *(x[part] for x in data)) for part in parts])
    counts = torch.stack([(data[2][part] >= 0).sum() for part in parts])
    losses = losses * (2 * counts / counts.sum() if exact else 1)
    losses.mean().backward()
    sgd(reference.parameters()).step()
    graph = Train(lay_out(model, mesh), sgd(model.parameters()), masked_loss)
    graph.config.set_gradient_accumulation_steps(2, exact=exact)
    graph.config._conventions = dataclasses.replace(graph.config._conventions, cuts_by_shard=True)
    with counting() as counts:
        assert_close(whole(graph(*mesh.batch(data))), losses.detach())
    assert_same_state(model, reference)
    return counts


@pytest.mark.parametrize("exact", [True, False])
def test_a_sequence_stays_in_its_micro_batch(two_ranks, exact):
    assert two_ranks(_in_micro_batches, exact) == [[[10, 6]], [[10, 8]]]


class WithOutputs(Train):
    def build(self, tokens, present, labels):
        outputs = self.loss_of(self.model, tokens, present, labels)
        outputs[0].backward()
        return outputs


def _by_sequence(model, tokens, present, labels):
    logits = model(tokens, present).flatten(0, 1)
    losses = F.cross_entropy(logits, labels.flatten(), reduction="none").view_as(labels)
    return losses.mean(), losses.sum(1).detach(), losses.T.detach(), tokens


def _with_outputs():
    model, data, mesh = small(), batch([9, 8, 7, 1, 2, 6, 3]), Settings(3).mesh()
    expected = _by_sequence(copy.deepcopy(model), *data)
    graph = WithOutputs(lay_out(model, mesh), sgd(model.parameters()), _by_sequence)
    with counting() as counts:
        assert_close(list(map(whole, graph(*mesh.batch(data)))), list(expected))
    return counts


def test_outputs_by_sequence_come_back_in_order(three_ranks):
    assert three_ranks(_with_outputs) == [[[12]], [[11]], [[13]]]


class Placed(nn.Module):
    """Takes the place of the last norm, and does something across the sequences."""

    def __init__(self, how):
        super().__init__()
        self.how, self.norm = how, nn.BatchNorm1d(WIDTH)
        self.table = nn.Parameter(torch.randn(len(UNEVEN), 1, WIDTH))
        self.register_buffer("seen", torch.zeros(len(UNEVEN)))

    def forward(self, x):
        if self.how == "buffer":
            self.seen += x.detach().mean((1, 2))
            return x
        return {
            "variable": lambda: x + self.table,
            "arange": lambda: x * torch.arange(len(x)).view(-1, 1, 1).expand_as(x),
            "first": lambda: x + x[0],
            "roll": lambda: x + x.roll(1, 0),
            "lookup": lambda: x + x.index_select(0, torch.zeros(len(x), dtype=torch.int64)),
            "halves": lambda: x + x.unflatten(0, (2, 2)).mean(1).square().mean(0),
            "batch norm": lambda: self.norm(x.mT).mT,
            "center": lambda: x - x.mean(0),
            "expanded": lambda: x + self.table[:1].expand_as(x) + torch.ones(x.shape),
        }[self.how]()


def _across_sequences(how):
    model = small()
    del model.layers[:]
    model.norm = Placed(how)
    return train(model, masked_loss, [batch(UNEVEN)], Settings(2))


@pytest.mark.parametrize(
    "how", ["variable", "buffer", "arange", "first", "roll", "lookup", "halves"]
)
def test_nothing_moves_if_a_sequences_place_matters(two_ranks, how):
    assert two_ranks(_across_sequences, how) == [[[9]], [[2]]]


@pytest.mark.parametrize("how", ["batch norm", "center", "expanded"])
def test_sums_over_the_batch_do_not_depend_on_its_order(two_ranks, how):
    assert sorted(two_ranks(_across_sequences, how)) == [[[5]], [[6]]]


def _draws(least_gain):
    model, data, mesh = small(dropout=0.3), batch(UNEVEN), Settings(2).mesh()
    graph = Train(lay_out(model, mesh), sgd(model.parameters()), masked_loss)
    with counting() as counts, mock.patch.object(evening, "LEAST_GAIN", least_gain):
        return [graph(*mesh.batch(data)).item() for _ in range(2)], counts


def test_dropout_draws_what_it_would_have(two_ranks):
    assert two_ranks(_draws, evening.LEAST_GAIN) == two_ranks(_draws, 1)


def _with_other_input(how):
    model, mesh = small(), Settings(2).mesh()
    del model.layers[:]
    data, weights = batch(UNEVEN), torch.rand(len(UNEVEN), WORDS)
    weights = weights.T.contiguous() if how == "columns" else weights

    def loss_of(model, tokens, present, labels, weights):
        if how == "written":
            weights.mul_(2)
        scores = model(tokens, present) * (weights.T if how == "columns" else weights)[:, None]
        return F.cross_entropy(scores.flatten(0, 1), labels.flatten())

    sbp = {"whole": flow.sbp.broadcast, "columns": flow.sbp.split(1)}.get(how, flow.sbp.split(0))
    placed = flow.tensor(weights.numpy(), placement=mesh.placement, sbp=mesh.sbp(data=sbp))
    expected = loss_of(copy.deepcopy(model), *data, weights)
    graph = Train(lay_out(model, mesh), sgd(model.parameters()), loss_of)
    with counting() as counts:
        assert_close(whole(graph(*mesh.batch(data), placed)), expected)
    assert_close(whole(placed), weights)
    return counts


@pytest.mark.parametrize("how", ["whole", "columns", "written"])
def test_nothing_moves_if_an_input_cannot(two_ranks, how):
    assert two_ranks(_with_other_input, how) == [[[9]], [[2]]]


def _own_term():
    model, data, mesh = small(), batch(UNEVEN), Settings(2).mesh()

    def loss_of(model, tokens, present, labels):
        return masked_loss(model, tokens, present, labels), present.sum().to_local()

    graph = WithOutputs(lay_out(model, mesh), sgd(model.parameters()), loss_of)
    with counting():
        return graph(*mesh.batch(data))[1].item()


def test_a_ranks_own_term_of_a_sum_is_that_of_its_own_sequences(two_ranks):
    assert two_ranks(_own_term) == [17, 3]


@pytest.mark.parametrize("seed", range(3))
def test_swaps_come_near_the_best_share(seed):
    pick = random.Random(seed).randint
    for ranks, each in itertools.product((2, 3, 8), (4, 100)):
        costs = sorted(pick(20, 200) for _ in range(ranks * each))
        shards = [range(start, start + each) for start in range(0, len(costs), each)]
        order = swaps.evened(costs, shards)
        assert sorted(order) == sorted(order.values()) == list(range(len(costs)))
        most = swaps.fullest(costs, ([order[place] for place in shard] for shard in shards))
        assert most <= 1.05 * sum(costs) / ranks
