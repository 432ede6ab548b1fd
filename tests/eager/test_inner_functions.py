"""Names that OneFlow's model zoo reaches for."""

import pytest
import torch
from torch.testing import assert_close

import braidflow as flow
from braidflow._base import rank_variables


def test_fans_and_raw_losses_are_pytorchs():
    assert flow.nn.init._calculate_fan_in_and_fan_out(flow.ones(2, 3, 4)) == (12, 8)
    x, target, weight = torch.rand(3, 4, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.BCEWithLogitsLoss(weight, reduction="sum", pos_weight=x)(x, target)
    assert_close(
        flow._C.binary_cross_entropy_with_logits_loss(x, target, weight, x, "sum"), expected
    )
    expected = torch.nn.BCELoss(weight, reduction="none")(x, target)
    assert_close(flow._C.binary_cross_entropy_loss(x, target, weight, "none"), expected)


def test_cudnns_switches_are_pytorchs(monkeypatch):
    monkeypatch.setattr(type(torch.backends.cudnn), "benchmark", False)
    flow.backends.cudnn.enable_conv_heuristic_search_algo(False)
    assert torch.backends.cudnn.benchmark and flow.backends.cudnn.benchmark
    flow.backends.cudnn.benchmark = False
    assert not torch.backends.cudnn.benchmark
    del vars(torch.backends.cudnn)["benchmark"]


def test_tasks_of_srun_that_would_each_run_alone_warn(monkeypatch):
    for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    with pytest.warns(UserWarning, match="srun has started 4 processes"):
        assert rank_variables._from_environment.__wrapped__() == (0, 1, 0, 1)
