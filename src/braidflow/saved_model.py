"""Write saved models: `save` for a graph, and `ModelBuilder` for global functions."""

from braidflow._base.namespaces import facade
from braidflow._tools.serving.builder import GraphBuilder, ModelBuilder, SignatureBuilder
from braidflow._tools.serving.saving import save

__all__ = ["GraphBuilder", "ModelBuilder", "SignatureBuilder", "save"]

facade(__name__)
