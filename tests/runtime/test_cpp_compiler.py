"""The C++ compiler's head start. PyTorch's headers are left out here, since they take seconds."""

import contextlib
import ctypes
import os
import time
from pathlib import Path

import pytest

from braidflow._base import torch_internals
from braidflow._compiler.runtime.fusion import cpp, inductor

pytestmark = pytest.mark.skipif(inductor.cpp_compiler() is None, reason="needs a C++ compiler")
CODE = 'extern "C" int answer() { return FROM_HEADER + 2; }'


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Starts a compiler behind a wrapper, which logs its process id and runs a shell command."""
    monkeypatch.setattr(cpp, "HEADER", "#define FROM_HEADER 40")

    def start(first=":"):
        def command(source):
            script = f'echo $$ >> runs; {first}; exec "$@"'
            compiler = inductor.cpp_compiler(), "-shared", "-fPIC", str(source), "-o", "built.so"
            return ["sh", "-c", script, "sh", *compiler], str(tmp_path / "built.so")

        monkeypatch.setattr(torch_internals, "cpp_command", command)
        return contextlib.closing(cpp.Compiler(str(tmp_path)))

    return start


@pytest.mark.parametrize(("first", "runs"), [(":", 1), ("cat > /dev/null", 2)])
def test_code_comes_through_the_pipe_or_else_from_a_file(start, tmp_path, first, runs):
    with start(first) as compiler:
        assert ctypes.CDLL(compiler.library(CODE)).answer() == 42
    assert len((tmp_path / "runs").read_text().split()) == runs


def test_bad_code_is_reported_and_spoils_no_later_library(start):
    with start() as compiler:
        with pytest.raises(RuntimeError, match=r"^.*error.*no_such_name"):
            compiler.library("int f() { return no_such_name; }")
        assert ctypes.CDLL(compiler.library(CODE)).answer() == 42


def test_a_compiler_that_gets_no_code_is_stopped(start, tmp_path):
    with start("touch started; sleep 5; touch finished"):
        while not Path(tmp_path, "started").exists():
            time.sleep(0.01)
    assert not (tmp_path / "finished").exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "runs").read_text()), 0)
