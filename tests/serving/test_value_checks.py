"""A kernel's own error is no `InferenceInputError`, so one shows that a check came first."""

import numpy as np
import pytest
import torch
from serving_helpers import saved
from torch.nn import functional as F
from torch.testing import assert_close

from braidflow._compiler.ir.job import HostCall
from braidflow._tools.serving.model import Model
from braidflow.errors import InferenceInputError

TABLE = torch.arange(15.0).view(5, 3)
LOOKUPS = {
    "embedding": lambda i: F.embedding(i.view(1, 2), TABLE),
    "computed": lambda i: F.embedding(i - 1, TABLE),
    "bag": lambda i: F.embedding_bag(i[None], TABLE),
    "gather": lambda i: TABLE.gather(-1, i[None]),
    "index": lambda i: TABLE[:, i],
    "two_indices": lambda i: TABLE[i * 2, i],
    "index_put": lambda i: TABLE.index_put((i,), torch.ones(3)),
    "index_select": lambda i: TABLE.index_select(1, i),
    "index_add": lambda i: TABLE.index_add(0, i, torch.ones(2, 3)),
    "index_copy": lambda i: TABLE.index_copy(0, i, torch.ones(2, 3)),
    "index_fill": lambda i: TABLE.index_fill(0, i, 7),
    "scatter": lambda i: TABLE.scatter(1, i[None], 7),
    "scatter_add": lambda i: TABLE.scatter_add(0, i[None], TABLE),
    "take": lambda i: TABLE.take(i),
    "labels": lambda i: F.cross_entropy(TABLE[:2], i, ignore_index=-6),
    "mask": lambda i: TABLE[:2].masked_scatter(i[:, None] > 0, torch.ones(4)),
    "bce": lambda i: F.binary_cross_entropy(i / 4, torch.ones(2)),
    "multinomial": lambda i: torch.multinomial(i.float(), 1) * 0,
    "bernoulli": lambda i: torch.bernoulli(i / 4) * 0,
}


def loaded(program, path, *example, **options):
    return Model.load(saved(program, path, *example, **options) / "1")[1]


@pytest.mark.parametrize("name", LOOKUPS)
def test_just_the_values_that_pytorch_refuses_are_refused(name, tmp_path):
    lookup = LOOKUPS[name]
    model, outcomes = loaded(lambda i: lookup(i), tmp_path, torch.arange(2), batch_sizes=[2]), set()
    for index in [*range(-17, 17), 1 << 40]:
        indices = torch.tensor([1, index])
        try:
            expected = lookup(indices)
        except (IndexError, RuntimeError):
            outcomes.add("refused")
            with pytest.raises(InferenceInputError):
                model.run({"i": indices.numpy()})
        else:
            outcomes.add("answered")
            assert_close(torch.tensor(model.run({"i": indices.numpy()})[0]), expected)
    assert len(outcomes) == 2


def test_offsets_of_bags_are_checked(tmp_path):
    def bags(offsets):
        return F.embedding_bag(torch.arange(4), TABLE, offsets)

    model = loaded(bags, tmp_path, torch.arange(3), batch_sizes=[3])
    assert model.run({"offsets": np.int64([0, 4, 4])})[0].shape == (3, 3)
    for offsets in ([1, 2, 3], [0, 3, 2], [0, 2, 5]):
        with pytest.raises(InferenceInputError, match="offsets must start at 0"):
            model.run({"offsets": np.int64(offsets)})


def test_ids_and_positions_are_checked_outside_the_step(tmp_path):
    def embed(ids):
        return F.embedding(ids.long(), TABLE) + F.embedding(torch.arange(ids.shape[0]), TABLE)

    model = loaded(embed, tmp_path, torch.zeros(2, dtype=torch.int32), max_batch_size=8)
    assert not any(isinstance(op.action, HostCall) for op in model._plans((2,))._step.job.ops)
    assert model.run({"ids": np.zeros(5, np.int32)})[0].shape == (5, 3)
    with pytest.raises(InferenceInputError, match="ids: index out of range: -1 is not from 0 to 4"):
        model.run({"ids": np.int32([0, -1])})
    for _ in range(2):
        with pytest.raises(InferenceInputError, match="embedding: index out of range: 5"):
            model.run({"ids": np.zeros(6, np.int32)})
