"""`braidflow run`: start a program on one rank or several."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from braidflow._tensor.comm import world
from braidflow._tools.launcher.agent import DEFAULT_GRACE, launch
from braidflow._tools.launcher.failures import say
from braidflow._tools.launcher.program import Program
from braidflow._tools.launcher.rank import run_alone
from braidflow._tools.launcher.topology import Address, Topology


def run(
    program: Annotated[
        str, typer.Argument(metavar="PROGRAM", help="A Python script, or with -m a module.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed to the program.")
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="PROGRAM is a module's name.")] = False,
    ranks: Annotated[
        int | None,
        typer.Option(metavar="N", help="Processes to start on this machine.  [default: 1]"),
    ] = None,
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
    topology = Topology(1 if ranks is None else ranks, nnodes, node_rank or 0, address)
    target = Program(program, tuple(arguments or ()), is_module=module)
    target.check()
    if ranks is None:
        _point_out_late_ranks(target)
    if timeout is not None:
        os.environ[world.TIMEOUT_VARIABLE] = str(timeout)
    if topology.local_ranks == nnodes == 1 and not max_restarts and grace is None:
        raise typer.Exit(run_alone(target, address))
    grace = DEFAULT_GRACE if grace is None else grace
    raise typer.Exit(launch(target, topology, max_restarts=max_restarts, grace=grace))


def _point_out_late_ranks(program: Program) -> None:
    """`braidflow run train.py --ranks 2` would quietly run on one rank."""
    if program.is_module or not os.path.isfile(program.name):
        return
    is_given = any(argument.partition("=")[0] == "--ranks" for argument in program.arguments)
    if is_given and b"--ranks" not in Path(program.name).read_bytes():
        say(
            f"running one rank: --ranks after {program.name} goes to the program. To start "
            f"several, write `braidflow run --ranks N {program.name}`"
        )
