"""What keeps `import braidflow` quick is what it leaves unimported."""

import importlib.util
import json
import sys

PROBE = """
    import gc, json, sys, torch
    before = set(sys.modules)
    import braidflow
    print(json.dumps([sorted(sys.modules.keys() - before), gc.isenabled()]))
"""
ALLOWED = ("braidflow", "google", "xxhash")
LATE = (
    *("_compiler.search", "_oneflow.alias", "_oneflow.global_function", "_tools"),
    *("demo", "distributed", "serving", "testing"),
)


def test_import_adds_no_heavy_module_to_pytorchs(shell):
    shell.write("probe.py", PROBE)
    added, collects_garbage = json.loads(shell.python("probe.py").stdout)
    packages = {name.partition(".")[0] for name in added if not name.startswith("_")}
    # So none of PyTorch's late modules either: Dynamo alone takes seconds.
    assert packages - sys.stdlib_module_names <= set(ALLOWED)
    assert all(importlib.util.find_spec(f"braidflow.{name}") for name in LATE)
    assert [name for name in LATE if f"braidflow.{name}" in added] == []
    assert collects_garbage
