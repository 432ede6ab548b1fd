"""Join the other ranks, at the first collective and not on import."""

from __future__ import annotations

import datetime
import functools
import ipaddress
import os
import socket

import torch
import torch.distributed as dist

from braidflow._ranks import get_local_rank, get_node_size, get_rank, get_world_size
from braidflow.errors import LayoutError

__all__ = ["device_for", "get_local_rank", "get_node_size", "get_rank", "get_world_size", "store"]

TIMEOUT = datetime.timedelta(minutes=30)


@functools.cache
def device_for(device_type: str) -> torch.device:
    """Return this rank's device of a placement's type."""
    if device_type == "cpu":
        return torch.device("cpu")
    if get_local_rank() >= (count := torch.cuda.device_count()):
        raise LayoutError(
            f'a "cuda" placement needs one GPU per rank, but rank {get_rank()} finds {count}'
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


@functools.cache
def store() -> dist.Store:
    """Return the key-value store through which groups find their members."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    hosting = get_rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = None
    if hosting and dist.is_initialized():
        hosting = False  # PyTorch's own default group already serves this port.
    elif hosting and (address := loopback_address()):
        # Left to itself the store listens on every interface.
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family).detach()
    shared = dist.TCPStore(
        host,
        port,
        is_master=hosting,
        timeout=TIMEOUT,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener,
    )
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"braidflow/{attempt}", shared)
