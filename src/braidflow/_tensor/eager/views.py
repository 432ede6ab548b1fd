"""Views of global tensors that cannot share memory, because data had to move to make them.

`x[3]` of a tensor split by rows is one. It still behaves as a view: a write to it is carried
to its base, and it is taken anew when the base has changed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import LayoutError
from braidflow._tensor.comm.exchange import converter, dense_in_order
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import Call, TensorSpec, filled, flattened
from braidflow._tensor.layout.layout import broadcast_on

aten = torch.ops.aten

SIGN_VIEWS = {
    aten._conj.default: aten.conj_physical.default,
    aten._neg_view.default: aten.neg.default,
}
"""Views that only set a flag, which kernels on shards would not see, and what computes them."""


class CopiedView:
    def __init__(self, base: GlobalTensor, call: Call, output: int) -> None:
        self._base, self._call, self._output = base, call, output
        self._root: GlobalTensor = base if base._copied is None else base._copied._root
        self._seen = self._state()

    def refresh(self, view: GlobalTensor) -> None:
        if self._seen[:2] == (state := self._state())[:2] and self._seen != state:
            # Only this rank may know of the write, so the ranks cannot take the view anew.
            raise LayoutError(
                "this view is a copy, since data had to move to make it, and its base has been "
                "written through to_local() since: take the view again"
            )
        if self._seen != self._state():
            self._seen = self._state()
            with torch_internals.no_subclass_functions(), torch_internals.below_autograd():
                fresh = self._taken_from(self._base)
            shard = fresh._shard(view._layout)
            view._local = view._local if shard is None else shard

    def write_back(self, view: GlobalTensor) -> None:
        """Carry the view's present contents to the tensor that really holds them."""
        root, take = self._chain()
        require_distinct_elements(root._spec)
        everywhere = broadcast_on(root._layout.placement)
        self._seen = self._state()
        new, whole = view._shard(everywhere), root._shard(everywhere)
        if new is not None and whole is not None:
            whole = dense_in_order(whole, root._spec.axis_order).clone()
            take(whole).copy_(new)
            root._local.copy_(converter(root._spec, everywhere, root._layout)(whole))  # type: ignore[arg-type]
            self._seen = self._state()

    def _taken_from(self, base: torch.Tensor) -> Any:
        call = self._call
        return flattened(call.op(*filled(call.args, [base]), **call.kwargs))[self._output]

    def _chain(self) -> tuple[GlobalTensor, Callable[[torch.Tensor], torch.Tensor]]:
        if self._call.op in SIGN_VIEWS:
            raise LayoutError("cannot write through conj() of a global tensor: clone it")
        if self._base._copied is None:
            return self._base, self._taken_from
        root, take = self._base._copied._chain()
        return root, lambda whole: self._taken_from(take(whole))

    def _state(self) -> tuple[int, int, int]:
        # Optimizers and graphs write straight to shards, and only count a version.
        root = self._root
        return root._writes[0], torch_internals.version(root), torch_internals.version(root._local)


def require_distinct_elements(spec: TensorSpec) -> None:
    """Refuse a write to an expanded tensor on every rank, whatever each one's shard is like."""
    if _overlaps(spec):
        raise LayoutError(
            f"cannot write to {spec} with strides {spec.stride}, where more than one element "
            "refers to a single memory location: clone it first"
        )


def with_logical_strides(x: GlobalTensor, shard: torch.Tensor | None, moved: bool) -> Any:
    """Return the whole of `x` lying in memory as `x` says it does, for ops like `as_strided`."""
    if not moved and x._copied is None:
        return shard
    spec = x._spec
    # A copy has the same addresses only if the tensor fills its memory from the start.
    if spec.offset or spec.reach > max(spec.numel, 1) or _overlaps(spec):
        raise LayoutError("as_strided of a split or partial view: clone the view first")
    return None if shard is None else dense_in_order(shard, spec.axis_order).clone()


def _overlaps(spec: TensorSpec) -> bool:
    steps = zip(spec.shape, spec.stride, strict=True)
    return bool(spec.numel) and any(size > 1 and not step for size, step in steps)
