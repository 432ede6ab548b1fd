"""The short examples and the demo's flags, on the pool's ranks."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

import braidflow.demo

EXAMPLES = Path(__file__).parents[2] / "examples"
DEMO = str(Path(braidflow.demo.__file__).with_name("__main__.py"))


def losses(name, *arguments):
    path = DEMO if name == "demo" else str(EXAMPLES / f"{name}.py")
    with (
        mock.patch.multiple(sys, argv=[path, *arguments], path=[str(EXAMPLES), *sys.path]),
        contextlib.redirect_stdout(io.TextIOWrapper(printed := io.BytesIO())) as out,
    ):
        runpy.run_path(path, run_name="__main__")
        out.flush()
    return [float(loss) for loss in re.findall(rb"loss (\d+\.\d+)", printed.getvalue())]


@pytest.mark.parametrize(
    "name",
    ["accumulation", "recomputation", "pipeline", "zero", "tensor_parallel", "mixed_precision"],
)
def test_an_example_has_the_losses_of_one_rank(two_ranks, name):
    expected = losses("recomputation")
    assert len(expected) == 10 and expected[-1] < expected[0] / 4
    tolerance = 0.02 if name == "mixed_precision" else 1e-3
    assert two_ranks(losses, name)[0] == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    "flags",
    ["--tensor 2 --pipeline 2 --accumulate 4 --recompute", "--pipeline 2 --zero 3 --amp"],
)
def test_the_flags_of_the_demo_keep_its_losses(four_ranks, flags):
    found = four_ranks(losses, "demo", "--steps", "3", *flags.split())[0]
    assert len(found) == 3
    assert found == pytest.approx(losses("demo", "--steps", "3"), abs=0.02)
