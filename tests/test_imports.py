"""The import rules of docs/contributing.md, on grimp's graph of the source.

The graph has every import statement, also those inside functions and under TYPE_CHECKING.
import-linter's contracts would miss a cycle between a package's `__init__.py` and its own modules.
"""

import graphlib

import grimp
import pytest

LAYERS = (
    "_base",
    "_tensor.layout",
    "_tensor.comm",
    "_tensor",
    "_eager",
    "_checkpoint",
    "_compiler.ir",
    "_compiler.trace",
    "_compiler.passes",
    "_compiler.runtime",
    "_compiler.search",
    "_compiler.graph",
    "_compiler.mesh",
    "_oneflow",
    "_tools",
    "_hf",
)
"""From the bottom up. The public modules are above them all."""
PUBLIC = len(LAYERS)
USES_THE_PUBLIC_API = "braidflow._tools.cli"


@pytest.fixture(scope="module")
def imports():
    """Map each module to those that it imports. Other packages go by their top-level names."""
    graph = grimp.build_graph("braidflow", include_external_packages=True, cache_dir=None)
    modules = sorted(module for module in graph.modules if is_in(module, "braidflow"))
    return {module: sorted(graph.find_modules_directly_imported_by(module)) for module in modules}


def is_in(module, package):
    return f"{module}.".startswith(f"{package}.")


def height(module):
    """The index in LAYERS of the innermost layer that holds a module, or else PUBLIC."""
    holders = [layer for layer in LAYERS if is_in(module, f"braidflow.{layer}")]
    return LAYERS.index(max(holders, key=len)) if holders else PUBLIC


def upward(imports):
    return [
        f"{module} imports {other}"
        for module, others in imports.items()
        for other in others
        if is_in(other, "braidflow")
        and height(other) > height(module)
        and not is_in(module, USES_THE_PUBLIC_API)
    ]


def cycle(imports):
    """One cycle, in which each module imports the next, or None."""
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def test_no_modules_form_a_cycle(imports):
    assert not (found := cycle(imports)), " imports ".join(found)


def test_imports_point_downward(imports):
    assert not (found := upward(imports)), "\n".join(found)


def test_the_compiler_does_not_import_protobuf(imports):
    compiler = [module for module in imports if is_in(module, "braidflow._compiler")]
    assert [module for module in compiler if "google" in imports[module]] == []


def test_the_layers_are_exactly_the_private_packages(imports):
    assert [layer for layer in LAYERS if f"braidflow.{layer}" not in imports] == []
    outside = {m for m in imports if m.startswith("braidflow._") and height(m) == PUBLIC}
    assert outside == {"braidflow._C", "braidflow.__main__", "braidflow._compiler"}


def test_the_rules_catch_hidden_imports(tmp_path, monkeypatch):
    (package := tmp_path / "sample").mkdir()
    (package / "__init__.py").write_text("import sample.a")
    (package / "a.py").write_text("def late():\n    import sample.b")
    (package / "b.py").write_text("if TYPE_CHECKING:\n    import sample")
    monkeypatch.syspath_prepend(tmp_path)
    graph = grimp.build_graph("sample", cache_dir=None)
    found = cycle({m: graph.find_modules_directly_imported_by(m) for m in graph.modules})
    assert set(found) == {"sample", "sample.a", "sample.b"}


@pytest.mark.parametrize(
    ("module", "other", "is_allowed"),
    [
        ("_compiler.graph.a", "_oneflow.b", False),
        ("_compiler.ir.a", "_compiler.passes.b", False),
        ("_tensor.layout.a", "_tensor.b", False),
        ("_tensor.a", "_tensor.layout.b", True),
        ("_tools.launcher.a", "errors", False),
        ("_tools.cli.a", "errors", True),
    ],
)
def test_which_way_is_up(module, other, is_allowed):
    assert (upward({f"braidflow.{module}": [f"braidflow.{other}"]}) == []) == is_allowed
