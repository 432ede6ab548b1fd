"""Have the kernel end a rank whose launcher is killed before it can do so itself."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from pathlib import Path

TORCHRUN_VARIABLE = "TORCHELASTIC_ERROR_FILE"
"""Unlike its other variables, torchrun alone sets this one."""
_BOUND_VARIABLE = "_BRAIDFLOW_UNDER_TORCHRUN"
_PR_SET_PDEATHSIG = 1


def die_with(launcher: int) -> None:
    """Bind this process to its parent, whose id is `launcher` unless it is gone already."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != launcher:
        sys.exit(1)


def die_with_torchrun() -> None:
    """Bind this process if it is a rank of torchrun, and not something that a rank has started."""
    if sys.platform != "linux" or TORCHRUN_VARIABLE not in os.environ:
        return
    if _BOUND_VARIABLE in os.environ:
        return
    os.environ[_BOUND_VARIABLE] = "1"
    if not (parent := os.getppid()) or os.getsid(0) != os.getpid():  # Each rank leads a session.
        return
    try:
        if f"{TORCHRUN_VARIABLE}=".encode() in Path(f"/proc/{parent}/environ").read_bytes():
            return  # The parent is the rank.
        is_adopted = b"libtorch" not in Path(f"/proc/{parent}/maps").read_bytes()
    except OSError:
        is_adopted = os.getppid() == 1
    if is_adopted:
        sys.exit("braidflow: torchrun was killed while this rank was starting")
    die_with(parent)
