"""Short ways to lay a model and its batches out over a mesh with named axes."""

from braidflow._base.namespaces import facade
from braidflow._compiler.mesh.mesh import Mesh, lay_out, set_stages, simulate, split_in_units
from braidflow._tensor.random_ops import set_layout_independent_random

__all__ = [
    "Mesh",
    "lay_out",
    "set_layout_independent_random",
    "set_stages",
    "simulate",
    "split_in_units",
]

facade(__name__)
