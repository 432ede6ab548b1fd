"""The user's program, and running it in this process as the `python` command would."""

from __future__ import annotations

import builtins
import difflib
import importlib.util
import os
import re
import runpy
import shutil
import sys
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from braidflow._base.errors import LaunchError
from braidflow._base.rank_variables import get_world_size
from braidflow._oneflow.alias import finder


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
            raise LaunchError(
                f"cannot run {self.name!r}: it is a directory; name a script in it, or run its "
                "tests with -m pytest"
            )
        if not os.path.exists(self.name):
            raise LaunchError(f"cannot run {self.name!r}: no such file{self._what_was_meant()}")
        if not os.access(self.name, os.R_OK):
            raise LaunchError(f"cannot run {self.name!r}: permission denied")
        if self.name.endswith(".ipynb"):
            raise LaunchError(
                f"cannot run {self.name!r}: it is a notebook; export it as a script, or call "
                "flow.launch(function, ranks=N) in it"
            )
        if self.name.endswith(".sh"):
            raise LaunchError(
                f"cannot run {self.name!r}: it is a shell script; put the launcher in it, in "
                "place of `python`"
            )

    def _what_was_meant(self) -> str:
        path = Path(self.name)
        if re.fullmatch(r"python[\d.]*", self.name):
            return f"; leave {self.name!r} out, and name the script alone"
        scripts = [str(script) for script in path.parent.glob("*.py")]
        if f"{path}.py" not in scripts and _is_module(self.name):
            return f"; for the module, write -m {self.name}"
        where = "" if path.is_absolute() else f" in {os.getcwd()}"
        near = difflib.get_close_matches(f"{str(path).removesuffix('.py')}.py", scripts, 1, 0.7)
        return f"{where}; did you mean {near[0]!r}?" if near else where

    def run(self) -> None:
        """Become the program: it takes over `__main__`, `sys.argv` and the head of `sys.path`."""
        finder.install()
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
            advice = (
                "for a script, leave -m out"
                if self.name.endswith(".py")
                else f"install it for {sys.executable}, or start in the folder that holds it"
            )
            sys.exit(f"braidflow: cannot run {self.name!r}: no such module; {advice}")
        if self.name == "pytest" and get_world_size() > 1:
            sys.argv[1:1] = ["-p", "braidflow._tools.launcher.pytest_plugin"]
        runpy.run_module(self.name, run_name="__main__", alter_sys=True)

    def _run_script(self) -> None:
        # runpy.run_path would take `__main__` away again before threads and exit handlers end.
        path = os.path.abspath(self.name)
        main = ModuleType("__main__")
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins)
        sys.modules["__main__"] = main
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _is_module(name: str) -> bool:
    """Look only for the top package, since finding a submodule would run code."""
    top = name.partition(".")[0]
    if name.endswith(".py") or not top.isidentifier():
        return False
    return os.path.isdir(top) or importlib.util.find_spec(top) is not None
