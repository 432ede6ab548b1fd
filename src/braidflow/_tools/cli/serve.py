"""`braidflow serve`: answer inference requests over HTTP."""

from __future__ import annotations

import socket
from pathlib import Path
from typing import Annotated

import typer

from braidflow._base.errors import BraidflowError, LaunchError
from braidflow._base.extras import require_extra


def serve(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A saved model, or a directory of them.")
    ],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    cpu: Annotated[bool, typer.Option("--cpu", help="Leave the GPU unused.")] = False,
    max_batch: Annotated[int, typer.Option(min=1, help="Rows to join into one batch.")] = 32,
    max_queue: Annotated[int, typer.Option(min=1, help="Requests in progress at once.")] = 256,
    max_request_bytes: Annotated[int, typer.Option(min=1, help="The largest body.")] = 64 << 20,
    timeout: Annotated[
        int, typer.Option(min=1, help="Seconds for a body to arrive, and for draining.")
    ] = 60,
    assume_independent_rows: Annotated[
        bool,
        typer.Option(
            "--assume-independent-rows",
            help="Batch requests even if it cannot be shown that no row affects another.",
        ),
    ] = False,
) -> None:
    """Serve saved models with the Open Inference Protocol."""
    require_extra("serve", "serving over HTTP")
    from braidflow._tools.serving.repository import load_repository
    from braidflow._tools.serving.session import device_for

    try:
        device = device_for("cpu" if cpu else "gpu")
        repository = load_repository(directory, device, max_batch, assume_independent_rows)
    except (BraidflowError, OSError) as error:
        raise LaunchError(str(error)) from error
    from braidflow._tools.serving import server

    for name, versions in repository.items():
        for version, served in versions.items():
            rows = served.batcher.largest_batch
            batching = (
                f"joins requests up to {rows} rows" if rows > 1 else "runs each request alone"
            )
            print(f"{name} version {version} {batching}")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise LaunchError(f"cannot listen on {host}:{port}: {error}") from error
    # Connections inherit this. Without it, a response's body waits 40 ms behind its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener:
        server.serve(repository, listener, server.Limits(max_queue, max_request_bytes, timeout))
