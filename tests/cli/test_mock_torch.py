"""`oneflow.mock_torch`, in a process and from the shell."""

import shlex
import sys
from pathlib import Path

from braidflow._oneflow import mock_torch


def test_in_a_process(shell):
    checks = Path(__file__).with_name("mock_checks.py")
    result = shell.python("-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", checks)
    assert result.returncode == 0, result.stdout + result.stderr


def test_from_the_shell(shell, monkeypatch, capsys):
    def evaluate(*arguments):
        monkeypatch.setattr(sys, "argv", ["oneflow-mock-torch", *arguments])
        mock_torch.main()
        export, *words = shlex.split(capsys.readouterr().out)
        assert export == "export"
        values = dict(word.split("=") for word in words)
        for name, value in values.items():
            monkeypatch.setenv(name, value)
        return values

    shell.write("my site/sitecustomize.py", "print('mine')")
    monkeypatch.setenv("PYTHONPATH", own := str(shell.folder / "my site"))
    evaluate()
    program = """if True:
        import sys
        assert "torch" not in sys.modules
        import torch, oneflow, runpy
        assert torch.Tensor is oneflow.Tensor and not torch.absent
        oneflow.mock_torch.disable()
        assert torch is sys.modules["torch"]
        sys.argv[1:] = ["disable"]
        runpy.run_module("oneflow.mock_torch", run_name="__main__")
    """
    result = shell.finish(shell.start("-c", program, **evaluate("--lazy")))
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"mine\nexport PYTHONPATH='{own}' ONEFLOW_MOCK_TORCH_LAZY=0\n"
