"""Gathers the subcommands, and turns a wrong command line into one line of text."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from braidflow import __version__
from braidflow._base import rank_variables
from braidflow._base.errors import LaunchError, MissingExtraError
from braidflow._tools.cli import checkpoint
from braidflow._tools.cli.demo import demo
from braidflow._tools.cli.doctor import doctor
from braidflow._tools.cli.planning import calibrate, explain
from braidflow._tools.cli.run import run
from braidflow._tools.cli.serve import serve

_USAGE_STATUS = 2

_app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# The demo has a parser of its own, which its ranks use too.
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


def main() -> None:
    """Run the command line in `sys.argv` and exit with its status."""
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
