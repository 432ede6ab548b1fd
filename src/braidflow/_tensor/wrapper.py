"""The base of global, deferred and lazy tensors, and functions that describe any tensor.

A wrapper tensor reports the shape and dtype of values that it does not hold. Its class gives the
ops their meaning, in `__torch_dispatch__`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self, TypeGuard

import torch

from braidflow._base import torch_internals
from braidflow._base.context import this_thread
from braidflow._base.errors import LayoutError, TensorKindError
from braidflow._tensor.comm import world
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.layout import Layout, Placement, Sbp
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.local import Tensor

_library = torch.library.Library("aten", "IMPL")


class WrapperTensor(Tensor):
    """A tensor with no memory of its own. It is global if it has a layout."""

    _spec: TensorSpec
    _layout: Layout | None
    _is_param: bool
    """The mark by which PyTorch takes a tensor of another class for a `Parameter`."""

    @classmethod
    def _described(cls, spec: TensorSpec, layout: Layout | None) -> Self:
        wrapper = torch_internals.make_wrapper(
            cls, spec.shape, spec.stride, spec.offset, dtype=spec.dtype, device=spec.device
        )
        wrapper._spec, wrapper._layout = spec, layout
        return wrapper

    def _reshape_in_place(self, spec: TensorSpec) -> None:
        self._spec = spec
        torch_internals.set_geometry(self, spec.shape, spec.stride, spec.offset)

    def _lend_memory(self) -> None:
        """Get real memory, or refuse: an ordinary tensor is about to take this one as `.data`."""
        raise TensorKindError(
            "the .data of a local tensor must be local and have values: convert a module's "
            "parameters with flow.to_global(module, placement, sbp), or assign to_local()"
        )

    @property
    def is_global(self) -> bool:
        return self._layout is not None

    @property
    def placement(self) -> Placement:
        return self._layout.placement if self._layout else super().placement

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        return self._layout.plain().sbp if self._layout else super().sbp

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As in PyTorch. A device changes the placement's type, and keeps its ranks and SBP."""
        if self.is_global and args and isinstance(args[0], (str, int, torch.device)):
            args = (_own_device(args[0]), *args[1:])
        elif self.is_global and kwargs.get("device") is not None:
            kwargs["device"] = _own_device(kwargs["device"])
        return super().to(*args, **kwargs)

    def cuda(
        self, device: torch.device | str | int | None = None, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        if self.is_global:
            device = _own_device("cuda" if device is None else device)
        return super().cuda(device, *args, **kwargs)


class RecordedTensor(Protocol):
    """What this layer knows of the compiler's `LazyTensor`. Each `_record` method appends an op."""

    def _record_to_layout(self, spec: TensorSpec, layout: Layout) -> WrapperTensor: ...

    def _record_from_local(self, spec: TensorSpec, layout: Layout) -> WrapperTensor: ...

    def _record_to_local(self, spec: TensorSpec, layout: Layout) -> WrapperTensor: ...

    def _is_in_backward(self) -> bool:
        """Whether the ops that are being recorded belong to the backward pass."""

    def _is_arange(self) -> bool:
        """Whether the recorded ops prove that the elements are 0, 1, 2 and so on."""


def is_recorded(tensor: object) -> TypeGuard[RecordedTensor]:
    """Whether this is a lazy tensor of a job."""
    return hasattr(tensor, "_record_to_layout")


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    """Return a tensor's shape, strides, dtype and device, without counting as a use of it."""
    if isinstance(tensor, WrapperTensor):
        return tensor._spec
    with torch_internals.no_torch_functions():
        return TensorSpec.of(tensor)


def layout_of(tensor: torch.Tensor) -> Layout | None:
    """Return a global tensor's layout, or None for a local one."""
    return tensor._layout if isinstance(tensor, WrapperTensor) else None


def local_piece(tensor: torch.Tensor) -> torch.Tensor:
    """Return a global tensor's shard, sharing memory, or a local tensor itself."""
    return getattr(tensor, "_local", tensor)


def common_placement(call: Call, layouts: Sequence[Layout | None]) -> Placement | None:
    """Return the one placement of a call's global operands, if it has any."""
    placements = list(dict.fromkeys(layout.placement for layout in layouts if layout is not None))
    if len(placements) > 1:
        raise LayoutError(
            f"{base_name(call.op)}: operands {_describe_operands(call.inputs, layouts)} are on "
            "different placements; move one with to_global(placement=...). Tensors pass between "
            "the stages of a pipeline by themselves only if a graph has set those stages"
        )
    return placements[0] if placements else None


def mixed_error(
    name: str, specs: Iterable[TensorSpec], layouts: Sequence[Layout | None], more: str = ""
) -> LayoutError:
    """Return the error for an op that was given both local and global tensors."""
    fix = (
        "make a batch global with mesh.batch(data), a model with flow.parallel.lay_out(model, "
        f"mesh), and another tensor with to_global(placement, sbp){more}"
    )
    if name.rstrip("_") == "copy":
        fix = (
            "load weights with flow.load(path, into=model), or convert the source with "
            "to_global(placement, sbp) or to_local()"
        )
    return LayoutError(
        f"{name}: operands {_describe_operands(specs, layouts)} mix local and global tensors; {fix}"
    )


def _own_device(asked: torch.device | str | int) -> torch.device:
    """Return this rank's device of the type asked for. An index can only come from `.device`."""
    device = torch.device("cuda", asked) if isinstance(asked, int) else torch.device(asked)
    may_have_index = isinstance(asked, torch.device) or this_thread.global_mode is not None
    is_own = may_have_index and device.index == world.device_index(device.type)
    if device.type not in ("cpu", "cuda") or not (device.index is None or is_own):
        raise LayoutError(
            f'a global tensor moves to "cpu" or "cuda", not to {asked!r}; '
            "choose its ranks with to_global(placement=...)"
        )
    return world.device_for(device.type)


def _describe_operands(specs: Iterable[TensorSpec], layouts: Sequence[Layout | None]) -> str:
    pairs = zip(specs, layouts, strict=True)
    return ", ".join(f"{spec} {layout or 'local'}" for spec, layout in pairs)


def _check_data_assignment(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Catch `plain.data = wrapper`, which would give an ordinary tensor a null pointer.

    The assignment consults neither tensor's class, and the next read would crash the process. It
    does ask the dispatcher whether the two are compatible, so this kernel answers that question.
    """
    with torch_internals.no_torch_functions():
        if isinstance(source, WrapperTensor) and not isinstance(target, WrapperTensor):
            source._lend_memory()
        return torch_internals.decomposed(torch_internals.may_assign_data, target, source)


# Only calls with a tensor subclass or a mode have this key, and they get the usual answer.
_library.impl(torch_internals.may_assign_data, _check_data_assignment, "PythonTLSSnapshot")
