"""How a saved job follows the batch size.

A graph is recorded at several sizes. Each integer argument of its ops must be `a * batch + c`, and
the slopes `a` are saved. `SizeUses` logs what `build` does with its sizes, to find the other sizes
that must be recorded and compared. A global function is recorded once, so `ResizedArguments` keeps
its arguments and refuses the ops that have the size built in.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from braidflow._base import torch_internals
from braidflow._base.errors import SavedModelError
from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.job import Job, Op, Value, op_type
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.signatures import base_name
from braidflow._tools.serving.net import ADDRESSING, CallArguments, addresses

aten = torch.ops.aten
Slopes = Mapping[Op, Mapping[int, int]]
"""What a further row adds to an op's arguments, by their position among the flattened ones."""
_COPIES = (aten.clone.default, *RESHAPES, aten.alias.default)
_VIEWS = (aten.as_strided.default, aten.expand.default, aten.slice.Tensor, aten.detach.default)
_SIZE_READS = (
    torch.Tensor.shape.__get__,  # type: ignore[attr-defined]
    torch.Tensor.size,
    torch.Tensor.numel,
    torch.Tensor.stride,
    torch.numel,
)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_SUMS = ("add", "radd", "sub", "rsub", "neg")
_MULTIPLES = ("mul", "rmul")
_QUOTIENTS = ("floordiv", "mod")
# These turn a size into a plain value, whose later uses cannot be logged.
_ESCAPES = """
    int float hash str repr format abs pos invert round floor ceil trunc truediv rtruediv rfloordiv
    rmod divmod rdivmod pow rpow and rand or ror xor rxor lshift rlshift rshift rrshift
"""
_Use = tuple[str, int, Any]
"""A use of a size: the operation, the size, and the other operand."""
_Log = list[_Use]


def leaves(call: Call | None) -> list[object]:
    """Return a call's flattened arguments."""
    assert call is not None
    return torch_internals.tree_flatten((call.args, call.kwargs))[0]


def fit(job: Job, next_job: Job) -> Slopes:
    """Fit slopes to two recordings one row apart. `difference` checks whether they hold."""
    slopes: dict[Op, dict[int, int]] = {}
    for op, other in zip(job.ops, next_job.ops, strict=False):
        for position, (a, b) in enumerate(zip(leaves(op.call), leaves(other.call), strict=False)):
            if type(a) is int and type(b) is int and a != b:
                slopes.setdefault(op, {})[position] = b - a
    return slopes


def shifted(op: Op, slopes: Slopes, rows: int | torch.SymInt) -> CallArguments:
    """Return the op's arguments for a batch that has `rows` more rows."""
    assert op.call is not None
    if op not in slopes:
        return op.call.args, op.call.kwargs
    values, structure = torch_internals.tree_flatten((op.call.args, op.call.kwargs))
    for position, per_row in slopes[op].items():
        values[position] += per_row * rows
    return torch_internals.tree_unflatten(values, structure)


def difference(job: Job, slopes: Slopes, rows: int, recorded: Job) -> str | None:
    """Say how a recording differs from what the slopes predict for it."""
    lines = _lines(job, slopes, rows), _lines(recorded, {}, 0)
    for predicted, found in itertools.zip_longest(*lines, fillvalue=("nothing", "")):
        if predicted != found:
            return f"it has {found[0]} where {predicted[0]} is expected"
    return None


def computes_alike(job: Job, other: Job) -> bool:
    """Tell whether two jobs of one batch size differ at most in when they copy and reshape."""
    return _output_hashes(job) == _output_hashes(other)


def _lines(job: Job, slopes: Slopes, rows: int) -> list[tuple[str, object]]:
    """Describe a job for comparison, as a text and a key for each feed and op."""
    numbers: dict[Value, object] = {feed.value: feed.name for feed in job.feeds}
    lines: list[tuple[str, object]] = [(f"the tensor {feed.name}", None) for feed in job.feeds]
    for number, op in enumerate(job.ops):
        assert op.call is not None
        args, kwargs = shifted(op, slopes, rows)
        text = f"{op_type(op)}{args}{kwargs or ''}".replace("Operand(index=", "tensor(")
        lines.append((text, (op.call.op, [numbers[value] for value in op.inputs])))
        numbers.update({value: (number, index) for index, value in enumerate(op.outputs)})
    return [*lines, ("its outputs", [numbers[value] for value in job.outputs])]


def _output_hashes(job: Job) -> list[int]:
    """Hash each output's expression, in which a value is its elements in order and its shape."""
    elements = {feed.value: hash(feed.name) for feed in job.feeds}
    for op in job.ops:
        assert op.call is not None
        call, operands = op.call, [(elements[value], value.spec.shape) for value in op.inputs]
        key: object = call.op, repr((call.args, call.kwargs)), *operands
        if call.op in _COPIES or _keeps_order(op):
            elements[op.outputs[0]] = elements[op.inputs[0]]
            continue
        # A linear layer is one op or two, depending on the strides of its input.
        if call.op is aten.mm.default:
            key = "matmul", *operands
        elif call.op is aten.addmm.default and _adds_bias(call, 0):
            key = "bias", hash((("matmul", *operands[1:]), 0)), operands[0]
        elif call.op is aten.add.Tensor and _adds_bias(call, 1):
            key = "bias", operands[0][0], operands[1]
        elif call.op in ADDRESSING:
            key = key, addresses(call.inputs[0])
        elements.update({value: hash((key, index)) for index, value in enumerate(op.outputs)})
    return [hash((elements[value], value.spec.shape)) for value in job.outputs]


