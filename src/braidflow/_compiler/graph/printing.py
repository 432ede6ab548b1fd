"""The tree that `repr(graph)` prints."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from braidflow._compiler.ir.job import Job, Value, op_type
from braidflow._tensor.layout.calls import dtype_name
from braidflow._tensor.layout.layout import short_name


def graph_text(
    title: str, name: str, config: Any, blocks: Sequence[Any], step: Any, with_sources: bool
) -> str:
    operators = {} if step is None else _operators(step.job, with_sources)
    lines = [repr(config), *_ports("INPUT", name, step.input_summaries if step else [])]
    lines += [block_text(block, operators) for block in blocks]
    # Each block has taken its own lines out.
    lines += [line for remaining in operators.values() for line in remaining]
    return _node(title, lines + _ports("OUTPUT", name, step.output_summaries if step else []))


def block_text(block: Any, operators: dict[str, list[str]] | None = None) -> str:
    settings, origin = block._block_settings, block._block_origin
    name = settings.name_prefix + settings.name
    tensors = [*block._parameters.values(), *block._buffers.values()]
    lines = _ports("INPUT", name, settings._inputs)
    lines += [f"{tensor!r}: ()" for tensor in tensors if tensor is not None]
    lines += [block_text(c, operators) for c in block._modules.values() if c is not None]
    lines += _ports("OUTPUT", name, settings._outputs)
    lines.append(_node(repr(settings), (operators or {}).pop(name, [])))
    return _node(f"(MODULE:{name}:{type(origin).__name__}({origin.extra_repr()}))", lines)


def _node(title: str, lines: list[str]) -> str:
    body = "".join(f"\n{textwrap.indent(line, '  ')}" for line in lines)
    return f"{title}: ({body}\n)" if lines else f"{title}: ()"


def _ports(kind: str, owner: str, summaries: Sequence[str]) -> list[str]:
    return [f"({kind}:_{owner}_{kind.lower()}.0.{n}_{n + 2}:{s})" for n, s in enumerate(summaries)]


def _operators(job: Job, with_sources: bool) -> dict[str, list[str]]:
    """Describe each op, under the name of the scope in which it was recorded."""
    names = {feed.value: f"{feed.name}/out" for feed in job.feeds}
    lines = defaultdict(list)
    for number, op in enumerate(job.ops):
        name = f"{op.origin.scope.name}-{op_type(op)}-{number}"
        names.update({value: f"{name}/out_{n}" for n, value in enumerate(op.outputs)})
        inputs, outputs = (
            ", ".join(_operand(names[value], value) for value in side)
            for side in (op.inputs, op.outputs)
        )
        line = f"(OPERATOR: {name}({inputs}) -> ({outputs})"
        if values := (*op.outputs, *op.inputs):
            place = values[0].layout.placement if values[0].layout else values[0].spec.device.type
            line += f", placement=({place})"
        if with_sources:
            line += f", location=({'; '.join(op.origin.source)})"
        lines[op.origin.scope.name].append(line + ")")
    return dict(lines)


def _operand(name: str, value: Value) -> str:
    sbp = ", ".join(map(short_name, value.layout.plain().sbp)) if value.layout else "B"
    dtype = dtype_name(value.spec.dtype)
    return f"{name}:(sbp=({sbp}), size={value.spec.shape}, dtype=(oneflow.{dtype}))"
