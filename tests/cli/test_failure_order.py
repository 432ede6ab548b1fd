"""Choosing the root cause, for orders of events that real processes rarely produce on demand."""

import signal

from braidflow._tools.launcher.processes import Failure, by_cause, explain


def raised(rank, time, exception="ValueError"):
    return Failure(rank, 1, time, exception, f"trace {rank}\n", "", exception == "RankError")


def test_a_rank_error_is_only_an_echo_even_if_it_came_first():
    failures = by_cause([raised(0, 1.0, "RankError"), raised(1, 2.0)])
    assert explain(failures) == "trace 1\nbraidflow: rank 1 raised ValueError\n"


def test_a_rank_error_alone_is_shown():
    failures = by_cause([raised(1, 1.0, "RankError")])
    assert explain(failures) == "trace 1\nbraidflow: rank 1 raised RankError\n"


def test_a_silent_death_comes_before_the_errors_it_causes():
    failures = by_cause([raised(0, 1.0, "RuntimeError"), Failure(1, -signal.SIGKILL, 2.0)])
    assert [(failure.rank, failure.exit_status) for failure in failures] == [(1, 137), (0, 1)]


def test_ranks_that_fail_alike_share_one_traceback():
    failures = by_cause([raised(0, 2.0), raised(1, 1.0)])
    assert explain(failures) == "trace 1\nbraidflow: ranks 0, 1 raised ValueError\n"
