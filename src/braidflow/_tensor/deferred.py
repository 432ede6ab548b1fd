"""Deferred tensors, which hold a formula and allocate nothing until their first use.

A local one is a `DeferredTensor`. A global one is a `GlobalTensor` with a `_formula` and no shard
yet, so it can change its layout without sending anything.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, SupportsIndex, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder, this_thread
from braidflow._base.errors import ArgumentError, JobError, TensorKindError
from braidflow._base.torch_internals import OpOverload
from braidflow._tensor import first_use
from braidflow._tensor.comm import groups, world
from braidflow._tensor.formulas import (
    FILLS,
    Block,
    Cast,
    Data,
    Drawn,
    Filled,
    Formula,
    Part,
    Patched,
    evaluate,
    evaluate_into,
    everything,
    formula_of,
    has_formula,
    own_seed,
)
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.local import Parameter, Tensor, tag_all
from braidflow._tensor.random_ops import shared_seed
from braidflow._tensor.wrapper import WrapperTensor, spec_of

__all__ = ["deferred"]

aten = torch.ops.aten
_P = ParamSpec("_P")
_R = TypeVar("_R")

_FIELDS = ("_spec", "_layout", "_memory")
# What `Module.to` and `state_dict` call. Outside `deferred()`, these and fills compute nothing.
_CONVERSIONS = frozenset(
    {"detach", "to", "cpu", "cuda", "float", "double", "half", "bfloat16", "mul_", "div_"}
)
_READ_MEMORY = frozenset({"numpy", "tolist", "data_ptr", "untyped_storage", "__dlpack__"})
_LIKE = {
    aten.empty_like.default: 0, aten.zeros_like.default: 0, aten.ones_like.default: 1,
}  # fmt: skip
_CONSTANTS = {torch.empty: 0, torch.zeros: 0, torch.ones: 1}
_FACTORIES = {*_CONSTANTS, torch.full, torch.rand, torch.randn}
_OPTIONS = {"size", "fill_value", "dtype", "device", "requires_grad", "generator"}
_SCALINGS = frozenset({aten.mul_.Tensor, aten.div_.Tensor})


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Build a model without allocating it. Each tensor gets its values at its first use.

    A tensor built here stands for the whole in `to_global`, and a rank computes only its shard.
    """
    if active_recorder() is not None:
        raise JobError("deferred() builds models, and cannot be used inside a job")
    with this_thread.using(is_deferring=True), _Factories():
        yield


