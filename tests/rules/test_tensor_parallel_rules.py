"""The layouts of tensor and sequence parallelism pass through real layers with no gather."""

import pytest
import torch
import torch.nn.functional as F
from devices import device_type, on_every_device
from rule_checks import check, laid_out, randn, traffic
from training import B, P, S, whole

import braidflow as flow
from braidflow._tensor.layout.layout import Split

pytestmark = on_every_device

MODES = pytest.mark.parametrize("mode", ["eager", "graph"])


def assert_only_sums(sent, largest):
    assert sent
    assert all(kind == "all_reduce" and size <= largest for kind, size in sent), sent


def vocabulary_parallel(mode):
    torch.manual_seed(0)
    tokens, labels = torch.randint(50, (2, 2, 4))
    labels[0, 1] = -100

    def loss(table, tokens, labels):
        logits = F.embedding(tokens, table, padding_idx=7).tanh() @ table.t()
        return F.cross_entropy(logits.view(-1, 50), labels.view(-1))

    (_, grad), sent = check(loss, [randn(50, 3), tokens, labels], [S(0), B, B], mode)
    assert grad.sbp == (S(0),)
    assert_only_sums(sent, largest=2 * 4 * 3)


@MODES
def test_a_split_vocabulary_moves_neither_table_nor_logits(three_ranks, mode):
    three_ranks(vocabulary_parallel, mode)


def cross_entropy_options(mode):
    torch.manual_seed(0)
    for classes, smoothing, weighted, reduction in [
        (20, 0.0, False, "mean"),
        (20, 0.1, False, "mean"),
        (20, 0.1, True, "mean"),
        (20, 0.2, True, "sum"),
        (20, 0.0, True, "none"),
        (2, 0.1, True, "mean"),
    ]:

        def loss(x, labels, weight, options=(smoothing, weighted, reduction)):
            weight = weight.detach() if options[1] else None
            return F.cross_entropy(
                x, labels, weight, ignore_index=1, label_smoothing=options[0], reduction=options[2]
            )

        labels = torch.tensor([0, 1, 19, 7, 13, 0]) % classes
        operands = [randn(6, classes) * 30, labels, randn(classes).abs()]
        (_, grad), sent = check(loss, operands, [S(1), B, B], mode)
        if classes == 20:
            assert grad.sbp == (S(1),)
            assert_only_sums(sent, largest=6)


@MODES
def test_cross_entropy_over_split_classes(three_ranks, mode):
    three_ranks(cross_entropy_options, mode)


def data_and_vocabulary_parallel(mode):
    torch.manual_seed(0)
    mesh = flow.placement(device_type(), [[0, 1], [2, 3]])

    def loss(table, tokens, labels):
        logits = F.embedding(tokens, table).tanh() @ table.t()
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=3)

    operands = [randn(41, 3), *torch.randint(41, (2, 3, 4))]
    _, sent = check(loss, operands, [(B, S(0)), (S(0), B), (S(0), B)], mode, mesh)
    if mode == "eager":  # The halves of the batch add up the gradient of each half of the table.
        assert sent.pop() in [("all_reduce", rows * 3) for rows in (21, 20)]
    assert_only_sums(sent, largest=3 * 4 * 3)


@MODES
def test_a_split_vocabulary_and_batch_on_a_mesh(four_ranks, mode):
    four_ranks(data_and_vocabulary_parallel, mode)


def bad_token():
    table = laid_out(randn(7, 2), S(0))
    for token in (7, -1):
        with pytest.raises(IndexError):
            F.embedding(laid_out(torch.tensor([0, token]), B), table)
        with pytest.raises(IndexError):
            F.nll_loss(table.t(), laid_out(torch.tensor([0, token]), B))


def test_a_token_outside_a_split_vocabulary_raises_on_every_rank(three_ranks):
    three_ranks(bad_token)


CUTS = {
    "split": lambda x: x.split(16, dim=2),
    "chunk": lambda x: x.chunk(3, dim=-1),
    "slice": lambda x: (x[..., :16], x[..., 16:32], x[..., 32:]),
    "unbind": lambda x: x.view(2, 5, 3, 16).unbind(2),
}


def fused_projection(mode):
    torch.manual_seed(0)
    for cut in CUTS.values():

        def attend(x, weight, bias, cut=cut):
            fused = torch.addmm(bias, x.detach().view(-1, 16), weight).view(2, 5, 48)
            heads = [part.view(2, 5, -1, 4).transpose(1, 2) for part in cut(fused)]
            mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
            return mixed.transpose(1, 2).reshape(2, 5, 16)

        sbps = [B, Split(1, 3, 4), Split(0, 3, 4)]
        results, sent = check(attend, [randn(2, 5, 16), randn(16, 48), randn(48)], sbps, mode)
        assert sent == []
        if mode == "eager":
            assert [t._layout.sbp[0] for t in results] == [Split(2, 1, 4), *sbps[1:]]


