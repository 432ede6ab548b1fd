"""A slow compile shows its progress on a terminal, and says why it was needed again."""

import io
import sys

import pytest
import torch

import braidflow as flow
from braidflow._compiler.graph import debugging


class Terminal(io.StringIO):
    def isatty(self):
        return True


def printed_by_calls(monkeypatch, stream, quiet_seconds):
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(debugging, "_QUIET_SECONDS", quiet_seconds)
    graph, printed = flow.nn.Graph.trace(lambda x: x + 1), []
    for length in (2, 3, 4):
        start = stream.tell()
        graph(torch.ones(length))
        printed.append(stream.getvalue()[start:])
    return printed


def test_progress_is_erased_but_the_cause_of_a_recompile_stays(monkeypatch):
    first, second, third = printed_by_calls(monkeypatch, Terminal(), 0)
    assert "braidflow: compiling" in first and ": recording, 0 s" in first
    assert first.endswith("\x1b[K\r") and "\n" not in first
    assert "again, because" in second and "float32[2] on cpu and is now float32[3]" in second
    assert second.count("\n") == 1 and third == ""


@pytest.mark.parametrize(("stream", "quiet_seconds"), [(io.StringIO, 0), (Terminal, 1000)])
def test_a_file_and_a_quick_compile_get_nothing(monkeypatch, stream, quiet_seconds):
    assert printed_by_calls(monkeypatch, stream(), quiet_seconds) == ["", "", ""]
