"""The two ops of a mixture of experts, their SBP rule, and grouped products in terms of them.

A grouped product takes rows that are sorted by expert, so each depends on the whole batch. A routed
op takes each row's expert beside it. Its rows are independent, and split like any others:

    routed_mm(x, weight, ids)[n] = x[n] @ weight[ids[n]]
    routed_outer(x, grad, ids, count)[e] = x[ids == e].T @ grad[ids == e]

A row whose id is past the last expert has none: it gives zeros, and adds nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from braidflow._base.errors import ShapeError
from braidflow._tensor.layout.calls import Call, Operand
from braidflow._tensor.layout.layout import B, Layout, Sbp, Split
from braidflow._tensor.layout.regions import shape_of
from braidflow._tensor.layout.signatures import Dims, Kernel, Shard, Signature, rule
from braidflow._tensor.relayout import relayout
from braidflow._tensor.routing import Route, Routing
from braidflow._tensor.wrapper import is_recorded, layout_of

_library = torch.library.Library("braidflow", "FRAGMENT")
_library.define("routed_mm(Tensor x, Tensor weight, Tensor ids) -> Tensor")
# The values of `weight` are not read. It tells how the result is wanted: by expert, or whole.
_library.define(
    "routed_outer(Tensor x, Tensor grad, Tensor ids, int count, Tensor? weight=None) -> Tensor"
)
ROUTED_MM = torch.ops.braidflow.routed_mm.default
ROUTED_OUTER = torch.ops.braidflow.routed_outer.default
ROUTED = (ROUTED_MM, ROUTED_OUTER)
IDS = 2
"""The position of `ids` among the operands of both."""


def _mm(routing: Routing, x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    route = Route(routing, ids)
    return route.collect(route.mm(route.dispatch(x), weight))


def _outer(routing: Routing, x: Tensor, grad: Tensor, ids: Tensor, *_: object) -> Tensor:
    route = Route(routing, ids)
    return route.outer(route.dispatch(x), route.dispatch(grad))


_ANYWHERE = "CompositeExplicitAutograd"
_library.impl(ROUTED_MM, lambda x, w, ids: _mm(Routing(len(w)), x, w, ids), _ANYWHERE)
_library.impl(ROUTED_MM, lambda x, w, ids: x.new_empty((x.shape[0], w.shape[2])), "Meta")
_library.impl(ROUTED_OUTER, lambda *args: _outer(Routing(args[3]), *args), _ANYWHERE)
_library.impl(
    ROUTED_OUTER, lambda x, g, ids, n, w=None: x.new_empty((n, x.shape[1], g.shape[1])), "Meta"
)


def row_operands(call: Call) -> tuple[int, ...]:
    """Return the positions of the operands that go to the experts."""
    return (0,) if call.op is ROUTED_MM else (0, 1)


def _experts_at(call: Call) -> int:
    """Return the position, among operands and results, of the tensor with an axis of experts."""
    return 1 if call.op is ROUTED_MM else len(call.inputs)


def routing_of(call: Call, layouts: Sequence[Layout] = ()) -> Routing:
    """Describe a routed call, given the layouts of its operands and results if it is global."""
    count = (*call.inputs, *call.outputs)[at := _experts_at(call)].shape[0]
    if not layouts:
        return Routing(count)
    experts = (sbp if sbp == Split(0) else B for sbp in layouts[at].sbp)
    return Routing(count, layouts[IDS], Layout(layouts[at].placement, experts))


def travels(call: Call, signature: Signature) -> bool:
    """Tell whether a signature of a routed call splits both the rows and the experts."""
    sbps = (*signature.inputs, *signature.outputs)
    return isinstance(sbps[IDS], Split) and sbps[_experts_at(call)] == Split(0)


@dataclass(frozen=True)
class _WithTravel:
    """Adds the one signature that communicates: split rows go to the ranks of split experts."""

    dims: Dims

    def signatures(self, call: Call, present: Sequence[Sbp]) -> Iterator[Signature]:
        at, count = _experts_at(call), len(call.inputs)
        for each in self.dims.signatures(call, present):
            sbps = [*each.inputs, *each.outputs]
            if isinstance(experts := sbps[at], Split) and not experts.dim and experts != Split(0):
                continue  # A rank's experts must be consecutive.
            yield each
            is_split = isinstance(sbps[IDS], Split) and sbps[IDS] in (present[0], present[IDS])
            if is_split and call["weight"] is not None:
                sbps[at] = sbps[call["weight"].index] = Split(0)
                yield Signature(tuple(sbps[:count]), tuple(sbps[count:]))


def _with_held_experts(call: Call, shard: Shard) -> Kernel:
    held = shape_of((*shard.inputs, *shard.outputs)[_experts_at(call)])[0]
    if not shard.layouts and held == routing_of(call).count:
        return Kernel(call.op, call.args, call.kwargs)
    function = _mm if call.op is ROUTED_MM else _outer
    operands = tuple(map(Operand, range(len(call.inputs))))
    return Kernel(functools.partial(function, routing_of(call, shard.layouts)), operands, {})


@rule("braidflow::routed_mm", _with_held_experts)
def routed_mm(call: Call) -> _WithTravel:
    return _WithTravel(Dims(["nk", "ekm", "n"], ["nm"], linear=[[0], [1]]))


@rule("braidflow::routed_outer", _with_held_experts)
def routed_outer(call: Call) -> _WithTravel:
    inputs = ["nk", "nm", "n", "ekm"][: len(call.inputs)]
    return _WithTravel(Dims(inputs, ["ekm"], linear=[[0], [1]]))


# Grouped products. In a graph, `passes/unsorting.py` goes on to take away the sort before them.


def _grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if bias is not None or not a.dtype == b.dtype == (out_dtype or a.dtype):
        raise ShapeError("grouped_mm takes no bias, and its operands and result have one dtype")
    if offs is None and a.ndim == b.ndim == 3:
        return torch.bmm(a, b)
    if offs is not None and offs.ndim == 1 and a.ndim > 1 < b.ndim and a.shape[-1] == b.shape[-2]:
        match a.ndim, b.ndim:
            case 2, 3 if len(b) == len(offs):
                return _sorted_mm(a, b, offs)
            case 3, 2 if len(a) == len(offs):
                return _sorted_mm(b.t(), a.mT, offs).t()
            case 2, 2:
                return _sorted_outer(a.t(), b, offs)
    shapes = ", ".join(str(list(x.shape)) for x in (a, b, offs) if x is not None)
    raise ShapeError(f"grouped_mm cannot take {shapes}: check the widths, and one offset a group")


def _grouped_mm_backward(
    x: Tensor, weight: Tensor, offs: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    is_transposed = weight.stride(2) != 1
    of_weight = _sorted_outer(grad, x, offs).mT if is_transposed else _sorted_outer(x, grad, offs)
    return _sorted_mm(grad, weight.mT, offs), of_weight


def _sorted_mm(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return ROUTED_MM(_shared_out(x, weight), weight, _group_of_each(x, ends))


def _sorted_outer(x: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    ids, wanted = _group_of_each(x, ends), None
    if not is_recorded(x):
        wanted = _shared_out(x.new_empty(()).expand(len(ends), x.shape[1], grad.shape[1]), x, grad)
    return ROUTED_OUTER(x, grad, ids, len(ends), wanted)


def _group_of_each(rows: Tensor, ends: Tensor) -> Tensor:
    positions = torch.arange(rows.shape[0], device=ends.device)
    return torch.searchsorted(ends, positions, right=True)


def _shared_out(x: Tensor, *others: Tensor) -> Tensor:
    """Split an eager tensor along the mesh axes where every rank would do all of the work."""
    if is_recorded(x) or (layout := layout_of(x)) is None:
        return x
    layouts = [each for each in map(layout_of, (x, *others)) if each]
    by_axis = enumerate(zip(*(each.reduced().sbp for each in layouts), strict=False))
    shared = layout.reduced().changed({a: Split(0) for a, sbps in by_axis if set(sbps) == {B}})
    with torch.no_grad():
        return x if shared is layout else relayout(x, shared)


GROUPED: dict[str, Callable[..., object]] = {
    "_grouped_mm": _grouped_mm,
    "transformers::grouped_mm_fallback": _grouped_mm,
    "transformers::grouped_mm_fallback_backward": _grouped_mm_backward,
}
"""The decomposition of each grouped product, by name: some exist only with their library."""
