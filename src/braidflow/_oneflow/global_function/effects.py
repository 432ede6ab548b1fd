"""Ops that act beyond a call's result: `watch`, `watch_diff` and `assign`."""

from __future__ import annotations

import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from braidflow._base.errors import ArgumentError, VariableError
from braidflow._base.source_lines import advise
from braidflow._oneflow.global_function import results
from braidflow._oneflow.global_function.body import Body, Watch, body, is_training, named
from braidflow._oneflow.global_function.typing import ListNumpy, Numpy
from braidflow._oneflow.global_function.variables import require_form

_Handler = Callable[..., object] | str | None


def watch(blob_watched: Tensor, handler_or_prompt: _Handler = None) -> None:
    """After each call, hand the blob's value to a function, or print it after a prompt.

    The function gets what its parameter's annotation asks for, as a call's result does.
    """
    current, handler = body("watch"), _handler(blob_watched, handler_or_prompt)
    current.watches.append(Watch(blob_watched.detach().clone(), handler, of_gradient=False))


def watch_diff(blob_watched: Tensor, handler_or_prompt: _Handler = None) -> None:
    """`watch` the gradient of the sum of the loss's elements, in a train function only."""
    current, handler = body("watch_diff"), _handler(blob_watched, handler_or_prompt)
    if is_training():
        current.watches.append(Watch(blob_watched, handler, of_gradient=True))


def _handler(blob: object, given: _Handler) -> Callable[..., object]:
    if not isinstance(blob, Tensor):
        raise ArgumentError(f"only a blob can be watched, not {blob!r}")
    if given is None or isinstance(given, str):
        return lambda fetched: print(*[given] * bool(given), fetched.numpy())
    if not callable(given):
        raise ArgumentError(f"expected a function or a prompt, not {given!r}")
    return given


def with_watches(current: Body, form: results.Former, outputs: list[Tensor]) -> results.Former:
    """Append the watched values to `outputs`. Return a `form` that calls their handlers first."""
    gradients = _gradients(current)
    handlers = []
    for each in current.watches:
        if (value := gradients.get(id(each.blob)) if each.of_gradient else each.blob) is None:
            advise("watch_diff has no gradient to show: the loss does not train through its blob")
        else:
            handlers.append((each.handler, results.former(_wanted(each.handler), value, outputs)))

    def notifying(pieces: results.Pieces) -> object:
        for handler, form_value in handlers:
            handler(form_value(pieces))
        return form(pieces)

    return notifying if handlers else form


def _gradients(current: Body) -> dict[int, Tensor | None]:
    """Differentiate again, since `minimize` takes the mean and may scale it."""
    blobs = [each.blob for each in current.watches if each.of_gradient and each.blob.requires_grad]
    if not blobs:
        return {}
    sums = [loss.sum() for loss in current.losses.values() if loss.requires_grad]
    found = torch.autograd.grad(sums, blobs, allow_unused=True)
    return dict(zip(map(id, blobs), found, strict=True))


def _wanted(handler: Callable[..., object]) -> type:
    try:
        annotation = next(iter(inspect.signature(handler).parameters.values())).annotation
    except (ValueError, StopIteration):  # A built-in function may have no signature.
        return results.Fetched
    # With postponed annotations, this is a string.
    name = annotation.rpartition(".")[2] if isinstance(annotation, str) else None
    kinds = (kind for kind in (Numpy, ListNumpy) if kind is annotation or kind.__name__ == name)
    return next(kinds, results.Fetched)


def assign(
    ref: Tensor, value: Tensor, dtype: torch.dtype | None = None, name: str | None = None
) -> None:
    """Overwrite the variable `ref` at the end of each call. The body's ops read its old value."""
    current = body("assign")
    found = next((key for key, blob in current.variables.items() if blob is ref), None)
    if found is None:
        raise VariableError("assign writes to a variable, as get_variable returns it")
    if found in current.assigned:
        raise VariableError(f"{current.name} assigns to {found} twice")
    if dtype not in (None, ref.dtype):
        raise VariableError(f"the variable {found} is of {ref.dtype}, not of {dtype}")
    require_form(found, value, ref.shape, ref.dtype)
    current.assigned[found] = named(value.detach().clone(), name)


@torch.no_grad()
def write_assigned(current: Body) -> None:
    trained = {name for _, names in current.minimized for name in names}
    for name, value in current.assigned.items():
        if name in trained and current.fed_variables[name].grad is not None:
            raise VariableError(f"{current.name} both trains {name} and assigns to it")
        current.fed_variables[name].copy_(value)
