"""What `graph.debug()` prints while a graph is compiled."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from braidflow._base.source_lines import user_lines
from braidflow._compiler.graph.blocks import ModuleBlock, block_text
from braidflow._compiler.ir.job import Job
from braidflow._compiler.runtime.program import Program
from braidflow._tensor.comm import world


@dataclass
class Debug:
    """The settings of `graph.debug()`, and the printing that they turn on."""

    title: str
    level: int = -1
    ranks: Sequence[int] = (0,)
    stack_depth: int = 2
    only_user_stack: bool = True
    sources_in_repr: bool = False

    def source(self) -> tuple[str, ...]:
        return user_lines(self.stack_depth, self.only_user_stack)

    def say(self, level: int, text: str) -> None:
        if self._shows(level):
            print(f"{self.title} {text}", flush=True)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.say(0, f"{name}: {time.perf_counter() - started:.3f} s")

    @contextlib.contextmanager
    def reporting(self, failure: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.report(failure)
            raise

    def report(self, failure: str) -> None:
        if world.get_rank() in self.ranks:  # The others would only repeat it.
            sys.stderr.write(f"[ERROR]{self.title} {failure}\n")

    def after_pass(self, name: str, seconds: float, job: Job) -> None:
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
