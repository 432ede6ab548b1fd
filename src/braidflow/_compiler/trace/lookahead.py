"""Compute some values of a recorded job ahead of its step, with eager ops, and change nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.context import this_thread
from braidflow._base.sizes import Size, Substitution
from braidflow._compiler.ir.analysis import shares_memory
from braidflow._compiler.ir.job import FromLocal, HostCall, Job, Op, ToLocal, Value
from braidflow._compiler.trace.picks import Picks
from braidflow._tensor.comm.exchange import dense_in_order
from braidflow._tensor.deferred import prepare_feeds
from braidflow._tensor.dispatch import rank_kernel
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import Call, TensorSpec, filled, flattened
from braidflow._tensor.layout.choice import Choice
from braidflow._tensor.layout.layout import Layout, broadcast_on, moved
from braidflow._tensor.relayout import boxed_spec, from_first_rank, from_pieces, relayout, to_piece
from braidflow._tensor.wrapper import layout_of, spec_of


def ops_behind(ops: Sequence[Op], values: Iterable[Value]) -> list[Op]:
    """Return the ops that make some values, and those that write to what these read."""
    owners, needed = _owners(ops), set(values)
    memory, found = {owners.get(value, value) for value in needed}, []
    for op in reversed(ops):
        writes = any(owners.get(value, value) in memory for value in _written(op))
        if writes or not needed.isdisjoint(op.outputs):
            found.append(op)
            needed.update(op.inputs)
            memory.update(owners.get(value, value) for value in op.inputs)
    return found[::-1]


def is_draw(op: Op) -> bool:
    """Tell whether an op may give other results when it runs again."""
    return isinstance(op.action, HostCall) or (op.call is not None and op.call.is_random)


def _written(op: Op) -> list[Value]:
    return [op.inputs[index] for index in op.call.written] if op.call else []


def _owners(ops: Sequence[Op]) -> dict[Value, Value]:
    """Map each view, and each result of an op in place, to the value whose memory it has."""
    owners: dict[Value, Value] = {}
    for op in ops:
        shared = _written(op) or (op.inputs[:1] if op.call and shares_memory(op.call) else ())
        for position, value in enumerate(op.outputs if shared else ()):
            source = shared[min(position, len(shared) - 1)]
            owners[value] = owners.get(source, source)
    return owners


class Lookahead:
    """The part of a job that gives the `wanted` values, which no op may write to."""

    def __init__(self, ops: Sequence[Op], wanted: Collection[Value]) -> None:
        self.ops, self._wanted = ops_behind(ops, wanted), wanted
        self.draws = list(filter(is_draw, self.ops))
        if self.draws:  # The earlier draws bring the generator to where the step will have it.
            earlier = filter(_draws_by_default, ops[: ops.index(self.draws[-1])])
            self.ops = ops_behind(ops, [*wanted, *(v for op in earlier for v in op.outputs)])
        owners = _owners(self.ops)
        self._changed = {owners.get(v, v) for op in self.ops for v in _written(op)}
        self._last_readers = {value: op for op in self.ops for value in op.inputs}
        made = {value for op in self.ops for value in op.outputs}
        self.feeds = [value for value in self._last_readers if value not in made]
        self._on_picks: dict[Op, Choice] = {}

    def keep_picks_apart(self, job: Job) -> None:
        """Have each rank compute only on what its shard of a mask picks, as the step will."""
        owners = _owners(self.ops)
        masks = {v: v for v in self._last_readers if owners.get(v, v) not in self._changed}
        self._on_picks = Picks(job, self.ops, masks).choices(self.ops, self._wanted)

    def run(
        self,
        tensors: Mapping[Value, torch.Tensor],
        inputs: Collection[Value],
        counts: Mapping[str, int],
    ) -> Iterator[torch.Tensor]:
        """Yield the wanted values in order, and compute no further than is asked. Use `apart`.

        `tensors` has those of the `feeds`, and of all the job's `inputs`. `counts` has the free
        sizes that were read from tensors, by name. The caller may add to it after each value.
        """
        pairs = (zip(value.spec.shape, tensors[value].shape, strict=True) for value in inputs)
        sizes = {str(s): n for pair in pairs for s, n in pair if type(s) is Size}
        known = Substitution({**sizes, **counts})
        held = {}
        for value in self.feeds:
            tensor = tensors[value].contiguous() if value in inputs else tensors[value]
            if value.layout and not layout_of(tensor):  # It has yet to move to its stage.
                tensor = from_first_rank(tensor, value.layout)
            held[value] = tensor.clone() if value in self._changed else tensor
        for op in self.ops:
            operands = [held[value] for value in op.inputs]
            if op in self._on_picks and op.call is not None:
                results = _on_picks(*known((op.call, self._on_picks[op])), operands)
            else:
                results = _results(op, operands, known)
            held.update(zip(op.outputs, results, strict=True))
            for value in {value for value in op.inputs if self._last_readers[value] is op}:
                del held[value]
            for value in filter(self._wanted.__contains__, op.outputs):
                yield held[value]
                known = Substitution({**sizes, **counts})


@contextlib.contextmanager
def apart(feeds: Sequence[torch.Tensor], draws: bool) -> Iterator[None]:
    """Run eager ops on `feeds`, even while a job is recorded, and then take back any draws."""
    with (
        this_thread.using(recorder=None, lazy_mode=False),
        torch_internals.real_tensors(),
        torch_internals.no_autocast(),
        torch.no_grad(),
    ):
        prepare_feeds(feeds)
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(gpus, enabled=draws):
            yield


def _draws_by_default(op: Op) -> bool:
    return op.call is not None and op.call.is_random and op.call.get("generator") is None


def _on_picks(call: Call, choice: Choice, operands: list[Any]) -> Sequence[torch.Tensor]:
    """Picks are held as local tensors, and as None outside their placement."""

    def shard(at: int, layout: Layout) -> Any:
        if layout.picked:
            return operands[at]
        x: Any = operands[at]
        x = x if layout_of(x) else _joined(x, spec_of(x), broadcast_on(layout.placement))
        return (x.clone() if at in call.written else x)._shard(layout)

    shards = [shard(at, layout) for at, layout in enumerate(choice.inputs)]
    kernel = rank_kernel(call, choice)
    made: Sequence[Any] = (
        flattened(kernel.function(*shards)) if kernel else [None] * len(call.outputs)
    )
    results = [
        x if layout.picked else _joined(x, spec, layout)
        for x, spec, layout in zip(made, call.outputs, choice.produced, strict=True)
    ]
    if call.written and not choice.produced[0].picked:
        return [operands[call.written[0]].copy_(results[0])]
    return results


def _joined(shard: torch.Tensor | None, spec: TensorSpec, layout: Layout) -> GlobalTensor:
    shard = shard if shard is None else dense_in_order(shard, spec.axis_order)
    return GlobalTensor._of(shard, boxed_spec(spec, layout), layout)


def _results(op: Op, operands: list[Any], known: Substitution) -> Sequence[torch.Tensor]:
    layout = known(op.outputs[0].layout) if op.outputs else None
    if (call := op.call) is not None:
        if call.written:
            layout = layout_of(operands[call.written[0]]) or layout
        for position, own in enumerate(map(layout_of, operands)):
            if layout and own and own.placement != layout.placement:  # It is from another stage.
                operands[position] = relayout(operands[position], moved(own, layout.placement))
        args, kwargs = known((call.args, call.kwargs))
        return flattened(call.op(*filled(args, operands), **filled(kwargs, operands)))
    if isinstance(op.action, HostCall):
        return op.action.function(*operands)
    if isinstance(op.action, ToLocal):
        return [to_piece(operands[0], known(op.action.layout)).clone()]
    assert layout is not None
    convert = from_pieces if isinstance(op.action, FromLocal) else relayout
    return [convert(operands[0], layout).clone()]
