"""Attach the methods and the dispatch that need the rest of this package to the tensor classes.

The classes hold data and sit below creation, conversion and dispatch, which use them. Importing
this module completes them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.context import this_thread
from braidflow._base.errors import LayoutError, ShapeError
from braidflow._base.source_lines import user_globals
from braidflow._base.torch_internals import OpOverload
from braidflow._tensor import conversion, first_use, moving, successors
from braidflow._tensor.creation import are_alike, create, difference_between_ranks, read_data
from braidflow._tensor.dispatch import run_binary_directly, run_op
from braidflow._tensor.first_use import WAITING
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.layout import B, Placement, broadcast_on
from braidflow._tensor.local import SbpArgument, Tensor, attach_to, overwriting_leaf
from braidflow._tensor.relayout import align_gradient, from_pieces
from braidflow._tensor.wrapper import layout_of, mixed_error, spec_of

_RECURRENT_LAYERS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
# These read only the dtype, device or shape of their other tensor.
_MAY_MIX = {torch.Tensor.to, torch.Tensor.type_as, torch.Tensor.view_as, torch.Tensor.expand_as}
NEVER_MIXES: list[Callable[[dict[str, object]], bool]] = []
"""Each tells by a module's globals that its code expects an error for any local operand."""
_ASSIGNMENTS = frozenset({"__setitem__", "copy_"})
_NUMBERS = frozenset({int, float, bool})


def in_top_k(targets: torch.Tensor, predictions: torch.Tensor, k: int) -> torch.Tensor:
    """Whether each row's target class is among its `k` best. Ties count in its favour."""
    if predictions.ndim != 2 or targets.shape != predictions.shape[:1]:
        raise ShapeError(
            "in_top_k takes targets of shape (rows,) and predictions of shape (rows, classes), "
            f"not {tuple(targets.shape)} and {tuple(predictions.shape)}"
        )
    classes = targets.clamp(0, predictions.shape[1] - 1)
    score = predictions.gather(1, classes.long().unsqueeze(1))
    better = (predictions > score).sum(1)
    return (better < k) & (classes == targets) & score.squeeze(1).isfinite()


