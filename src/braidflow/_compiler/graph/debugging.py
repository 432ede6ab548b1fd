"""What a graph prints while it is compiled: its progress, and what `graph.debug()` asks for."""

from __future__ import annotations

import contextlib
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from braidflow._base.source_lines import user_lines
from braidflow._compiler.graph.blocks import ModuleBlock, block_text
from braidflow._compiler.ir.job import Job
from braidflow._compiler.runtime.program import Program
from braidflow._tensor.comm import world

_QUIET_SECONDS, _SECONDS_PER_UPDATE = 1.0, 0.1


class _Progress:
    """One line on the terminal, which appears once compiling has taken a while."""

    def __init__(self, text: str) -> None:
        self._text, self._started = f"braidflow: {text}", time.monotonic()
        self._due, self.is_shown = _QUIET_SECONDS, False

    def update(self, doing: str) -> None:
        if (seconds := time.monotonic() - self._started) >= self._due:
            self._due, self.is_shown = seconds + _SECONDS_PER_UPDATE, True
            state = f": {doing}, {seconds:.0f} s"
            width = shutil.get_terminal_size().columns - len(state) - 1
            self.overwrite(self._text[:width] + state)

    def summary(self) -> str:
        return f"{self._text} ({time.monotonic() - self._started:.1f} s)\n"

    def overwrite(self, line: str) -> None:
        if self.is_shown:
            print(f"\x1b[K{line}\r", end="", file=sys.stderr, flush=True)


@dataclass
class Debug:
    """The settings of `graph.debug()`, and the printing that they turn on."""

    title: str
    level: int = -1
    ranks: Sequence[int] = (0,)
    stack_depth: int = 2
    only_user_stack: bool = True
    sources_in_repr: bool = False
    _progress: _Progress | None = None

    @contextlib.contextmanager
    def compiling(self, name: str, change: str) -> Iterator[None]:
        """Show progress on a terminal. If a `change` has caused the work, that stays there."""
        text = f"compiling {name} again, because {change}" if change else f"compiling {name}"
        progress = _Progress(text)
        if self.level < 0 and world.get_rank() == 0 and sys.stderr and sys.stderr.isatty():
            self._progress = progress
        try:
            yield
        except Exception:
            self.report("building graph got error.")
            progress.overwrite("")
            raise
        else:
            progress.overwrite(progress.summary() if change else "")
        finally:
            self._progress = None

    def source(self) -> tuple[str, ...]:
        """Return the user's lines for the op that is being recorded."""
        if self._progress is not None:
            self._progress.update("recording")
        return user_lines(self.stack_depth, self.only_user_stack)

    def say(self, level: int, text: str) -> None:
        if self._shows(level):
            print(f"{self.title} {text}", flush=True)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.say(0, f"{name}: {time.perf_counter() - started:.3f} s")

    def report(self, failure: str) -> None:
        if self._shows(0):
            sys.stderr.write(f"[ERROR]{self.title} {failure}\n")

    def after_pass(self, name: str, seconds: float, job: Job) -> None:
        if self._progress is not None:
            self._progress.update(name)
        self.say(0, f"{name}: {seconds:.3f} s, {len(job.ops)} ops")
        if self._shows(3):
            self.say(3, str(job))

    def show_blocks(self, blocks: Sequence[ModuleBlock]) -> None:
        for block in blocks if self._shows(1) else ():
            self.say(1, block_text(block))

    def show_program(self, program: Program) -> None:
        if self._shows(2):
            self.say(2, str(program.job))
        if self._shows(3):
            self.say(3, str(program.plan))
            self.say(3, f"runs as:\n{program.source}")

    def _shows(self, level: int) -> bool:
        return self.level >= level and world.get_rank() in self.ranks
