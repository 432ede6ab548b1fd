"""`braidflow demo`: start the demo's ranks."""

from __future__ import annotations

from pathlib import Path

import torch
import typer

import braidflow.demo
from braidflow._tools.cli.run import run
from braidflow.demo.options import parse_options


def demo(context: typer.Context) -> None:
    """Train a small GPT in parallel, and print what it writes."""
    options = parse_options(context.args)
    ranks = options.ranks or default_ranks(options.tensor * options.pipeline)
    # As a script, since -m would let files in the working directory shadow its imports.
    script = Path(braidflow.demo.__file__).with_name("__main__.py")
    run(str(script), context.args, ranks=ranks, max_restarts=options.max_restarts)


def default_ranks(per_copy: int) -> int:
    """As many copies of the model as the GPUs hold, or else the fewest that make two ranks."""
    return torch.cuda.device_count() // per_copy * per_copy or max(2, per_copy)
