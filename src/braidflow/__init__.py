"""OneFlow's programming model on PyTorch's kernels."""

import gc as _gc
import importlib as _importlib
import sys as _sys
from typing import TYPE_CHECKING, Any

# Imports make no garbage, and looking for it among PyTorch's objects took a third of their time.
_was_collecting = _gc.isenabled()
_gc.disable()
try:
    from braidflow import (
        _C,
        amp,
        autograd,
        backends,
        boxing,
        checkpoint,
        comm,
        cuda,
        env,
        errors,
        job,
        linalg,
        nn,
        optim,
        parallel,
        sbp,
        scope,
        utils,
    )
    from braidflow._base import missing_names as _missing_names
    from braidflow._base.namespaces import reexport
    from braidflow._compiler.ir.scope import current_scope
    from braidflow._eager import functions as _functions
    from braidflow._eager.functions.creation import tensor
    from braidflow._oneflow import late_names as _late_names
    from braidflow._oneflow.handbuilt import op_exprs as _op_exprs
    from braidflow._tensor.conversion.convert import (
        global_to_global,
        local_to_global,
        to_consistent,
        to_global,
        to_local,
    )
    from braidflow._tensor.layout.layout import Placement as placement
    from braidflow._tensor.local import Tensor
finally:
    if _was_collecting:
        _gc.enable()

if TYPE_CHECKING:
    from braidflow._checkpoint.loading import load
    from braidflow._checkpoint.manager import CheckpointManager
    from braidflow._checkpoint.pretrained import load_pretrained
    from braidflow._checkpoint.saving import save
    from braidflow._tools.launcher.calling import launch

__version__ = "0.1.0"

__all__ = [
    "_C",
    "CheckpointManager",
    "Tensor",
    "amp",
    "autograd",
    "backends",
    "boxing",
    "checkpoint",
    "comm",
    "cuda",
    "current_scope",
    "env",
    "errors",
    "global_to_global",
    "job",
    "launch",
    "linalg",
    "load",
    "load_pretrained",
    "local_to_global",
    "nn",
    "optim",
    "parallel",
    "placement",
    "save",
    "sbp",
    "scope",
    "tensor",
    "to_consistent",
    "to_global",
    "to_local",
    "utils",
]

reexport(vars(_C), _op_exprs)
# This rebinds built-in names too (`bool`, `int`, `max`, `slice`), so keep logic out of this file.
reexport(globals(), _functions)


# Few programs need these, so they load at first use.
_LATE_MODULES = ("distributed", "saved_model", "serving", "testing", "unittest")
_LATE_NAMES = {
    "CheckpointManager": "_checkpoint.manager",
    "launch": "_tools.launcher.calling",
    "load": "_checkpoint.loading",
    "load_pretrained": "_checkpoint.pretrained",
    "save": "_checkpoint.saving",
}


def __getattr__(name: str) -> Any:
    # This also tells type checkers of PyTorch's functions, which they cannot list from here.
    if name in _LATE_NAMES:
        return getattr(_importlib.import_module(f"braidflow.{_LATE_NAMES[name]}"), name)
    if name in _LATE_MODULES:
        _missing_names.explain_absences(module := _importlib.import_module(f"braidflow.{name}"))
        return module
    raise AttributeError(f"module 'braidflow' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_LATE_MODULES, *_late_names.TOP_LEVEL, "__version__"]


# Last, since they extend `__getattr__`.
_late_names.install()
_missing_names.explain_absences(_sys.modules[__name__])
_missing_names.explain_absent_members(Tensor, "Tensor")
_missing_names.explain_absent_members(nn.Graph, "nn.Graph")
_missing_names.explain_absent_members(optim.Optimizer, "optim.Optimizer")
del TYPE_CHECKING, Any, reexport
