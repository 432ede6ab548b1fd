"""This rank's device, and the store through which it meets the others.

The store is opened at the first collective, not on import.
"""

from __future__ import annotations

import atexit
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
from braidflow._base.lifetime import TORCHRUN_VARIABLE
from braidflow._base.rank_variables import (
    get_local_rank,
    get_local_world_size,
    get_node_size,
    get_rank,
    get_world_size,
)
from braidflow._tensor.comm import attempts, hosts

__all__ = ["device_for", "get_local_rank", "get_node_size", "get_rank", "get_world_size", "store"]

TIMEOUT_VARIABLE = "BRAIDFLOW_TIMEOUT"
DEFAULT_TIMEOUT = 1800
RUN_ID = "braidflow"
_LONGEST_TIMEOUT = 10**9
_MASTER_KEY = "the master's address, as another host sees it"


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
    if (index := device_index("cuda")) >= (count := torch.cuda.device_count()):
        raise LayoutError(
            f'a "cuda" placement needs one GPU per rank, but rank {get_rank()} finds {count}'
            ': use "cpu", or start fewer ranks'
        )
    # NCCL works on the current device, and plain "cuda" should mean this rank's own.
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def device_index(device_type: str) -> int:
    """Return the number of this rank's device among those that it sees."""
    # A launcher shows all its ranks the same GPUs. Slurm can show each task only its own.
    may_be_bound = "TORCHELASTIC_RUN_ID" not in os.environ and (
        "SLURM_LOCALID" in os.environ or "CUDA_VISIBLE_DEVICES" in os.environ
    )
    if device_type == "cuda" and may_be_bound and torch.cuda.device_count() == 1:
        return 0
    return get_local_rank()


def spans_hosts() -> bool:
    return get_world_size() > get_local_world_size()


def gloo_address() -> str | None:
    """Return the address for gloo to listen on, or None if the user has named an interface.

    Left to itself gloo takes that of the host's name, which on Debian is a loopback address.
    """
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    return own_address() or store().get(_MASTER_KEY).decode()


def own_address(keys: dist.Store | None = None) -> str | None:
    """Return the address at which other ranks reach this one: that of its way to the store.

    If that way is loopback, the master's host needs a rank of another host to tell it, in `keys`.
    """
    own, _ = route_to_store()
    if not ipaddress.ip_address(own).is_loopback:
        return own
    if not spans_hosts() or get_rank() >= get_local_world_size():
        return _loopback_address()
    return keys.get(_MASTER_KEY).decode() if keys and keys.check([_MASTER_KEY]) else None


@functools.cache
def route_to_store() -> tuple[str, str]:
    """Return the addresses of this end and of the other."""
    with wait_for_store() as connection:
        return connection.getsockname()[0], connection.getpeername()[0]


@functools.cache
def _loopback_address() -> str | None:
    """Return the master's address if it resolves to this host's loopback."""
    address = socket.getaddrinfo(os.environ["MASTER_ADDR"], None, type=socket.SOCK_STREAM)
    found = sorted((str(entry[4][0]) for entry in address), key=lambda host: ":" in host)
    return found[0] if ipaddress.ip_address(found[0]).is_loopback else None


def means_loopback(host: str) -> bool:
    """Tell whether a name stands for loopback on every machine, as a machine's own does not."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.partition(".")[0] == "localhost"


def launcher_has_store() -> bool:
    """Return whether a launcher serves the store. Otherwise rank 0 does."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


@functools.cache
def store() -> dist.Store:
    """Return the key-value store through which groups find their members."""
    if get_rank() != 0 or launcher_has_store() or _default_group_has_store():
        route_to_store()  # The store would retry by itself, with C++ warnings each time.
        shared = _open()
    else:
        shared = _open(is_master=True, master_listen_fd=_loopback_listener())
    keys = attempts.keys_of(shared, _attempt())
    if get_rank() >= get_local_world_size():
        keys.set(_MASTER_KEY, route_to_store()[1])
    return keys


def _loopback_listener() -> int | None:
    """Confine the store if the run is confined. Left to itself it listens on every interface."""
    host, port = endpoint()
    if not (address := _loopback_address()) or (spans_hosts() and not means_loopback(host)):
        return None
    return socket.create_server((address, port), family=hosts.family_of(address)).detach()


def _default_group_has_store() -> bool:
    """Tell whether PyTorch's own default group serves the port, and not a file."""
    if not dist.is_initialized():
        return False
    try:
        socket.create_connection(endpoint(), timeout=5).close()
    except ConnectionRefusedError:
        return False
    return True


def connect() -> dist.Store:
    """Open another connection to the store."""
    return attempts.keys_of(_open(), _attempt())


def _open(is_master: bool = False, master_listen_fd: int | None = None) -> dist.Store:
    return dist.TCPStore(
        *endpoint(),
        is_master=is_master,
        timeout=backend_timeout(),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=master_listen_fd,
    )


@functools.cache
def _attempt() -> int:
    """Return the number of this attempt in the store, which may have served earlier ones."""
    # Our own launcher gives each attempt a new store, and so does rank 0.
    is_ours = (
        os.environ.get("TORCHELASTIC_RUN_ID") == RUN_ID and TORCHRUN_VARIABLE not in os.environ
    )
    if is_ours or not launcher_has_store():
        return 0
    try:
        membership = attempts.Membership(_open(), get_rank(), get_world_size(), timeout())
    except TimeoutError as ranks:
        raise RankError(
            f"rank {get_rank()} has waited {timeout():g} s for a sign of the ranks that came "
            f"before it: {ranks} ({TIMEOUT_VARIABLE} sets this limit)"
        ) from None
    atexit.register(membership.leave)
    return membership.attempt


def wait_for_store() -> socket.socket:
    """Wait until the store listens, and return an idle connection to it."""
    (host, port), deadline = endpoint(), time.monotonic() + timeout()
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
            hosts.keep_alive(connection)
            return connection


def has_closed(connection: socket.socket) -> bool:
    """Tell whether the other end has closed an idle, non-blocking socket."""
    try:
        return not connection.recv(1)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


def endpoint() -> tuple[str, int]:
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
