"""The user's program, and running it in this process as the `python` command would."""

from __future__ import annotations

import builtins
import importlib.util
import os
import runpy
import shutil
import sys
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from braidflow.compat import alias
from braidflow.errors import LaunchError


@dataclass(frozen=True)
class Executable:
    """A command that is started as it is, without Python."""

    name: str
    arguments: tuple[str, ...]

    def check(self) -> None:
        if shutil.which(self.name) is None:
            raise LaunchError(f"cannot run {self.name!r}: no such executable")


@dataclass(frozen=True)
class Program:
    """A Python script or module, with its arguments."""

    name: str
    arguments: tuple[str, ...]
    is_module: bool = False

    def check(self) -> None:
        """Refuse a script that cannot be read. Finding a module runs code, so ranks do that."""
        if self.is_module:
            return
        if os.path.isdir(self.name):
            raise LaunchError(f"cannot run {self.name!r}: it is a directory")
        if not os.path.exists(self.name):
            raise LaunchError(f"cannot run {self.name!r}: no such file")
        if not os.access(self.name, os.R_OK):
            raise LaunchError(f"cannot run {self.name!r}: permission denied")

    def run(self) -> None:
        """Become the program: it takes over `__main__`, `sys.argv` and the head of `sys.path`."""
        alias.install()
        sys.argv = [self.name, *self.arguments]
        if not sys.flags.safe_path:
            del sys.path[0]  # Python put the launcher's own folder there.
        if self.is_module:
            sys.path.insert(0, os.getcwd())
            self._run_module()
        else:
            sys.path.insert(0, str(Path(self.name).resolve().parent))
            self._run_script()

    def _run_module(self) -> None:
        try:
            spec = importlib.util.find_spec(self.name)
        except ModuleNotFoundError as error:
            if not f"{self.name}.".startswith(f"{error.name}."):
                raise  # The module's package exists, and one of its own imports failed.
            spec = None
        if spec is None:
            sys.exit(f"braidflow: cannot run {self.name!r}: no such module")
        runpy.run_module(self.name, run_name="__main__", alter_sys=True)

    def _run_script(self) -> None:
        # runpy.run_path would take `__main__` away again before threads and exit handlers end.
        path = os.path.abspath(self.name)
        main = ModuleType("__main__")
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins)
        sys.modules["__main__"] = main
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
