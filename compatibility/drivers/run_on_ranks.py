"""Run the named unittests on every rank, in order, and stop at the first that fails on any.

Rank 0 prints `=== passed NAME` once all ranks are through a test.
"""

import os
import signal
import sys
import unittest

import oneflow as flow

SECONDS = 180
"""After this long in one test, the ranks are taken to wait for each other."""

sys.path[0] = os.getcwd()
for name in sys.argv[1:]:
    signal.alarm(SECONDS)
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromName(name).run(result)
    if problems := result.errors + result.failures:
        trace = problems[0][1].strip()
        print(f"{trace}\n=== failed {trace.splitlines()[-1]}", flush=True)
        os._exit(1)  # An orderly exit would wait for the other ranks.
    flow.comm.barrier()
    if flow.env.get_rank() == 0:
        print(f"\n=== {'skipped' if result.skipped else 'passed'} {name}", flush=True)
