import os
import subprocess
import sys
from pathlib import Path


def test_oneflows_inner_names(tmp_path):
    """Importing `oneflow` changes the process, so these checks run in one of their own."""
    checks = Path(__file__).with_name("inner_name_checks.py")
    command = [sys.executable, "-m", "braidflow", "run", checks]
    environment = os.environ | {"PYTEST_ADDOPTS": "-q -p no:cacheprovider"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
