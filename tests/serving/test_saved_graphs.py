import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from devices import on_every_device
from hypothesis import given, settings
from hypothesis import strategies as st
from serving_helpers import Predict, answers, launched, message_of, rewrite, saved, small_net
from torch import nn
from torch.testing import assert_close
from training import B, S, Train, everyone, spread

import braidflow as flow
from braidflow.errors import InferenceInputError, MessageError, SavedModelError


def conv_net():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(3, 2))


def channels_last():
    return conv_net().to(memory_format=torch.channels_last)


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0][:, -1]


@on_every_device
@pytest.mark.parametrize(
    ("make", "shape"),
    [(conv_net, (2, 5, 5)), (channels_last, (2, 5, 5)), (encoder, (3, 8)), (Recurrent, (2, 3))],
)
def test_a_model_saved_from_one_row_takes_any_batch(make, shape, tmp_path):
    model = make()
    session = launched(saved(model, tmp_path, torch.randn(1, *shape)))
    for size in (1, 2, 5):
        x = torch.randn(size, *shape)
        assert_close(answers(session, x), [model(x)])


STEPS = [
    lambda x: x.transpose(0, -1).reshape(x.shape),
    lambda x: x.flatten().cumsum(0).view(x.shape),
    lambda x: x + torch.arange(x.shape[0]).view(-1, *[1] * (x.ndim - 1)),
    lambda x: x / x.shape[0] - x.mean(0),
    lambda x: torch.cat([x, x.tanh()])[x.shape[0] - 1 :],
    lambda x: x.unsqueeze(-1).squeeze().reshape(x.shape[0], -1),
    lambda x: x.clone().mul_(torch.tensor(2.0)),
    lambda x: x[:, None].expand(x.shape[0], 2, *x.shape[1:]).flatten(0, 1),
    lambda x: x + 1 if x.shape[0] == 1 else x,
]


@on_every_device
@settings(max_examples=15)
@given(steps=st.lists(st.sampled_from(STEPS), min_size=1, max_size=4), size=st.integers(2, 40))
def test_programs_that_use_the_batch_size_follow_it(steps, size, tmp_path_factory):
    def program(x):
        for step in steps:
            x = step(x)
        return x

    session = launched(saved(program, tmp_path_factory.mktemp("net"), torch.ones(3, 2, 3)))
    for x in (torch.randn(size, 2, 3), torch.randn(1, 2, 3)):
        assert_close(answers(session, x), [program(x)])


@on_every_device
def test_each_listed_size_has_its_own_recording_and_the_largest_batch_holds(tmp_path):
    def program(x):
        return x * torch.tensor(1 / x.shape[0])

    session = launched(saved(program, tmp_path, torch.ones(4), batch_sizes=range(1, 6)))
    assert [answers(session, torch.ones(n))[0].sum() for n in range(1, 6)] == [1] * 5
    session = launched(saved(small_net(), tmp_path, torch.ones(4, 4), max_batch_size=9))
    with pytest.raises(InferenceInputError, match="1 to 9, not 10"):
        answers(session, torch.ones(10, 4))


@on_every_device
def test_inputs_and_outputs_take_their_names_from_build(tmp_path):
    def program(rows, table, *, scale, power):
        return {"scaled": rows.mul_(scale) ** power, "both": (rows @ table, None, rows.bfloat16())}

    example = {"rows": torch.ones(2, 3), "table": torch.ones(3, 1), "scale": torch.tensor(1.0)}
    flow.saved_model.save(flow.nn.Graph.trace(program), tmp_path / "m", example | {"power": 2})
    session, rows = launched(tmp_path / "m"), torch.ones(5, 3)
    assert session.list_inputs() == ("rows", "scale", "table")
    assert session.list_outputs() == ("both_0", "both_2", "scaled")
    found = answers(session, rows, torch.tensor(3.0), torch.ones(3, 1))
    assert_close(found, [torch.full((5, 1), 9.0), rows * 3, rows * 9])
    assert rows.sum() == 15


