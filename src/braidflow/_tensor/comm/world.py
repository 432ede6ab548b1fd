"""This rank's device, and the store through which it meets the others.

The store is opened at the first collective, not on import.
"""

from __future__ import annotations

import datetime
import functools
import ipaddress
import math
import os
import socket
import time

import torch
import torch.distributed as dist

from braidflow._base.errors import LaunchError, LayoutError, RankError
from braidflow._base.rank_variables import get_local_rank, get_node_size, get_rank, get_world_size

__all__ = ["device_for", "get_local_rank", "get_node_size", "get_rank", "get_world_size", "store"]

TIMEOUT_VARIABLE = "BRAIDFLOW_TIMEOUT"
DEFAULT_TIMEOUT = 1800
_LONGEST_TIMEOUT = 10**9


def timeout() -> float:
    """Return the seconds for which a rank may wait for another."""
    text = os.environ.get(TIMEOUT_VARIABLE) or str(DEFAULT_TIMEOUT)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise LaunchError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, got {text!r}")
    return min(seconds, _LONGEST_TIMEOUT)


def backend_timeout() -> datetime.timedelta:
    """Return the limit for PyTorch's own waits. It is longer than ours, whose errors say more."""
    return datetime.timedelta(seconds=timeout() + 30)


@functools.cache
def device_for(device_type: str) -> torch.device:
    """Return this rank's device of a placement's type."""
    if device_type == "cpu":
        return torch.device("cpu")
    if get_local_rank() >= (count := torch.cuda.device_count()):
        raise LayoutError(
            f'a "cuda" placement needs one GPU per rank, but rank {get_rank()} finds {count}'
            ': use "cpu", or start fewer ranks'
        )
    # NCCL works on the current device, and plain "cuda" should mean this rank's own.
    torch.cuda.set_device(get_local_rank())
    return torch.device("cuda", get_local_rank())


@functools.cache
def loopback_address() -> str | None:
    """Return the master's address if the run is confined to this host's loopback."""
    address = socket.getaddrinfo(os.environ["MASTER_ADDR"], None, type=socket.SOCK_STREAM)
    hosts = sorted((str(entry[4][0]) for entry in address), key=lambda host: ":" in host)
    return hosts[0] if ipaddress.ip_address(hosts[0]).is_loopback else None


def launcher_has_store() -> bool:
    """Return whether a launcher serves the store. Otherwise rank 0 does."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


@functools.cache
def store() -> dist.Store:
    """Return the key-value store through which groups find their members."""
    if get_rank() != 0 or launcher_has_store() or _default_group_has_store():
        wait_for_store().close()  # The store would retry by itself, with C++ warnings each time.
        return connect()
    listener = None
    if address := loopback_address():
        # Left to itself the store listens on every interface.
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, _endpoint()[1]), family=family).detach()
    return connect(is_master=True, master_listen_fd=listener)


def _default_group_has_store() -> bool:
    """Tell whether PyTorch's own default group serves the port, and not a file."""
    if not dist.is_initialized():
        return False
    try:
        socket.create_connection(_endpoint(), timeout=5).close()
    except ConnectionRefusedError:
        return False
    return True


def connect(is_master: bool = False, master_listen_fd: int | None = None) -> dist.Store:
    """Open a connection to the store."""
    shared = dist.TCPStore(
        *_endpoint(),
        is_master=is_master,
        timeout=backend_timeout(),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=master_listen_fd,
    )
    return of_attempt(shared, int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")))


def of_attempt(shared: dist.Store, attempt: int) -> dist.Store:
    """Return one attempt's part of a store, since torchrun keeps the store through restarts."""
    return dist.PrefixStore(f"braidflow/{attempt}", shared)


def wait_for_store() -> socket.socket:
    """Wait until the store listens, and return an idle connection to it."""
    (host, port), deadline = _endpoint(), time.monotonic() + timeout()
    while True:
        try:
            connection = socket.create_connection((host, port), timeout=5)
        except OSError as error:
            if time.monotonic() > deadline:
                raise RankError(
                    f"rank {get_rank()} has waited {timeout():g} s for rank 0 to listen at "
                    f"{host}:{port} ({TIMEOUT_VARIABLE} sets this limit): {error}"
                ) from None
            time.sleep(0.05)
        else:
            connection.setblocking(False)
            return connection


def has_closed(connection: socket.socket) -> bool:
    """Tell whether the other end has closed an idle, non-blocking socket."""
    try:
        return not connection.recv(1)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


def _endpoint() -> tuple[str, int]:
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
