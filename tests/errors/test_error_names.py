"""Errors keep their own names, until `import oneflow` gives them the built-in errors'."""

import subprocess
import sys

PROGRAM = """
from braidflow.errors import BackwardError, LayoutError, MissingLayoutError

class Mine(LayoutError):
    pass

def show():
    print(*(kind.__name__ for kind in (LayoutError, MissingLayoutError, BackwardError, Mine)))

show()
import braidflow.as_oneflow
import oneflow
show()
"""


def test_only_the_alias_renames_errors():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "LayoutError MissingLayoutError Exception Mine",
        "RuntimeError ValueError Exception Mine",
    ], done.stderr
