"""The wheel, used outside the checkout by someone with no extras and no compiler."""

import contextlib
import re
import sys
import zipfile
from pathlib import Path

import hatchling.build
import pytest

from braidflow._base import extras

ROOT = Path(__file__).parents[2]
OPTIONAL = [name for names in extras.PACKAGES.values() for name in names]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with contextlib.chdir(ROOT):
        name = hatchling.build.build_wheel(str(folder))
    with zipfile.ZipFile(folder / name) as wheel:
        wheel.extractall(folder / "site")
    hiding = f"import sys; sys.modules.update(dict.fromkeys({[*OPTIONAL, 'pytest']}))"
    (folder / "site" / "sitecustomize.py").write_text(hiding)
    return folder / "site"


@pytest.fixture
def braidflow(site, shell):
    shell.environment.update(PYTHONPATH=str(site), PATH="", CUDA_VISIBLE_DEVICES="")
    for name in ("CXX", "PYTHONDONTWRITEBYTECODE"):
        shell.environment.pop(name, None)
    return lambda *arguments: shell.python("-P", "-m", "braidflow", *arguments)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths if path.is_file()}


def test_the_wheel_holds_every_file_of_the_source(site):
    assert files_in(ROOT / "src") - files_in(site) == set()


def test_the_demo_learns_a_text(braidflow, shell):
    shell.write("text.txt", "[bold]the quick\a brown fox[/] " * 40)
    shell.write("rich.py", "raise SystemExit('a file of the user shadows an import')")
    result = braidflow("demo", "--text", "text.txt", "--steps", 40)
    assert (result.returncode, result.stderr) == (0, "")
    assert 'Mesh("cpu", pipeline=1, data=2, tensor=1)' in result.stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses[0] > 5 and losses[-1] < 1
    assert result.stdout.count("step 40/40") == 1
    assert "tokens/s" in result.stdout
    assert "[bold]th" in result.stdout and "quick" in result.stdout
    assert "\a" not in result.stdout


def test_the_doctor_is_content_and_says_how_to_get_the_extras(braidflow, site):
    result = braidflow("doctor")
    assert (result.returncode, result.stderr) == (0, "")
    assert f"in {site / 'braidflow'}\n" in result.stdout
    assert "no compiler found" in result.stdout
    assert re.search(r"\[search\] .* pip install 'scipy>=", result.stdout)
    assert result.stdout.count("all-reduce through gloo: correct") == 1
    assert ("through shared memory: correct" in result.stdout) == (sys.platform == "linux")
    assert result.stdout.splitlines()[-1].startswith("Ready")
