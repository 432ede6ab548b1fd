"""OneFlow's table of raw ops. A name that is not its own is looked up in the public API."""

from __future__ import annotations

import sys
from typing import Any

from braidflow._base.namespaces import reexport
from braidflow._eager.functions import fused, raw
from braidflow._eager.functions.losses import combined_margin_loss
from braidflow._eager.functions.neural import dropout
from braidflow.nn import functional

__all__ = ["combined_margin_loss", "dropout"]

reexport(globals(), fused, raw)


def __getattr__(name: str) -> Any:
    # `nn.functional` comes first: under its names, `torch` has kernels with other arguments.
    for namespace in (functional, sys.modules["braidflow"]):
        if name in namespace.__all__:
            return getattr(namespace, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
