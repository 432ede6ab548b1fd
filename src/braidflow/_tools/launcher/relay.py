"""Shows the output of `flow.launch`'s ranks where the caller's own goes."""

from __future__ import annotations

import codecs
import contextlib
import sys
from pathlib import Path

from braidflow._tools.launcher.processes import Processes


class Relay:
    """A notebook shows what is written to `sys.stdout`, which a child process cannot inherit."""

    def __init__(self, processes: Processes, ranks: range) -> None:
        self._logs: dict[Path, tuple[str, codecs.IncrementalDecoder]] = {}
        self._positions: dict[Path, int] = {}
        self.variables: dict[str, str] = {}
        if sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__:
            return
        processes.log_dir, self.variables = processes.reports, {"PYTHONIOENCODING": "utf-8"}
        for rank in ranks:
            for stream in ("stdout", "stderr"):
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                self._logs[processes.log_file(rank, stream)] = stream, decoder

    def forward(self) -> None:
        for path, (stream, decoder) in self._logs.items():
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as log:
                log.seek(self._positions.get(path, 0))
                if text := decoder.decode(log.read()):
                    print(text, end="", file=getattr(sys, stream), flush=True)
                self._positions[path] = log.tell()
