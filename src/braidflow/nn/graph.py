"""`nn.Graph`, its blocks, its config and the report that `explain` returns."""

from typing import TYPE_CHECKING

from braidflow._base.namespaces import facade
from braidflow._compiler.graph.config import GraphBlockType, GraphConfig, GraphModule, GraphTensor
from braidflow._compiler.graph.eager_calls import eager_call
from braidflow._compiler.graph.graph import Graph

if TYPE_CHECKING:
    from braidflow._compiler.search.report import Report

__all__ = [
    "Graph",
    "GraphBlockType",
    "GraphConfig",
    "GraphModule",
    "GraphTensor",
    "Report",
    "eager_call",
]

facade(__name__, late={"Report": "braidflow._compiler.search.report:Report"})