def nms(boxes: torch.Tensor, scores: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    """Indices, best first, of the `(x1, y1, x2, y2)` boxes that no better kept box overlaps."""
    if boxes.ndim != 2 or boxes.shape[1] != 4 or scores.shape != boxes.shape[:1]:
        raise ShapeError(
            "nms takes boxes of shape (n, 4) and scores of shape (n,), "
            f"not {tuple(boxes.shape)} and {tuple(scores.shape)}"
        )
    low, high = boxes.detach()[:, :2], boxes.detach()[:, 2:]
    areas = (high - low).prod(1)
    waiting = scores.argsort(descending=True, stable=True)
    kept = [waiting[:0]]
    while len(waiting):
        best, rest = waiting[:1], waiting[1:]
        kept.append(best.clone())  # A view would keep all of `waiting` alive.
        sides = torch.minimum(high[best], high[rest]) - torch.maximum(low[best], low[rest])
        shared = sides.clamp(min=0).prod(1)
        overlaps = shared / (areas[best] + areas[rest] - shared) > iou_threshold
        waiting = rest[~overlaps]
    return torch.cat(kept)


def _new_method(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Return `Tensor.new_<factory>`, extended with `placement` and `sbp`."""
    name = f"new_{factory.__name__}"
    inherited = getattr(torch.Tensor, name)

    def method(
        self: Tensor,
        *args: object,
        placement: Placement | None = None,
        sbp: SbpArgument | None = None,
        **options: Any,
    ) -> torch.Tensor:
        if "data" in options:
            args = (options.pop("data"), *args)
        if not args and "size" not in options:
            args = (self.shape,)
        if placement is None and sbp is None:
            if factory is not torch.tensor or not self.is_global:
                return inherited(self, *args, **options)
            device = torch.device(options.pop("device", None) or self.device)
            placement, sbp = Placement(device.type, self.placement.ranks), [B] * len(self.sbp)
        options["dtype"] = options.get("dtype") or self.dtype
        return create(factory, args, options, placement, sbp)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"As `torch.Tensor.{name}`; with `placement` and `sbp`, a global tensor."
    return method


@attach_to(Tensor)
class _OneFlowMethods(Tensor):
    """The methods of `Tensor` that create or convert global tensors, and the two ranking ops."""

    new_empty = _new_method(torch.empty)
    new_zeros = _new_method(torch.zeros)
    new_ones = _new_method(torch.ones)
    new_full = _new_method(torch.full)
    new_tensor = _new_method(torch.tensor)

    in_top_k = in_top_k
    nms = nms

    def copy_(self, other: torch.Tensor | np.ndarray, non_blocking: bool = False) -> torch.Tensor:
        """As in PyTorch; also takes a NumPy array, which for a global tensor is the whole value.

        A global source may be on another placement, as a local one may be on another device.
        """
        if isinstance(other, np.ndarray):
            layout = (self.placement, self.sbp) if self.is_global else (None, None)
            other = create(torch.tensor, read_data(other, None)[:1], {"dtype": self.dtype}, *layout)
        other = _on_placement_of(self, other)
        with overwriting_leaf(self, other):
            return torch.Tensor.copy_(self, other, non_blocking)

    def to_global(
        self, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
    ) -> Tensor:
        """`local_to_global` or `global_to_global`, whichever suits this tensor."""
        return conversion.to_global(self, placement, sbp, **options)

    def to_consistent(
        self,
        placement: Placement | None = None,
        sbp: SbpArgument | None = None,
        grad_sbp: SbpArgument | None = None,
    ) -> Tensor:
        """The name of `to_global` up to OneFlow 0.6."""
        return self.to_global(placement, sbp, grad_sbp=grad_sbp)

    def local_to_global(
        self, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
    ) -> Tensor:
        """The global tensor of which this is this rank's piece."""
        return conversion.local_to_global(self, placement, sbp, **options)

    def global_to_global(
        self, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
    ) -> Tensor:
        """The same value in another layout."""
        return conversion.global_to_global(self, placement, sbp, **options)

    def to_local(self, *, copy: bool = False) -> Tensor:
        """This rank's piece of a global tensor."""
        return conversion.to_local(self, copy=copy)


@attach_to(GlobalTensor)
class _GlobalDispatch(GlobalTensor):
    """The two hooks through which PyTorch hands a global tensor's ops to us, and `.data`."""

    @property
    def data(self) -> torch.Tensor:
        return torch_internals.get_data(self)

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        self._take_data(successors.as_data_of(self, other))

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        """Check the user's call, above autograd."""
        if WAITING and first_use.uses_waiting_tensor(func, args, kwargs):
            return first_use.determine_and_call(func, args, kwargs)
        with torch_internals.no_subclass_functions():
            is_simple = not kwargs and not moving.has_moved_variables
            if is_simple and (result := run_binary_directly(func, args)) is not None:
                return result
            arguments = (*args, *kwargs.values()) if kwargs else args
            for argument in arguments:
                if type(argument) is not GlobalTensor:
                    if type(argument) not in _NUMBERS:
                        _check_operands(func, arguments)
                        break
                elif not argument._aligns_gradient and argument.requires_grad:
                    align_gradient(argument)
            if func in _RECURRENT_LAYERS:
                with torch_internals.portable_kernels():
                    return func(*args, **(kwargs or {}))
            return func(*args, **kwargs) if kwargs else func(*args)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        """Run an ATen op, below autograd."""
        with torch_internals.no_subclass_functions():
            run = moving.run_beside_stages if moving.has_moved_variables else run_op
            if not (op.is_view and type(base := args[0]) is GlobalTensor):
                return run(op, args, kwargs)
            if torch.is_inference_mode_enabled() and not base.is_inference():
                # A view shares its base's count of writes, which an inference tensor cannot have.
                with torch.inference_mode(False), torch.no_grad(), torch_internals.below_autograd():
                    result = run(op, args, kwargs)
            else:
                result = run(op, args, kwargs)
            base._note_views(result)
            return result


def _on_placement_of(target: Tensor, source: Any) -> torch.Tensor:
    """Move the global source of a `copy_` to the placement of its global target."""
    if not (target.is_global and getattr(source, "is_global", False)):
        return source
    if source.placement == target.placement:
        return source
    if isinstance(target, GlobalTensor) and isinstance(source, GlobalTensor):
        moved_from = source._moved_from
        if moved_from is not None and moved_from.is_blend and moved_from.mesh == target.placement:
            return source  # The target is a weight average, and moves to the source's stage.
    sbp = target.sbp if source.shape == target.shape else [B] * len(target.sbp)
    return source.to_global(target.placement, sbp)


def _check_operands(func: object, arguments: Sequence[object]) -> None:
    """Refuse local tensors among the arguments, and prepare the global leaves for backward."""
    operands: list[torch.Tensor] = []
    _collect_tensors(arguments, operands)
    local = []
    for operand in operands:
        if isinstance(operand, GlobalTensor):
            if not operand._aligns_gradient and operand.requires_grad:
                align_gradient(operand)
        elif not (
            func in _MAY_MIX
            or getattr(operand, "is_lazy", False)
            or moving.is_local_average(operand, operands)
        ):
            local.append(operand)
    name = getattr(func, "__name__", "op")
    if local:
        _require_broadcast(local, name, operands)
    if name in _ASSIGNMENTS:
        successors.note_filled(operands[0])


def _require_broadcast(local: list[torch.Tensor], name: str, operands: list[torch.Tensor]) -> None:
    """Refuse local operands, unless they are alike on all ranks, and so count as broadcast.

    A copy to or from a parameter is left out, since weights are loaded in other ways, and a weight
    never counts. A tensor that is only assigned to stays local, so it may hold anything.
    """

    def refusal(more: str = "") -> LayoutError:
        return mixed_error(name, map(spec_of, operands), [*map(layout_of, operands)], more)

    only_numbers = all(type(each) is torch.Tensor and not each.ndim for each in local)
    if not only_numbers and this_thread.global_mode is None:
        loads = name == "copy_" and any(isinstance(each, torch.nn.Parameter) for each in operands)
        if loads or any(refuses(user_globals()) for refuses in NEVER_MIXES):
            raise refusal()
    if name in _ASSIGNMENTS and local[0] is operands[0]:
        local = local[1:]
    if any(each.requires_grad for each in local):
        raise refusal()
    for each in () if are_alike(local) else local:
        if (difference := difference_between_ranks(each)) is None:
            continue
        if not torch_internals.is_noise_of_distribution(each):
            raise refusal(f". This one cannot count as broadcast, since {difference}")
        each.copy_(from_pieces(each, broadcast_on(Placement.all("cpu"))).to_local())


def _collect_tensors(arguments: Iterable[object], found: list[torch.Tensor]) -> None:
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            found.append(argument)
        elif type(argument) is list or type(argument) is tuple:
            _collect_tensors(argument, found)
