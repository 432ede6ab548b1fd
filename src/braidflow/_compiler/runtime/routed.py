"""The functions that carry out `Routed` ops."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from braidflow._compiler.ir.job import Routed
from braidflow._compiler.runtime import matmul
from braidflow._tensor.comm import world
from braidflow._tensor.layout.calls import Call, filled
from braidflow._tensor.layout.choice import Choice, kernel_for_any_rows
from braidflow._tensor.layout.layout import Split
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
    free = is_mm, not is_mm, False
    library = matmul.library_with(free, spec.dtype) if spec.device.type == "cpu" else matmul.ATEN
    multiply = functools.partial(_multiply, library)
    if is_mm:
        return lambda x, weight, route: route.mm(x, weight, multiply, library.usual_size)
    return lambda x, grad, route: route.outer(x, grad, multiply)


def _multiply(library: matmul.Library, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    smallest = matmul.SMALLEST_MATMUL if a.dtype == torch.float32 else matmul.SMALLEST_WIDENED
    if library is matmul.ATEN or a.numel() * b.shape[1] < smallest:
        return torch.mm(a, b, out=out)
    return library.into(out, a, b)


def _on_any_rows(call: Call, choice: Choice, axis: int) -> Callable[..., object]:
    """Run a call on as many rows as have come. The tensors with rows are split along `axis`."""
    layouts = (*choice.inputs, *choice.produced)
    dims = [0 if isinstance(layout.sbp[axis], Split) else None for layout in layouts]
    kernel, first = kernel_for_any_rows(call, choice, world.get_rank(), dims), dims.index(0)

    def run(*tensors: Tensor) -> object:
        function, args, kwargs = kernel(tensors[first].shape[0])
        return function(*filled(args, tensors), **filled(kwargs, tensors))

    return run
