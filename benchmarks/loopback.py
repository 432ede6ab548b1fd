"""A private network with only a loopback interface.

It is for OneFlow, which listens on all interfaces, and for a slow link that slows nothing else.
"""

from __future__ import annotations

import contextlib
import shutil
import subprocess
from collections.abc import Iterator


@contextlib.contextmanager
def private_network(rate: str | None = None) -> Iterator[list[str]]:
    """Yield the words to put before a command to run it there. Raise OSError if there is none.

    `rate` limits what the interface carries, in the units of `tc`.
    """
    tools, setup = ["unshare", "nsenter", "ip"], ["ip link set lo up"]
    if rate is not None:
        tools.append("tc")
        setup.append(f"tc qdisc add dev lo root tbf rate {rate} burst 512kb latency 200ms")
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        raise OSError(f"a private network needs Linux with {', '.join(missing)}")
    hold = " && ".join([*setup, "echo ready", "exec cat"])
    with subprocess.Popen(
        ["unshare", "--map-root-user", "--net", "sh", "-c", hold],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as holder:
        assert holder.stdout is not None
        if (answer := holder.stdout.readline().strip()) != "ready":
            raise OSError(f"no private network: {answer}")
        yield ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
