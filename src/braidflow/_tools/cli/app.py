"""The `braidflow` command, and its subcommands that start a program or a server."""

from __future__ import annotations

import json
import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

import braidflow.demo
from braidflow import __version__
from braidflow._base import rank_variables
from braidflow._base.errors import (
    BraidflowError,
    LaunchError,
    MissingExtraError,
    PlanningError,
    SimulatedCall,
)
from braidflow._base.extras import require_extra
from braidflow._compiler.mesh.mesh import MOST_RANKS, simulate
from braidflow._tensor.comm import world
from braidflow._tools.cli import checkpoint
from braidflow._tools.cli.doctor import doctor
from braidflow._tools.launcher.agent import DEFAULT_GRACE, launch
from braidflow._tools.launcher.processes import say
from braidflow._tools.launcher.program import PythonProgram
from braidflow._tools.launcher.rank import run_alone, run_program
from braidflow._tools.launcher.rendezvous import Address, Topology
from braidflow.demo.files import checked_records
from braidflow.demo.options import parse_options

_USAGE_STATUS = 2

_app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    """Run the command line in `sys.argv`, and exit. A usage error is one line of text."""
    command = typer.main.get_command(_app)
    try:
        sys.exit(command.main(prog_name="braidflow", standalone_mode=False))
    except (LaunchError, MissingExtraError) as error:
        problem = str(error)
    except Exception as error:
        # The parser's error classes are click's in some versions of typer, private in others.
        if not hasattr(error, "format_message"):
            raise
        problem = error.format_message()
    print(f"braidflow: {problem}", file=sys.stderr)
    sys.exit(_USAGE_STATUS)


@_app.callback(invoke_without_command=True)
def _braidflow(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """OneFlow's programming model on PyTorch's kernels."""
    if version:
        print(f"braidflow {__version__}")
        raise typer.Exit
    if mistake := rank_variables.misspelt_variable():
        raise LaunchError(mistake)
    if context.invoked_subcommand is None:
        print(context.get_help())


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
    nnodes: Annotated[
        str,
        typer.Option(
            metavar="N|MIN:MAX", help="Machines in the run. With a range, they may come and go."
        ),
    ] = "1",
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
    fewest, nodes = _parse_nodes(nnodes)
    if nodes > 1 and (node_rank is None or rendezvous is None):
        raise typer.BadParameter("it needs --node-rank and --rendezvous", param_hint="--nnodes")
    if timeout is not None and not timeout > 0:
        raise typer.BadParameter(f"it must be positive, got {timeout:g}", param_hint="--timeout")
    if grace is not None and not grace >= 0:
        raise typer.BadParameter(f"it must be 0 or more, got {grace:g}", param_hint="--grace")
    address = Address() if rendezvous is None else Address.parse(rendezvous)
    topology = Topology(1 if ranks is None else ranks, nodes, node_rank or 0, address, fewest)
    target = PythonProgram(program, tuple(arguments or ()), is_module=module)
    target.check()
    if ranks is None:
        _point_out_late_ranks(target)
    if timeout is not None:
        os.environ[world.TIMEOUT_VARIABLE] = str(timeout)
    if topology.local_ranks == nodes == 1 and not max_restarts and grace is None:
        raise typer.Exit(run_alone(target, address))
    grace = DEFAULT_GRACE if grace is None else grace
    raise typer.Exit(launch(target, topology, max_restarts=max_restarts, grace=grace))


def _parse_nodes(text: str) -> tuple[int | None, int]:
    """Return the fewest nodes of an elastic run, or None for a fixed one, and the most."""
    first, colon, last = text.rpartition(":")
    try:
        fewest, most = int(first) if colon else None, int(last)
    except ValueError:
        raise LaunchError(f"--nnodes is a number, or a range such as 1:4, got {text!r}") from None
    if fewest is not None and not 1 <= fewest <= most:
        raise LaunchError(f"--nnodes MIN:MAX needs 1 <= MIN <= MAX, got {text}")
    return fewest, most


def _point_out_late_ranks(program: PythonProgram) -> None:
    """Warn about `braidflow run train.py --ranks 2`, which runs on one rank."""
    if program.is_module or not os.path.isfile(program.name):
        return
    is_given = any(argument.partition("=")[0] == "--ranks" for argument in program.arguments)
    if is_given and b"--ranks" not in Path(program.name).read_bytes():
        say(
            f"running one rank: --ranks after {program.name} goes to the program. To start "
            f"several, write `braidflow run --ranks N {program.name}`"
        )


def demo(context: typer.Context) -> None:
    """Train a small GPT in parallel, or fine-tune a Hugging Face model."""
    options = parse_options(context.args)
    if options.model:
        require_extra("hf", "--model")
    if options.lora:
        require_extra("lora", "--lora")
    checked_records(options)
    ranks = options.ranks or default_ranks(options.tensor * options.pipeline)
    # As a script, since -m would let files in the working directory shadow its imports.
    script = Path(braidflow.demo.__file__).with_name("__main__.py")
    run(str(script), context.args, ranks=ranks, max_restarts=options.max_restarts)


def default_ranks(per_replica: int) -> int:
    """Use the GPUs that whole model replicas fill. Failing that, one replica or two ranks."""
    return torch.cuda.device_count() // per_replica * per_replica or max(2, per_replica)


def explain(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A program that calls a graph.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS...]", help="Passed to the script.")
    ] = None,
    ranks: Annotated[
        int, typer.Option(metavar="N", min=1, max=MOST_RANKS, help="The ranks to plan for.")
    ] = 1,
    cluster: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The machines, as `calibrate` writes them.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A .html, .json or .txt.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Compile a script's first graph call for N ranks, in this process and with no weights."""
    from braidflow._compiler.search.costs import cluster_for

    program = PythonProgram(script, tuple(arguments or ()))
    program.check()
    if output is not None:
        _require_folder(output)
        if output.suffix.lower() not in (".html", ".json", ".txt"):
            raise LaunchError(f"--output is a .html, .json or .txt file, not {output}")
    try:
        if cluster is not None:
            cluster_for("cpu", cluster)
            os.environ["BRAIDFLOW_CLUSTER"] = str(cluster.resolve())
        output = output and output.resolve()
        with simulate(ranks):
            run_program(program)
    except SimulatedCall as call:
        report = call.report
    except PlanningError as error:
        raise LaunchError(str(error)) from None
    else:
        raise LaunchError(f"{script} called no nn.Graph, so there is nothing to explain")
    if output is not None:
        report.save(output)
    print(json.dumps(report.data, indent=1) if as_json else report)


