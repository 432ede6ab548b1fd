import subprocess
import sys
from pathlib import Path


def test_global_parameters_move_like_local_ones():
    program = Path(__file__).with_name("global_parameters_program.py")
    command = [sys.executable, "-m", "braidflow", "run", "--ranks", "2", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("agreed") == 2
