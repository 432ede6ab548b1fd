"""Run the C++ compiler, which gets a head start on Inductor.

PyTorch's headers take it seconds. It reads them while Inductor still writes the kernels, and then
takes those from a pipe. The library is the same as if they had been in a file.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from braidflow._base import torch_internals

HEADER = f'#include "{Path(__file__).with_name("small_matmul.h")}"'

# The pipe is empty if this process has died, or if a wrapper round the compiler has read it.
_FROM_PIPE = """
#include "/dev/stdin"
#ifndef BRAIDFLOW_HAS_KERNELS
#error the kernels did not arrive
#endif
"""


class Compiler:
    """Builds shared libraries in a folder. It starts at once, and must be closed."""

    def __init__(self, folder: str) -> None:
        self._source = Path(folder, "kernels.cpp")
        self._command, self._library = torch_internals.cpp_command(self._source)
        self._process = self._start(_FROM_PIPE)

    def library(self, code: str) -> str:
        """Compile some code, which follows the `HEADER`, and return the library's path."""
        if self._process.poll() is None:
            self._process.communicate(f"{code}\n#define BRAIDFLOW_HAS_KERNELS\n".encode())
            if self._process.returncode == 0:
                return self._library
        self.close()
        self._process = self._start(code)
        lines = self._process.communicate()[0].decode(errors="replace").splitlines()
        if self._process.returncode:
            errors = [line for line in lines if "error" in line] or lines
            raise RuntimeError("\n".join(errors) or f"{self._command[0]} failed")
        return self._library

    def close(self) -> None:
        with self._process, contextlib.suppress(ProcessLookupError):
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGTERM)

    def _start(self, text: str) -> subprocess.Popen[bytes]:
        self._source.write_text(f"{HEADER}\n{text}")
        return subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self._source.parent,
            process_group=0,  # The compiler is several programs.
        )
