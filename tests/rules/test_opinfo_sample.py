"""A seeded sample of the OpInfo sweep. `python tests/rules/opinfo_sweep.py` runs all of it."""

import random

import opinfo_sweep
import pytest
from devices import on_every_device

pytestmark = on_every_device

# Conjugate views, memory addresses and sparse results have all gone wrong before.
EXPECTED = {
    "fft.hfft2": "fallback",
    "as_strided": "fallback",
    "to_sparse": "refused",
    "nn.functional.cross_entropy": "rule",
    "argmax": "rule",
}


def test_a_sample_of_ops_gives_no_wrong_value(two_ranks):
    # The samples of `meshgrid` come in the order of a set, which differs between these ranks.
    every = [name for name in two_ranks(opinfo_sweep.op_names)[0] if "meshgrid" not in name]
    names = random.Random(0).sample(every, 60)
    outcomes = {name: two_ranks(opinfo_sweep.sweep_op, name, 2)[0] for name in names}
    assert {n: told for n, told in outcomes.items() if told[0] in ("wrong", "error")} == {}
    assert sum(told[0] == "rule" for told in outcomes.values()) >= 30


@pytest.mark.parametrize("name", EXPECTED)
def test_known_ops_keep_their_outcome(two_ranks, name):
    outcome, detail, _ = two_ranks(opinfo_sweep.sweep_op, name, 3)[0]
    assert outcome == EXPECTED[name], detail
