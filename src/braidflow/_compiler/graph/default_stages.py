"""The stages that `lay_out` has found for a model, which a graph takes if it names none."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch

from braidflow._compiler.graph.blocks import ModuleBlock
from braidflow._tensor.layout.layout import Placement

DEFAULT_STAGES: weakref.WeakKeyDictionary[torch.nn.Module, tuple[int, Placement]] = (
    weakref.WeakKeyDictionary()
)
"""Each layer's stage id and placement."""


def take_default_stages(blocks: Sequence[ModuleBlock]) -> None:
    """Put a graph's blocks in their default stages, unless one of them has a stage."""
    if not DEFAULT_STAGES or any(block._block_settings.stage_id is not None for block in blocks):
        return
    for block in blocks:
        if (stage := DEFAULT_STAGES.get(block._block_origin)) is not None:
            settings = block._block_settings
            settings._stage_id, settings._stage_placement = stage
