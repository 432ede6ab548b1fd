"""What the launcher runs: a Python program or an executable, checked before any rank starts."""

from __future__ import annotations

import difflib
import importlib.util
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from braidflow._base.errors import LaunchError

_RANK_MODULE = "braidflow._tools.launcher.rank"


@dataclass(frozen=True)
class Command:
    """A command that is started as it is, without Python."""

    name: str
    arguments: tuple[str, ...]

    def check(self) -> None:
        if shutil.which(self.name) is None:
            raise LaunchError(f"cannot run {self.name!r}: no such executable")


@dataclass(frozen=True)
class PythonProgram:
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
            raise LaunchError(f"cannot run {self.name!r}: no such file{self._hint()}")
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

    def command_line(self, reports: Path, *, unbuffered: bool) -> list[str]:
        """Return the command that runs this program as a rank. `rank.py` reads its arguments."""
        # -P keeps files in the working directory from shadowing what braidflow imports.
        python = [sys.executable, "-P", *(["-u"] if unbuffered else []), "-m", _RANK_MODULE]
        kind = "module" if self.is_module else "script"
        return [*python, str(os.getpid()), str(reports), kind, self.name, *self.arguments]

    def _hint(self) -> str:
        path = Path(self.name)
        if re.fullmatch(r"python[\d.]*", self.name):
            return f"; leave {self.name!r} out, and name the script alone"
        scripts = [str(script) for script in path.parent.glob("*.py")]
        if f"{path}.py" not in scripts and _is_module(self.name):
            return f"; for the module, write -m {self.name}"
        where = "" if path.is_absolute() else f" in {os.getcwd()}"
        near = difflib.get_close_matches(f"{str(path).removesuffix('.py')}.py", scripts, 1, 0.7)
        return f"{where}; did you mean {near[0]!r}?" if near else where


def _is_module(name: str) -> bool:
    """Whether a name may be a module. Finding a submodule runs code, so only its package counts."""
    top = name.partition(".")[0]
    if name.endswith(".py") or not top.isidentifier():
        return False
    return os.path.isdir(top) or importlib.util.find_spec(top) is not None