def _keeps_order(op: Op) -> bool:
    """Tell whether a view only moves, adds or removes axes of size one."""
    assert op.call is not None
    if op.call.op not in _VIEWS:
        return False
    before, after = op.call.inputs[0], op.call.outputs[0]
    sizes = [[size for size in spec.shape if size != 1] for spec in (before, after)]
    distinct = 0 not in addresses(before)[1:]
    return distinct and sizes[0] == sizes[1] and addresses(before) == addresses(after)


def _adds_bias(call: Call, position: int) -> bool:
    if call.kwargs or len(call.inputs) != len(call.args) or len(call.inputs) < 2:
        return False
    result = call.outputs[0].shape
    whole = position == 0 or call.inputs[0].shape == result
    return whole and call.inputs[position].shape == result[-1:]


class ResizedArguments:
    """Gives `replay` each op's saved arguments, and refuses ops that would hide a stale size."""

    def __init__(self, leading_size_is_batch: bool) -> None:
        self._leading_size_is_batch = leading_size_is_batch
        self._stale_counts: dict[Value, int] = {}

    def __call__(self, op: Op, specs: Sequence[TensorSpec]) -> CallArguments:
        call = op.call
        assert call is not None
        # A mean over a batch that was split over ranks is recorded so.
        if base_name(call.op) == "div" and self._stale_counts.get(op.inputs[0]) == call.args[1]:
            raise SavedModelError("it divides a sum over the batch by the saved batch size")
        if all(old.shape == new.shape for old, new in zip(call.inputs, specs, strict=True)):
            return call.args, call.kwargs
        old, new = call.inputs[0].shape, specs[0].shape
        if call.op in ADDRESSING or len(old) != len(new) or _indexes_other_rows(call, specs):
            raise SavedModelError("it has the saved batch size built in")
        if self._leading_size_is_batch and call.op in RESHAPES:
            first, *rest = call["size"] or [None]
            if first == old[0] and -1 in rest:
                return call.replacing(size=[new[0], *rest])
        if call.op is aten.sum.dim_IntList:
            axes = call["dim"] or range(len(old))
            if (count := math.prod(old[a] for a in axes)) != math.prod(new[a] for a in axes):
                self._stale_counts[op.outputs[0]] = count
        return call.args, call.kwargs


def _indexes_other_rows(call: Call, specs: Sequence[TensorSpec]) -> bool:
    """Gather and scatter accept an index that is smaller than their operand, and skip the rest."""
    if not base_name(call.op).startswith(("gather", "scatter")):
        return False
    before, after = (zip(a.shape, b.shape, strict=True) for a, b, *_ in (call.inputs, specs))
    return any(
        a == b and c != d and axis != call["dim"] % specs[0].ndim
        for axis, ((a, b), (c, d)) in enumerate(zip(before, after, strict=True))
    )


class _Size(int):
    """An int that logs each use of it."""

    log: _Log

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)

    def __bool__(self) -> bool:
        return self != 0


def _watched(value: object, log: _Log) -> object:
    if isinstance(value, tuple) and type(value) in (torch.Size, tuple):
        return type(value)([_watched(size, log) for size in value])
    if type(value) is not int:
        return value
    size = _Size(value)
    size.log = log
    return size


def _logging(name: str) -> Callable[..., object]:
    def method(self: _Size, *others: object) -> object:
        size, others = _plain(self), _plain(others)
        result = getattr(size, f"__{name}__")(*others)
        if result is NotImplemented:  # The other operand does the work.
            if not isinstance(others[0], (torch.Tensor, type(None))):
                self.log.append(("escape", size, None))
            return result
        if name not in _SUMS:
            self.log.append((name, size, others[0] if others else None))
        return _watched(result, self.log) if name in _SUMS + _MULTIPLES + _QUOTIENTS else result

    return method


for _name in (*_COMPARISONS, *_SUMS, *_MULTIPLES, *_QUOTIENTS, *_ESCAPES.split()):
    setattr(_Size, f"__{_name}__", _logging(_name))


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple, torch.Size):
        return type(value)([_plain(item) for item in value])
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    return operator.index(value) if type(value) is _Size else value


class _Watching(TorchFunctionMode):
    def __init__(self, log: _Log) -> None:
        super().__init__()
        self._log = log

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*_plain(tuple(args)), **_plain(kwargs or {}))
        if func is torch.Tensor.__len__:  # Python makes the result a plain int.
            self._log.append(("escape", result, None))
        return _watched(result, self._log) if func in _SIZE_READS else result


class SizeUses:
    """What `build` did with its sizes in each recording, by batch size."""

    def __init__(self) -> None:
        self._logs: dict[int, _Log] = {}

    def watching(self, size: int) -> TorchFunctionMode:
        self._logs[size] = []
        return _Watching(self._logs[size])

    def alike_until(self, size: int) -> float:
        """Return the last batch size that must take the branches of `size` and the size before."""
        before, now = self._logs[size - 1], self._logs[size]
        if [use[0] for use in before] != [use[0] for use in now]:
            return size
        return size + min(map(_further_rows, before, now), default=math.inf)


def _further_rows(before: _Use, now: _Use) -> float:
    """For how many more rows a use keeps its outcome, or stays linear in the batch size."""
    (name, old_size, old_other), (_, size, other) = before, now
    slope, is_constant = size - old_size, other == old_other
    if name in _COMPARISONS:
        gap, old_gap = size - other, old_size - old_other
        if gap == old_gap:
            return math.inf
        if gap * old_gap > 0 and abs(gap) < abs(old_gap):
            return (abs(gap) - 1) // abs(old_gap - gap)
        return math.inf if gap * old_gap > 0 else 0
    if name in _MULTIPLES:
        return math.inf if is_constant or not slope else 0
    if name in _QUOTIENTS:
        return math.inf if is_constant and slope % other == 0 else 0
    return math.inf if is_constant and not slope else 0
