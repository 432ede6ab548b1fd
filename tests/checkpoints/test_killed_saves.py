import subprocess
import sys
from pathlib import Path


def test_a_killed_save_leaves_the_old_checkpoint_or_the_new():
    command = [sys.executable, Path(__file__).with_name("kill_saves.py"), "5", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("5 kills")
