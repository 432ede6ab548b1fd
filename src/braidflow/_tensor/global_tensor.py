"""The eager global tensor: one shard on each rank, and the shape of the whole.

This is its data. `dispatch.py` runs its ops, and `methods.py` attaches that to the class.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, SupportsIndex

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.errors import LayoutError, RankError, TensorKindError
from braidflow._base.source_lines import located
from braidflow._tensor import first_use
from braidflow._tensor.arrivals import Arrival
from braidflow._tensor.comm import world
from braidflow._tensor.comm.exchange import converter, dense_in_order
from braidflow._tensor.formulas import Formula, evaluate
from braidflow._tensor.layout.calls import Call, TensorSpec, filled, flattened
from braidflow._tensor.layout.layout import Layout, Placement, broadcast_on
from braidflow._tensor.local import reduce_as_plain, tag
from braidflow._tensor.printing import format_tensor
from braidflow._tensor.wrapper import WrapperTensor, layout_of, mixed_error, spec_of

aten = torch.ops.aten

SIGN_VIEWS = {
    aten._conj.default: aten.conj_physical.default,
    aten._neg_view.default: aten.neg.default,
}
"""Views that only set a flag, which kernels on shards would miss, and the op that computes each."""

_STORAGE_FIELDS = ("_spec", "_layout", "_local", "_writes", "_copied", "_formula")
_OWN_FIELDS = (
    *_STORAGE_FIELDS, "_aligns_gradient", "_memory", "_built_deferred", "_waiting",
    "_moved_from", "_batch_number", "_arrival",
)  # fmt: skip


class GlobalTensor(WrapperTensor):
    """A tensor that several ranks hold between them, as its `placement` and `sbp` say."""

    _layout: Layout
    _formula: Formula | None = None
    """The whole value of a deferred tensor. It holds only until `_local` is first read."""
    _writes: list[Any]
    """Shared by all views of one tensor: the count of writes, then the views, held weakly.

    It is a bare list because every op makes one.
    """
    _copied: CopiedView | None = None
    _aligns_gradient = False
    """Whether the tensor has a `GradientAligner` among its hooks."""
    _moved_from: MovedFrom | None = None
    _arrival: Arrival | None = None
    """Has the shard in the place of `_local`, while other ranks' rows of it are on their way."""

    @classmethod
    def _of(cls, shard: torch.Tensor | None, spec: TensorSpec, layout: Layout) -> GlobalTensor:
        """Wrap this rank's shard, which is None outside the placement."""
        shape, stride, offset, dtype, device = spec
        if shard is None:
            own_shape = layout.local_shape(shape, world.get_rank())
            shard = torch.empty(own_shape, dtype=dtype, device=device)
        tensor = torch_internals.make_wrapper(
            cls, shape, stride, offset, None, dtype, torch.strided, device
        )
        tensor._spec, tensor._layout, tensor._local, tensor._writes = spec, layout, shard, [0]
        return tensor

    @functools.cached_property
    def _local(self) -> torch.Tensor:
        """This rank's shard, empty outside the placement. Only a deferred tensor computes it."""
        if (arrival := self._arrival) is not None:
            shard, self._arrival = arrival.finish(), None
            return shard
        assert self._formula is not None
        (shape, *_, dtype, device), rank = self._spec, world.get_rank()
        if self._layout.holds(rank):
            return evaluate(self._formula, self._layout.region(shape, rank), device)
        with torch_internals.real_tensors():
            return torch.empty(self._layout.local_shape(shape, rank), dtype=dtype, device=device)

    def _has_values(self) -> bool:
        return "_local" in vars(self) or self._arrival is not None

    def _materialize(self) -> None:
        self._local = self._local

    def _shard(self, layout: Layout | None = None) -> torch.Tensor | None:
        """Return this rank's up-to-date shard under a layout, or None if it has none."""
        if self._copied is not None:
            self._copied.refresh(self)
        shard = self._local if self._layout.holds(world.get_rank()) else None
        if layout is None or layout is self._layout:
            return shard
        return converter(self._spec, self._layout, layout)(shard)

    def _arriving_shard(self) -> torch.Tensor | None:
        """As `_shard`, but without waiting. Pass the result through `arrivals.arrived`."""
        return self._shard() if self._arrival is None else self._arrival.shard

    def _note_write(self) -> None:
        self._writes[0] += 1
        if self._copied is not None:
            self._copied.write_back(self)

    def _views(self) -> list[GlobalTensor]:
        """Return the living tensors that share this one's values, if it has had a view."""
        views = self._writes[1].values() if len(self._writes) > 1 else ()
        return [view for view in views if getattr(view, "_writes", None) is self._writes]

    def _note_views(self, views: object) -> None:
        if len(self._writes) == 1:
            self._writes.append(weakref.WeakValueDictionary({id(self): self}))
        for view in views if isinstance(views, (list, tuple)) else (views,):
            if getattr(view, "_writes", None) is self._writes:
                self._writes[1][id(view)] = view

    def _take_layout(self, layout: Layout) -> None:
        self._layout = layout
        for hook in torch_internals.gradient_hooks(self):
            if isinstance(hook, GradientAligner):
                hook.layout = layout

    def _whole(self) -> torch.Tensor:
        """Give every rank, inside the placement or not, the whole value on the CPU."""
        first_use.determine(self)
        try:
            with torch_internals.real_tensors():
                whole = self._shard(broadcast_on(Placement.all("cpu")))
        except RankError as error:
            if "has exited" not in str(error):  # Any other says its own cause and fix.
                raise
            fix = "Every rank must read a global tensor: keep item() and print out of `if rank ==`"
            raise RankError(located(f"{error}\n{fix}")) from None
        assert whole is not None
        return tag(whole.detach())

    def _plain_whole(self) -> torch.Tensor:
        """Give every rank the whole value as a `torch.Tensor`, on this one's device."""
        return self._whole().as_subclass(torch.Tensor).to(self._spec.device)

    def _take_data(self, other: torch.Tensor) -> None:
        if not isinstance(other, GlobalTensor):
            tensors = [self, other]
            raise mixed_error("data", map(spec_of, tensors), [*map(layout_of, tensors)])
        torch_internals.set_data(self, other)
        for name in _STORAGE_FIELDS:
            setattr(self, name, getattr(other, name))
        self._arrival = None
        self._take_layout(other._layout)
        other._note_views(self)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        # Always a copy, or a write to the array would change one replica alone.
        whole = self._whole()
        return (whole.clone() if whole.data_ptr() == self._local.data_ptr() else whole).numpy()

    def untyped_storage(self) -> NoReturn:
        raise TensorKindError(
            "a global tensor has no storage of its own, which save_pretrained and safetensors "
            "need: on every rank, call flow.save_pretrained(model, folder) or "
            "flow.save(model.state_dict(), path). For this rank's piece, use to_local()"
        )

    storage = untyped_storage

    def tolist(self) -> Any:
        return self._whole().tolist()

    def __array__(
        self, dtype: np.typing.DTypeLike | None = None, copy: bool | None = None
    ) -> np.ndarray:
        return np.array(self.numpy(), dtype=dtype)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        fields = [f"placement={self.placement}", f"sbp={self.sbp}"]
        return format_tensor(self, self._whole(), fields)

    def __format__(self, spec: str) -> str:
        return (
            format(self._whole().item(), spec) if self.ndim == 0 else object.__format__(self, spec)
        )

    def __deepcopy__(self, memo: dict[int, object]) -> GlobalTensor:
        first_use.determine(self)
        if self._has_values():
            twin: Any = self.detach().clone()
            twin._formula = self._formula  # Other ranks may have no shard yet.
        else:
            twin = self._described(self._spec, self._layout)
            twin._formula, twin._writes = self._formula, [0]
        twin.requires_grad_(self.requires_grad)
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(user_attributes(self), memo))
        if self.is_leaf and self.grad is not None:
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        whole = self._whole().as_subclass(torch.Tensor)
        if protocol == torch.serialization.DEFAULT_PROTOCOL:
            return reduce_as_plain(self, whole)
        return _restored, (whole, self._layout.plain(), self.requires_grad, user_attributes(self))


