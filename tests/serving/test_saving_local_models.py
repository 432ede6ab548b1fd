"""A model of local tensors is saved by one rank alone, or by all, with no communication."""

import time
import warnings
from unittest import mock

import pytest
import torch
from serving_helpers import answers, launched

import braidflow as flow
from braidflow._tensor.comm import groups
from braidflow._tools.serving import files, lone_saves


def scaling(factor):
    return flow.nn.Graph.trace(lambda x: x * factor)


def save(factor, path, **options):
    return flow.saved_model.save(scaling(factor), path, torch.ones(2), batch_sizes=[2], **options)


def factors(path):
    sessions = (launched(path, model_version=version) for version in files.versions(path))
    return [answers(session, torch.ones(2))[0][0] for session in sessions]


def _in_turns(path, factor_of_rank):
    rank = flow.env.get_rank()
    with mock.patch.object(lone_saves, "TOGETHER_SECONDS", 0.0):
        for turn in (1, 0, 1):
            if turn == rank:
                save(factor_of_rank[rank], path / "turns")
            groups.gather_values(None)
        (graph := scaling(rank + 5))(torch.ones(2))
        flow.save(graph, path / str(rank))


@pytest.mark.parametrize(("factor_of_rank", "expected"), [((2, 3), [3, 2, 3]), ((2, 2), [2, 2])])
def test_each_rank_saves_alone(two_ranks, tmp_path, factor_of_rank, expected):
    two_ranks(_in_turns, tmp_path, factor_of_rank)
    assert factors(tmp_path / "turns") == expected
    assert factors(tmp_path / "0") + factors(tmp_path / "1") == [5, 6]


def _together(path):
    rank, found = flow.env.get_rank(), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for late, version in [(0, None), (1, None), (0, 7)]:
            groups.gather_values(None)
            time.sleep(0.2 * (rank == late))
            found.append(save(10 * len(found) + 2 + rank, path, version=version).name)
            assert (path / found[-1] / "saved_model.pb").exists()
    assert sum("has the model of rank 0" in str(each.message) for each in caught) == 3 * rank
    return found


def test_calls_on_all_ranks_make_one_version_of_the_first_ranks_model(two_ranks, tmp_path):
    assert two_ranks(_together, tmp_path) == [["1", "2", "7"]] * 2
    assert factors(tmp_path) == [2, 12, 22]


def _exports(path):
    rank = flow.env.get_rank()
    for first in (0, 1):
        move, draft = (
            lone_saves.replacer(path / f"{first}.onnx"),
            path / str(rank) / f"{first}.onnx",
        )
        draft.parent.mkdir(exist_ok=True)
        draft.write_text(str(rank))
        for turn in (first, 1 - first):
            groups.gather_values(None)
            if turn == rank:
                move([draft])


def test_of_exports_that_overlap_the_first_ranks_stays(two_ranks, tmp_path):
    two_ranks(_exports, tmp_path)
    assert [(tmp_path / f"{first}.onnx").read_text() for first in (0, 1)] == ["0", "0"]
