"""The deferred local tensor, which turns into an ordinary one at its first use."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.context import this_thread
from braidflow._base.errors import ArgumentError, TensorKindError
from braidflow._oneflow.undetermined import pending
from braidflow._tensor.deferred.formula_ops import formula_of, has_formula, own_seed
from braidflow._tensor.deferred.formulas import (
    Cast,
    Data,
    Drawn,
    Filled,
    Formula,
    evaluate,
    everything,
)
from braidflow._tensor.deferred.memory import DeferredMemory
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.local import Parameter, Tensor, tag_all
from braidflow._tensor.wrapper import WrapperTensor

aten = torch.ops.aten

_FIELDS = ("_spec", "_layout", "_memory")
# What `Module.to` and `state_dict` call. Outside `deferred()`, these and fills compute nothing.
_CONVERSIONS = frozenset(
    {"detach", "to", "cpu", "cuda", "float", "double", "half", "bfloat16", "mul_", "div_"}
)
_READ_MEMORY = frozenset({"numpy", "tolist", "data_ptr", "untyped_storage", "__dlpack__"})
_LIKE = {
    aten.empty_like.default: 0, aten.zeros_like.default: 0, aten.ones_like.default: 1,
}  # fmt: skip


class DeferredTensor(WrapperTensor):
    """One that autograd holds on to cannot turn yet, and passes ops on to its values."""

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
        torch_internals.TensorBase.data.__set__(self, self._values())  # type: ignore[attr-defined]

    def _materialize(self) -> None:
        values = self._values()
        with torch_internals.real_tensors(), torch.inference_mode(False):
            if torch_internals.is_held_elsewhere(self) or not self.is_leaf:
                return
            kind = Parameter if vars(self).get("_is_param") else Tensor
            new, grad = torch_internals.make_subclass(kind, values, self.requires_grad), self.grad
            vars(new).update(_attributes(self))
            vars(new).pop("_is_param", None)
            torch_internals.swap_contents(self, new)
            self.grad = grad

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, pending.name_of(func)
        if pending.WAITING and pending.concerns(func, args, kwargs):
            return pending.call(func, args, kwargs)
        leaves = torch_internals.tree_flatten((args, kwargs))[0]
        is_ours = all(t in (DeferredTensor, Tensor, Parameter, torch.Tensor) for t in types)
        stays = name in pending.DESCRIBING or name in pending.FILLING
        stays = stays or this_thread.is_deferring or _converts(name, leaves)
        if is_ours and stays and name not in _READ_MEMORY:
            with this_thread.using(is_deferring=True), torch_internals.no_subclass_functions():
                return tag_all(func(*args, **kwargs), keep=leaves)
        materialize_all(leaves)
        if DeferredTensor not in map(type, leaves):
            return func(*args, **kwargs)
        if any(issubclass(t, WrapperTensor) and t is not DeferredTensor for t in types):
            return NotImplemented
        if name in _READ_MEMORY:
            args = (args[0]._values(), *args[1:])
        with torch_internals.no_subclass_functions():
            return tag_all(func(*args, **kwargs), keep=leaves)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with torch_internals.no_torch_functions():
            if torch_internals.is_composite(
                op
            ):  # Seen only in inference mode, which skips autograd.
                return torch_internals.decomposed(op, *args, **kwargs)
            if op.is_view and isinstance(args[0], DeferredTensor):
                return _viewed(op, args, kwargs)
            if this_thread.is_deferring and (result := _described(op, args, kwargs)) is not None:
                return result
            return _computed(op, args, kwargs)

    @property
    def data(self) -> torch.Tensor:
        return torch_internals.TensorBase.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if isinstance(other, WrapperTensor) and not isinstance(other, DeferredTensor):
            raise TensorKindError("the .data of a local tensor must be local: use to_global()")
        with torch_internals.no_torch_functions():
            torch_internals.TensorBase.data.__set__(self, other)  # type: ignore[attr-defined]
            is_deferred = isinstance(other, DeferredTensor)
            self._memory = other._memory if is_deferred else DeferredMemory(other.detach())  # type: ignore[attr-defined]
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
        pending.determine(self)
        materialize_all([self])
        is_held = type(self) is DeferredTensor
        return torch.Tensor.as_subclass(self._values() if is_held else self, cls)

    def _stand_in(self) -> torch.Tensor:
        kind = Parameter if vars(self).get("_is_param") else Tensor
        return torch_internals.make_subclass(kind, self._values(), self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        pending.determine(self)
        materialize_all([self])
        return repr(self._stand_in() if type(self) is DeferredTensor else self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        pending.determine(self)
        materialize_all([self])
        return (self._stand_in() if type(self) is DeferredTensor else self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            raise RuntimeError("only leaf tensors can be deep-copied: use detach() or clone()")
        pending.determine(self)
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


def materialize_all(tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        if type(tensor) is DeferredTensor:
            tensor._materialize()


def prepare_feeds(tensors: list[Any]) -> None:
    """Give values to the tensors that a job is about to read."""
    if pending.WAITING:
        for tensor in tensors:
            pending.determine(tensor)
    if DeferredTensor in map(type, tensors):
        materialize_all(tensors)


def _attributes(tensor: DeferredTensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in _FIELDS}


def _converts(name: str, leaves: list[Any]) -> bool:
    """Whether the call only converts or scales a deferred tensor, unseen by autograd."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if name not in _CONVERSIONS or len(tensors) > 1:
        return False
    return name == "detach" or not (torch.is_grad_enabled() and tensors[0].requires_grad)


