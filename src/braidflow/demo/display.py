"""What the demo shows. Only rank 0 prints."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

import braidflow as flow


def show(text: str) -> None:
    """Print what the terminal can display of a text, and none of its control codes."""
    if flow.env.get_rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"
        printable = "".join(c for c in text if c.isprintable() or c == "\n")
        print(printable.encode(encoding, "replace").decode(encoding))


@contextlib.contextmanager
def progress(steps: int, tokens_per_step: int) -> Iterator[Callable[[int, float], None]]:
    """Give a function that shows each step's loss: in a bar, or without a terminal in lines."""
    console = Console(quiet=flow.env.get_rank() != 0, highlight=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("compiling", total=steps)
        ends = []

        def report(step: int, loss: float) -> None:
            ends.append(time.perf_counter())
            timed, status = len(ends) - 1, f"loss {loss:.3f}"
            if timed:  # The first step includes compiling.
                status += f"  {timed * tokens_per_step / (ends[-1] - ends[0]):,.0f} tokens/s"
            bar.update(task, completed=step, description=status)
            if bar.disable and (not timed or step == steps or step % max(1, steps // 10) == 0):
                console.print(f"step {step}/{steps}  {status}")

        yield report