@MODES
def test_a_fused_projection_stays_split_by_heads(three_ranks, mode):
    three_ranks(fused_projection, mode)


def grouped_queries(mode):
    torch.manual_seed(0)

    def rotated(x, angle):
        return x * angle.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angle.sin()

    def repeated(x):
        return x[:, :, None, :, :].expand(2, 3, 2, 5, 4).reshape(2, 6, 5, 4)

    for attention in (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
        lambda q, k, v: F.scaled_dot_product_attention(q, repeated(k), repeated(v)),
        lambda q, k, v: (q @ repeated(k).mT).softmax(-1) @ repeated(v),
    ):

        def layer(x, angle, out, *weights, attention=attention):
            x, angle = x.detach(), angle.detach()
            q, k, v = (F.linear(x, w).view(2, 5, -1, 4).transpose(1, 2) for w in weights)
            mixed = attention(rotated(q, angle), rotated(k, angle), v)
            return F.linear(mixed.transpose(1, 2).reshape(2, 5, -1), out).tanh()

        operands = [randn(*s) for s in [(2, 5, 8), (5, 4), (8, 24), (24, 8), (12, 8), (12, 8)]]
        results, sent = check(layer, operands, [B, B, S(1), S(0), S(0), S(0)], mode)
        assert sent == [("all_reduce", 2 * 5 * 8)]
        assert [grad.sbp[0] for grad in results[1:]] == [S(1), S(0), S(0), S(0)]


@MODES
def test_grouped_query_attention_needs_one_all_reduce(three_ranks, mode):
    three_ranks(grouped_queries, mode)


def sequence_parallel(mode):
    torch.manual_seed(0)

    def block(x, weight, bias):
        normed = F.layer_norm(x, (4,), weight, bias) + F.rms_norm(x, (4,), weight)
        by_hand = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight
        return x + normed + by_hand + F.dropout(x, 0.5) * 0

    results, sent = check(block, [randn(2, 7, 4), randn(4), randn(4)], [S(1), B, B], mode)
    assert [t.sbp[0] for t in results[:2]] == [S(1), S(1)]
    assert all(kind == "all_reduce" and size == 4 for kind, size in sent), sent


@MODES
def test_norms_dropout_and_residuals_keep_a_split_sequence(three_ranks, mode):
    three_ranks(sequence_parallel, mode)


def split_reductions(mode):
    torch.manual_seed(0)
    x = randn(2, 30)
    for function in (
        lambda x: (x.argmax(1), x.argmin(), x.max(1).values, x.min(1, True).indices),
        lambda x: (x.logsumexp(1), x.softmax(1), (x > 1).any(1), (x > -9).all()),
        lambda x: (x.std(1), *torch.var_mean(x), x.norm(torch.inf, 1)),
    ):
        assert_only_sums(check(function, [x], [S(1)], mode)[1], largest=2)


@MODES
def test_reductions_over_a_split_axis_send_one_number_a_row(three_ranks, mode):
    three_ranks(split_reductions, mode)


def foreach():
    torch.manual_seed(0)
    plain = [randn(4, 3), randn(2), randn(5), randn(3)]
    sbps = [S(1), S(0), B, P]

    def update(xs):
        ys = torch._foreach_mul(xs, [1, 2, 3, 4])
        torch._foreach_add_(xs, ys, alpha=0.5)
        torch._foreach_addcmul_(xs, ys, ys, value=0.1)
        torch._foreach_addcdiv_(xs, ys, torch._foreach_exp(ys), [1, 2, 3, 4])
        torch._foreach_lerp_(xs, torch._foreach_maximum(ys, 0.2), 0.3)
        torch._foreach_maximum_(xs, ys)
        torch._foreach_zero_(ys)
        return [*xs, *ys, *torch._foreach_pow(2, xs)]

    spread_out = [laid_out(x, sbp) for x, sbp in zip(plain, sbps, strict=True)]
    with traffic() as sent:
        update([x.clone() for x in spread_out[:3]] + [spread_out[0].clone()])
    assert sent == [], sent
    results = [*update(spread_out), *torch._foreach_norm(spread_out)]
    torch.testing.assert_close(
        [whole(t) for t in results], [*update(plain), *torch._foreach_norm(plain)]
    )
    assert [x.sbp[0] for x in spread_out] == sbps
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add(spread_out, spread_out[:2])


def test_foreach_ops_keep_each_tensors_layout(three_ranks):
    three_ranks(foreach)
