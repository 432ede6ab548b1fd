"""`Mesh.batches` gives the batches of one PyTorch process, on any mesh."""

import collections
import dataclasses
import random
import types

import numpy as np
import pytest
import torch
from torch.utils import data

import braidflow as flow
from braidflow.errors import ArgumentError, LayoutError, RankError
from braidflow.testing import assert_close

Pair = collections.namedtuple("Pair", "x y")


class Samples(data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, i):
        return {"id": i, "name": f"n{i}", "pair": Pair(torch.full((2,), i / 2), [i % 2 == 0])}


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(7), 7))


def padded(samples):
    rows = [torch.rand(sample["id"] + 1) for sample in samples]
    longest = torch.tensor(max(map(len, rows)))
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).numpy(), longest


def loaders():
    shuffled = {"batch_size": 5, "shuffle": True}
    workers = {**shuffled, "num_workers": 1, "multiprocessing_context": "fork"}
    return [
        data.DataLoader(Samples(), **shuffled),
        flow.utils.data.DataLoader(Samples(), **shuffled, drop_last=True),
        data.DataLoader(Samples(), **shuffled, collate_fn=padded),
        data.DataLoader(Stream(), batch_size=3),
        [],
        data.DataLoader(Samples(), **workers),
        data.DataLoader(Samples(), **workers, persistent_workers=True),
    ]


def check(batch, expected, mesh):
    if isinstance(expected, (torch.Tensor, np.ndarray)):
        split = expected.ndim and "data" in mesh.sizes
        assert batch.placement == mesh.placement
        assert batch.sbp == (mesh.sbp(data=flow.sbp.split(0)) if split else mesh.sbp())
        assert_close(batch, expected, rtol=0, atol=0)
    elif isinstance(expected, (str, int, float, types.NoneType)):
        assert batch == expected and type(batch) is type(expected)
    elif dataclasses.is_dataclass(expected):
        check(vars(batch), vars(expected), mesh)
    else:
        assert type(batch) is type(expected) and len(batch) == len(expected)
        for key in expected if hasattr(expected, "keys") else range(len(expected)):
            check(batch[key], expected[key], mesh)


def seed(number):
    torch.manual_seed(number)
    random.seed(number)


def epochs_match(sizes, with_workers):
    torch.multiprocessing.current_process()._config["daemon"] = False  # As a real rank is.
    mesh, rank = flow.parallel.Mesh("cpu", **sizes), flow.env.get_rank()
    pairs = list(zip(loaders(), loaders(), strict=True))
    for plain, loader in pairs if with_workers else pairs[:-2]:
        seed(0)
        expected = [list(plain) for _ in range(2)]
        state = torch.get_rng_state()
        seed(rank // 2)  # Only the first rank's seed counts.
        batches = mesh.batches(loader)
        for epoch in expected:
            check(list(batches), epoch, mesh)
        assert torch.get_rng_state().equal(state) == (rank < 2)
    assert len(mesh.batches(pairs[0][1])) == 3


@pytest.mark.parametrize(
    ("sizes", "with_workers"),
    [
        ({"data": 4}, False),
        ({"data": 2, "tensor": 2}, False),
        ({"pipeline": 2, "data": 2}, False),
        ({"tensor": 4}, False),
        ({"ranks": [3, 1], "data": 2}, True),
    ],
)
def test_epochs_are_those_of_one_process(four_ranks, sizes, with_workers):
    four_ranks(epochs_match, sizes, with_workers)


def training_matches():
    def prepared():
        seed(0)
        samples = data.TensorDataset(torch.randn(9, 3), torch.randn(9, 1))
        return torch.nn.Linear(3, 1), data.DataLoader(samples, batch_size=4, shuffle=True)

    plain, loader = prepared()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for x, y in [*loader, *loader]:
        optimizer.zero_grad()
        (plain(x) - y).square().mean().backward()
        optimizer.step()

    class Train(flow.nn.Graph):
        def build(self, x, y):
            (self.model(x) - y).square().mean().backward()

    (model, loader), mesh, train = prepared(), flow.parallel.Mesh("cpu", data=-1), Train()
    train.model = flow.parallel.lay_out(model, mesh)
    train.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))
    for _ in range(2):
        for batch in mesh.batches(loader):
            train(*batch)
    assert_close(model.state_dict(), plain.state_dict())


def test_a_graph_trains_on_a_last_batch_of_one_row(three_ranks):
    three_ranks(training_matches)


def mistakes_are_named():
    mesh = flow.parallel.Mesh("cpu", data=-1)
    sampler = flow.utils.data.DistributedSampler(Samples())
    for options in ({"sampler": sampler}, {"batch_sampler": data.BatchSampler(sampler, 2, False)}):
        with pytest.raises(ArgumentError, match="DistributedSampler would drop samples"):
            mesh.batches(data.DataLoader(Samples(), **options))
    with pytest.raises(ArgumentError, match="wrap a dataset in a DataLoader"):
        mesh.batches(Samples())
    with pytest.raises(RankError if flow.env.get_rank() else ZeroDivisionError, match="by zero"):
        list(mesh.batches(torch.tensor([1 / n]) for n in (1, 0)))
    x, y = mesh.batch((torch.ones(4, 2), np.arange(4)))
    assert (x.shape, y.tolist(), y.sbp) == ((4, 2), [0, 1, 2, 3], (flow.sbp.split(0),))
    assert next(iter(mesh.batches([torch.arange(4)]))).sum().item() == 6


def test_mistakes_are_named_on_every_rank(three_ranks):
    three_ranks(mistakes_are_named)


@dataclasses.dataclass(frozen=True)
class Sample:
    rows: object
    name: str


def both_take_the_same():
    import tokenizers
    from transformers import BatchFeature, PreTrainedTokenizerFast

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    text = PreTrainedTokenizerFast(tokenizer_object=words)(["a", "b", "b"], return_tensors="pt")
    mesh, rows = flow.parallel.Mesh("cpu", data=-1), torch.arange(10.0).view(5, 2)
    batch = {
        "values": [8, 0.5, True, None, "text", ["a", "b"], [[1, 2], [3]]],
        "nested": [[rows, rows.numpy()], (Pair(rows, torch.tensor(3)), {"x": np.array(2.0)})],
        "objects": [Sample(rows, "n"), text, BatchFeature({"pixels": rows})],
    }
    for made in mesh.batch(batch), next(iter(mesh.batches([batch]))):
        check(made, batch, mesh)
        _, tokens, feature = made["objects"]
        assert feature.pixels.is_global and tokens.word_ids(1) == [0]
        assert flow.nn.Graph.trace(lambda tokens: tokens.input_ids.sum())(tokens).item() == 2
    assert not hasattr(text.input_ids, "placement")
    tables = types.MappingProxyType({"ids": [[1, 2], [3, 4], [5, 6]], "pair": ([0.5], range(2))})
    pair = torch.tensor([0.5]), torch.arange(2)
    check(mesh.batch(tables), {"ids": torch.tensor(tables["ids"]), "pair": pair}, mesh)
    inner = collections.namedtuple("Inner", "x")(rows)
    check(mesh.batch(inner), inner, mesh)
    with pytest.raises(LayoutError, match=r"rank 0 has \[0\], and rank 1 has \[1\]"):
        mesh.batch({"rows": rows, "count": flow.env.get_rank()})
    with pytest.raises(ArgumentError, match="cannot pickle 'generator'"):
        mesh.batch(row for row in rows)


def test_batch_and_batches_take_the_same_things(two_ranks):
    two_ranks(both_take_the_same)
