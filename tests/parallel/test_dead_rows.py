"""A step skips the rows that cannot reach a result, and has PyTorch's numbers all the same."""

import contextlib
import copy
import random
from unittest import mock

import fused_tier
import pytest
import torch
import torch.nn.functional as F
import transformers
from devices import on_every_device
from layouts import HEAD, HEADS, WIDTH, WORDS, Settings, Transformer, token_loss, train_both
from torch import nn
from torch.testing import assert_close
from training import (
    Train,
    assert_same_state,
    assert_trains_like_pytorch,
    at_any_size,
    sgd,
    train_plain,
    whole,
)

from braidflow._compiler.runtime import attention_tiles, matmul
from braidflow._compiler.runtime.dead_rows import live, step, tiles
from braidflow._compiler.runtime.fusion import inductor
from braidflow.parallel import Mesh, lay_out

LENGTH = 9
SIZES = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "vocab_size": WORDS}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}


@contextlib.contextmanager
def skipping():
    """Have small plans skip dead rows. Yields the rows of each matmul that runs on the CPU."""
    rows, plain = [], matmul.Library.mm

    class Counting(matmul.Library):
        def mm(self, a, b):
            rows.append(len(a) if b.shape == (WIDTH, 3 * WIDTH) else None)
            return plain(self, a, b)

        def addmm(self, bias, a, b):
            return self.mm(a, b) + bias

    with (
        at_any_size(),
        mock.patch.object(step, "FEWEST_MULTIPLICATIONS", 0),
        mock.patch.multiple(tiles, FEWEST_MULTIPLICATIONS=0, FEWEST_QUERIES=2),
        mock.patch.object(torch, "get_num_threads", lambda: 1),
        mock.patch.object(live, "_ROW_STEP", 2),
        mock.patch.object(matmul, "library", Counting),
    ):
        yield rows


def qkv_rows(rows):
    return list(filter(None, rows))


class Masked(Transformer):
    """Attends through `sight(present)`, and has rotary-like and learned positions."""

    def __init__(self, sight, dropout=0.0):
        super().__init__(dropout=dropout)
        self.sight, self.places = sight, nn.Embedding(2 * LENGTH, WIDTH)

    def forward(self, tokens, present):
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x, turn = self.embed(tokens) + self.places(positions), positions[:, None].cos()
        for layer in self.layers:
            parts = layer.qkv(layer.norm1(x)).chunk(3, dim=-1)
            q, k, v = (part.unflatten(-1, (HEADS, HEAD)).transpose(1, 2) for part in parts)
            sight = self.sight(present, positions[:, None] - positions)
            mixed = F.scaled_dot_product_attention(q * turn, k * turn, v, **sight)
            x = x + layer.drop(layer.out(mixed.transpose(1, 2).flatten(2)))
            x = x + layer.drop(layer.down(F.gelu(layer.up(layer.norm2(x)))))
        return self.head(self.norm(x))


def causal(present, behind):
    return {"is_causal": True}


def unmasked(present, behind):
    return {}


def both_ways(present, behind):
    return {"attn_mask": present[:, None, None]}


def padded_causal(present, behind):
    return {"attn_mask": present[:, None, None] & (behind >= 0)}


def window(present, behind):
    return {"attn_mask": (behind >= 0) & (behind < 2)}


def additive(lowest):
    def sight(present, behind):
        return {"attn_mask": torch.where(padded_causal(present, behind)["attn_mask"], 0, lowest)}

    return sight


LEAST, LEAKY = additive(torch.finfo(torch.float32).min), additive(-3.0)


def masked_loss(model, tokens, present, labels):
    return F.cross_entropy(model(tokens, present).flatten(0, 1), labels.flatten())


