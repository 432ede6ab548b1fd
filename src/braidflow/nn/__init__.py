"""Modules, layers and losses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from braidflow._base.namespaces import mirror_submodule, reexport
from braidflow._eager.modules.module import Module
from braidflow._tensor.local import Parameter
from braidflow.nn import functional, graph, init, modules, parallel, utils
from braidflow.nn.graph import Graph

__all__ = [
    "Graph", "Module", "Parameter", "functional", "graph", "init", "modules", "parallel", "utils",
]  # fmt: skip

reexport(globals(), modules)
mirror_submodule(__name__, torch.nn.parameter, {"Parameter": Parameter})
mirror_submodule(__name__, torch.nn.common_types, {})

if TYPE_CHECKING:  # The layers are generated, so type checkers cannot list them.

    def __getattr__(name: str) -> Any: ...
