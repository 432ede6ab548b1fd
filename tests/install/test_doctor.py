"""The doctor's bad news. test_wheel.py has the good."""

import sys

import pytest

from braidflow._tools.cli import app, doctor
from braidflow.errors import LaunchError


@pytest.mark.parametrize("failure", [3, LaunchError("cannot listen")])
def test_ranks_that_fail_give_status_1(failure, monkeypatch, capsys):
    def launch(*arguments):
        if isinstance(failure, Exception):
            raise failure
        return failure

    monkeypatch.setattr(doctor, "launch", launch)
    monkeypatch.setenv("BRAIDFLOW_TIMEOUT", "")
    monkeypatch.setattr(sys, "argv", ["braidflow", "doctor"])
    with pytest.raises(SystemExit) as stop:
        app.main()
    assert stop.value.code == 1
    assert capsys.readouterr().out.splitlines()[-1].startswith("Not ready")


def test_a_wrong_sum_is_noticed():
    class Deaf:
        def all_reduce(self, tensor):
            return lambda: None

    with pytest.raises(SystemExit, match="through string gave rank 0 a wrong sum"):
        doctor._try_all_reduce("string", Deaf())
