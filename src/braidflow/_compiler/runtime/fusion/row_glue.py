"""Find the few ops of a plan without dead rows that still take the whole batch.

They make masks and positions, and copy heads for attention. Fusing them gains next to nothing, and
only they depend on the batch's length. So if they stay on ATen, the plan for the first batch and
the plan for all later lengths have the same kernels.
"""

from __future__ import annotations

from collections.abc import Iterable

from braidflow._base.sizes import Size, estimate
from braidflow._compiler.ir.plan import Instruction, Plan, Register
from braidflow._compiler.runtime.dead_rows.packing import pack

MOST_GLUE = 0.25
"""Of the elements that the ops on live rows make. With more, whole layers have kept all rows."""


def row_glue(plan: Plan, fusable: set[Instruction]) -> set[Instruction]:
    """Return the `fusable` instructions that lead to packed rows without reading any, if few."""
    packs = [each for each in plan.instructions if each.op is pack]
    counts = _size_names(each.args[-1] for each in packs)
    wanted, glue, on_rows = {each.inputs[0] for each in packs}, set(), set()
    for each in reversed(plan.instructions) if packs else ():
        if not counts.isdisjoint(_size_names(_lengths(each.inputs + each.outputs))):
            on_rows.add(each)
        elif not wanted.isdisjoint(each.outputs):
            glue.add(each)
            wanted.update(each.inputs)
    glue &= fusable
    return glue if _elements(glue) <= MOST_GLUE * _elements(on_rows & fusable) else set()


def _lengths(registers: Iterable[Register]) -> Iterable[object]:
    return (length for each in registers if each.spec for length in each.spec.shape)


def _size_names(sizes: Iterable[object]) -> set[str]:
    return {name for size in sizes if type(size) is Size for name in size.names}


def _elements(instructions: Iterable[Instruction]) -> int:
    return sum(estimate(r.spec.numel) for each in instructions for r in each.outputs if r.spec)
