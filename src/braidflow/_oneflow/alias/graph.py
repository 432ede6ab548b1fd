"""`oneflow.nn.Graph`: braidflow's graph, with the conventions in which OneFlow differs."""

from __future__ import annotations

from braidflow.nn import graph


class Graph(graph.Graph):
    """Modules keep the mode of the first call, and accumulation averages over micro-batches."""

    def __init__(self) -> None:
        super().__init__()
        self.config._freezes_modes = self.config._cuts_by_shard = True
        self.config._is_exact = False
