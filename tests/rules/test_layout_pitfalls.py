"""Faults that frameworks of this kind have shipped, on four real ranks."""

import pytest
import torch
import torch.nn.functional as F
from devices import device_type, on_every_device
from rule_checks import Apply, check, laid_out, randn, with_gradients
from torch.testing import assert_close
from training import B, P, S, everyone, whole

import braidflow as flow

pytestmark = on_every_device

pytestmark = pytest.mark.parametrize("mode", ["eager", "graph"])


def uneven_and_empty(mode):
    torch.manual_seed(0)
    mesh = flow.placement(device_type(), [[0, 1], [2, 3]])

    def statistics(x):
        return x * 1, x.mean(), x.mean(0), x.var(), x.amax(0), F.mse_loss(x, x.detach() * 2)

    for rows in (5, 1):
        x = randn(rows, 3)
        check(statistics, [x], [S(0)], mode)
        for sbp in ((S(0), S(0)), (S(0), S(1))):
            check(statistics, [x], [sbp], mode, mesh)
    pair = [x.clone().requires_grad_(), laid_out(x, S(0)).requires_grad_()]
    for weight in pair:
        optimizer = torch.optim.AdamW([weight], foreach=mode == "graph")
        for _ in range(2):
            weight.square().mean().backward()
            optimizer.step()
    assert_close(whole(pair[1]), pair[0].detach())


def test_uneven_and_empty_shards(four_ranks, mode):
    four_ranks(uneven_and_empty, mode)


def partial_sums(mode):
    def views_of_one(x):
        return x.max(), x.abs(), x.norm(), x + 10, 10 - x, x.clone().add_(10), x * x, x.relu()

    term = [3.0, -2.0, 0.0, 0.0][flow.env.get_rank()]
    x, function = flow.tensor([term]).to_global(everyone(), P), with_gradients(views_of_one)
    results = [whole(t) for t in (Apply(function) if mode == "graph" else function)(x)]
    assert [t.item() for t in results[:4]] == [1, 1, 1, 11]
    assert_close(results, function(torch.ones(1)))
    torch.manual_seed(0)
    check(F.linear, [randn(3, 5), randn(2, 5), randn(2)], [S(1), S(1), B], mode)


def test_partial_sums_are_reduced_before_nonlinear_ops(four_ranks, mode):
    four_ranks(partial_sums, mode)


def positions(mode):
    def located(x, index):
        return (
            *(x.argmax(), *x.max(0), *x.min(0), *x.topk(2), *x.sort(stable=True)),
            *(x[index], x.gather(0, index), x.index_select(0, index), x[2], x.cumsum(0)),
            *(x.index_add(0, index, x[:2]), x.scatter(0, index, 7), x.index_fill(0, index, 7)),
        )

    index = torch.tensor([3, 1])
    results, _ = check(located, [torch.tensor([1.0, 4, 9, 2]), index], [S(0), S(0)], mode)
    assert results[0].item() == results[2].item() == 2
    for values in ([5, 0, 0, 5, 1, 5], [1, 2, torch.nan, 9, torch.nan], [-torch.inf] * 3):
        x = torch.tensor(values).double()
        check(lambda x: (x.argmax(), x.argmin(), *x.detach().max(0)), [x], [S(0)], mode)


def test_positions_count_from_the_start_of_the_whole(four_ranks, mode):
    four_ranks(positions, mode)


def reshapes(mode):
    x = torch.arange(60.0).view(5, 12)

    def reshaped(x):
        flat = x.flatten()
        return x.view(5, 3, 4), flat, flat + x.t().flatten(), x.view(4, 15), flat[7:20]

    for sbp in (S(0), S(1)):
        check(reshaped, [x], [sbp], mode)
        check(reshaped, [x], [sbp], mode, flow.placement(device_type(), [0, 1]))
    assert laid_out(x, S(0)).flatten().to_local().shape == (15,)


def test_reshaping_a_split_axis_keeps_the_order(four_ranks, mode):
    four_ranks(reshapes, mode)


class _Norm(flow.nn.Graph):
    def __init__(self, norm, optimizer):
        super().__init__()
        self.norm = norm
        self.add_optimizer(optimizer)

    def build(self, x):
        loss = self.norm(x).sin().mean()
        loss.backward()
        return loss


def broadcast_weight(mode):
    torch.manual_seed(0)
    plain, norm = torch.nn.LayerNorm(3), flow.to_global(torch.nn.LayerNorm(3), everyone(), B)
    reference, optimizer = (torch.optim.SGD(m.parameters(), lr=0.5) for m in (plain, norm))
    graph = _Norm(norm, optimizer)
    for x in torch.randn(3, 2, 5, 3):
        reference.zero_grad()
        plain(x).sin().mean().backward()
        reference.step()
        if mode == "graph":
            graph(laid_out(x, S(1)))
            continue
        optimizer.zero_grad()
        norm(laid_out(x, S(1))).sin().mean().backward()
        assert_close(whole(norm.weight.grad), plain.weight.grad)
        optimizer.step()
    assert_close([whole(p) for p in norm.parameters()], [p.data for p in plain.parameters()])
    return norm.weight.to_local().tolist()


def test_a_broadcast_weight_sums_its_gradient_over_a_split_sequence(four_ranks, mode):
    first, *others = four_ranks(broadcast_weight, mode)
    assert others == [first] * 3
