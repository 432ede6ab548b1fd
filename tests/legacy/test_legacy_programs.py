"""Whole programs: the LeNet example, and a script written for OneFlow."""

import itertools
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from legacy_support import leaves
from torch.nn import functional as F

import braidflow as flow

HERE = Path(__file__).parent


def plain_lenet(w, x):
    for name in ("conv1", "conv2"):
        x = F.max_pool2d(F.conv2d(x, w[f"{name}-weight"], w[f"{name}-bias"], padding=1).relu(), 2)
    x = F.linear(x.flatten(1), w["dense1-weight"], w["dense1-bias"]).relu()
    return F.linear(x, w["dense2-weight"], w["dense2-bias"])


def check_lenet():
    example = runpy.run_path(str(HERE.parents[1] / "examples/lenet_digits.py"))
    train, _ = example["define_functions"]()
    w = leaves()
    optimizer = torch.optim.SGD(w.values(), lr=example["RATE"], momentum=0.9)
    for images, labels in itertools.islice(example["batches"](*example["digits"]()[0]), 20):
        loss = F.cross_entropy(plain_lenet(w, torch.tensor(images)), torch.tensor(labels).long())
        np.testing.assert_allclose(train(images, labels), loss.item(), rtol=1e-4)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    flow.clear_default_session()
    return example["main"]()


def test_lenet_has_the_losses_of_pytorch_and_learns_the_digits(on_two_devices):
    assert min(on_two_devices(check_lenet)) >= 0.95


def test_inner_names_work_under_braidflow_run():
    command = [sys.executable, "-m", "braidflow", "run", HERE / "legacy_inner_names.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
