"""OneFlow's launcher: `python -m oneflow.distributed.launch [flags] script [args...]`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from braidflow._base.errors import LaunchError
from braidflow._tools.launcher import agent
from braidflow._tools.launcher.program import Command, PythonProgram
from braidflow._tools.launcher.rendezvous import Address, Topology

__all__ = ["main"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m oneflow.distributed.launch",
        description="Start a program on several ranks.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--nproc_per_node", type=int, default=1, help="ranks to start on this machine")
    add("--nnodes", type=int, default=1, help="machines in the run")
    add("--node_rank", type=int, default=0, help="which machine this is, from 0")
    add("--master_addr", default="127.0.0.1", help="the address that machine 0 listens on")
    add("--master_port", type=int, default=29500, help="the port that machine 0 listens on")
    add("-m", "--module", action="store_true", help="the program is a module's name")
    add("--no_python", action="store_true", help="the program is an executable")
    add("--redirect_stdout_and_stderr", action="store_true", help="write ranks' output to files")
    add("--logdir", default="log", help="the folder for those files")
    add("command", nargs=argparse.PARSER, metavar="program", help="a script and its arguments")
    return parser


def _launch(options: argparse.Namespace) -> int:
    if options.module and options.no_python:
        raise LaunchError("--module and --no_python cannot be used together")
    address = Address(options.master_addr, options.master_port)
    topology = Topology(options.nproc_per_node, options.nnodes, options.node_rank, address)
    name, *arguments = options.command
    program: PythonProgram | Command
    if options.no_python:
        program = Command(name, tuple(arguments))
    else:
        program = PythonProgram(name, tuple(arguments), is_module=options.module)
    program.check()
    if topology.local_ranks > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    log_dir = Path(options.logdir) if options.redirect_stdout_and_stderr else None
    return agent.launch(program, topology, log_dir=log_dir, unbuffered=True)


def main() -> None:
    """Run the command line in `sys.argv`. Flags that cannot be honoured raise a ValueError."""
    sys.exit(_launch(_parser().parse_args()))


if __name__ == "__main__":
    try:
        main()
    except LaunchError as error:
        print(f"braidflow: {error}", file=sys.stderr)
        sys.exit(2)