def test_graphs_that_keep_state_or_use_unknown_ops_are_refused(tmp_path):
    model = small_net()
    with pytest.raises(SavedModelError, match="has an optimizer"):
        flow.saved_model.save(Train(model, torch.optim.SGD(model.parameters()), sum), tmp_path, ())
    graph = Predict(norm := nn.BatchNorm1d(4))
    norm.train()
    with pytest.raises(SavedModelError, match=r"changes model\..*eval\(\)"):
        flow.saved_model.save(graph, tmp_path, torch.ones(3, 4))

    @torch.library.custom_op("serving_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    with pytest.raises(SavedModelError, match=r"serving_tests\.double\.default is not among"):
        saved(lambda x: double(x), tmp_path, torch.ones(3))
    for options in ({"batch_sizes": []}, {"batch_sizes": [0]}, {"max_batch_size": 0}):
        with pytest.raises(SavedModelError, match="ints from 1"):
            saved(model, tmp_path, torch.ones(3, 4), **options)
    assert not list(tmp_path.iterdir())


def _save_global_model(path):
    model, reference, x = small_net(), small_net(), torch.randn(5, 4)
    flow.to_global(model, everyone(), B)
    model[0].weight = nn.Parameter(spread(reference[0].weight, S(0)))
    saved(model, Path(path), spread(x, S(0)), version=1)
    assert_close(answers(launched(path), x), [reference(x)])
    with pytest.raises(SavedModelError, match="exists already"):
        saved(model, Path(path), spread(x, S(0)), version=1)


@on_every_device
def test_global_variables_are_saved_whole(two_ranks, tmp_path):
    two_ranks(_save_global_model, str(tmp_path))
    x = torch.randn(7, 4)
    assert_close(answers(launched(tmp_path), x), [small_net()(x)])


def test_format_1_stays_readable():
    """Never rewrite it. It is `relu(x.flatten(1) @ [[1, -1], [2, 0]].T + [0.5, -1]) * 2`."""
    session = launched(Path(__file__).parent / "format_1")
    for size in (1, 5):
        x = np.tile(np.float32([[[3], [1]]]), (size, 1, 1))
        assert session.run("sample", x=x)[0].tolist() == [[5, 10]] * size


@pytest.fixture
def version(tmp_path):
    return saved(small_net(), tmp_path / "net", torch.ones(2, 4)) / "1"


@pytest.mark.parametrize("file", ["saved_model.pb", "variables/tensors.safetensors"])
def test_a_changed_byte_or_a_link_that_leads_out_is_refused(version, file, tmp_path):
    data = (version / file).read_bytes()
    (version / file).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(SavedModelError, match="is damaged"):
        launched(version.parent)
    (tmp_path / "outside").write_bytes(data)
    (version / file).unlink()
    (version / file).symlink_to(tmp_path / "outside")
    with pytest.raises(SavedModelError, match="leads out of"):
        launched(version.parent)


def test_a_message_cannot_name_other_directories_formats_or_ops(version, tmp_path):
    shutil.copytree(version / "variables", tmp_path / "variables")
    good = message_of(version)
    changes = [
        ("checkpoint_dir", "../../variables", "leads out of"),
        ("checkpoint_dir", str(tmp_path / "variables"), "leads out of"),
        ("format_version", 3, "has format 3"),
    ]
    for field, value, fault in changes:
        rewrite(version, good)
        setattr(message := message_of(version), field, value)
        rewrite(version, message)
        with pytest.raises(SavedModelError, match=fault):
            launched(version.parent)
    call = next(op for op in good.graphs["net"].op_list if op.HasField("user_conf")).action.record
    for op in ("from_file.default", "_print.default", "add_.Tensor", "_unsafe_index.Tensor", "x"):
        call.entry[0].value.op = f"aten.{op}"
        rewrite(version, good)
        with pytest.raises(SavedModelError, match="not among the tensor ops"):
            launched(version.parent)


def test_a_mangled_message_with_a_valid_checksum_gives_a_named_error(version):
    data = (version / "saved_model.pb").read_bytes()

    @settings(max_examples=60)
    @given(st.integers(0, len(data) - 1), st.integers(0, 127))
    def check(position, byte):
        class Mangled:
            def SerializeToString(self):
                return data[:position] + bytes([byte]) + data[position + 1 :]

        rewrite(version, Mangled())
        try:
            assert launched(version.parent).list_jobs()
        except (SavedModelError, MessageError, InferenceInputError, flow.errors.SessionError):
            return

    check()


def test_a_failed_save_leaves_nothing(version, monkeypatch):
    def fail(*args):
        raise OSError("the disk is full")

    monkeypatch.setattr("safetensors.torch.save_file", fail)
    with pytest.raises(OSError, match="disk is full"):
        saved(small_net(), version.parent, torch.ones(2, 4))
    assert list(version.parent.iterdir()) == [version]


def test_serving_loads_at_first_use_and_under_oneflows_names():
    script = """if True:
        import sys, braidflow, braidflow._tools.cli.app, braidflow._oneflow.alias.finder as alias
        assert "braidflow.serving" not in sys.modules
        alias.install()
        import oneflow, oneflow.python.serving, oneflow.saved_model
        assert oneflow.python.serving.InferenceSession is braidflow.serving.InferenceSession
        assert oneflow.saved_model.ModelBuilder is braidflow.saved_model.ModelBuilder
        assert not {"starlette", "uvicorn", "onnx", "onnxruntime"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
