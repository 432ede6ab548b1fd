"""Short ways to lay a model and its batches out over a mesh with named axes."""

from braidflow.parallel._layouts import lay_out, split_in_units
from braidflow.parallel._mesh import Mesh
from braidflow.parallel._simulation import simulate
from braidflow.parallel._stages import set_stages
from braidflow.tensor.random.positional_draws import set_layout_independent_random

__all__ = [
    "Mesh",
    "lay_out",
    "set_layout_independent_random",
    "set_stages",
    "simulate",
    "split_in_units",
]
