"""Tensors of records and of buffers, and the way from them to dense tensors.

Such a tensor is a batch with a chain of ops, and never enters a job. While a job is recorded, a
`Pending` stands for the batch that each call will take, and every dense result is a supplied input.
"""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder
from braidflow._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    GraphArgumentError,
    JobError,
    TensorKindError,
)
from braidflow._compiler.ir.job import Value
from braidflow._compiler.trace.lazy_tensor import LazyTensor, values_needed
from braidflow._compiler.trace.recorder import Recorder
from braidflow._compiler.trace.supplies import HostValue, SourceOwner, Supplies
from braidflow._oneflow.data.streams import Batch, Op, Result, Rows, Share, Stream, Values
from braidflow._tensor.comm import world
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import TensorSpec, dtype_name
from braidflow._tensor.layout.layout import B, Layout, Placement, Sbp, Split, shifted
from braidflow._tensor.layout.regions import Shape
from braidflow._tensor.local import tag
from braidflow._tensor.relayout import relayout
from braidflow._tensor.wrapper import layout_of, local_piece


class HostType(enum.Enum):
    """The dtypes of tensors whose elements are not numbers."""

    of_record = enum.auto()
    tensor_buffer = enum.auto()

    def __repr__(self) -> str:
        return f"oneflow.{self.name}"

    __str__ = __repr__


record, tensor_buffer = HostType.of_record, HostType.tensor_buffer
_Taken = dict["Pending", Batch]


class Pending(NamedTuple):
    """A batch of a job. `take` gets it, given those that come before it in the micro-batch."""

    share: Share
    take: Callable[[_Taken], Batch]


@dataclass(frozen=True, eq=False, repr=False)
class HostTensor(HostValue):
    """A tensor whose elements are records, or arrays of any shapes."""

    _batch: Batch | Pending
    dtype: HostType
    shape: torch.Size
    _ops: tuple[Op, ...] = ()
    _draws: collections.Counter[Hashable] = field(default_factory=collections.Counter)
    """How many random ops have been applied to the batch, by owner of the seed."""
    _folded: torch.Tensor | None = None
    """The value of a job that the elements were cut from. Only the job has its numbers."""

    @property
    def is_global(self) -> bool:
        return self._batch.share.layout is not None

    @property
    def is_local(self) -> bool:
        return not self.is_global

    @property
    def is_lazy(self) -> bool:
        return isinstance(self._batch, Pending) or self._folded is not None

    @property
    def placement(self) -> Placement:
        return self._layout().placement

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        return self._layout().sbp

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"

    def numpy(self) -> list[np.ndarray]:
        """Return a copy of each element, in one flat list."""
        if self.dtype is record:
            raise ArgumentTypeError("records have no numpy(): pass them to a decoder")
        if isinstance(self._batch, Pending) or self._folded is not None:
            raise values_needed("numpy()")
        if len(self._batch.share.rows) < self.shape.numel():
            raise TensorKindError("other ranks hold some of these buffers: use to_local().numpy()")
        return [np.array(each) for each in self._batch.get([Result(self._ops)])[0]]

    def to_local(self) -> HostTensor:
        """Return this rank's elements."""
        if not self.is_global:
            return self
        share = self._batch.share._replace(layout=None)
        rows = len(self) * len(share.rows) // share.batch_size if self.ndim else 0
        shape = (rows, *self.shape[1:])[: self.ndim]
        return self._derived(lambda values: values, share, shape)

    def __getitem__(self, index: int | slice) -> HostTensor:
        if self._folded is not None:
            part = self._folded[index]
            kept = part.shape[: part.ndim - self._folded.ndim + self.ndim]
            return replace(self, shape=kept, _folded=part)
        if self.ndim != 1 or len(self._batch.share.rows) != len(self):
            raise TensorKindError(
                "records and buffers can be sliced only along one axis that this rank holds whole"
            )
        rows = range(len(self))[index]
        shape, rows = (
            ((len(rows),), rows) if isinstance(rows, range) else ((), range(rows, rows + 1))
        )
        share = Share.whole(len(rows))._replace(layout=self._batch.share.layout)
        return self._derived(lambda values: [values[row] for row in rows], share, shape)

    def _as_output(self) -> Callable[[], object]:
        if not isinstance(self._batch, Pending):
            raise GraphArgumentError(
                "a graph takes no records or buffers, and returns only those of its own readers: "
                "pass a dense tensor"
            )
        return _schedule().output(self._batch, self)

    def _layout(self) -> Layout:
        if (layout := self._batch.share.layout) is None:
            raise TensorKindError("a local tensor has no placement and no sbp")
        return layout

    def _derived(
        self, pick: Callable[[Sequence[Any]], Sequence[Any]], share: Share, shape: Shape
    ) -> HostTensor:
        """Return some of the elements, as a batch of their own."""

        def of(batch: Batch, taken: _Taken) -> Batch:
            values, origins = batch.get([Result(self._ops)])[0], batch.rows().origins
            return batch.derived(Rows(pick(list(values)), origins and pick(origins)), share)

        new = _derive(self, share, of)
        return HostTensor(new, self.dtype, torch.Size(shape), _draws=self._draws)


