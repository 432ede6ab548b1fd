"""`nn.Graph`, its blocks and its config."""

from braidflow._compiler.graph.graph import Graph
from braidflow._compiler.graph.settings import GraphBlockType, GraphModule, GraphTensor

__all__ = ["Graph", "GraphBlockType", "GraphModule", "GraphTensor"]
