"""A OneFlow project's own tests, under `braidflow run`."""

import pytest

import braidflow as flow

SUITE = """
    import unittest
    import oneflow as flow
    import oneflow.unittest

    def total():
        x = flow.ones(1)
        flow.comm.all_reduce(x)
        return x.item()

    @flow.unittest.skip_unless_1n1d()
    class TestAlone(flow.unittest.TestCase):
        def test_alone(test_case):
            test_case.assertEqual(total(), 1)

    class TestPair(flow.unittest.TestCase):
        @flow.unittest.skip_unless_1n2d()
        def test_a_fails_on_one_rank(test_case):
            test_case.assertEqual(flow.env.get_rank(), 0, "only here")

        @flow.unittest.skip_unless_1n2d()
        def test_b_goes_on(test_case):
            test_case.assertEqual(total(), flow.unittest.env.device_num())
"""


def test_pytest_on_two_ranks_gives_one_report(shell):
    shell.write("test_old.py", SUITE)
    shell.write(
        "test_new.py",
        """
        import pytest, braidflow as flow
        from braidflow.testing import on_ranks

        @on_ranks(2, 3)
        def test_in_place(ranks):
            assert flow.env.get_world_size() == ranks

        @pytest.mark.skipif(flow.env.get_rank() != 0, reason="one is enough")
        def test_first_rank():
            assert flow.env.get_rank() == 0
        """,
    )
    shell.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    result = shell.run("--ranks", 2, "-m", "pytest", "-q")
    assert (result.returncode, result.stderr) == (1, "braidflow: rank 0 exited with status 1\n")
    assert result.stdout.count("1 failed, 3 passed, 2 skipped") == 1, result.stdout
    assert "test_a_fails_on_one_rank failed on rank 1:" in result.stdout
    assert "1 != 0 : only here" in result.stdout


def test_a_failure_that_leaves_the_others_waiting_is_shown(shell):
    shell.write(
        "test_stuck.py",
        """
        import oneflow as flow

        def test_stuck():
            assert flow.env.get_rank() == 0
            flow.comm.barrier()
        """,
    )
    shell.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    result = shell.run("--ranks", 2, "-m", "pytest", "-q")
    assert result.returncode == 1
    assert result.stderr.startswith("braidflow: test_stuck.py::test_stuck failed on rank 1:")
    assert "assert 1 == 0" in result.stderr


def test_unittest_finds_and_skips(shell):
    shell.write("test_old.py", SUITE)
    result = shell.run("-m", "unittest", "discover")
    assert result.returncode == 0
    assert "Ran 3 tests" in result.stderr and "OK (skipped=2)" in result.stderr


def test_oneflows_variables_choose_the_tests(monkeypatch):
    monkeypatch.setenv("ONEFLOW_TEST_DEVICE_NUM", "4")
    monkeypatch.setenv("ONEFLOW_TEST_NODE_LIST", "a,b")
    names = [name for name in flow.unittest.__all__ if name.startswith("skip_unless_")]
    assert [n for n in names if getattr(flow.unittest, n)()(len) is len] == ["skip_unless_2n4d"]
    monkeypatch.setenv("ONEFLOW_TEST_DEVICE_NUM", "two")
    with pytest.raises(ValueError, match="ONEFLOW_TEST_DEVICE_NUM must be a whole number"):
        flow.unittest.env.device_num()