class MovedFrom(NamedTuple):
    """Marks a variable that a graph has moved to a pipeline stage, and what is computed from it."""

    mesh: Placement | None
    """Where the variable was, or None if it was local."""
    is_blend: bool = False
    """Whether a tensor that is still on the mesh went into this one too."""
    is_weight: bool = True
    """False for what is computed from a batch too."""
    transfers: int = 0
    """How often the data behind this tensor has passed between placements."""


class GradientAligner:
    """The hook that brings a leaf's gradient into the leaf's layout."""

    __torch_unserializable__ = True

    def __init__(
        self, layout: Layout | None, relayout: Callable[[torch.Tensor, Layout], torch.Tensor]
    ) -> None:
        self.layout, self._relayout = layout, relayout

    def __call__(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        if self.layout is None or grad is None or layout_of(grad) is self.layout:
            return grad
        return self._relayout(grad, self.layout)


class CopiedView:
    """The link to its base of a view that shares no memory, because data moved to make it.

    `x[3]` of a tensor split by rows is one. It still behaves as a view: a write to it is carried
    to its base, and it is taken anew when the base has changed.
    """

    def __init__(self, base: GlobalTensor, call: Call, output: int) -> None:
        self._base, self._call, self._output = base, call, output
        self._root: GlobalTensor = base if base._copied is None else base._copied._root
        self._seen = self._state()

    def mark_stale(self) -> None:
        """Have the next read take the view anew."""
        self._seen = (-1, -1, -1)

    def refresh(self, view: GlobalTensor) -> None:
        """Take the view anew, if its base has been written to."""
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
        """Return the tensor that holds the values, and a function that takes this view of it."""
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


def from_whole(whole: torch.Tensor, layout: Layout) -> GlobalTensor:
    """Make a global tensor from a value that every rank has. Nothing is sent."""
    with torch_internals.real_tensors():
        device = world.device_for(layout.placement.type)
        spec = TensorSpec.dense(whole.shape, whole.dtype, device)
        shard = whole.detach().to(device).contiguous() if layout.holds(world.get_rank()) else None
        shard = converter(spec, broadcast_on(layout.placement), layout)(shard)
        return GlobalTensor._of(shard, spec, layout)


def user_attributes(tensor: torch.Tensor) -> dict[str, object]:
    """Return what a program has stored on a tensor, without our own fields."""
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_FIELDS}


def require_distinct_elements(spec: TensorSpec) -> None:
    """Refuse a write to an expanded tensor on every rank, whatever each one's shard is like."""
    if repeats_elements(spec):
        raise LayoutError(
            f"cannot write to {spec} with strides {spec.stride}, where more than one element "
            "refers to a single memory location: clone it first"
        )


def repeats_elements(spec: TensorSpec) -> bool:
    """Whether several elements lie at one address, as after `expand`."""
    steps = zip(spec.shape, spec.stride, strict=True)
    return bool(spec.numel) and any(size > 1 and not step for size, step in steps)


def _restored(
    whole: torch.Tensor, layout: Layout, requires_grad: bool, attributes: dict[str, object]
) -> torch.Tensor:
    tensor = from_whole(whole, layout).requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor
