"""`braidflow explain` and `braidflow calibrate`."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from braidflow._base.errors import LaunchError, PlanningError, SimulatedCall
from braidflow._compiler.mesh.simulation import MOST_RANKS, simulate
from braidflow._tools.cli.run import run
from braidflow._tools.launcher.program import Program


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

    program = Program(script, tuple(arguments or ()))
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
            program.run()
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
