"""Follow the dataflow among a job's ops, which come in an order in which they can run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from braidflow._compiler.ir.job import Op, Value


def producers(ops: Iterable[Op]) -> dict[Value, Op]:
    """Return the op that makes each value. Feeds have none."""
    return {value: op for op in ops for value in op.outputs}


def descendants(ops: Sequence[Op], sources: Iterable[Value]) -> set[Value]:
    """Return the sources and every value that is computed from one."""
    found = set(sources)
    for op in ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def ancestors(ops: Sequence[Op], results: Iterable[Value]) -> set[Op]:
    """Return the ops that the results need."""
    needed, found = set(results), set()
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            found.add(op)
            needed.update(op.inputs)
    return found


def inserted_early(ops: Sequence[Op], added: Sequence[Op]) -> list[Op]:
    """Put each added op right after the op that makes its last operand."""
    made = {value: position for position, op in enumerate(ops) for value in op.outputs}
    after: dict[int, list[Op]] = defaultdict(list)
    for op in added:
        position = max((made.get(value, -1) for value in op.inputs), default=-1)
        made.update(dict.fromkeys(op.outputs, position))
        after[position].append(op)
    return [*after[-1], *(new for at, op in enumerate(ops) for new in (op, *after[at]))]
