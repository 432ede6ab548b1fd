"""OneFlow's order of ties, and its environment variables."""

from pathlib import Path

import torch

from braidflow._oneflow.alias.environment import obey_tf32_variable


def test_sorting_and_channels_last(shell):
    checks = Path(__file__).with_name("convention_checks.py")
    result = shell.run("--ranks", 2, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks)
    assert result.returncode == 0, result.stdout + result.stderr


def test_only_the_alias_reads_oneflows_variables(shell):
    program = """if True:
        import braidflow.as_oneflow
        print(*braidflow.nn.Conv2d(2, 5, 3).weight.shape)
        import oneflow
    """
    process = shell.start("-c", program, ONEFLOW_ENABLE_NHWC=1, ONEFLOW_DISABLE_VIEW=1)
    result = shell.finish(process)
    assert result.stdout == "5 2 3 3\n"
    assert "ONEFLOW_DISABLE_VIEW=1 is not supported" in result.stderr


def test_tf32_is_turned_off_only_on_request(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    obey_tf32_variable()
    assert torch.backends.cudnn.allow_tf32
    monkeypatch.setenv("ONEFLOW_EP_CUDA_ENABLE_TF32_EXECUTION", "0")
    obey_tf32_variable()
    assert not torch.backends.cudnn.allow_tf32
