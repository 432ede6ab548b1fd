"""The benchmarks are not run in CI, so this checks that what they import from here exists."""

import ast
import importlib.util

import pytest
from manual import ROOT

SCRIPTS = sorted(ROOT.glob("benchmarks/**/*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_from_this_project_resolve(script):
    for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"))):
        package = (getattr(node, "module", None) or "").partition(".")[0]
        if package == "benchmarks":
            path = ROOT / node.module.replace(".", "/")
            assert path.is_dir() or path.with_suffix(".py").is_file(), node.module
        elif package == "braidflow":
            module = importlib.import_module(node.module)
            for name in (alias.name for alias in node.names):
                assert hasattr(module, name) or importlib.util.find_spec(f"{node.module}.{name}")
