"""What simulated plans send into a host, against one ring for each collective."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from training import B, P, S, Train

import braidflow as flow
from braidflow._compiler.ir.job import Bucket, ToLayout
from braidflow._compiler.ir.plan import Convert, StartAllReduce, StartBucket, StartTransfer
from braidflow._compiler.passes.driver import compile_job
from braidflow._compiler.passes.lowering import lower
from braidflow._compiler.runtime import binding, executable
from braidflow._tensor.comm import exchange, groups, world
from braidflow._tensor.comm.backends import BackendGroup
from braidflow._tensor.layout.calls import filled
from braidflow.parallel import Mesh, lay_out, simulate

# Neither 8 nor 64 ranks divide the vocabulary, or the width.
WORDS, WIDTH, LENGTH = 50_257, 1001, 1024


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(WORDS, WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4096), nn.Linear(4096, WIDTH)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + self.down(F.gelu(self.up(self.norm(x))))
        return F.linear(x, self.embed.weight)


def loss_of(model, tokens):
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def compiled(data, tensor, zero):
    with simulate(data * tensor):
        mesh = Mesh("cpu", data=data, tensor=tensor)
        patterns = {"embed.weight": S(0), "up.*": S(0), "down.weight": S(1)}
        model = lay_out(Model(), mesh, patterns if tensor > 1 else None)
        graph = Train(model, flow.optim.SGD(model.parameters(), lr=0.1), loss_of)
        graph.config.enable_sequence_parallel(tensor > 1)
        graph.config.enable_zero(zero, stage=3, shard_min_size=1)
        with mock.patch.object(executable, "compile_job", wraps=compile_job) as compiling:
            graph.explain(mesh.batch(torch.zeros(2 * data, LENGTH, dtype=torch.int64)))
        return compile_job(*compiling.call_args.args[:2])


class Meter(BackendGroup):
    """A group that only counts the bytes which its rank gets from beyond the first host."""

    def __init__(self, ranks, per_host, counts):
        self.ranks, self._per_host, self._counts = sorted(ranks), per_host, counts

    def _count(self, sizes):
        self._counts += [size for peer, size in sizes.items() if peer >= self._per_host]
        return lambda: None

    def _round_the_ring(self, size):
        previous = self.ranks[self.ranks.index(world.get_rank()) - 1]
        return self._count({previous: size * (len(self.ranks) - 1) / len(self.ranks)})

    def all_reduce(self, tensor, reduction):
        return self._round_the_ring(2 * tensor.nbytes)

    def all_gather(self, rows, own):
        return self._round_the_ring(rows.nbytes)

    def reduce_scatter(self, total, rows):
        return self._round_the_ring(rows.nbytes)

    def exchange(self, sends, receives, buffered=False):
        return self._count({peer: tensor.nbytes for peer, tensor in receives.items()})


def bytes_into_the_first_host(job, per_host):
    """Start each of its ranks' transfers, as a run would, on tensors without data."""
    counts = []
    for rank in range(per_host):
        with (
            mock.patch.object(world, "get_rank", return_value=rank),
            mock.patch.object(world, "device_for", return_value=torch.device("meta")),
            mock.patch.object(groups, "group", lambda ranks, _: Meter(ranks, per_host, counts)),
            mock.patch.object(binding, "converter", exchange.converter.__wrapped__),
        ):
            for each in lower(job, rank).instructions:
                if isinstance(each.op, (Convert, StartTransfer, StartBucket, StartAllReduce)):
                    specs = [register.spec or each.op.spec for register in each.inputs]
                    shards = [torch.empty(s.shape, dtype=s.dtype, device="meta") for s in specs]
                    binding._function(each, False, {})(*filled(each.args, shards))
    return sum(counts)


def bytes_of_rings(job, axis, ranks, rings_per_host):
    """What rings bring in, for the conversions along the one mesh axis that leaves the host."""
    total = 0
    for op in job.ops:
        if isinstance(op.action, (ToLayout, Bucket)):
            for before, after in zip(op.inputs, op.outputs, strict=True):
                old, new = (before.layout or after.layout).sbp, after.layout.sbp
                if old[axis] not in (B, new[axis]) and new[axis] != P:
                    cuts = zip(new, after.layout.mesh, strict=True)
                    parts = math.prod(
                        n for a, (sbp, n) in enumerate(cuts) if a != axis and sbp not in (B, P)
                    )
                    if old[axis] != P and new[axis] != B:  # The rows of a lookup, all to all.
                        parts *= ranks
                    total += after.spec.nbytes / parts * (1 + ((old[axis], new[axis]) == (P, B)))
    return total * (ranks - 1) / ranks * rings_per_host


@pytest.mark.parametrize(("hosts", "per_host"), [(2, 4), (2, 8), (8, 8)])
@pytest.mark.parametrize("setting", ["zero", "sequence", "sequence in a host, zero between"])
def test_plans_move_at_most_a_tenth_more_than_rings(setting, hosts, per_host):
    ranks = hosts * per_host
    if setting == "zero":
        job = compiled(ranks, 1, zero=True)
        rings = bytes_of_rings(job, 0, ranks, 1)
        assert 2 < rings / (4 * WIDTH * (WORDS + 2 * 4096)) <= 3
    elif setting == "sequence":
        job = compiled(1, ranks, zero=False)
        rings = bytes_of_rings(job, 1, ranks, 1)
        assert rings > 4 * 2 * LENGTH * WIDTH * 4
    else:
        job = compiled(hosts, per_host, zero=True)
        rings = bytes_of_rings(job, 0, hosts, per_host)
    assert 0.99 <= bytes_into_the_first_host(job, per_host) / rings <= 1.1