def checked(x: object, dtype: HostType, taker: object) -> HostTensor:
    """Return `x` if it is a tensor of this dtype, which the module or function `taker` needs."""
    if not isinstance(x, HostTensor) or x.dtype is not dtype:
        name = taker if isinstance(taker, str) else type(taker).__name__
        found = getattr(x, "dtype", type(x).__name__)
        raise ArgumentTypeError(f"{name} takes a tensor of dtype {dtype}, not {found}")
    return x


def then(x: HostTensor, function: Callable[..., object], *arguments: Hashable) -> HostTensor:
    """Return the buffers `function(element, *arguments)`."""
    return replace(x, dtype=tensor_buffer, _ops=(*x._ops, Op(function, arguments)))


def then_random(
    x: HostTensor,
    owner: Hashable,
    seed: int | None,
    function: Callable[..., object],
    *arguments: Hashable,
) -> HostTensor:
    """Like `then`, with a generator as the last argument. Owners of equal seeds draw alike."""
    owner = None if seed is None else owner
    op = Op(function, arguments, (seed, x._draws[owner]))
    x._draws[owner] += 1
    return replace(x, dtype=tensor_buffer, _ops=(*x._ops, op))


def paired(x: HostTensor, numbers: torch.Tensor) -> HostTensor:
    """Return buffers whose elements are `(element, row of numbers)`, for an op that needs both."""
    share = x._batch.share
    rows_of = _own_rows(numbers, share)

    def of(batch: Batch, taken: _Taken) -> Batch:
        pairs = zip(batch.get([Result(x._ops)])[0], rows_of(taken), strict=True)
        return batch.derived(Rows(list(pairs), batch.rows().origins), share)

    return replace(x, _batch=_derive(x, share, of), _ops=())


def _derive(x: HostTensor, share: Share, of: Callable[[Batch, _Taken], Batch]) -> Batch | Pending:
    if x._folded is not None:
        raise _made_in_job()
    if isinstance(source := x._batch, Batch):
        return of(source, {})
    return _schedule().add(share, lambda taken: of(taken[source], taken))


def _own_rows(numbers: torch.Tensor, share: Share) -> Callable[[_Taken], Values]:
    """Return what gives this rank's rows of a dense tensor, before a job runs."""
    if isinstance(numbers, LazyTensor):
        if (found := _schedule().origin_of(numbers)) is not None:
            pending, result = found
            if len(pending.share.rows) != len(share.rows):
                raise TensorKindError("give the readers one batch size, placement and sbp")
            return lambda taken: taken[pending].get([result])[0]
        # A module's tensor will not do: a later call may find another one in its place.
        if not any(
            feed.value is numbers._value and feed.kind == "free" for feed in _recorder().feeds
        ):
            raise _made_in_job()
        numbers = _recorder().bound[numbers._value]

    def rows(taken: _Taken) -> Values:
        with torch_internals.real_tensors():
            own = numbers.detach()
            if isinstance(own, GlobalTensor):
                own = local_piece(relayout(own, share.layout)) if share.layout else own._whole()
            return own.cpu().numpy().copy()

    return rows


def _made_in_job() -> JobError:
    return JobError(
        "buffers are decoded before a graph or a global function runs, so they cannot depend on "
        "its inputs, variables or ops: do this part eagerly, and pass the dense result"
    )


class Dense(NamedTuple):
    """Buffers that are to be stacked. Every element has this shape, and is cast to this dtype."""

    buffers: HostTensor
    shape: Shape
    dtype: torch.dtype


def stacked(*wanted: Dense) -> list[torch.Tensor]:
    """Make dense tensors of buffers that come from one batch."""
    x, results = wanted[0].buffers, [_result(*each) for each in wanted]
    if x._folded is not None:
        raise _made_in_job()
    if isinstance(x._batch, Pending):
        return [_schedule().feed(x._batch, result, x.shape) for result in results]
    found, layout = x._batch.get(results), x._batch.share.layout
    return [
        _tensor(each, (*x.shape, *w.shape), layout) for each, w in zip(found, wanted, strict=True)
    ]


