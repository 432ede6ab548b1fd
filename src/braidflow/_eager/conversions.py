"""Convert nested containers between local and global tensors, and share tensors with PyTorch."""

from __future__ import annotations

import base64
import copy as copying
import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from braidflow._base.errors import LayoutError, TensorKindError
from braidflow._base.torch_internals import make_subclass
from braidflow._tensor import conversion
from braidflow._tensor.comm import groups, world
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout, Placement, Sbp, split
from braidflow._tensor.local import SbpArgument, Tensor
from braidflow._tensor.wrapper import layout_of, spec_of


def to_global(
    input: object,
    placement: Placement | None = None,
    sbp: SbpArgument | Callable[[Any, torch.Tensor], SbpArgument] | None = None,
    warn_on_non_tensor_leaf: bool = True,
    **kwargs: Any,
) -> Any:
    """`to_global` for each tensor in dicts, lists and tuples. Ranks outside may pass None.

    `sbp` may be a function that takes the whole `input` and one of its tensors.
    """
    if isinstance(placement, Placement):
        input = _filled_in(input, placement)

    def converted(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            own: Any = sbp
            if callable(own) and not isinstance(own, Sbp) and own is not split:
                own = own(input, leaf)
            return conversion.to_global(leaf, placement, own, **kwargs)
        others.add(type(leaf).__name__)
        return leaf

    others: set[str] = set()
    result = _mapped(converted, input, {})
    if others and warn_on_non_tensor_leaf:
        warnings.warn(f"to_global leaves values of type {sorted(others)} as they are", stacklevel=2)
    return result


def to_local(input: object, *, copy: bool = False) -> Any:
    """`to_local` for each global tensor in dicts, lists and tuples."""

    def converted(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor) and layout_of(leaf) is not None:
            return conversion.to_local(leaf, copy=copy)
        return leaf

    return _mapped(converted, input, {})


def _mapped(function: Callable[[object], object], nest: object, done: dict[int, object]) -> object:
    """Rebuild the nest from `function` of each leaf. A leaf that occurs twice stays one."""
    if isinstance(nest, dict):
        mapping = copying.copy(nest)  # A state dict has attributes.
        for key, value in nest.items():
            mapping[key] = _mapped(function, value, done)
        return mapping
    if isinstance(nest, (list, tuple)):
        items = [_mapped(function, item, done) for item in nest]
        return nest._make(items) if hasattr(nest, "_make") else type(nest)(items)
    if id(nest) not in done:
        done[id(nest)] = function(nest)
    return done[id(nest)]


@dataclass
class _TensorOutline:
    """What a rank that holds no part of a tensor needs to know of it."""

    spec: TensorSpec
    layout: Layout | None
    requires_grad: bool

    def placeholder(self) -> torch.Tensor:
        if self.layout is None:
            return torch.empty(0)
        spec = self.spec._replace(device=world.device_for(self.layout.placement.type))
        return GlobalTensor._of(None, spec, self.layout).requires_grad_(self.requires_grad)


def _filled_in(nest: object, placement: Placement) -> object:
    """Give the ranks that passed None a nest like that of the first rank that did not."""
    passed_none = groups.gather_values(nest is None)
    lacking = [rank for rank, is_none in passed_none.items() if is_none]
    if len(lacking) in (0, len(passed_none)):
        return nest
    donor = next(rank for rank, is_none in passed_none.items() if not is_none)
    needed: set[int] = set()

    def outlined(leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        layout = layout_of(leaf)
        needed.update((layout.placement if layout else placement).ranks.ravel().tolist())
        return _TensorOutline(spec_of(leaf), layout, leaf.requires_grad)

    outline = pickle.dumps(_mapped(outlined, nest, {})) if world.get_rank() == donor else b""
    text, holders = groups.gather_values([base64.b64encode(outline).decode(), [*needed]])[donor]
    if missing := sorted({*holders} & {*lacking}):
        raise LayoutError(f"to_global: ranks {missing} passed None, but must give their pieces")
    if nest is not None:
        return nest
    outline = pickle.loads(base64.b64decode(text))
    return _mapped(lambda x: x.placeholder() if isinstance(x, _TensorOutline) else x, outline, {})


def from_torch(torch_tensor: torch.Tensor) -> Tensor:
    """A braidflow tensor on the same memory, outside autograd."""
    return make_subclass(Tensor, _local(torch_tensor))


def to_torch(flow_tensor: torch.Tensor) -> torch.Tensor:
    """A plain `torch.Tensor` on the same memory, outside autograd.

    Of a global tensor it is a copy of the whole, on the CPU, and every rank must call.
    """
    if isinstance(flow_tensor, GlobalTensor):
        flow_tensor = flow_tensor._whole().clone()
    return make_subclass(torch.Tensor, _local(flow_tensor))


def _local(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if isinstance(tensor, Tensor) and (tensor.is_global or tensor.is_lazy):
        raise TensorKindError("only an eager local tensor has memory to share")
    return tensor
