"""Turns `mock_torch` on as Python starts. `oneflow-mock-torch` puts this folder on PYTHONPATH.

Every Python program of that shell runs this, so it loads `mock_torch.py` without braidflow.
"""

import importlib.machinery
import importlib.util
import os
import sys
import types


def _run(spec: importlib.machinery.ModuleSpec | None) -> types.ModuleType | None:
    if spec is None or spec.loader is None:
        return None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _folder]
_run(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # The one that this file hides.

_name, _above = "braidflow._oneflow.mock_torch", os.path.dirname(_folder)
if (_mock := _run(importlib.machinery.PathFinder.find_spec(_name, [_above]))) is not None:
    _mock._set_mode(_mock._enabled())
