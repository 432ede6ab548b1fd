"""A private network with only a loopback interface, for OneFlow, which listens on all of them."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
from collections.abc import Iterator

_HOLD = "ip link set lo up && echo ready && exec cat"


@contextlib.contextmanager
def private_network() -> Iterator[list[str]]:
    """Yield the words to put before a command to run it there. Raise OSError if there is none."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        raise OSError(f"a private network needs Linux with {', '.join(missing)}")
    with subprocess.Popen(
        ["unshare", "--map-root-user", "--net", "sh", "-c", _HOLD],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as holder:
        assert holder.stdout is not None
        if (answer := holder.stdout.readline().strip()) != "ready":
            raise OSError(f"no private network: {answer}")
        yield ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
