"""Read a graph's pipeline from its blocks' settings."""

from __future__ import annotations

from collections.abc import Sequence

from braidflow._base.errors import GraphSetupError
from braidflow._compiler.graph.block import ModuleBlock, blocks_in
from braidflow._tensor.layout.layout import Placement
from braidflow._tensor.wrapper import layout_of


def find_stages(roots: Sequence[ModuleBlock], has_global_inputs: bool) -> list[Placement]:
    """Return the stages' placements in order, and tell each staged block its own.

    A stage lies where it was told to, or else where its parameters are. If all lie in one
    place there is no pipeline, and the ids mean nothing.
    """
    blocks = [block for root in roots for block in blocks_in(root)]
    for block in blocks:
        block._block_settings._home = None
    staged = {
        block._block_settings: _placement(block)
        for block in blocks
        if block._block_settings.stage_id is not None
    }
    homes = {settings.stage_id or 0: home for settings, home in staged.items() if home is not None}
    is_global = has_global_inputs or any(_placements(root) - {None} for root in roots)
    if len(set(homes.values())) < 2 or not is_global:
        return []
    ids = sorted({settings.stage_id or 0 for settings in staged})
    if missing := sorted(set(range(ids[-1])) - set(ids)):
        raise GraphSetupError(
            f"the stage ids are {ids}, with no stage {missing[0]}: number the stages from 0, "
            "without gaps"
        )
    for settings, home in staged.items():
        settings._home = home or homes.get(settings.stage_id or 0)
    return [homes[stage] for stage in sorted(homes)]


def _placement(block: ModuleBlock) -> Placement | None:
    found = _placements(block)
    return block._block_settings.stage_placement or (found.pop() if len(found) == 1 else None)


def _placements(block: ModuleBlock) -> set[Placement | None]:
    layouts = map(layout_of, block._block_origin.parameters())
    return {layout.placement if layout else None for layout in layouts}
