import sys

import onnxruntime
import pytest
import torch
from serving_helpers import Predict, saved, small_net
from torch import nn
from torch.testing import assert_close

import braidflow as flow
from braidflow.errors import MissingExtraError, SavedModelError


def run(path, x):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(["output"], {"input": x.numpy()})[0])


def test_a_graph_is_exported_with_a_free_batch(tmp_path):
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), encoder, nn.Flatten())
    path = flow.serving.export_onnx(Predict(model), tmp_path / "a.onnx", torch.ones(1, 2, 5))
    assert list(tmp_path.iterdir()) == [path]
    for x in (torch.randn(size, 2, 5) for size in (1, 2, 8)):
        assert_close(run(path, x), model(x))


def test_a_length_is_free_too_and_so_is_a_batch_that_build_counts(tmp_path):
    def program(input):
        return (input + torch.arange(input.shape[1])).view(len(input), -1) / input.shape[1]

    def counting(input):
        return input.view(len(input), 2, 2).sum(1)

    options = {"free_axes": {"input": {1: "length"}}, "sizes": {"length": 9}}
    saved(program, tmp_path / "a", torch.ones(1, 4), batch_sizes=[1], **options)
    saved(counting, tmp_path / "b", torch.ones(2, 4), max_batch_size=9)
    for name, function, shapes in ("a", program, [(1, 1), (1, 7)]), ("b", counting, [(8, 4)]):
        path = flow.serving.export_onnx(tmp_path / name, tmp_path / f"{name}.onnx")
        for x in map(torch.randn, shapes):
            assert_close(run(path, x), function(x))


def test_a_saved_model_of_one_size_is_exported_and_checked(tmp_path, monkeypatch):
    directory = saved(small_net(), tmp_path / "net", x := torch.randn(5, 4), batch_sizes=[5])
    assert_close(run(flow.serving.export_onnx(directory, tmp_path / "a.onnx"), x), small_net()(x))
    honest = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *a: [honest(*a)[0] + 0.01])
    with pytest.raises(SavedModelError, match="onnxruntime gives another output"):
        flow.serving.export_onnx(directory, tmp_path / "b.onnx")
    assert not (tmp_path / "b.onnx").exists()


def test_what_cannot_be_exported_is_named(tmp_path, monkeypatch):
    directory = saved(lambda x: x + 1 if x.shape[0] == 1 else x * 2, tmp_path, torch.ones(2))
    with pytest.raises(SavedModelError, match="something else for some batch sizes"):
        flow.serving.export_onnx(directory, tmp_path / "a.onnx")
    with pytest.raises(SavedModelError, match="needs an example"):
        flow.serving.export_onnx(Predict(small_net()), tmp_path / "a.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(MissingExtraError, match=r"braidflow\[onnx\].* pip install .*'onnxscript>="):
        flow.serving.export_onnx(directory, tmp_path / "a.onnx")
