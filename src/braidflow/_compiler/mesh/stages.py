"""Deal a model's layers to the stages of a mesh."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from braidflow._base.errors import GraphSetupError
from braidflow._compiler.graph.block import ModuleBlock
from braidflow._compiler.graph.settings import GraphModule
from braidflow._compiler.mesh.mesh import PIPELINE, Mesh
from braidflow._tensor.layout.regions import balanced


def set_stages(layers: Iterable[Any], mesh: Mesh, stages: int | None = None) -> None:
    """Give each stage an equal run of a graph's blocks. The compiler places all else.

    `stages` defaults to the size of the mesh's `pipeline` axis; the interleaved schedule
    wants a multiple of that.
    """
    blocks = list(layers)
    mesh.stage(0)
    stages = mesh.sizes[PIPELINE] if stages is None else stages
    if not all(isinstance(block, ModuleBlock) for block in blocks):
        raise GraphSetupError("set_stages takes layers as a graph holds them: graph.model.layers")
    if not 1 <= stages <= len(blocks):
        raise GraphSetupError(f"{len(blocks)} layers cannot fill {stages} stages: use fewer stages")
    for stage in range(stages):
        for block in blocks[slice(*balanced(len(blocks), stages, stage))]:
            block.to(GraphModule).set_stage(stage, mesh.stage(stage))
