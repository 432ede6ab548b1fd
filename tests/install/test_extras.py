"""What a base install leaves out."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from braidflow._base import extras
from braidflow.errors import MissingExtraError

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
DECLARED = PROJECT["optional-dependencies"]


def names(requirements):
    return [re.match(r"[\w-]+", requirement)[0] for requirement in requirements]


def test_every_extra_for_users_is_known():
    assert extras.PACKAGES.keys() == DECLARED.keys() - {"dev", "docs"}


@pytest.mark.parametrize("extra", extras.PACKAGES)
def test_a_missing_extra_names_a_command_that_asks_no_index_for_braidflow(extra, monkeypatch):
    extras.require_extra(extra, "this")
    monkeypatch.setitem(sys.modules, extras.PACKAGES[extra][-1], None)
    monkeypatch.setattr(sys, "executable", "/a folder/python")
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(MissingExtraError, match=rf"this needs .*\[{extra}\]") as refusal:
        extras.require_extra(extra, "this")
    words = shlex.split(str(refusal.value).partition("Install it with: ")[2])
    assert words[:4] == ["/a folder/python", "-m", "pip", "install"]
    assert names(words[4:]) == names(DECLARED[extra])
    assert all(">=" in requirement for requirement in words[4:])
    monkeypatch.setattr(metadata, "requires", lambda name: [])
    assert shlex.split(extras.install_command(extra))[4:] == names(DECLARED[extra])


def test_the_command_suits_a_bare_checkout_in_an_environment_of_uv(monkeypatch):
    def not_installed(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "requires", not_installed)
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setattr(shutil, "which", lambda name: f"/bin/{name}")
    expected = ["uv", "pip", "install", "--python", sys.executable, "scipy"]
    assert shlex.split(extras.install_command("search")) == expected


def test_naming_the_command_leaves_setuptools_importable_for_inductor():
    code = "from braidflow._base import extras; extras.install_command('hf'); import setuptools"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
