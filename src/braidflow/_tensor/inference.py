"""Turn an ATen call into data, and infer the shapes of its results without running it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import LayoutError, ShapeError
from braidflow._base.sizes import SYMBOLIC, interned, symbols_in
from braidflow._base.torch_internals import OpOverload
from braidflow._tensor.layout.calls import Call, TensorSpec, abstracted, filled
from braidflow._tensor.layout.signatures import ON_NEW_RULE, base_name
from braidflow._tensor.wrapper import spec_of

aten = torch.ops.aten
_T = TypeVar("_T")
_CACHE_SIZE = 1 << 14
# Ops whose operands must all have one dtype.
_ONE_DTYPE = frozenset(
    getattr(aten, name).default
    for name in ("mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm", "convolution")
)
_BATCH_NORMS = (
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "native_batch_norm_backward",
)
_calls: dict[object, Call] = {}
# The caches of layouts and kernels are keyed by a call's identity, so this clears them too.
ON_NEW_RULE.append(_calls.clear)


class NeedsValues(Exception):
    """The shapes of a call's results cannot be known without running it."""

    def __init__(self, call: Call, tensors: list[torch.Tensor], has_fake_kernel: bool) -> None:
        super().__init__(call.op)  # Printing the tensors would be a collective.
        self.call, self.tensors, self.has_fake_kernel = call, tensors, has_fake_kernel


def infer(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Call, list[torch.Tensor]]:
    """Return a call with its outputs described, and its tensors. Equal calls are one object."""
    tensors: list[torch.Tensor] = []
    key = op, _key((*args, *kwargs.items()), tensors), torch.get_default_dtype()
    if (call := _calls.get(key)) is None:
        positional, named = abstracted((tuple(args), dict(kwargs)), [])
        call = _with_outputs(Call(op, positional, named, tuple(map(spec_of, tensors))), tensors)
        if len(_calls) >= _CACHE_SIZE:
            _calls.clear()
        _calls[key] = call
    return call, tensors


def with_honest_schema(op: OpOverload, args: Sequence[_T]) -> tuple[OpOverload, Sequence[_T]]:
    """Replace batch norm, whose schema hides its writes, by a form that declares them."""
    if op is not aten.native_batch_norm.default:
        return op, args
    x, weight, bias, mean, _, training, *rest = args
    if mean is None:
        return aten._native_batch_norm_legit.no_stats, (x, weight, bias, training, *rest)
    if training:
        return aten._native_batch_norm_legit.default, args
    return aten._native_batch_norm_legit_no_training.default, (*args[:5], *rest)


def is_batch_norm(op: OpOverload) -> bool:
    """Whether an op is one of those, forward or backward, that may use batch statistics."""
    return base_name(op) in _BATCH_NORMS


def uses_batch_statistics(call: Call) -> bool:
    return is_batch_norm(call.op) and call.get("training", call.get("train"))


@functools.cache
def view_behind(op: OpOverload) -> OpOverload | None:
    """Return the view that an op such as `squeeze_` takes in place."""
    if torch.Tag.inplace_view not in op.tags:
        return None
    schema = torch_internals.schema(op)
    packet = getattr(aten, schema.name.removeprefix("aten::").removesuffix("_"))
    view = getattr(packet, schema.overload_name or "default", None)
    if view is None:
        view = getattr(packet, packet.overloads()[0])
    return view if view.is_view else None


@functools.cache
def returned_arguments(op: OpOverload) -> dict[int, str]:
    """Map each result that is really an argument, changed in place, to that argument's name."""
    schema = torch_internals.schema(op)
    return {
        position: argument.name
        for position, result in enumerate(schema.returns)
        for argument in schema.arguments
        if result.is_write
        and argument.is_write
        and result.alias_info.before_set == argument.alias_info.before_set  # type: ignore[union-attr]
    }


def _key(argument: Any, tensors: list[torch.Tensor]) -> object:
    kind = type(argument)
    if kind is tuple or kind is list:
        return tuple([_key(item, tensors) for item in argument])
    if isinstance(argument, torch.Tensor):
        tensors.append(argument)
        return spec_of(argument)
    if kind is not int and isinstance(argument, SYMBOLIC):
        kind = type(argument := interned(argument))
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but their results are not.
    return (kind, repr(argument)) if kind in (float, bool, complex) else argument


def _with_outputs(call: Call, tensors: list[torch.Tensor]) -> Call:
    results: list[torch.Tensor] = []
    symbols = symbols_in(call)
    try:
        with torch_internals.fake_tensors(symbols and symbols.fake_mode):
            make = _shared_fake if symbols and not call.written else _fake
            fakes = [make(spec, symbols) for spec in call.inputs]
            result = call.op(*filled(call.args, fakes), **filled(call.kwargs, fakes))
            returns = abstracted(result, results)
    except torch_internals.value_dependence_errors():
        raise NeedsValues(call, tensors, has_fake_kernel=True) from None
    except torch_internals.unsupported_fake_errors():
        raise NeedsValues(call, tensors, has_fake_kernel=False) from None
    except RuntimeError as error:
        if type(error) is not RuntimeError:
            raise
        raise _shape_error(
            call, str(error).rstrip(". "), "check the shape and dtype of each"
        ) from None
    # Fake tensors let this pass, and the real kernel would fail only in the middle of a step.
    if call.op in _ONE_DTYPE and len({spec.dtype for spec in call.inputs}) > 1:
        fix = "cast the input with .to(dtype); NumPy makes float64, and a model is often float32"
        raise _shape_error(call, "they must have the same dtype", fix)
    if any(result.layout != torch.strided for result in results):
        raise LayoutError(f"{call.op}: global and lazy tensors cannot be sparse")
    return replace(call, outputs=tuple(map(spec_of, results)), returns=returns)


def _shape_error(call: Call, cause: str, fix: str) -> ShapeError:
    operands = ", ".join(map(str, call.inputs))
    return ShapeError(f"{base_name(call.op)} cannot take ({operands}): {cause}; {fix}")


def _fake(spec: TensorSpec, symbols: object) -> torch.Tensor:
    """Make a fake tensor in the mode that is on, which is that of `symbols`."""
    if symbols is None and not spec.offset and spec.numel:  # One op costs half as much as two.
        return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=spec.device)
    storage = torch.empty(spec.reach, dtype=spec.dtype, device=spec.device)
    return storage.as_strided(spec.shape, spec.stride, spec.offset)


_shared_fake = functools.lru_cache(maxsize=256)(_fake)