def _result(buffers: HostTensor, shape: Shape, dtype: torch.dtype) -> Result:
    return Result(buffers._ops, tuple(shape), numpy_dtype(dtype))


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    if not isinstance(dtype, torch.dtype) or dtype_name(dtype) not in np.sctypeDict:
        raise ArgumentError(f"readers and decoders give the dtypes that NumPy has, not {dtype!r}")
    return np.dtype(dtype_name(dtype))


def _tensor(rows: Values, shape: Shape, layout: Layout | None) -> torch.Tensor:
    """Wrap this rank's rows of a tensor of this shape."""
    with torch_internals.real_tensors():
        own = torch.from_numpy(np.asarray(rows))
        if layout is None:
            return tag(own.view(shape))
        rank, device = world.get_rank(), world.device_for(layout.placement.type)
        shard = own.view(layout.local_shape(shape, rank)).to(device) if layout.holds(rank) else None
        return GlobalTensor._of(shard, TensorSpec.dense(shape, own.dtype, device), layout)


# Taking a reader's next batch.


def next_batch(owner: SourceOwner, key: Hashable, stream: Stream, dtype: HostType) -> HostTensor:
    """Return a reader's next batch. `stream` is the one for eager calls.

    Outside a graph's modules, `key` tells the reader from others in all recordings of a job.
    """
    if active_recorder() is None:
        batch = stream.take()
        batch.rows()  # A damaged record fails here.
        return HostTensor(batch, dtype, torch.Size([batch.share.length]))
    schedule = _schedule()
    pending = schedule.read(owner, key)
    return HostTensor(pending, dtype, torch.Size([pending.share.length * schedule.joined]))


