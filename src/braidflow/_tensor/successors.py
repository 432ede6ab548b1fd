"""Give a new weight the layout of the global one that it replaces.

Libraries resize a layer by making a local one, copying the old rows into it, and assigning it or
its `.data`. The copy marks the new tensor as the whole of a global one. As in `lay_out`, the rest
of its values are the first rank's.
"""

from __future__ import annotations

import functools
import weakref

import torch
from torch.nn.modules import module as modules

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder
from braidflow._tensor.conversion import replace_contents
from braidflow._tensor.deferred import never_deferring
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.layout import B, Layout, Placement, Sbp, Split, broadcast_on
from braidflow._tensor.relayout import from_pieces, relayout

_filled: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
"""The memory of the local tensors into which a global one has been copied."""


def note_filled(local: torch.Tensor) -> None:
    """Remember that a global tensor has been copied into a local one, or into a part of it."""
    if not (torch_internals.is_wrapper(local) or local.is_sparse):
        _watch_assignments()
        _filled.add(local.untyped_storage())


def as_data_of(old: GlobalTensor, new: torch.Tensor) -> torch.Tensor:
    """Return what `old.data = new` assigns. A weight that only changes its size stays split."""
    if isinstance(new, GlobalTensor):
        is_resized = new.ndim == old.ndim and new.shape != old.shape
        is_gathered = new._layout is broadcast_on(old.placement) and old._layout.split_dims
        if not (is_resized and is_gathered and isinstance(old, torch.nn.Parameter)):
            return new
    elif not _succeeds(old, new):
        return new
    return _laid_out_like(old, new)


def _succeeds(old: object, new: torch.Tensor) -> bool:
    if not isinstance(old, GlobalTensor) or torch_internals.is_wrapper(new) or new.is_sparse:
        return False
    return new.ndim == old.ndim and new.untyped_storage() in _filled and active_recorder() is None


@never_deferring
def _laid_out_like(old: GlobalTensor, new: torch.Tensor) -> GlobalTensor:
    def fitted(sbp: Sbp) -> Sbp:
        if not isinstance(sbp, Split):
            return B
        return Split(sbp.dim) if new.shape[sbp.dim] % (sbp.outer * sbp.inner) else sbp

    whole = new.detach()
    if not isinstance(whole, GlobalTensor):
        whole = from_pieces(whole, broadcast_on(Placement("cpu", [0])))
    result = relayout(whole, Layout(old.placement, map(fitted, old._layout.sbp)))
    assert isinstance(result, GlobalTensor)
    result._moved_from = old._moved_from
    return result


@functools.cache
def _watch_assignments() -> None:
    """Add hooks to all modules. It is called only once a tensor might replace a global one."""
    modules.register_module_module_registration_hook(_replace_module)
    modules.register_module_parameter_registration_hook(_replace_parameter)


def _replace_module(parent: torch.nn.Module, name: str, new: torch.nn.Module | None) -> None:
    if new is None or not _filled or not isinstance(old := _member(parent, name), torch.nn.Module):
        return
    before = dict(old.named_parameters(remove_duplicate=False))
    for path, parameter in new.named_parameters():
        _take_over(before.get(path), parameter)


def _replace_parameter(parent: torch.nn.Module, name: str, new: torch.Tensor) -> None:
    if _filled:
        _take_over(_member(parent, name), new)


def _member(module: torch.nn.Module, name: str) -> object:
    tables = (vars(module).get(table, {}) for table in torch_internals.MODULE_TABLES)
    return next((table[name] for table in tables if name in table), None)


def _take_over(old: object, new: torch.Tensor) -> None:
    if isinstance(old, GlobalTensor) and _succeeds(old, new):
        replace_contents(new, _laid_out_like(old, new), None)
        if (zero := vars(old).get("_zero_layouts")) is not None:
            vars(new)["_zero_layouts"] = zero
