"""The eager global tensor: one shard on each rank, and the shape of the whole."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.errors import RankError, TensorKindError
from braidflow._base.source_lines import located
from braidflow._oneflow.undetermined import pending
from braidflow._oneflow.undetermined.pending import WAITING
from braidflow._tensor import hyperparameters
from braidflow._tensor.comm import world
from braidflow._tensor.comm.exchange import converter
from braidflow._tensor.creation.global_mode import current_global_mode
from braidflow._tensor.deferred.formulas import Formula, evaluate
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout, Placement, broadcast_on
from braidflow._tensor.local import tag
from braidflow._tensor.methods.printing import format_tensor
from braidflow._tensor.wrapper import WrapperTensor, layout_of, mixed_error, spec_of

if TYPE_CHECKING:
    from braidflow._tensor.conversion.following import Origin
    from braidflow._tensor.eager.views import CopiedView

# These read only the dtype, device or shape of their other tensor.
_MAY_MIX = {torch.Tensor.to, torch.Tensor.type_as, torch.Tensor.view_as, torch.Tensor.expand_as}
_NUMBERS = frozenset({int, float, bool})
_STORAGE_FIELDS = ("_spec", "_layout", "_local", "_writes", "_copied", "_formula")


class GlobalTensor(WrapperTensor):
    """A tensor that several ranks hold between them, as its `placement` and `sbp` say."""

    _layout: Layout
    _formula: Formula | None = None
    """The whole value of a deferred tensor. It holds only until `_local` is first read."""
    _writes: list[Any]
    """Shared by all views of one tensor: the count of writes, then any views, held weakly."""
    _copied: CopiedView | None = None
    _aligns_gradient = False
    _origin: Origin | None = None
    _run_beside_stages: ClassVar[Callable[..., Any] | None] = None
    """Runs the ops once a variable has moved to a stage."""

    @classmethod
    def _of(cls, shard: torch.Tensor | None, spec: TensorSpec, layout: Layout) -> GlobalTensor:
        shape, stride, offset, dtype, device = spec
        if shard is None:
            own_shape = layout.local_shape(shape, world.get_rank())
            shard = torch.empty(own_shape, dtype=dtype, device=device)
        tensor: Any = torch_internals.make_wrapper(
            cls, shape, stride, offset, None, dtype, torch.strided, device
        )
        tensor._spec, tensor._layout, tensor._local, tensor._writes = spec, layout, shard, [0]
        return tensor

    @functools.cached_property
    def _local(self) -> torch.Tensor:
        """This rank's shard; outside the placement, an empty tensor. `_of` sets it at once."""
        assert self._formula is not None
        (shape, *_, dtype, device), rank = self._spec, world.get_rank()
        if self._layout.holds(rank):
            return evaluate(self._formula, self._layout.region(shape, rank), device)
        with torch_internals.real_tensors():
            return torch.empty(self._layout.local_shape(shape, rank), dtype=dtype, device=device)

    def _has_values(self) -> bool:
        return "_local" in vars(self)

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

    def _note_write(self) -> None:
        self._writes[0] += 1
        if self._copied is not None:
            self._copied.write_back(self)

    def _views(self) -> list[GlobalTensor]:
        """Return the living tensors that share this one's values, if it has had a view."""
        views = self._writes[1].values() if len(self._writes) > 1 else ()
        return [view for view in views if view._writes is self._writes]

    def _note_views(self, views: Any) -> None:
        if len(self._writes) == 1:
            self._writes.append(weakref.WeakValueDictionary({id(self): self}))
        for view in views if isinstance(views, (list, tuple)) else (views,):
            if getattr(view, "_writes", None) is self._writes:
                self._writes[1][id(view)] = view

    def _brought_over(self, other: Any) -> Any:
        origin = other._origin if isinstance(other, GlobalTensor) else None
        if origin is not None and origin.is_blend and origin.mesh == self._layout.placement:
            return other  # This tensor is a weight average, and goes to the other's stage.
        return super()._brought_over(other)

    def _take_layout(self, layout: Layout) -> None:
        self._layout = layout
        for hook in torch_internals.gradient_hooks(self):
            if isinstance(hook, GradientAligner):
                hook.layout = layout

    def _whole(self) -> torch.Tensor:
        """Give every rank, inside the placement or not, the whole value on the CPU."""
        pending.determine(self)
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

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if WAITING and pending.concerns(func, args, kwargs):
            return pending.call(func, args, kwargs)
        with torch_internals.no_subclass_functions():
            is_simple = not kwargs and GlobalTensor._run_beside_stages is None
            if is_simple and (result := _shortcuts().run_directly(func, args)) is not None:
                return result
            arguments = (*args, *kwargs.values()) if kwargs else args
            for argument in arguments:
                if type(argument) is not GlobalTensor:
                    if type(argument) not in _NUMBERS:
                        _check_operands(func, arguments)
                        break
                elif not argument._aligns_gradient and argument.requires_grad:
                    argument._align_gradient()
            return func(*args, **kwargs) if kwargs else func(*args)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch_internals.no_subclass_functions():
            result = (GlobalTensor._run_beside_stages or _shortcuts().run)(op, args, kwargs)
            if op.is_view and type(args[0]) is GlobalTensor:
                args[0]._note_views(result)
            return result

    def _align_gradient(self) -> None:
        """Make a leaf's gradient arrive in the leaf's own layout."""
        if self.is_leaf:
            self._aligns_gradient = True
            self.register_hook(GradientAligner(self._layout))
            hyperparameters.compare_at_every_step()

    @property
    def data(self) -> torch.Tensor:
        return torch_internals.TensorBase.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if not isinstance(other, GlobalTensor):
            tensors = [self, other]
            raise mixed_error("data", map(spec_of, tensors), [*map(layout_of, tensors)])
        torch_internals.TensorBase.data.__set__(self, other)  # type: ignore[attr-defined]
        for name in _STORAGE_FIELDS:
            setattr(self, name, getattr(other, name))
        self._take_layout(other._layout)
        other._note_views(self)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        # Always a copy, or a write to the array would change one replica alone.
        whole = self._whole()
        return (whole.clone() if whole.data_ptr() == self._local.data_ptr() else whole).numpy()

    def untyped_storage(self) -> NoReturn:
        raise TensorKindError(
            "a global tensor has no storage of its own, which save_pretrained and safetensors "
            "need: save with flow.save(model.state_dict(), path) on every rank, and then run "
            "`braidflow checkpoint convert`. For this rank's piece, use to_local()"
        )

    storage = untyped_storage

    def tolist(self) -> Any:
        return self._whole().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype=dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        fields = [f"placement={self.placement}", f"sbp={self.sbp}"]
        return format_tensor(self, self._whole(), fields)

    def __format__(self, spec: str) -> str:
        return (
            format(self._whole().item(), spec) if self.ndim == 0 else object.__format__(self, spec)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> GlobalTensor:
        pending.determine(self)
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

    def __reduce_ex__(self, protocol: Any) -> Any:
        whole = self._whole().as_subclass(torch.Tensor)
        if protocol == torch.serialization.DEFAULT_PROTOCOL:
            # This is `torch.save`, whose files `torch.load` refuses if they name another class.
            kind = torch.nn.Parameter if isinstance(self, torch.nn.Parameter) else torch.Tensor
            return torch_internals.make_subclass(kind, whole, self.requires_grad).__reduce_ex__(
                protocol
            )
        return _restored, (whole, self._layout.plain(), self.requires_grad, user_attributes(self))


class GradientAligner:
    """The hook that brings a leaf's gradient into the leaf's layout."""

    __torch_unserializable__ = True

    def __init__(self, layout: Layout | None) -> None:
        self.layout = layout

    def __call__(self, grad: Any) -> Any:
        from braidflow._tensor.conversion.relayout import relayout

        if self.layout is None or grad is None or layout_of(grad) is self.layout:
            return grad
        return relayout(grad, self.layout)


def user_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Return what a program has stored on a tensor, without our own fields."""
    ours = (
        *_STORAGE_FIELDS,
        "_aligns_gradient",
        "_memory",
        "_built_deferred",
        "_waiting",
        "_origin",
        "_batch_number",
    )
    return {name: value for name, value in vars(tensor).items() if name not in ours}


def from_whole(whole: torch.Tensor, layout: Layout) -> GlobalTensor:
    """Make a global tensor from a value that every rank has. Nothing is sent."""
    with torch_internals.real_tensors():
        device = world.device_for(layout.placement.type)
        spec = TensorSpec.dense(whole.shape, whole.dtype, device)
        shard = whole.detach().to(device).contiguous() if layout.holds(world.get_rank()) else None
        shard = converter(spec, broadcast_on(layout.placement), layout)(shard)
        return GlobalTensor._of(shard, spec, layout)


def _restored(whole: torch.Tensor, layout: Layout, requires_grad: bool, attributes: Any) -> Any:
    tensor = from_whole(whole, layout).requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _check_operands(func: Callable[..., Any], arguments: Any) -> None:
    """Refuse local tensors among the arguments, and prepare the global leaves for backward."""
    operands: list[torch.Tensor] = []
    _collect(arguments, operands)
    for operand in operands:
        if isinstance(operand, GlobalTensor):
            if not operand._aligns_gradient and operand.requires_grad:
                operand._align_gradient()
        elif not (
            func in _MAY_MIX
            or getattr(operand, "is_lazy", False)
            or is_local_twin(operand, operands)
        ):
            _require_broadcast(operand, getattr(func, "__name__", "op"), operands)


def is_local_twin(local: torch.Tensor, operands: list[torch.Tensor]) -> bool:
    """Whether it may be the weight average of a variable that was local until a graph moved it."""
    if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        return False
    others = [each for each in operands if isinstance(each, GlobalTensor)]
    were_local = all(each._origin is not None and each._origin.mesh is None for each in others)
    fits = any(each.shape == local.shape for each in others)
    return were_local and fits and not current_global_mode().is_enabled


def _require_broadcast(local: torch.Tensor, name: str, operands: list[torch.Tensor]) -> None:
    """A constant that every rank has counts as broadcast under `global_mode`.

    So does PyTorch's own 0-d tensor, such as the count of an `AveragedModel`.
    """
    from braidflow._tensor.creation.sharded import difference_between_ranks  # needs this class

    more = ". If a library makes that one, call it in a graph or under global_mode"
    is_number = type(local) is torch.Tensor and not local.ndim
    if (current_global_mode().is_enabled or is_number) and not local.requires_grad:
        if (difference := difference_between_ranks(local)) is None:
            return
        more = f". This one cannot count as broadcast, since {difference}"
    raise mixed_error(name, map(spec_of, operands), [*map(layout_of, operands)], more)


def _collect(arguments: Any, found: list[torch.Tensor]) -> None:
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            found.append(argument)
        elif type(argument) in (list, tuple):
            _collect(argument, found)


@functools.cache
def _shortcuts() -> Any:
    from braidflow._tensor.eager import shortcuts  # which needs this class

    return shortcuts