def calibrate(
    output: Annotated[Path, typer.Argument(metavar="FILE")] = Path("cluster.json"),
    ranks: Annotated[int, typer.Option(metavar="N", min=2, help="Ranks to measure with.")] = 2,
) -> None:
    """Measure this machine's rates for the cost model, and write them to FILE."""
    _require_folder(output)
    try:
        run("braidflow._compiler.search.calibration", [str(output)], module=True, ranks=ranks)
    except typer.Exit as end:
        if not end.exit_code:
            print(f"{output}:\n{output.read_text(encoding='utf-8')}", end="")
        raise


def _require_folder(output: Path) -> None:
    if not output.parent.is_dir() or output.is_dir():
        raise LaunchError(f"cannot write {output}: it is a folder, or its folder does not exist")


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
    max_bytes_in_flight: Annotated[
        int, typer.Option(min=1, help="Bytes that all requests in progress may hold.")
    ] = 256 << 20,
    timeout: Annotated[
        int, typer.Option(min=1, help="Seconds for a body to arrive or leave, and for draining.")
    ] = 60,
    assume_independent_rows: Annotated[
        bool,
        typer.Option(
            "--assume-independent-rows",
            help="Batch requests even if it cannot be shown that no row affects another.",
        ),
    ] = False,
    fuse: Annotated[
        bool, typer.Option("--fuse", help="Compile fused kernels, as enable_kernel_fusion does.")
    ] = False,
) -> None:
    """Serve saved models with the Open Inference Protocol."""
    require_extra("serve", "serving over HTTP")
    from braidflow._tools.serving.server import load_repository
    from braidflow._tools.serving.session import device_for

    try:
        device = device_for("cpu" if cpu else "gpu")
        repository = load_repository(
            directory, device, max_batch, assume_independent_rows, fused=fuse
        )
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
        limits = server.Limits(max_queue, max_request_bytes, timeout, max_bytes_in_flight)
        server.serve(repository, listener, limits)


# In the order of the help text. The demo has a parser of its own, which its ranks use too.
_app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)(demo)
_app.command()(doctor)
# Options end at the program's name: whatever follows belongs to the program.
_app.command(context_settings={"allow_interspersed_args": False})(run)
_app.add_typer(checkpoint.app, name="checkpoint")
_app.command()(serve)
_app.command()(explain)
_app.command()(calibrate)
