"""The functions that carry out `Routed` ops."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from braidflow._compiler.ir.job import Routed
from braidflow._compiler.runtime import matmul
from braidflow._tensor.comm import world
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.calls import Call, filled
from braidflow._tensor.layout.choice import Choice
from braidflow._tensor.layout.layout import Split
from braidflow._tensor.layout.signatures import Kernel, Shard, rule_for
from braidflow._tensor.routed_ops import ROUTED, ROUTED_MM
from braidflow._tensor.routing import Route


def routed_function(action: Routed) -> Callable[..., object]:
    """Return the function of the op's inputs. The route comes last, where it is one of them."""
    call = action.call
    if action.step == "route":
        return functools.partial(Route, action.routing)
    if call is None:
        move = Route.dispatch if action.step == "dispatch" else Route.collect
        return lambda x, route: move(route, x)
    if call.op not in ROUTED:
        assert action.choice is not None
        return _on_any_rows(call, action.choice, action.routing.expert_axes[0])
    spec, is_mm = call.inputs[0], call.op is ROUTED_MM
    is_plain = spec.dtype == torch.float32 and spec.device.type == "cpu"
    library = matmul.library_with((is_mm, not is_mm, False)) if is_plain else matmul.ATEN
    multiply = functools.partial(_multiply, library)
    if is_mm:
        return lambda x, weight, route: route.mm(x, weight, multiply, library.usual_size)
    return lambda x, grad, route: route.outer(x, grad, multiply)


def _multiply(library: matmul.Library, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if library is matmul.ATEN or a.numel() * b.shape[1] < matmul.SMALLEST_MATMUL:
        return torch.mm(a, b, out=out)
    return library.into(out, a, b)


def _on_any_rows(call: Call, choice: Choice, axis: int) -> Callable[..., object]:
    """Run a call on as many rows as have come. The tensors with rows are split along `axis`."""
    rule, rank = rule_for(call.op), world.get_rank()
    specs, layouts = (*call.inputs, *call.outputs), (*choice.inputs, *choice.produced)
    has_rows = [isinstance(layout.sbp[axis], Split) for layout in layouts]
    held = [layout.region(spec.shape, rank) for spec, layout in zip(specs, layouts, strict=True)]
    first, count = has_rows.index(True), len(call.inputs)

    @functools.lru_cache(maxsize=256)
    def kernel(rows: int) -> Kernel:
        if rule is None or rule.localize is None:
            return Kernel(call.op, call.args, call.kwargs)
        parts = tuple(
            (regions.whole(rows), *region[1:]) if is_rows else region
            for region, is_rows in zip(held, has_rows, strict=True)
        )
        shapes = tuple(map(regions.shape_of, parts[count:]))
        return rule.localize(call, Shard(parts[:count], parts[count:], shapes))

    def run(*tensors: Tensor) -> object:
        function, args, kwargs = kernel(tensors[first].shape[0])
        return function(*filled(args, tensors), **filled(kwargs, tensors))

    return run
