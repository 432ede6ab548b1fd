"""What a graph prints while it is compiled: its progress, and what `graph.debug()` asks for."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from braidflow._base.progress import ProgressLine, on_terminal
from braidflow._base.source_lines import user_lines
from braidflow._compiler.graph.blocks import ModuleBlock, block_text
from braidflow._compiler.ir.job import Job
from braidflow._compiler.runtime.program import Program
from braidflow._tensor.comm import world

_QUIET_SECONDS = 1.0


@dataclass
class Debug:
    """The settings of `graph.debug()`, and the printing that they turn on."""

    title: str
    level: int = -1
    ranks: Sequence[int] = (0,)
    stack_depth: int = 2
    only_user_stack: bool = True
    sources_in_repr: bool = False
    _progress: ProgressLine | None = None

    @contextlib.contextmanager
    def compiling(self, name: str, change: str) -> Iterator[None]:
        """Show progress on a terminal. If a `change` has caused the work, that stays there."""
        text = f"compiling {name} again, because {change}" if change else f"compiling {name}"
        progress = ProgressLine(text, _QUIET_SECONDS)
        if self.level < 0 and world.get_rank() == 0 and on_terminal():
            self._progress = progress
        try:
            yield
        except Exception:
            self.report("building graph got error.")
            progress.close()
            raise
        else:
            progress.close(stays=bool(change))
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
