"""Runs a sample of the CUDA tests on the stand-in for GPUs, which needs processes of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import stand_in

HERE = Path(__file__).parent


@pytest.mark.timeout(900)
def test_the_sample_passes_on_the_stand_in():
    if obstacle := stand_in.obstacle():
        pytest.skip(obstacle)
    lines = (HERE / "sample.txt").read_text().splitlines()
    tests = [line for line in lines if line and not line.startswith("#")]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-m", "cuda", "-q", "-rfEs", "--tb=short", *tests],
        cwd=HERE.parents[1],
        env=os.environ | stand_in.variables(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "SKIPPED" not in done.stdout, done.stdout + done.stderr