def batch(lengths, left=False, length=LENGTH):
    """The first half of each sequence has no labels."""
    tokens, labels = torch.randint(WORDS, (2, len(lengths), length))
    lengths = torch.tensor(lengths)[:, None]
    places = torch.arange(length) - (length - lengths) * left
    present = (places >= 0) & (places < lengths)
    return tokens, present, labels.masked_fill(~present | (places < lengths // 2), -100)


@pytest.mark.parametrize(
    ("sight", "left", "expected"),
    [
        (causal, False, 16),
        (causal, True, 27),
        (unmasked, False, 27),
        (both_ways, False, 16),
        (padded_causal, True, 16),
        (LEAST, True, 16),
        (LEAKY, False, 27),
    ],
    ids=["causal", "causal-left", "unmasked", "both-ways", "left", "finite", "leaky"],
)
def test_padding_is_skipped_only_where_attention_hides_it(sight, left, expected):
    batches = [batch([9, 2, 4], left), batch([3, 7, 6], left)]
    with skipping() as rows:
        assert_trains_like_pytorch(Masked(sight), masked_loss, batches)
    assert qkv_rows(rows) == [expected] * 4


def test_the_last_layer_takes_only_labelled_rows_past_its_attention():
    with (
        skipping(),
        mock.patch.object(F, "gelu", torch.special.i0),
        torch.profiler.profile(record_shapes=True) as profile,
    ):
        model = Masked(causal)
        Train(model, sgd(model.parameters()), masked_loss)(*batch([9, 2, 4]))
    shapes = [each.input_shapes[0] for each in profile.events() if each.name == "aten::i0"]
    assert [shape[:2] for shape in shapes[-2:]] == [[1, 16], [1, 8]]


def test_a_fused_step_that_skips_rows_can_be_profiled(tmp_path):
    with skipping() as rows, fused_tier.everywhere("interpreted"):
        model, data = Masked(causal), batch([9, 2, 4])
        expected = masked_loss(model, *data).detach()
        loss = Train(model, sgd(model.parameters()), masked_loss).profile(tmp_path / "a", *data)
    assert_close(whole(loss), expected)
    assert qkv_rows(rows) == [16, 16] and ": fused" in (tmp_path / "a").read_text()


def test_a_query_that_a_finite_mask_blinds_sees_every_key():
    tokens, present, labels = batch([9, 2, 4], left=True)
    labels[1, 0] = 3
    with skipping() as rows:
        assert_trains_like_pytorch(Masked(LEAST), masked_loss, [(tokens, present, labels)])
    assert qkv_rows(rows) == [22, 22]


def test_batches_with_no_dead_rows_and_with_no_live_ones():
    batches = [batch([9, 9, 9]), batch([0, 0, 0]), batch([1, 0, 5]), batch([9, 9, 8])]
    with skipping() as rows:
        assert_trains_like_pytorch(Masked(causal), masked_loss, batches, equal_nan=True)
    assert qkv_rows(rows)[::2] == [27, 2, 6, 27]


def test_a_step_without_dead_rows_never_makes_the_second_plan():
    with skipping(), mock.patch.object(step, "pack_rows", side_effect=AssertionError):
        assert_trains_like_pytorch(Masked(causal), masked_loss, [batch([9, 9, 9])])


def test_returned_logits_are_right_in_every_row():
    class WithLogits(Train):
        def build(self, tokens, present, labels):
            logits = self.model(tokens, present)
            F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
            return logits

    model, (tokens, present, labels) = Masked(causal), batch([9, 2, 4])
    reference = copy.deepcopy(model)
    expected = reference(tokens, present)
    masked_loss(reference, tokens, present, labels).backward()
    sgd(reference.parameters()).step()
    with skipping() as rows:
        logits = WithLogits(model, sgd(model.parameters()), None)(tokens, present, labels)
    assert_close(whole(logits), expected)
    assert_same_state(model, reference)
    assert qkv_rows(rows) == [27, 27]


class Mixing(nn.Module):
    """Takes the place of a norm, and lets dead rows reach a live one, a buffer or the loss."""

    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("seen", torch.zeros(WIDTH))

    def forward(self, x):
        if self.how == "buffer":
            self.seen += x.detach().mean((0, 1))
            return x
        if self.how == "similarity":
            return (x @ x.mT).softmax(-1) @ x
        if self.how == "scramble":
            return x.transpose(0, 1).reshape(x.shape)
        return {
            "flip": lambda: x.flip(1),
            "roll": lambda: x.roll(1, 0),
            "center": lambda: x - x.mean(1, keepdim=True),
            "batch": lambda: x - x.mean(0),
            "softmax": lambda: x.softmax(1),
            "exp": lambda: (x / 9).exp(),
        }[self.how]()


MIXINGS = ("buffer", "similarity", "scramble", "flip", "roll", "center", "batch", "softmax", "exp")


def other_loss(kind):
    def loss_of(model, tokens, present, labels):
        logits, labels = model(tokens, present).flatten(0, 1), labels.flatten()
        if kind == "weights":
            return F.cross_entropy(logits, labels, torch.linspace(1, 2, WORDS))
        if kind == "each":
            return F.cross_entropy(logits, labels, reduction="none").square().mean()
        if kind == "two":
            first = F.cross_entropy(logits, labels.roll(1), reduction="sum") / 9
            return first + F.cross_entropy(logits * 2, labels)
        extra = logits.logsumexp(1).square().mean() / 9 if kind == "all rows" else 0
        return F.cross_entropy(logits, labels, label_smoothing=0.1 * (kind == "smooth")) + extra

    return loss_of


LOSSES = ("plain", "weights", "each", "two", "all rows", "smooth")


@pytest.mark.parametrize("seed", range(18))
def test_any_mix_of_masks_losses_and_ops_across_rows(seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    model = Masked(pick([causal, both_ways, padded_causal, window, LEAST]))
    setattr(pick(model.layers), pick(["norm1", "norm2"]), Mixing(MIXINGS[seed % len(MIXINGS)]))
    # As many sequences as positions, or as the width, must not be taken for them.
    count, left = pick([1, 2, LENGTH, WIDTH]), pick([False, True])
    batches = [batch([pick(range(1, 7)) for _ in range(count)], left) for _ in range(2)]
    with skipping():
        assert_trains_like_pytorch(model, other_loss(LOSSES[seed % len(LOSSES)]), batches)


@pytest.mark.parametrize(
    ("cut", "extra", "expected"),
    [(slice(-1), 0, 12), (slice(2, None), 0, 14), (slice(-1), 1, 27)],
    ids=["last", "first", "read twice"],
)
def test_a_loss_on_a_slice_of_the_logits(cut, extra, expected):
    def loss_of(model, tokens, present, labels):
        logits = model(tokens, present)[:, cut].flatten(0, 1)
        loss = F.cross_entropy(logits, labels[:, -(len(logits) // 3) :].flatten())
        return loss + logits.square().mean() if extra else loss

    with skipping() as rows:
        assert_trains_like_pytorch(Masked(causal), loss_of, [batch([9, 2, 4])])
    assert qkv_rows(rows) == [expected] * 2


def test_attention_takes_tiles_of_live_queries_and_the_keys_that_they_see():
    attend = mock.Mock(side_effect=attention_tiles.FORWARD)
    with skipping(), mock.patch.object(attention_tiles, "FORWARD", attend):
        assert_trains_like_pytorch(Masked(window), masked_loss, [batch([6, 0, 4])])
    sizes = [(call.args[0].shape[2], call.args[1].shape[2]) for call in attend.call_args_list]
    assert sizes[:5] == [(2, 2), (2, 3), (2, 3), (2, 2), (2, 3)]


def test_dropout_has_pytorchs_draws():
    with skipping() as rows:
        model = Masked(padded_causal, dropout=0.3)
        assert_trains_like_pytorch(model, masked_loss, [batch([9, 2, 4]), batch([3, 7, 6])])
    assert qkv_rows(rows) == [16] * 4


def test_a_slice_of_all_positions_takes_more_rows_than_a_sequence_has():
    model = Masked(causal)
    model.layers[0].down.register_forward_hook(lambda _, x, y: (y.mT[..., -LENGTH:] * y.mT).mT)
    with skipping() as rows:
        assert_trains_like_pytorch(model, masked_loss, [batch([9, 2, 4])])
    assert qkv_rows(rows) == [16, 16]


def test_a_bad_token_in_a_dead_row_is_still_an_error():
    model, (tokens, present, labels) = Masked(causal), batch([9, 2, 4])
    tokens[1, -1] = WORDS
    with skipping(), pytest.raises(IndexError):
        Train(model, sgd(model.parameters()), masked_loss)(tokens, present, labels)


@on_every_device
@pytest.mark.parametrize("fused", [False, True])
def test_lengths_that_vary(fused):
    batches = [batch([n, 2, n - 3], length=n) for n in (9, 11, 14, 7)]
    tier = fused_tier.everywhere("interpreted") if fused else contextlib.nullcontext()
    with skipping(), tier, mock.patch.object(step, "admits", side_effect=step.admits) as bound:
        assert_trains_like_pytorch(Masked(padded_causal), masked_loss, batches)
    assert [call.args[1] for call in bound.call_args_list][-3:] == [
        (11, 12, 22),
        (14, 14, 28),
        (7, 8, 14),
    ]


def test_a_llama_from_transformers():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))

    def loss_of(model, tokens, present, labels):
        return model(tokens, attention_mask=present.long(), labels=labels).loss

    with skipping() as rows:
        assert_trains_like_pytorch(model, loss_of, [batch([9, 2, 4]), batch([9, 3, 4], True)])
    assert max(qkv_rows(rows)) == 14


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_later_lengths_need_new_kernels_only_if_whole_layers_keep_their_rows(attention):
    config = transformers.LlamaConfig(**SIZES, attn_implementation=attention)
    model = transformers.LlamaForCausalLM(config)

    def loss_of(model, tokens, present, labels):
        return model(tokens, attention_mask=present.long(), labels=labels).loss

    with skipping(), fused_tier.everywhere("interpreted"):
        first, later = (batch([n, n - 1, n - 3], length=n) for n in (9, 11))
        graph = assert_trains_like_pytorch(model, loss_of, [first])
        kernels = set(inductor._kernels)
        expected = loss_of(model, *later).item()
        assert graph(*later).item() == pytest.approx(expected, rel=1e-5)
        assert kernels and (kernels == set(inductor._kernels)) == (attention == "sdpa")
    assert any("aten._softmax.default" in text for text in kernels) == (attention == "eager")


def _in_layout(settings):
    torch.manual_seed(1)
    lengths = [[9, 2, 4, 1, 3, 5, 2, 6], [1, 1, 2, 1, 9, 9, 9, 9], [4] * 4 + [0] * 4]
    batches = [batch(each)[::2] for each in lengths]
    with skipping(), mock.patch.object(step, "admits", side_effect=step.admits) as bound:
        train_both(settings, batches=batches, loss_of=token_loss)
    return [call.args[1][-1] for call in bound.call_args_list]


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        (Settings(accumulate=2), [16, 16]),
        (Settings(accumulate=3, recompute=True), [8, 2]),
        (Settings(amp=torch.bfloat16, recompute=True), [32, 42, 16]),
    ],
    ids=["accumulation", "uneven-recomputed", "autocast"],
)
def test_settings_on_one_rank(settings, counts):
    assert _in_layout(settings) == counts


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        (Settings(data=2), [[16, 6, 16], [16, 2]]),
        (Settings(data=2, zero=3, accumulate=2), [[12, 4, 8], [8, 2]]),
        (Settings(pipeline=2, accumulate=2), [[], [16, 16]]),
        (Settings(tensor=2), [[], []]),
    ],
    ids=["data", "zero", "pipeline", "tensor"],
)
def test_each_rank_skips_its_own_rows(two_ranks, settings, counts):
    assert two_ranks(_in_layout, settings) == counts


def _along(axis):
    torch.manual_seed(1)
    model, batches = Transformer(), [batch([9, 2, 4])[::2], batch([3, 0, 7])[::2]]
    if axis == "expert":
        config = transformers.MixtralConfig(**SIZES, num_local_experts=4)
        model = transformers.MixtralForCausalLM(config)

    def loss_of(model, tokens, labels):
        if axis == "expert":
            return model(tokens, labels=labels).loss
        return token_loss(model, tokens, labels)

    reference, mesh = copy.deepcopy(model), Mesh("cpu", **{axis: 2})
    expected = train_plain(reference, sgd(reference.parameters()), loss_of, batches)
    lay_out(model, mesh)
    graph = Train(model, sgd(model.parameters()), loss_of)
    with skipping(), mock.patch.object(step, "admits", side_effect=step.admits) as bound:
        assert_close([whole(graph(*mesh.batch(each))) for each in batches], expected)
    assert_same_state(model, reference)
    return bound.called


@pytest.mark.parametrize(("axis", "skips"), [("context", False), ("expert", True)])
def test_axes_along_which_rows_travel(two_ranks, axis, skips):
    assert two_ranks(_along, axis) == [skips, skips]