class _Schedule:
    """What each call of a job takes from its streams, and computes for its supplied inputs."""

    def __init__(self, count: int, is_stacked: bool) -> None:
        self._count, self._is_stacked = count, is_stacked
        self.joined = 1 if is_stacked else count
        """How many batches the recorded code sees as one."""
        self._batches: list[Pending] = []
        self._feeds: dict[Value, tuple[Pending, Result, Shape]] = {}
        self._outputs: list[tuple[Pending, HostTensor]] = []
        self._latest_outputs: dict[int, HostTensor] = {}
        self._takes: collections.Counter[Stream] = collections.Counter()
        self._unnamed: dict[Hashable, list[SourceOwner]] = collections.defaultdict(list)

    def read(self, owner: SourceOwner, key: Hashable) -> Pending:
        supplies, takes, count = _supplies(), self._takes, self._count
        if (name := supplies.names.get(id(owner))) is not None:
            stream = supplies.sources.open(name, owner)
        else:
            if owner not in (alike := self._unnamed[key]):
                alike.append(owner)
            stream = supplies.sources.open_unnamed((key, alike.index(owner)), owner)
        assert isinstance(stream, Stream)
        takes[stream] += 1
        return self.add(stream.reading.share, lambda _: stream.take(count * takes[stream] + 1))

    def add(self, share: Share, take: Callable[[_Taken], Batch]) -> Pending:
        self._batches.append(Pending(share, take))
        return self._batches[-1]

    def feed(self, pending: Pending, result: Result, leading: Shape) -> torch.Tensor:
        self._require_own(pending)
        assert result.shape is not None and result.dtype is not None
        shape, layout = (*leading, *result.shape), pending.share.layout
        device = world.device_for(layout.placement.type if layout else "cpu")
        spec = TensorSpec.dense(shape, getattr(torch, result.dtype.name), device)
        lazy = _supplies().feed(spec, layout)
        self._feeds[_recorder().value(lazy)] = pending, result, shape
        return lazy

    def output(self, pending: Pending, x: HostTensor) -> Callable[[], HostTensor]:
        self._require_own(pending)
        number = len(self._outputs)
        self._outputs.append((pending, x))
        return lambda: self._latest_outputs.pop(number)

    def _require_own(self, pending: Pending) -> None:
        if pending not in self._batches:
            raise JobError("these records or buffers belong to another job: read them in this one")

    def origin_of(self, lazy: LazyTensor) -> tuple[Pending, Result] | None:
        """Tell how a supplied input is made, unless an op may have changed it."""
        calls = (op.call for op in _recorder().ops if lazy._value in op.inputs)
        if lazy._value not in self._feeds or any(c and (c.written or c.op.is_view) for c in calls):
            return None
        return self._feeds[lazy._value][:2]

    def __call__(self) -> list[torch.Tensor]:
        steps: list[_Taken] = [{} for _ in range(self._count)]
        feeds = self._feeds.values()
        for taken in steps:
            for pending in self._batches:
                taken[pending] = pending.take(taken)
                taken[pending].start([result for of, result, _ in feeds if of is pending])
        for number, (of, x) in enumerate(self._outputs):
            values = [each for taken in steps for each in taken[of].get([Result(x._ops)])[0]]
            batch = Batch(Rows(values), Share.whole(len(values))._replace(layout=of.share.layout))
            shape = (x.shape.numel() * self._count // self.joined,) if self._count > 1 else x.shape
            self._latest_outputs[number] = HostTensor(batch, x.dtype, torch.Size(shape))
        return [
            self._joined([taken[of].get([result])[0] for taken in steps], shape, of.share.layout)
            for of, result, shape in feeds
        ]

    def _joined(self, parts: list[Values], shape: Shape, layout: Layout | None) -> torch.Tensor:
        if self._count == 1:
            return _tensor(parts[0], shape, layout)
        each = shape if self._is_stacked else (shape[0] // self._count, *shape[1:])
        stack = _tensor(np.stack(parts), (self._count, *each), layout and shifted(layout, 1))
        if self._is_stacked:
            return stack
        return relayout(stack.flatten(0, 1), layout) if layout else stack.flatten(0, 1)


def _recorder() -> Recorder:
    if not isinstance(recorder := active_recorder(), Recorder):
        raise JobError("records and buffers of a job are used after that job was built")
    return recorder


def _supplies() -> Supplies:
    supplies = _recorder().supplies
    assert isinstance(supplies, Supplies)
    return supplies


def _schedule() -> _Schedule:
    supplies = _supplies()
    if not isinstance(supplies.supplier, _Schedule):
        supplies.supplier = _Schedule(supplies.count, supplies.is_stacked)
    return supplies.supplier


# Between dense tensors and buffers.


def tensor_to_tensor_buffer(
    x: torch.Tensor, instance_dims: int, name: str | None = None
) -> HostTensor:
    """Fold the last `instance_dims` axes into the elements of a buffer tensor."""
    if not 0 <= instance_dims < x.ndim:
        raise ArgumentError(f"instance_dims is from 0 to {x.ndim - 1} here, not {instance_dims}")
    shape, instance = x.shape[: x.ndim - instance_dims], x.shape[x.ndim - instance_dims :]
    share = Share.whole(shape.numel())
    if (layout := layout_of(x)) is not None:
        layout = Layout(layout.placement, (s if s == Split(0) else B for s in layout.sbp))
        rows, inner = Share.of_layout(shape[0], layout).rows, math.prod(shape[1:])
        share = share._replace(rows=range(rows.start * inner, rows.stop * inner), layout=layout)
    if active_recorder() is not None:
        return HostTensor(Batch(Rows([]), share), tensor_buffer, shape, _folded=x.clone())
    own = np.reshape(_own_rows(x, share)({}), (len(share.rows), *instance))
    return HostTensor(Batch(Rows(own), share), tensor_buffer, shape)


def tensor_buffer_to_tensor(
    x: HostTensor, dtype: torch.dtype, instance_shape: Sequence[int], name: str | None = None
) -> torch.Tensor:
    """Stack buffers that all have this dtype, and as many numbers as `instance_shape`."""
    x, shape = checked(x, tensor_buffer, "tensor_buffer_to_tensor"), tuple(instance_shape)
    if x._folded is not None and not x._ops:
        if x._folded.dtype != dtype:
            raise ArgumentError(f"the buffers hold {x._folded.dtype}, not {dtype}")
        return x._folded.reshape(*x.shape, *shape).clone()
    return stacked(Dense(then(x, _fitted, shape, numpy_dtype(dtype)), shape, dtype))[0]


def tensor_buffer_to_list_of_tensors(
    tensor: HostTensor, out_shapes: Sequence[Sequence[int]], out_dtypes: Sequence[torch.dtype]
) -> tuple[torch.Tensor, ...]:
    """Return each buffer as a tensor of its own."""
    x = checked(tensor, tensor_buffer, "tensor_buffer_to_list_of_tensors")
    if not len(out_shapes) == len(out_dtypes) == x.shape.numel():
        raise ArgumentError(f"give a shape and a dtype for each of the {x.shape.numel()} buffers")
    folded = None if x._folded is None else x._folded.flatten(0, x.ndim - 1)
    flat = replace(x, shape=torch.Size([x.shape.numel()]), _folded=folded)
    pairs = enumerate(zip(out_shapes, out_dtypes, strict=True))
    return tuple(tensor_buffer_to_tensor(flat[at], dtype, shape) for at, (shape, dtype) in pairs)


def _fitted(array: np.ndarray, shape: Shape, dtype: np.dtype) -> np.ndarray:
    if array.dtype != dtype or array.size != math.prod(shape):
        raise ValueError(f"it is {array.dtype} of shape {array.shape}, not {dtype} of {shape}")
    return array.reshape(shape)
