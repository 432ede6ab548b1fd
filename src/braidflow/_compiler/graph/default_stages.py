"""The stages that `lay_out` has found for a model, which a graph takes if it names none."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch

from braidflow._compiler.graph.blocks import ModuleBlock
from braidflow._tensor.layout.layout import Placement
from braidflow._tensor.wrapper import layout_of


class DefaultStage(NamedTuple):
    stage_id: int
    placement: Placement
    mesh: Placement
    """Where `lay_out` has left the layer."""


DEFAULT_STAGES: weakref.WeakKeyDictionary[torch.nn.Module, DefaultStage] = (
    weakref.WeakKeyDictionary()
)


def take_default_stages(blocks: Sequence[ModuleBlock]) -> None:
    """Put a graph's blocks in their default stages, unless the program has placed one itself."""
    if not DEFAULT_STAGES or any(block._block_settings.stage_id is not None for block in blocks):
        return
    layers = [
        (b, DEFAULT_STAGES[b._block_origin]) for b in blocks if b._block_origin in DEFAULT_STAGES
    ]
    known = {place for _, stage in layers for place in (stage.placement, stage.mesh)}
    layouts = (layout_of(each) for block, _ in layers for each in block._block_origin.parameters())
    if all(layout and layout.placement in known for layout in layouts):
        for block, stage in layers:
            settings = block._block_settings
            settings._stage_id, settings._stage_placement = stage.stage_id, stage.placement