def _viewed(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    base, (shape, stride, offset, dtype, device) = args[0], args[0]._spec
    contents = base._memory.contents
    if isinstance(contents, Formula):
        size = TensorSpec.dense(contents.shape, contents.dtype, device).nbytes
    else:
        size = contents.untyped_storage().nbytes()
    memory = torch.empty(size // dtype.itemsize, dtype=dtype, device="meta")
    result = op(memory.as_strided(shape, stride, offset), *args[1:], **kwargs)
    if isinstance(result, torch.Tensor) and (result.is_conj() or result.is_neg()):
        return _computed(op, args, kwargs)

    def view(like: torch.Tensor) -> DeferredTensor:
        spec = TensorSpec.of(like)._replace(device=device)
        with torch.inference_mode(base.is_inference()):
            return DeferredTensor._of(base._memory, spec, base._built_deferred)

    return torch_internals.tree_map(view, result)


def _described(op: Any, args: Any, kwargs: dict[str, Any]) -> DeferredTensor | None:
    """Return the result of an op without computing it, if a formula can express it."""
    tensors = [
        t for t in torch_internals.tree_flatten((args, kwargs))[0] if isinstance(t, torch.Tensor)
    ]
    deferred = [tensor for tensor in tensors if isinstance(tensor, DeferredTensor)]
    formulas: dict[int, Any] = {id(tensor): tensor._own_formula() for tensor in deferred}
    first, is_whole = deferred[0], any(tensor._built_deferred for tensor in deferred)
    device = real_device(kwargs.get("device") or first._spec.device)
    if device.type == "meta" or kwargs.get("pin_memory") or not _is_row_major(kwargs):
        return None
    shape, dtype = first._spec.shape, kwargs.get("dtype") or first._spec.dtype
    if op in _LIKE:
        return DeferredTensor._from(Filled(shape, dtype, _LIKE[op]), device, is_whole)
    if None in formulas.values():
        return None
    if op is aten._to_copy.default:
        return DeferredTensor._from(Cast(shape, dtype, formulas[id(first)]), device, is_whole)
    writes = torch_internals.schema(op).is_mutable
    if not has_formula(op) or (writes and args[0] is not first):
        return None
    if any(t.device != device and t.ndim for t in tensors) and op is not aten.copy_.default:
        return None

    def operand(leaf: Any) -> Any:
        is_tensor = isinstance(leaf, torch.Tensor)
        return (formulas.get(id(leaf)) or Data.copied(leaf)) if is_tensor else leaf

    if (formula := formula_of(op, *torch_internals.tree_map(operand, (args, kwargs)))) is None:
        return None
    if not writes:
        return DeferredTensor._from(formula, device, is_whole)
    first._memory.write(first._spec, formula)
    return first


def _computed(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # While a model is built, reading a tensor is no reason to keep its values.
    only_reads = this_thread.is_deferring and not (
        torch_internals.schema(op).is_mutable or op.is_view
    )
    pairs: dict[int, tuple[DeferredTensor, torch.Tensor]] = {}

    def plain(leaf: Any) -> Any:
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


def _is_row_major(options: dict[str, Any]) -> bool:
    formats = (None, torch.preserve_format, torch.contiguous_format)
    return (
        options.get("layout") in (None, torch.strided) and options.get("memory_format") in formats
    )


def real_device(device: Any) -> torch.device:
    """The device that a tensor made there reports. Fails if there is no such device."""
    with torch_internals.real_tensors():
        return torch.empty(0, device=device).device