def never_deferring(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Decorate a function that needs real buffers, even when it is called under `deferred()`."""

    @functools.wraps(function)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not this_thread.is_deferring:
            return function(*args, **kwargs)
        with this_thread.using(is_deferring=False):
            return function(*args, **kwargs)

    return wrapped


class DeferredTensor(WrapperTensor):
    """A local tensor with a formula, which turns into an ordinary `Tensor` at its first use.

    While autograd or a view refers to it, it cannot change class, and passes ops to its values.
    """

    _memory: DeferredMemory

    @classmethod
    def _of(cls, memory: DeferredMemory, spec: TensorSpec, is_whole: bool) -> DeferredTensor:
        tensor = cls._described(spec, None)
        tensor._memory = memory
        if is_whole:
            tensor._built_deferred = True
        return tensor

    @classmethod
    def _from(cls, formula: Formula, device: torch.device, is_whole: bool = True) -> DeferredTensor:
        spec = TensorSpec.dense(formula.shape, formula.dtype, device)
        return cls._of(DeferredMemory(formula), spec, is_whole)

    def _own_formula(self) -> Formula | None:
        return self._memory.formula(self._spec)

    def _values(self) -> torch.Tensor:
        return self._memory.values(self._spec)

    def _has_values(self) -> bool:
        return not isinstance(self._memory.contents, Formula)

    def _lend_memory(self) -> None:
        torch_internals.set_data(self, self._values())

    def _materialize(self) -> None:
        values = self._values()
        with torch_internals.real_tensors(), torch.inference_mode(False):
            if torch_internals.is_held_elsewhere(self) or not self.is_leaf:
                return
            new, grad = self._stand_in(values), self.grad
            vars(new).update(_attributes(self))
            vars(new).pop("_is_param", None)
            torch_internals.swap_contents(self, new)
            self.grad = grad

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type[torch.Tensor]],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs, name = kwargs or {}, first_use.name_of(func)
        if first_use.WAITING and first_use.uses_waiting_tensor(func, args, kwargs):
            return first_use.determine_and_call(func, args, kwargs)
        leaves = torch_internals.tree_flatten((args, kwargs))[0]
        is_ours = all(t in (DeferredTensor, Tensor, Parameter, torch.Tensor) for t in types)
        stays = name in first_use.DESCRIBING or name in first_use.FILLING
        stays = stays or this_thread.is_deferring or _converts(name, leaves)
        if is_ours and stays and name not in _READ_MEMORY:
            with this_thread.using(is_deferring=True), torch_internals.no_subclass_functions():
                return tag_all(func(*args, **kwargs), keep=leaves)
        _materialize_all(leaves)
        if DeferredTensor not in map(type, leaves):
            return func(*args, **kwargs)
        if any(issubclass(t, WrapperTensor) and t is not DeferredTensor for t in types):
            return NotImplemented
        if name in _READ_MEMORY:
            args = (args[0]._values(), *args[1:])
        with torch_internals.no_subclass_functions():
            return tag_all(func(*args, **kwargs), keep=leaves)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: OpOverload,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        with torch_internals.no_torch_functions():
            if torch_internals.is_composite(op):  # Only in inference mode, which skips autograd.
                return torch_internals.decomposed(op, *args, **kwargs)
            if op.is_view and isinstance(args[0], DeferredTensor):
                return _deferred_view(op, args, kwargs)
            if (
                this_thread.is_deferring
                and (result := _deferred_result(op, args, kwargs)) is not None
            ):
                return result
            return _run_on_values(op, args, kwargs)

    @property
    def data(self) -> torch.Tensor:
        return torch_internals.get_data(self)

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if isinstance(other, WrapperTensor) and not isinstance(other, DeferredTensor):
            raise TensorKindError("the .data of a local tensor must be local: use to_global()")
        with torch_internals.no_torch_functions():
            torch_internals.set_data(self, other)
            self._memory = (
                other._memory
                if isinstance(other, DeferredTensor)
                else DeferredMemory(other.detach())
            )
            self._spec = TensorSpec.of(other)

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        # `trunc_normal_` has no hook for subclasses, and draws until no value is out of range.
        # It does leave a meta tensor alone, so this is the place to describe its result.
        asked = torch_internals.truncated_normal_in_caller()
        if asked is None or (old := self._own_formula()) is None:
            return False
        *parameters, generator = asked
        if parameters[1] <= 0 or parameters[2] > parameters[3] or not old.dtype.is_floating_point:
            raise ArgumentError("trunc_normal_ needs floating point, std > 0 and a <= b")
        drawn = Drawn(old.shape, old.dtype, own_seed(generator), "normal", tuple(parameters))
        self._memory.write(self._spec, drawn)
        return True

    def as_subclass(self, cls: Any) -> Any:
        prepare_feeds([self])
        is_held = type(self) is DeferredTensor
        return torch.Tensor.as_subclass(self._values() if is_held else self, cls)

    def _stand_in(self, values: torch.Tensor) -> Tensor:
        """Return an ordinary tensor or parameter that shares memory with `values`."""
        kind = Parameter if vars(self).get("_is_param") else Tensor
        return torch_internals.make_subclass(kind, values, self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        prepare_feeds([self])
        return repr(self._stand_in(self._values()) if type(self) is DeferredTensor else self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        prepare_feeds([self])
        return (
            self._stand_in(self._values()) if type(self) is DeferredTensor else self
        ).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("only leaf tensors can be deep-copied: use detach() or clone()")
        first_use.determine(self)
        if type(self) is not DeferredTensor:
            return copy.deepcopy(self, memo)
        if id(self._memory) not in memo:
            contents = self._memory.contents
            with torch_internals.real_tensors():
                kept = contents if isinstance(contents, Formula) else copy.deepcopy(contents, memo)
            memo[id(self._memory)] = DeferredMemory(kept)
        twin = memo[id(self)] = DeferredTensor._of(memo[id(self._memory)], self._spec, False)
        vars(twin).update(copy.deepcopy(_attributes(self), memo))
        return twin.requires_grad_(self.requires_grad)


class DeferredMemory:
    """What a deferred local tensor and its views share: a formula at first, and values later."""

    def __init__(self, contents: Formula | torch.Tensor) -> None:
        self.contents = contents

    def values(self, view: TensorSpec) -> torch.Tensor:
        """Return a plain tensor for the view. All views share memory from now on."""
        if isinstance(formula := self.contents, Formula):
            self.contents = evaluate(formula, everything(formula.shape), view.device)
        assert isinstance(self.contents, torch.Tensor)
        with torch_internals.real_tensors(), torch.inference_mode(False), torch.no_grad():
            # Not a view to autograd, so that it can become a leaf like any other.
            empty = torch.empty(0, dtype=view.dtype, device=view.device)
            return empty.set_(self.contents.untyped_storage(), view.offset, view.shape, view.stride)

    def formula(self, view: TensorSpec) -> Formula | None:
        """Describe the view, if it is a box of a tensor that has no values yet."""
        base = self.contents
        if not isinstance(base, Formula) or base.dtype != view.dtype:
            return None
        if view == TensorSpec.dense(base.shape, view.dtype, view.device):
            return base
        block = _block_of_view(base, view)
        return None if block is None else Part(view.shape, view.dtype, base, block)

    def write(self, view: TensorSpec, new: Formula) -> None:
        """Give new values to a view that has a formula."""
        if isinstance(old := self.formula(view), Part) and old is not self.contents:
            new = Patched(old.base.shape, old.dtype, old.base, old.block, new)
        self.contents = new


def deferred_global(formula: Formula, layout: Layout) -> GlobalTensor:
    """Make a global tensor with no shards yet. `formula` is the whole, the same on every rank."""
    spec = TensorSpec.dense(formula.shape, formula.dtype, world.device_for(layout.placement.type))
    tensor = GlobalTensor._described(spec, layout)
    tensor._formula, tensor._writes = formula, [0]
    return tensor


def agreed_formula(tensor: torch.Tensor) -> Formula | None:
    """Return a global tensor's formula if no rank has made its shard. All ranks must call.

    One rank alone may have looked at its piece, and even changed it.
    """
    if not isinstance(tensor, GlobalTensor) or tensor._formula is None:
        return None
    if any(groups.gather_values(tensor._has_values()).values()):
        tensor._materialize()
        tensor._formula = None
    return tensor._formula


def rewrite_formula(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Try to apply a fill or a scaling to a global tensor's formula, and say if that worked."""
    if op not in FILLS and (op not in _SCALINGS or isinstance(args[1], torch.Tensor)):
        return False
    if (old := agreed_formula(args[0])) is None:
        return False
    ranks = range(world.get_world_size())
    with torch_internals.real_tensors():
        new = formula_of(op, (old, *args[1:]), kwargs, lambda own: shared_seed(ranks, own))
    if new is not None:
        args[0]._formula = new
    return new is not None


def overwrite(tensor: torch.Tensor, formula: Formula) -> None:
    """Give a tensor of any kind the values of a formula, in place. Nothing is sent.

    `formula` has the shape of the whole, and the tensor must not be a partial sum.
    """
    first_use.determine(tensor)
    spec, rank = spec_of(tensor), world.get_rank()
    formula = Cast(spec.shape, spec.dtype, formula)
    if isinstance(tensor, GlobalTensor):
        if not tensor._has_values():
            tensor._formula = formula
            return
        if (shard := tensor._shard()) is not None:
            evaluate_into(shard, formula, tensor._layout.region(spec.shape, rank))
        tensor._note_write()
    elif not isinstance(tensor, DeferredTensor):
        evaluate_into(tensor, formula, everything(spec.shape))
    elif tensor._own_formula() is None:
        evaluate_into(tensor._values(), formula, everything(spec.shape))
    else:
        tensor._memory.write(spec, formula)
    with torch_internals.no_torch_functions():
        if not tensor.is_inference():  # So that a backward which saved the old values fails.
            torch.autograd.graph.increment_version(tensor)


def prepare_feeds(tensors: Sequence[torch.Tensor]) -> None:
    """Give values to tensors that are about to be read, as by a job."""
    if first_use.WAITING:
        for tensor in tensors:
            first_use.determine(tensor)
    if DeferredTensor in map(type, tensors):
        _materialize_all(tensors)


def real_device(device: torch.device | str | int) -> torch.device:
    """Return the device that a tensor made there reports. Fails if there is no such device."""
    with torch_internals.real_tensors():
        return torch.empty(0, device=device).device


class _Factories(TorchFunctionMode):
    """Makes PyTorch's factories return deferred tensors."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in _FACTORIES and this_thread.is_deferring and active_recorder() is None:
            given = {name: value for name, value in kwargs.items() if value is not None}
            if (
                _OPTIONS.issuperset(given)
                and (made := _from_factory(func, args, given)) is not None
            ):
                return made
        return func(*args, **kwargs)


def _from_factory(
    factory: Callable[..., object], args: Sequence[Any], options: dict[str, Any]
) -> torch.Tensor | None:
    device = real_device(options.get("device", torch.get_default_device()))
    if device.type == "meta":
        return None
    dtype = options.get("dtype")
    value: Any = _CONSTANTS.get(factory, 0)
    if factory is torch.full:
        if len(args) + len({"size", "fill_value"} & set(options)) != 2:
            return None
        args, value = args[:1], options.get("fill_value", args[-1] if args else None)
        one = torch.full((), value, dtype=dtype, device="cpu")
        dtype, value = one.dtype, one.item()
    sized = {"size": options["size"]} if "size" in options else {}
    like = torch.empty(*args, **sized, dtype=dtype, device="meta")
    tensor = DeferredTensor._from(Filled(tuple(like.shape), like.dtype, value), device)
    if factory in (torch.rand, torch.randn):
        draw = tensor.uniform_ if factory is torch.rand else tensor.normal_
        draw(generator=options.get("generator"))
    return tensor.requires_grad_(options.get("requires_grad", False))


def _materialize_all(tensors: Iterable[object]) -> None:
    for tensor in tensors:
        if type(tensor) is DeferredTensor:
            tensor._materialize()


def _attributes(tensor: DeferredTensor) -> dict[str, object]:
    return {name: value for name, value in vars(tensor).items() if name not in _FIELDS}


def _converts(name: str, leaves: list[object]) -> bool:
    """Whether the call only converts or scales a deferred tensor, unseen by autograd."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if name not in _CONVERSIONS or len(tensors) > 1:
        return False
    return name == "detach" or not (torch.is_grad_enabled() and tensors[0].requires_grad)


def _deferred_view(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """Run a view op on meta tensors, and return views that share the base's memory."""
    base, (shape, stride, offset, dtype, device) = args[0], args[0]._spec
    contents = base._memory.contents
    if isinstance(contents, Formula):
        size = TensorSpec.dense(contents.shape, contents.dtype, device).nbytes
    else:
        size = contents.untyped_storage().nbytes()
    memory = torch.empty(size // dtype.itemsize, dtype=dtype, device="meta")
    result = op(memory.as_strided(shape, stride, offset), *args[1:], **kwargs)
    if isinstance(result, torch.Tensor) and (result.is_conj() or result.is_neg()):
        return _run_on_values(op, args, kwargs)

    def view(like: torch.Tensor) -> DeferredTensor:
        spec = TensorSpec.of(like)._replace(device=device)
        with torch.inference_mode(base.is_inference()):
            return DeferredTensor._of(base._memory, spec, base._built_deferred)

    return torch_internals.tree_map(view, result)


def _deferred_result(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> DeferredTensor | None:
    """Return the result of an op without computing it, if a formula can express it."""
    tensors = [
        t for t in torch_internals.tree_flatten((args, kwargs))[0] if isinstance(t, torch.Tensor)
    ]
    deferred = [tensor for tensor in tensors if isinstance(tensor, DeferredTensor)]
    formulas = {id(t): formula for t in deferred if (formula := t._own_formula()) is not None}
    first, is_whole = deferred[0], any(tensor._built_deferred for tensor in deferred)
    device = real_device(kwargs.get("device") or first._spec.device)
    if device.type == "meta" or kwargs.get("pin_memory") or not _is_row_major(kwargs):
        return None
    shape, dtype = first._spec.shape, kwargs.get("dtype") or first._spec.dtype
    if op in _LIKE:
        return DeferredTensor._from(Filled(shape, dtype, _LIKE[op]), device, is_whole)
    if any(id(tensor) not in formulas for tensor in deferred):
        return None
    if op is aten._to_copy.default:
        return DeferredTensor._from(Cast(shape, dtype, formulas[id(first)]), device, is_whole)
    writes = torch_internals.schema(op).is_mutable
    if not has_formula(op) or (writes and args[0] is not first):
        return None
    if any(t.device != device and t.ndim for t in tensors) and op is not aten.copy_.default:
        return None

    def operand(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            return formulas.get(id(leaf)) or Data.copied(leaf)
        return leaf

    if (result := formula_of(op, *torch_internals.tree_map(operand, (args, kwargs)))) is None:
        return None
    if not writes:
        return DeferredTensor._from(result, device, is_whole)
    first._memory.write(first._spec, result)
    return first


def _run_on_values(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """Compute the deferred operands, and run the op for real."""
    # While a model is built, reading a tensor is no reason to keep its values.
    only_reads = this_thread.is_deferring and not (
        torch_internals.schema(op).is_mutable or op.is_view
    )
    pairs: dict[int, tuple[DeferredTensor, torch.Tensor]] = {}

    def plain(leaf: object) -> object:
        if not isinstance(leaf, DeferredTensor):
            return leaf
        if only_reads and (formula := leaf._own_formula()) is not None:
            return evaluate(formula, everything(formula.shape), leaf._spec.device)
        values = leaf._values()
        pairs[id(values)] = leaf, values
        return values

    plain_args, plain_kwargs = torch_internals.tree_map(plain, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    for tensor, values in pairs.values():
        if (spec := TensorSpec.of(values)) != tensor._spec or torch.Tag.inplace_view in op.tags:
            tensor._memory = DeferredMemory(values)
            tensor._reshape_in_place(spec)
    return torch_internals.tree_map(lambda leaf: pairs.get(id(leaf), (leaf,))[0], result)


def _is_row_major(options: dict[str, object]) -> bool:
    formats = (None, torch.preserve_format, torch.contiguous_format)
    return (
        options.get("layout") in (None, torch.strided) and options.get("memory_format") in formats
    )


def _block_of_view(base: Formula, view: TensorSpec) -> Block | None:
    """Return the box of `base` that a view covers, or None if its strides describe no box."""
    if not view.numel or not math.prod(base.shape):
        return None
    wanted = [pair for pair in zip(view.shape, view.stride, strict=True) if pair[0] > 1]
    strides = TensorSpec.dense(base.shape, view.dtype, view.device).stride
    box, offset = [], view.offset
    for length, stride in zip(base.shape, strides, strict=True):
        start, offset = divmod(offset, stride)
        size = wanted.pop(0)[0] if wanted and length > 1 and wanted[0][1] == stride else 1
        if start + size > length:
            return None
        box.append(((start, start + size),))
    return None if wanted else Block(tuple(box), view.shape)
