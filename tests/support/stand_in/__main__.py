"""Run Python with the given arguments on the stand-in."""

import os
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

import stand_in  # noqa: E402

if obstacle := stand_in.obstacle():
    sys.exit(obstacle)
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | stand_in.variables())
