"""Write saved models: `save` for a graph, and `ModelBuilder` for global functions."""

from braidflow.serving._builder import GraphBuilder, ModelBuilder, SignatureBuilder
from braidflow.serving._graphs import save

__all__ = ["GraphBuilder", "ModelBuilder", "SignatureBuilder", "save"]
