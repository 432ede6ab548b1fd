"""Modules, layers and losses."""

import torch

from braidflow._base.namespaces import facade, mirror_submodule, reexport
from braidflow._eager.nn.module import Module
from braidflow._oneflow import late_names
from braidflow._tensor.local import Parameter
from braidflow.nn import functional, graph, init, modules, parallel, utils
from braidflow.nn.graph import Graph

__all__ = [
    "Graph", "Module", "Parameter", "functional", "graph", "init", "modules", "parallel", "utils",
]  # fmt: skip

reexport(__name__, modules)
mirror_submodule(__name__, torch.nn.parameter, {"Parameter": Parameter})
mirror_submodule(__name__, torch.nn.common_types, {})
__getattr__ = facade(__name__, late=late_names.NN)
