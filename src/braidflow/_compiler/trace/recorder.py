"""The recorder: while it is open, every ATen op is appended to a job and not run."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import JobError, LazyItemError
from braidflow._base.source_lines import user_lines
from braidflow._compiler.ir.job import Action, Feed, Job, Op, Origin, Value
from braidflow._compiler.ir.scope import current_scope
from braidflow._compiler.trace.lazy_tensor import LazyTensor, values_needed
from braidflow._tensor import inference
from braidflow._tensor.decompositions import DECOMPOSITIONS
from braidflow._tensor.layout.calls import Call, filled
from braidflow._tensor.layout.choice import choose
from braidflow._tensor.layout.layout import Layout, Placement, broadcast_on, moved
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.wrapper import common_placement, mixed_error

aten = torch.ops.aten


class _Open(threading.local):
    recorder: Recorder | None = None


_open = _Open()


def open_recorder() -> Recorder | None:
    return _open.recorder


def current_recorder() -> Recorder | None:
    """Return the recorder that takes this thread's ops: the open one, unless it is paused."""
    recorder = _open.recorder
    return None if recorder is None or recorder.is_paused else recorder


class Recorder:
    """Open it with `with`, feed values, apply ops to the lazy tensors, and take the `job`."""

    def __init__(
        self,
        name: str,
        source: Callable[[], tuple[str, ...]] = user_lines,
        moves_operands: bool = False,
    ) -> None:
        self.name = name
        self.moves_operands = moves_operands
        """Whether an op may mix placements, and leave the transfers to the compiler."""
        self.keeps_batch_norm = False
        """Whether batch norm stays one op on a split input, for a later pass to take apart."""
        self.feeds: list[Feed] = []
        self.ops: list[Op] = []
        self._source = source
        self._fixed_origin: Origin | None = None
        self._origins_by_node: dict[int, Origin] = {}
        self._contexts: contextlib.ExitStack | None = None

    def __enter__(self) -> Self:
        if _open.recorder is not None:
            raise JobError(
                f"cannot open job {self.name} while {_open.recorder.name} is being built"
            )
        with contextlib.ExitStack() as contexts:
            for context in self._modes():
                contexts.enter_context(context)
            self._contexts, _open.recorder = contexts.pop_all(), self
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._contexts is not None
        contexts, self._contexts, _open.recorder = self._contexts, None, None
        contexts.close()

    @property
    def is_paused(self) -> bool:
        return False

    def run_eagerly(self, op: torch_internals.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def require_recording(self) -> None:
        if self._contexts is None:
            raise _outlived(self)

    def _modes(self) -> list[Any]:
        # Autograd would run CUDA's backward in a thread that has no recorder, scope or mode.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        return [one_thread, torch.inference_mode(False), _Dispatch(self)]

    def job(self, outputs: Sequence[Value] = (), **results: Any) -> Job:
        return Job(self.name, tuple(self.feeds), tuple(self.ops), tuple(outputs), **results)

    def feed(self, feed: Feed) -> LazyTensor:
        self.feeds.append(feed)
        return self.tensor(feed.value)

    def tensor(self, value: Value) -> LazyTensor:
        return LazyTensor._of(value, self)

    def lazy(self, tensor: torch.Tensor) -> LazyTensor:
        """Return the lazy tensor that stands for `tensor` in this job."""
        self.require_recording()
        if not isinstance(tensor, LazyTensor):
            return self._capture(tensor, "free")
        if tensor._recorder is not self:
            raise _outlived(tensor._recorder)
        return tensor

    def _capture(self, tensor: torch.Tensor, kind: Any) -> LazyTensor:
        raise JobError(f"job {self.name} cannot capture a real tensor")

    @contextlib.contextmanager
    def at(self, origin: Origin) -> Iterator[None]:
        """Give all ops one origin, as passes do."""
        outer, self._fixed_origin = self._fixed_origin, origin
        try:
            yield
        finally:
            self._fixed_origin = outer

    def append(
        self, action: Action, inputs: Sequence[torch.Tensor], outputs: Sequence[Value]
    ) -> None:
        values = tuple(self.lazy(tensor)._value for tensor in inputs)
        self.ops.append(Op(action, values, tuple(outputs), self._origin()))

    def record(self, op: torch_internals.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        self.require_recording()
        if op is aten.lift_fresh.default and not isinstance(args[0], LazyTensor):
            # The program may change its new tensor, and the next step needs the constant again.
            op, args = aten.clone.default, (self._capture(args[0], "constant"),)
        op, args = inference.with_honest_schema(op, args)
        args, kwargs = map_tensors(self.lazy, (args, kwargs))
        if (result := self._rewritten(op, args, kwargs)) is not NotImplemented:
            return result
        try:
            call, tensors = inference.infer(op, args, kwargs)
        except inference.NeedsValues as unknown:
            raise _unrecordable(unknown) from None
        if not call.outputs and call.returns is not None:
            return call.returns
        return filled(call.returns, self._apply(call, [self.lazy(tensor) for tensor in tensors]))

    def _apply(self, call: Call, operands: list[LazyTensor]) -> list[LazyTensor]:
        inputs = [operand._value for operand in operands]
        if self.moves_operands and (found := [v.layout.placement for v in inputs if v.layout]):
            home = self._meeting_place(found)
            inputs = [replace(v, layout=v.layout and moved(v.layout, home)) for v in inputs]
        values = list(infer_values(call, inputs))
        returned = inference.returned_arguments(call.op)
        changed = {position: operands[call[name].index] for position, name in returned.items()}
        for position, tensor in changed.items():
            values[position] = replace(
                values[position], layout=tensor._layout or values[position].layout
            )
        self.append(call, operands, values)
        for position, tensor in changed.items():
            tensor._become(values[position])
        return [changed[i] if i in changed else self.tensor(v) for i, v in enumerate(values)]

    def _meeting_place(self, placements: list[Placement]) -> Placement:
        return min(placements, key=lambda placement: len(placement._members))

    def _rewritten(self, op: torch_internals.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if op in DECOMPOSITIONS and not (self.keeps_batch_norm and inference.is_batch_norm(op)):
            return DECOMPOSITIONS[op](*args, **kwargs)
        if (view := inference.view_behind(op)) is not None:
            args[0]._become(self.record(view, args, kwargs)._value)
            return args[0]
        if base_name(op).lstrip("_").startswith(("sparse_coo", "sparse_compressed", "to_sparse")):
            hint = "keep them dense (for an embedding, sparse=False)"
            raise JobError(f"a graph cannot hold sparse tensors or gradients: {hint}")
        if torch.Tag.inplace_view in op.tags:
            raise JobError(f"{base_name(op)}_ changes storage, and cannot be recorded")
        if torch_internals.is_composite(op):
            with _Dispatch(self):
                return torch_internals.decomposed(op, *args, **kwargs)
        return NotImplemented

    def _origin(self) -> Origin:
        if self._fixed_origin is not None:
            return self._fixed_origin
        if (node := torch_internals.backward_node_number()) is not None:
            forward = self._origins_by_node.get(node) or Origin(current_scope(), self._source())
            return replace(
                forward, phase="backward", is_custom=torch_internals.in_custom_backward()
            )
        # Autograd has just made this op's node, if it needs one.
        if (node := torch_internals.newest_node_number()) in self._origins_by_node:
            return Origin(current_scope(), self._source())
        self._origins_by_node[node] = Origin(current_scope(), self._source(), node=node)
        return self._origins_by_node[node]


class _Dispatch(torch_internals.DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_internals.no_torch_functions():
            if self._recorder.is_paused:
                return self._recorder.run_eagerly(op, args, kwargs or {})
            return self._recorder.record(op, args, kwargs or {})


def operand_layouts(call: Call, inputs: Sequence[Value]) -> tuple[Layout, ...] | None:
    """Return the layouts in which a call finds its operands, or None if all are local."""
    layouts = [value.layout for value in inputs]
    if (placement := common_placement(call, layouts)) is None:
        return None
    if not all(value.layout or value.uniform for value in inputs):
        raise mixed_error(base_name(call.op), call.inputs, layouts)
    return tuple(layout or broadcast_on(placement) for layout in layouts)


def infer_values(call: Call, inputs: Sequence[Value]) -> tuple[Value, ...]:
    if (layouts := operand_layouts(call, inputs)) is None:
        uniform = all(value.uniform for value in inputs)
        return tuple(Value(spec, None, uniform) for spec in call.outputs)
    if inference.uses_batch_statistics(call):
        x = layouts[call["input"].index].reduced()  # As it will be, once taken apart.
        return tuple(Value(s, x if s.ndim > 1 else broadcast_on(x.placement)) for s in call.outputs)
    return tuple(map(Value, call.outputs, choose(call, layouts).outputs))


def map_tensors(function: Callable[[Any], Any], argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return function(argument)
    if type(argument) in (list, tuple):
        return type(argument)([map_tensors(function, item) for item in argument])
    if type(argument) is dict:
        return {name: map_tensors(function, item) for name, item in argument.items()}
    return argument


def _outlived(recorder: Recorder) -> JobError:
    return JobError(
        f"a lazy tensor of {recorder.name} is used after that job was built. It never has "
        "values: return the tensor from `build`, and keep the call's result instead"
    )


def _unrecordable(unknown: inference.NeedsValues) -> Exception:
    op = unknown.call.op
    if not unknown.has_fake_kernel:
        hint = "give it one with torch.library.register_fake"
        return JobError(f"{op} has no rule for the shape of its result; {hint}")
    if op is aten._local_scalar_dense.default:
        return values_needed("item(), or a tensor used as a Python number,", LazyItemError)
    name = "indexing with a mask" if op is aten.index.Tensor else base_name(op).strip("_2")
    return values_needed(name, LazyItemError)
