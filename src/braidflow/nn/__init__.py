"""Modules, layers and losses."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch

from braidflow import graph
from braidflow._forward import mirror_submodule, reexport
from braidflow.graph import Graph
from braidflow.nn import functional, init, modules, parallel, utils
from braidflow.nn.module import Module
from braidflow.tensor.local import Parameter

__all__ = [
    "Graph", "Module", "Parameter", "functional", "graph", "init", "modules", "parallel", "utils",
]  # fmt: skip

sys.modules[f"{__name__}.graph"] = graph
reexport(globals(), modules)
mirror_submodule(__name__, torch.nn.parameter, {"Parameter": Parameter})
mirror_submodule(__name__, torch.nn.common_types, {})

if TYPE_CHECKING:  # The layers are generated, so type checkers cannot list them.

    def __getattr__(name: str) -> Any: ...
