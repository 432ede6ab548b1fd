"""`braidflow run`: start a program on one rank or several."""

from __future__ import annotations

import os
from typing import Annotated

import torch
import typer

from braidflow.comm import world
from braidflow.distributed._agent import DEFAULT_GRACE, launch
from braidflow.distributed._program import Program
from braidflow.distributed._rank import run_alone
from braidflow.distributed._topology import Address, Topology


def run(
    program: Annotated[
        str, typer.Argument(metavar="PROGRAM", help="A Python script, or with -m a module.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed to the program.")
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="PROGRAM is a module's name.")] = False,
    ranks: Annotated[
        int, typer.Option(metavar="N", help="Processes to start on this machine.")
    ] = 1,
    nnodes: Annotated[int, typer.Option(metavar="N", help="Machines in the run.")] = 1,
    node_rank: Annotated[
        int | None, typer.Option(metavar="I", help="Which machine this is, from 0.")
    ] = None,
    rendezvous: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Where machine 0 listens for the others.  [default: a free loopback port]",
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="End the run when a rank waits this long for another.  "
            f"[default: {world.TIMEOUT_VARIABLE}, or {world.DEFAULT_TIMEOUT}]",
        ),
    ] = None,
    max_restarts: Annotated[
        int, typer.Option(metavar="N", min=0, help="Times to restart all ranks after a failure.")
    ] = 0,
    grace: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help=f"Time for the ranks to save after SIGTERM.  [default: {DEFAULT_GRACE}]",
        ),
    ] = None,
) -> None:
    """Run a Python program, with `import oneflow` resolving to braidflow."""
    if nnodes > 1 and (node_rank is None or rendezvous is None):
        raise typer.BadParameter("it needs --node-rank and --rendezvous", param_hint="--nnodes")
    if timeout is not None and not timeout > 0:
        raise typer.BadParameter(f"it must be positive, got {timeout:g}", param_hint="--timeout")
    if grace is not None and not grace >= 0:
        raise typer.BadParameter(f"it must be 0 or more, got {grace:g}", param_hint="--grace")
    address = Address() if rendezvous is None else Address.parse(rendezvous)
    topology = Topology(ranks, nnodes, node_rank or 0, address)
    target = Program(program, tuple(arguments or ()), is_module=module)
    target.check()
    if timeout is not None:
        os.environ[world.TIMEOUT_VARIABLE] = str(timeout)
    if ranks == nnodes == 1 and not max_restarts and grace is None:
        raise typer.Exit(run_alone(target, address))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, _usable_cores() // ranks)))
    grace = DEFAULT_GRACE if grace is None else grace
    raise typer.Exit(launch(target, topology, max_restarts=max_restarts, grace=grace))


def _usable_cores() -> int:
    # PyTorch's default counts physical cores, but can overlook the affinity mask.
    cores = torch.get_num_threads()
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores
