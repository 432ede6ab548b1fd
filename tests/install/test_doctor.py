"""The doctor's bad news. test_wheel.py has the good."""

import sys

import pytest
import typer

from braidflow._tools import cli
from braidflow._tools.cli import doctor, doctor_ranks
from braidflow.errors import LaunchError


@pytest.mark.parametrize("failure", [typer.Exit(3), LaunchError("cannot listen")])
def test_ranks_that_fail_give_status_1(failure, monkeypatch, capsys):
    def run(*arguments, **options):
        raise failure

    monkeypatch.setattr(doctor, "run", run)
    monkeypatch.setattr(sys, "argv", ["braidflow", "doctor"])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 1
    assert capsys.readouterr().out.splitlines()[-1].startswith("Not ready")


def test_a_wrong_sum_is_noticed():
    class Deaf:
        def all_reduce(self, tensor):
            return lambda: None

    with pytest.raises(SystemExit, match="through string gave rank 0 a wrong sum"):
        doctor_ranks._try("string", Deaf())
