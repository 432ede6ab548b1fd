"""Run by test_mock_torch.py in one process, since the mock and the alias change all of it."""

import importlib
import pickle
import sys

import pytest
import torch as real

import oneflow as flow
from oneflow import mock_torch as mock


@pytest.fixture(autouse=True)
def mocked():
    with mock.enable():
        yield


def test_every_way_to_import_gives_oneflow():
    import torch.nn.functional as F
    from torch import Tensor, nn
    from torch.optim.lr_scheduler import StepLR

    assert (Tensor, nn.Graph, F.dropout) == (flow.Tensor, flow.nn.Graph, flow._C.dropout)
    assert StepLR is flow.optim.lr_scheduler.StepLR and nn.__package__ == "oneflow.nn"
    names = {}
    exec("import torch.version; from torch.nn import *", names)
    assert names["Linear"] is flow.nn.Linear
    assert names["torch"].__version__ == names["torch"].version.__version__ == flow.__version__
    assert importlib.import_module("torch.nn") is nn is __import__("torch.nn").nn
    assert pickle.loads(pickle.dumps(nn)) is nn


def test_switches_nest_and_rebind_the_callers_name():
    assert globals()["torch"].Tensor is flow.Tensor
    with mock.disable():
        assert globals()["torch"] is real is importlib.import_module("torch")
        mock.enable()
        assert globals()["torch"].Tensor is flow.Tensor
    with pytest.raises(KeyError), mock.disable():
        raise KeyError
    assert globals()["torch"] is importlib.import_module("torch") is not real


def test_what_oneflow_lacks_is_pytorchs_or_an_error():
    import torch
    from torch.fx import experimental
    from torch.nn.utils.weight_norm import WeightNorm

    assert torch.optim.NAdam is real.optim.NAdam and torch.ops.aten is real.ops.aten
    assert experimental is real.fx.experimental and WeightNorm.__module__.startswith("torch.")
    assert not hasattr(torch, "absent")
    for source in ("torch.absent", "import torch.absent", "from torch import absent"):
        with pytest.raises(NotImplementedError, match=r"oneflow\.absent is not implemented"):
            exec(source, {"torch": torch})
    with pytest.raises(ImportError):
        exec("from torch.nn import Absent", {})


def test_assignments_reach_the_module(monkeypatch):
    import torch

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.nn, "Mine", len, raising=False)
    assert real.backends.cudnn.benchmark and flow.nn.Mine is torch.nn.Mine is len
    monkeypatch.undo()
    assert not real.backends.cudnn.benchmark and not hasattr(torch.nn, "Mine")


def test_dummies_and_further_packages(capsys):
    mock.enable(lazy=True, verbose=True, extra_dict={"old_email": "email"})
    import old_email.mime.text
    from old_email.utils import parseaddr
    from torch.absent.inner import Base

    class Derived(Base):
        pass

    with Base.context(1) as entered:
        assert not entered and Derived.__bases__ == (object,)
    assert "torch.absent.inner.Base.context()" in capsys.readouterr().out
    assert old_email is sys.modules["email"] and parseaddr is old_email.utils.parseaddr


def test_braidflow_and_pytorch_still_get_the_real_one(tmp_path):
    import torch

    class Model(torch.nn.Linear):
        def forward(self, x):
            import torch

            return torch.tanh(super().forward(x)) * 2

    class Train(flow.nn.Graph):
        def build(self, x):
            self.model(x).sum().backward()

    assert "torch._dynamo" not in sys.modules  # Recording imports it.
    graph, x = Train(), torch.randn(4, 2)
    graph.model = model = Model(2, 2)
    graph.add_optimizer(torch.optim.SGD(model.parameters(), lr=1))
    expected = model.bias - torch.autograd.grad(model(x).sum(), model.bias)[0]
    (batch,) = next(iter(torch.utils.data.DataLoader([(row,) for row in x], 4, num_workers=1)))
    graph(batch)
    assert torch.allclose(model.bias, expected)
    for save in (torch.save, real.save):
        save(model.state_dict(), path := tmp_path / save.__module__)
        assert torch.equal(torch.load(path)["bias"], model.bias)
    assert type(pickle.loads(pickle.dumps(real.nn.ReLU()))) is real.nn.ReLU
    owners = [n for n, m in [*sys.modules.items()] if vars(m).get("torch") is torch]
    assert owners == [__name__]
