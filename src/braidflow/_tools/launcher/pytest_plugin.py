"""Makes the ranks of `braidflow run --ranks N -m pytest` give one report, from rank 0.

The ranks meet after each test, through the store, since a failed test may have left their other
connections halfway through a collective.
"""

from __future__ import annotations

import io
import itertools
import json
import re
import time
from typing import NoReturn, TypeVar

import pytest
from _pytest.runner import runtestprotocol

from braidflow._tensor.comm import health, world

_T = TypeVar("_T")
_POLL_SECONDS = 0.005
_ROLL_CALL_SECONDS = 1
_STUCK_ROLL_CALLS = 3
_NOT_WAITING = re.compile(r"^  ranks? [\d, ]+: (?!waiting for)", re.MULTILINE)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    plugins = config.pluginmanager
    plugins.register(_JointSession())
    if world.get_rank() != 0 and (reporter := plugins.get_plugin("terminalreporter")):
        plugins.unregister(reporter)
        plugins.register(type(reporter)(config, io.StringIO()), "terminalreporter")


def pytest_cmdline_main(config: pytest.Config) -> None:
    if getattr(config.option, "numprocesses", None):
        raise SystemExit(
            "braidflow: pytest's -n would give each rank several workers; leave it out"
        )
    if world.get_rank() != 0:
        config.option.xmlpath = None


class _JointSession:
    """Checks that the ranks collect the same tests, and fails a test that fails on any rank."""

    def __init__(self) -> None:
        self._rounds = itertools.count()
        self._failures: list[str] = []
        self._failed_tests: list[str] = []
        self._exit_message = ""

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._failures.append(report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:  # A subtest reports while its test runs.
            self._failures.append(report.longreprtext)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        found = self._gather(([item.nodeid for item in session.items], self._failures), "")
        for rank, (tests, errors) in enumerate(found):
            if errors and not found[0][1]:
                self._stop(f"rank {rank} cannot collect the tests:\n{errors[0]}")
            if tests != found[0][0]:
                pairs = itertools.zip_longest(found[0][0], tests)
                first, other = next(pair for pair in pairs if pair[0] != pair[1])
                self._stop(
                    f"ranks 0 and {rank} collect different tests, {first} and {other}: their "
                    "names and order must not depend on the rank, on chance or on a set's order"
                )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        self._failures.clear()
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        own = "\n".join([*self._failures, *(r.longreprtext for r in reports if r.failed)])
        failure_text = own and f"{item.nodeid} failed on rank {world.get_rank()}:\n{own}"
        failures = [failure for failure in self._gather(failure_text, failure_text) if failure]
        if failures:
            self._failed_tests.append(item.nodeid)
        if failures and not own:
            verdict = reports[-2]  # The last is the teardown's.
            verdict.outcome, verdict.longrepr = "failed", failures[0]
            vars(verdict).pop("wasxfail", None)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # A failing status would have the launcher stop rank 0 in the middle of its report.
        if world.get_rank() != 0 and (session.testsfailed or not session.testscollected):
            session.exitstatus = pytest.ExitCode.OK

    def pytest_unconfigure(self) -> None:
        if self._exit_message:
            raise SystemExit(self._exit_message)  # The launcher prints it, once.

    def _gather(self, value: _T, failure_text: str) -> list[_T]:
        """Return each rank's value. If a test failed here, stop when the others are stuck."""
        number, store = next(self._rounds), world.store()
        keys = [f"pytest/{number}/{rank}" for rank in range(world.get_world_size())]
        health.tell(keys[world.get_rank()], json.dumps(value))
        stuck, since = 0, time.monotonic()
        with health.Waiting([rank for rank, key in enumerate(keys) if not store.check([key])]):
            while not store.check(keys):
                if stuck == _STUCK_ROLL_CALLS:
                    earlier = "".join(f"\nFAILED {test}" for test in self._failed_tests)
                    self._stop(
                        f"{failure_text}\nThe other ranks wait for it inside that test, so the "
                        f"remaining tests cannot run.{earlier}"
                    )
                time.sleep(_POLL_SECONDS)
                if failure_text and time.monotonic() - since > _ROLL_CALL_SECONDS:
                    stuck = 0 if _NOT_WAITING.search(health.start().roll_call()) else stuck + 1
                    since = time.monotonic()
        return [json.loads(text) for text in store.multi_get(keys)]

    def _stop(self, reason: str) -> NoReturn:
        self._exit_message = f"braidflow: {reason}"
        pytest.exit("the ranks cannot go on together", pytest.ExitCode.TESTS_FAILED)
