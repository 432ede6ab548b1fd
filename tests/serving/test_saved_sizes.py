"""A saved model gives its graph's answer at every size that it takes, and refuses the others."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from serving_helpers import answers, launched, message_of, rewrite, saved
from torch import nn
from torch.testing import assert_close

from braidflow._tools.serving import size_rules
from braidflow.errors import InferenceInputError, SavedModelError

LENGTH = {"free_axes": {"x": {1: "length"}}, "sizes": {"length": 40}}


def counted(program):
    def build(x):
        runs.append(None)
        return program(x)

    runs = []
    return build, runs


@pytest.mark.parametrize(
    ("program", "sizes"),
    [
        (lambda x: x * (1 / x.shape[0]) * x.shape[0] ** 2, [1000]),
        (lambda x: x[: x.shape[0] // 2 + 1], [7, 8]),
        (lambda x: x + 1 if x.shape[0] == 37 else x, [36, 37, 38]),
        (lambda x: x + 1 if 200 < x.numel() < 230 else x, [66, 67, 76, 77]),
        (lambda x: x + 1 if x.shape[0] / 4 == 4 else x, [15, 16]),
        (lambda x: x + 1 if x.shape[0] * x.shape[0] == 400 else x, [20, 21]),
        (lambda x: x + 1 if x.shape[0] % 100 == 30 else x, [930, 931]),
        (lambda x: x + 1 if x.shape[0] > 100 and x.shape[0] == 500 else x, [101, 500]),
        (lambda x: x if x.shape[0] - 600 else x + 1, [600, 1024]),
        (lambda x: F.interpolate(x[:, None], scale_factor=2.5, mode="linear"), [9]),
        (lambda x: F.interpolate(x[:, None, None], (2, 5), mode="nearest-exact"), [9]),
        (lambda x: F.interpolate(x[None, None], None, 2, "bilinear", True), [9]),
        (lambda x: torch.gru_cell(x, x, *torch.arange(54.0).sin().view(2, 9, 3)), [9]),
        (lambda x: torch.stack([row.sum() for row in x[:3]]), [2, 3, 9]),
    ],
)
def test_arithmetic_and_branches_on_the_batch_take_few_recordings(program, sizes, tmp_path):
    build, runs = counted(program)
    session = launched(saved(build, tmp_path, torch.ones(4, 3)))
    assert len(runs) < 9
    for x in (torch.randn(size, 3) for size in (1, 4, *sizes)):
        assert_close(answers(session, x), [program(x)])


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.view(len(x), 3, 1) * (2 if len(x) == 16 else 1),
        lambda x: x + 1 if x.shape[0] in {11, 16} else x / math.sqrt(x.shape[0]),
        lambda x: x * (3 if 15 in range(x.shape[0] - 1, x.shape[0]) else 1),
        lambda x: x * [*[1] * 16, 5, *[1] * 9][x.shape[0]],
        lambda x: x * torch.tensor(x.shape[0]),
    ],
)
def test_no_branch_is_lost_where_build_needs_the_number(program, tmp_path):
    session = launched(saved(program, tmp_path, torch.ones(4, 3), max_batch_size=18))
    for x in (torch.randn(size, 3) for size in (1, 2, 11, 15, 16, 17, 18)):
        assert_close(answers(session, x), [program(x)])


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (lambda x: x.view(4, 3), "at batch=2 `build` fails"),
        (lambda x: x * torch.tensor(len(x)), "33 different sets of ops or constants"),
    ],
)
def test_a_batch_that_is_not_free_is_refused_or_saved_at_listed_sizes(program, cause, tmp_path):
    with pytest.raises(SavedModelError, match=rf"is not free: .*{cause}.*batch_sizes=\[4\]"):
        saved(program, tmp_path, x := torch.randn(4, 3))
    session = launched(saved(program, tmp_path, x, batch_sizes=[4]))
    assert_close(answers(session, x), [program(x)])
    with pytest.raises(InferenceInputError, match="batch size of 4, not 5"):
        answers(session, torch.ones(5, 3))


def test_format_2_is_written_only_where_format_1_cannot_hold_the_model(tmp_path):
    for version, (program, expected) in enumerate(
        [
            (lambda x: x.view(x.shape[0], 3, 1), 1),
            (lambda x: x.view(len(x), 3, 1), 1),
            (lambda x: x[: x.shape[0] // 2 + 1], 2),
        ]
    ):
        saved(program, tmp_path, torch.ones(1, 3), max_batch_size=9, version=version)
        assert message_of(tmp_path / str(version)).format_version == expected
        assert_close(answers(launched(tmp_path), x := torch.randn(7, 3)), [program(x)])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 4), nn.Parameter(torch.randn(40, 4))
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, ids, padding):
        x = self.words(ids) + self.places[: ids.shape[1]]
        x = self.encoder(x, src_key_padding_mask=padding)
        return x * 2 if ids.numel() > 100 else x


def test_a_sequence_is_free_beside_the_batch(tmp_path):
    def batch(rows, length):
        padding = torch.arange(length) > torch.randint(length, (rows, 1))
        return torch.randint(9, (rows, length)), padding

    model, free = Tagger(), {"input_0": {1: "length"}, "input_1": {-1: "length"}}
    session = launched(saved(model, tmp_path, *batch(3, 5), free_axes=free, sizes={"length": 40}))
    for inputs in (batch(*sizes) for sizes in [(1, 1), (1, 9), (6, 1), (4, 4), (5, 20), (3, 40)]):
        assert_close(answers(session, *inputs), [model(*inputs)])
    for inputs, fault in [
        (batch(2, 41), "takes length = 1 to 40, not 41"),
        ((batch(2, 4)[0], batch(2, 5)[1]), "must share one length size"),
        ((torch.ones(2), torch.ones(2)), r"must be int64\[batch, length\]"),
    ]:
        with pytest.raises(InferenceInputError, match=fault):
            answers(session, *inputs)


def test_the_batch_may_be_any_dimension_and_sizes_may_be_listed(tmp_path):
    def program(x):
        return x.view(-1, 4, x.shape[1]).sum(1)

    free, x = {"x": {0: "time", 1: "batch"}}, torch.randn(12, 7)
    saved(program, tmp_path, torch.ones(8, 2), free_axes=free, sizes={"time": range(4, 17, 4)})
    assert_close(answers(session := launched(tmp_path), x), [program(x)])
    with pytest.raises(InferenceInputError, match="time = 4 or 8 or 12 or 16, not 6"):
        answers(session, x[:6])


def test_a_size_that_no_recording_proves_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(size_rules, "MOST_TRIED", 8)
    session = launched(saved(lambda x: x + 1 if x.shape[0] == 20 else x, tmp_path, torch.ones(2)))
    assert answers(session, torch.ones(21))[0].sum() == 21
    with pytest.raises(InferenceInputError, match="no recording of net holds for batch=20"):
        answers(session, torch.ones(20))


def test_bad_axes_are_named(tmp_path):
    for options, fault in [
        ({"free_axes": {"y": {1: "n"}}}, r"names 'y', but the inputs are \['x'\]"),
        ({"free_axes": {"x": {2: "n"}}}, "has no dimension 2"),
        ({"free_axes": {"x": [1]}}, "free_axes is like"),
        ({"free_axes": {"x": {0: "n", 1: "n"}}, "sizes": {"n": 5}}, "several sizes for n"),
        ({"free_axes": LENGTH["free_axes"]}, r"limits of just the free axes \['length'\]"),
        ({"sizes": LENGTH["sizes"]}, r"limits of just the free axes \[\]"),
        (LENGTH | {"sizes": {"length": 0}}, "length sizes are ints from 1"),
        (LENGTH, r"not free: at batch=2, length=6 `build` fails.*sizes={'length': \[3\]}"),
    ]:
        with pytest.raises(SavedModelError, match=fault):
            saved(lambda x: x + torch.ones(5)[: x.shape[1]], tmp_path, torch.ones(2, 3), **options)
    assert not list(tmp_path.iterdir())


def test_format_2_stays_readable():
    """Never rewrite it. It is `x[:, : (n + 1) // 2] / n`, plus 1 if `x.numel() > 8`."""
    session = launched(Path(__file__).parent / "format_2")
    for shape, expected in [((1, 1), [[4]]), ((2, 4), [[1, 1]] * 2), ((5, 2), [[3]] * 5)]:
        assert session.run("sample", x=np.full(shape, 4, np.float32))[0].tolist() == expected


def test_a_rule_names_only_known_functions_axes_and_arguments(tmp_path):
    version = saved(lambda x: x / x.shape[1], tmp_path, torch.ones(2, 3), **LENGTH) / "1"
    good = message_of(version)
    for change, fault in [
        (lambda argument: setattr(argument.value, "function", "eval"), "the function 'eval'"),
        (lambda argument: setattr(argument.value, "axis", 2), "the axis 2"),
        (lambda argument: setattr(argument, "position", 0), "no size as its argument 0"),
        (lambda argument: setattr(argument.value, "function", "neg"), "cannot take batch=2"),
    ]:
        (message := type(good)()).CopyFrom(good)
        change(message.graphs["net"].op_list[-1].size_rule_conf.case[0].argument[0])
        rewrite(version, message)
        with pytest.raises((SavedModelError, InferenceInputError), match=fault):
            launched(tmp_path)
