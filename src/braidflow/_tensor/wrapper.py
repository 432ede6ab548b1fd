"""What global and lazy tensors share: they report a whole tensor that they do not hold."""

from __future__ import annotations

from typing import Any, Self

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import LayoutError, TensorKindError
from braidflow._tensor import data_assignment
from braidflow._tensor.comm import world
from braidflow._tensor.creation.global_mode import current_global_mode
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.layout import Layout, Placement, Sbp
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.local import Tensor


class WrapperTensor(Tensor):
    _spec: TensorSpec
    _layout: Layout | None

    @classmethod
    def _described(cls, spec: TensorSpec, layout: Layout | None) -> Self:
        wrapper: Any = torch_internals.make_wrapper(
            cls, spec.shape, spec.stride, spec.offset, dtype=spec.dtype, device=spec.device
        )
        wrapper._spec, wrapper._layout = spec, layout
        return wrapper

    def _reshape_in_place(self, spec: TensorSpec) -> None:
        self._spec = spec
        torch_internals.set_geometry(self, spec.shape, spec.stride, spec.offset, spec.reach)

    def _lend_memory(self) -> None:
        raise TensorKindError(
            "the .data of a local tensor must be local and have values: convert a module's "
            "parameters with flow.to_global(module, placement, sbp), or assign to_local()"
        )

    @property
    def is_global(self) -> bool:
        return self._layout is not None

    @property
    def placement(self) -> Placement:
        return self._layout.placement if self._layout else self._local_lacks("placement")

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        return self._layout.plain().sbp if self._layout else self._local_lacks("sbp")

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As in PyTorch. A device changes the placement's type, and keeps its ranks and SBP."""
        if self.is_global and args and isinstance(args[0], (str, int, torch.device)):
            args = (_own_device(args[0]), *args[1:])
        elif self.is_global and kwargs.get("device") is not None:
            kwargs["device"] = _own_device(kwargs["device"])
        return super().to(*args, **kwargs)

    def cuda(self, device: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.is_global:
            device = _own_device("cuda" if device is None else device)
        return super().cuda(device, *args, **kwargs)

    def _local_lacks(self, name: str) -> Any:
        if self._described_as(name) is None:
            raise LayoutError("a local tensor has no placement or sbp: call to_global() first")
        return getattr(super(), name)


data_assignment.listen(WrapperTensor)


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    if isinstance(tensor, WrapperTensor):
        return tensor._spec
    with torch_internals.no_torch_functions():
        return TensorSpec.of(tensor)


def layout_of(tensor: torch.Tensor) -> Layout | None:
    return tensor._layout if isinstance(tensor, WrapperTensor) else None


def local_piece(tensor: torch.Tensor) -> torch.Tensor:
    """Return a global tensor's shard, sharing memory, or a local tensor itself."""
    return getattr(tensor, "_local", tensor)


def common_placement(call: Call, layouts: list[Layout | None]) -> Placement | None:
    """Return the one placement of a call's global operands, if it has any."""
    placements = list(dict.fromkeys(layout.placement for layout in layouts if layout is not None))
    if len(placements) > 1:
        raise LayoutError(
            f"{base_name(call.op)}: operands {_operands(call.inputs, layouts)} are on "
            "different placements; move one with to_global(placement=...). A model that is cut "
            "into a pipeline runs only in a graph that sets its stages"
        )
    return placements[0] if placements else None


def mixed_error(name: str, specs: Any, layouts: list[Layout | None], more: str = "") -> LayoutError:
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
        f"{name}: operands {_operands(specs, layouts)} mix local and global tensors; {fix}"
    )


def _own_device(asked: Any) -> torch.device:
    """Return this rank's device of the type asked for. An index can only come from `.device`."""
    device = torch.device("cuda", asked) if isinstance(asked, int) else torch.device(asked)
    may_have_index = isinstance(asked, torch.device) or current_global_mode().is_enabled
    if device.type not in ("cpu", "cuda") or (
        device.index is not None and not (may_have_index and device.index == world.get_local_rank())
    ):
        raise LayoutError(
            f'a global tensor moves to "cpu" or "cuda", not to {asked!r}; '
            "choose its ranks with to_global(placement=...)"
        )
    return world.device_for(device.type)


def _operands(specs: Any, layouts: list[Layout | None]) -> str:
    pairs = zip(specs, layouts, strict=True)
    return ", ".join(f"{spec} {layout or 'local'}" for spec, layout in pairs)
