"""OneFlow's programming model on PyTorch's kernels."""

from __future__ import annotations

import importlib as _importlib
from typing import Any

from braidflow import (
    _C,
    _legacy_names,
    amp,
    autograd,
    backends,
    boxing,
    comm,
    cuda,
    env,
    errors,
    functional,
    job,
    linalg,
    nn,
    optim,
    parallel,
    sbp,
    scope,
    utils,
)
from braidflow import handbuilt as _handbuilt
from braidflow._forward import reexport
from braidflow.checkpoint.loading import load
from braidflow.checkpoint.manager import CheckpointManager
from braidflow.checkpoint.pretrained import load_pretrained
from braidflow.checkpoint.saving import save
from braidflow.functional import collectives as _collectives

# From here on the attribute `tensor` is this function and not the package, which is still
# reached by `from braidflow.tensor.local import ...`.
from braidflow.functional.creation import tensor
from braidflow.handbuilt import op_exprs as _op_exprs
from braidflow.job.scope import current_scope
from braidflow.sbp.placement import Placement as placement
from braidflow.tensor.conversion.convert import (
    global_to_global,
    local_to_global,
    to_consistent,
    to_global,
    to_local,
)
from braidflow.tensor.local import Tensor

__version__ = "0.1.0"

__all__ = [
    "_C",
    "CheckpointManager",
    "Tensor",
    "amp",
    "autograd",
    "backends",
    "boxing",
    "comm",
    "cuda",
    "current_scope",
    "env",
    "errors",
    "global_to_global",
    "job",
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

reexport(vars(comm), _collectives)
reexport(vars(job), _handbuilt)
reexport(vars(_C), _op_exprs)
# This rebinds built-in names too (`bool`, `int`, `max`, `slice`), so keep logic out of this file.
reexport(globals(), functional)


def __getattr__(name: str) -> Any:
    # This also tells type checkers of PyTorch's functions, which they cannot list from here.
    if name in ("saved_model", "serving"):  # Few programs need them, so they load at first use.
        return _importlib.import_module(f"braidflow.{name}")
    raise AttributeError(f"module 'braidflow' has no attribute {name!r}")


_legacy_names.install()  # Last, since it extends `__getattr__`.
