"""`nn.Graph`, its blocks and its config. Programs reach this package as `nn.graph`."""

from braidflow.graph.graph import Graph
from braidflow.graph.settings import GraphBlockType, GraphModule, GraphTensor

__all__ = ["Graph", "GraphBlockType", "GraphModule", "GraphTensor"]
