"""The recorder: while it is open, every ATen op is appended to a job instead of running.

There is one recorder for everything. Front ends record the user's Python with it (`capture.py`),
and passes use it to write new ops as plain PyTorch code.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import torch

from braidflow._base import torch_internals
from braidflow._base.context import this_thread
from braidflow._base.errors import GraphArgumentError, JobError, LazyItemError
from braidflow._base.source_lines import advise, user_lines
from braidflow._base.torch_internals import OpOverload
from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.job import Action, Feed, Job, Op, Origin, Value
from braidflow._compiler.ir.scope import current_scope
from braidflow._compiler.trace import value_ops
from braidflow._compiler.trace.draws import DrawLog
from braidflow._compiler.trace.lazy_tensor import LazyTensor, values_needed
from braidflow._compiler.trace.seen_sizes import seen
from braidflow._tensor import inference
from braidflow._tensor.decompositions import DECOMPOSITIONS
from braidflow._tensor.global_tensor import GradientAligner, user_attributes
from braidflow._tensor.layout.calls import Call, TensorSpec, filled
from braidflow._tensor.layout.choice import choose
from braidflow._tensor.layout.layout import Layout, Placement, broadcast_on, checked_layout, moved
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.moving import layout_before_zero
from braidflow._tensor.relayout import boxed_spec
from braidflow._tensor.routed_ops import GROUPED
from braidflow._tensor.wrapper import common_placement, layout_of, mixed_error, spec_of

aten = torch.ops.aten
ReadKind = Literal["size", "number", "fixed"]
"""Whether a read gives an op's shape, or a number that may be symbolic, or one that may not."""
OUTSIDE_ADVICE = "assign its module to the graph"
_NEED_SUITABLE_STRIDES = (*RESHAPES, aten.view.dtype, aten.view_as_complex.default)


class Recorder:
    """Open it with `with`, feed it values, apply ops to the lazy tensors, and take the `job`.

    A user's program also reaches real tensors, such as parameters. Its recorder is given
    `variables`, their names by tensor id, and captures each real tensor as a feed at its first
    use. A recorder without `variables`, as in a pass, refuses real tensors.
    """

    def __init__(
        self,
        name: str,
        *,
        variables: Mapping[int, str] | None = None,
        stages: Sequence[Placement] = (),
        source: Callable[[], tuple[str, ...]] = user_lines,
        moves_operands: bool = False,
        keeps_batch_norm: bool = False,
        is_pure: bool = False,
    ) -> None:
        self.name, self.source = name, source
        self.feeds: list[Feed] = []
        self.ops: list[Op] = []
        self.fed: dict[Value, LazyTensor] = {}
        """The lazy tensor that was handed out for each feed's value."""
        self.bound: dict[Value, torch.Tensor] = {}
        """The real tensor behind each captured feed."""

        self.moves_operands = moves_operands or bool(stages)
        """Whether an op may mix placements, and leave the transfers to the compiler."""
        self.choose_placement: Callable[[list[Placement]], Placement] = (
            smallest_placement if variables is None else self._latest_stage
        )
        """Picks where such an op runs, among the placements of its operands."""
        self.keeps_batch_norm = keeps_batch_norm
        """Whether batch norm stays one op on a split input, for a later pass to decompose."""
        self.is_pure = is_pure
        """Whether no op writes in place, so that a copy may stand in for a view."""

        # These are for the front ends above the compiler.
        self.front_end: object = None
        """Whatever opened this recorder, for code that has only the recorder to find it by."""
        self.supplies: object = None
        """The job's `Supplies`, if its front end lets objects in it read their own inputs."""
        self.reader: Callable[[torch.Tensor, str, ReadKind], Any] | None = None
        """Gives a tensor's values, if the front end guards its steps on them."""
        self.is_cheap_to_read: Callable[[torch.Tensor], bool] = lambda tensor: False
        self.float_reader: Callable[[torch.Tensor], Any] | None = None
        """Gives what stands for a tensor's floats, or None if `reader` is to give them."""
        self.rehearser: Callable[[Any, Sequence[torch.Tensor], str], None] | None = None
        """Calls a function now, on what some local tensors will hold, if the front end can."""
        self.tensor_class = LazyTensor
        self.prepare_operands: Callable[[OpOverload, Any, Any], tuple[Any, Any]] | None = None
        """Is given each op with its `args` and `kwargs`, and returns those to record."""
        self.refusal: str | None = None
        """If set, an op raises an error with this message."""
        self.takes_first_seed = False
        """Whether the program may seed the generator before its first draw."""
        self.takes_constants = False
        """Whether a local buffer or free tensor may count as broadcast. Each step must check."""
        self.reads_masks = False
        """Whether libraries may look at a batch's mask, to do without it (`causal_masks.py`)."""
        self.outside_advice = OUTSIDE_ADVICE
        """Ends the warning about a parameter that is no variable. If it is empty, there is none."""

        self._variables, self._stages = variables, stages
        self._captured: dict[int, LazyTensor] = {}
        self._advised_lines: set[tuple[str, ...]] = set()
        self._hidden_grads: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._strided_inputs: dict[tuple[tuple[int, ...], ...], TensorSpec] = {}
        self._draws: DrawLog | None = None
        self._fixed_origin: Origin | None = None
        self._origins_by_node: dict[int, Origin] = {}
        self._thread = threading.get_ident()
        self._contexts = contextlib.ExitStack()
        self._state: Literal["new", "open", "closed"] = "new"

    @classmethod
    def for_replay(cls, job: Job, keeps_batch_norm: bool = True) -> Self:
        """Make a recorder for the pure forms of a job's ops, whose strides may differ."""
        recorder = cls(
            job.name, moves_operands=True, keeps_batch_norm=keeps_batch_norm, is_pure=True
        )
        for op in job.ops:
            if (call := op.call) is not None and call.op is aten.as_strided.default:
                spec = call.inputs[0]
                recorder._strided_inputs[_geometry(spec.shape, *call.args[1:3])] = spec
        return recorder

    # Opening and closing.

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(self.as_open_job())
            if self._variables is not None:
                self._draws = DrawLog(self.record, self.takes_first_seed)
                contexts.callback(self._draws.restore_generator)
                contexts.callback(self._restore_grads)
            contexts.enter_context(torch.inference_mode(False))  # This resets the next setting.
            # Autograd would run CUDA's backward in a thread that has no recorder, scope or mode.
            contexts.enter_context(torch.autograd.set_multithreading_enabled(False))
            contexts.enter_context(_Dispatch(self))
            self._contexts, self._state = contexts.pop_all(), "open"
        return self

    def __exit__(self, *exception: object) -> None:
        self._state = "closed"
        self._contexts.close()

    @contextlib.contextmanager
    def as_open_job(self) -> Iterator[None]:
        """Be this thread's one open job, without intercepting any op."""
        if (other := this_thread.recorder) is not None:
            raise JobError(f"cannot open job {self.name} while {other.name} is being built")
        with this_thread.using(recorder=self):
            yield

    @property
    def is_paused(self) -> bool:
        """Whether the user's ops run eagerly for now, as they do while lazy mode is off."""
        if self._variables is None:
            return False
        # Each thread has its own lazy mode, so another thread's says nothing about this job.
        is_off = not this_thread.lazy_mode and threading.get_ident() == self._thread
        return is_off or self._state == "new"

    def require_recording(self) -> None:
        if self._state == "closed":
            raise _used_after_closing(self.name)
        if self.is_paused:
            raise JobError(f"job {self.name} takes no op while lazy mode is off")
        if self.refusal is not None:
            raise JobError(self.refusal)

    def job(self, outputs: Sequence[Value] = ()) -> Job:
        """Return what has been recorded so far."""
        return Job(self.name, tuple(self.feeds), tuple(self.ops), tuple(outputs))

    # Feeds, and the lazy tensors that stand for values.

    def feed(self, feed: Feed) -> LazyTensor:
        if self._variables is not None:
            feed = replace(feed, scope=current_scope())
        self.feeds.append(feed)
        self.fed[feed.value] = self.tensor(feed.value)
        return self.fed[feed.value]

    def tensor(self, value: Value) -> LazyTensor:
        return self.tensor_class._of(value, self)

    def lazy(self, tensor: torch.Tensor) -> LazyTensor:
        """Return the lazy tensor that stands for `tensor` in this job."""
        self.require_recording()
        if not isinstance(tensor, LazyTensor):
            return self.capture(tensor, "free")
        if tensor._recorder is not self:
            raise _used_after_closing(tensor._recorder.name)
        return tensor

    def value(self, tensor: torch.Tensor) -> Value:
        return self.lazy(tensor)._value

    def has_captured(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._captured

    def capture(self, tensor: torch.Tensor, kind: Literal["free", "constant"]) -> LazyTensor:
        """Feed a real tensor, once: as a variable if it is one, and otherwise as `kind`."""
        if self._variables is None:
            raise JobError(f"job {self.name} cannot capture a real tensor")
        if (lazy := self._captured.get(id(tensor))) is not None:
            return lazy
        name = self._variables.get(id(tensor))
        require_dense(name or "a free tensor", tensor)
        uniform = kind == "constant" or (self.takes_constants and _is_plain_constant(tensor))
        value = Value(spec_of(tensor), layout_of(tensor), uniform)
        if name is None:
            feed = Feed(f"FreeEagerTensor-{len(self.feeds)}", kind, value)
        else:
            feed = self._variable_feed(name, tensor, value)
        lazy = self._captured[id(tensor)] = self.feed(feed)
        self.bound[feed.value] = tensor
        with torch_internals.no_torch_functions():
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            if name is not None:
                vars(lazy).update(user_attributes(tensor))
                lazy._is_param = is_parameter
            elif is_parameter and tensor.requires_grad and self.outside_advice:
                self._advise_of_outside_parameter()
            if tensor.requires_grad and tensor.is_leaf:
                self._hidden_grads.append((tensor, tensor.grad))
                tensor.grad = None
                if name is not None:
                    _copy_gradient_hooks(name, tensor, lazy.requires_grad_())
        return lazy

    def _advise_of_outside_parameter(self) -> None:
        if user_lines() not in self._advised_lines:
            self._advised_lines.add(user_lines())
            advice = f"it will not be trained; {self.outside_advice}"
            advise(f"a parameter is outside {self.name}: {advice}")

    def gradients(self) -> dict[Value, LazyTensor]:
        """Return the gradient that `backward` has left for each variable, by its value."""
        found = {}
        with torch_internals.no_torch_functions():
            for feed in list(self.feeds):
                lazy = self.fed[feed.value]
                if feed.kind != "variable" or not lazy.is_leaf:
                    continue
                real = self.bound[feed.value]
                # An `autograd.Function` given the real parameter leaves its gradient there.
                if real.is_leaf and isinstance(stray := real.grad, LazyTensor):
                    lazy.grad, real.grad = stray if lazy.grad is None else lazy.grad + stray, None
                if isinstance(lazy.grad, LazyTensor):
                    found[feed.value] = lazy.grad
        return found

    def _variable_feed(self, name: str, tensor: torch.Tensor, value: Value) -> Feed:
        if (whole := layout_before_zero(tensor)) is not None:
            return Feed(name, "variable", Value(value.spec, whole), stored=value.layout)
        if value.layout is None and self._stages:  # The stages pass finds its real stage.
            layout = broadcast_on(self._stages[0])
            value = Value(boxed_spec(value.spec, layout), layout)
        return Feed(name, "variable", value)

    def _restore_grads(self) -> None:
        with torch_internals.real_tensors():
            while self._hidden_grads:
                tensor, grad = self._hidden_grads.pop()
                tensor.grad = grad

    # Recording ops.

    def record(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Append an ATen op, and return what it would, with lazy tensors for its results."""
        if self.prepare_operands is not None:
            args, kwargs = self.prepare_operands(op, args, kwargs)
        if not self.is_pure:
            return self._record(op, args, kwargs)
        if op in (aten.as_strided.default, aten.as_strided_scatter.default):
            geometry = args[1:3] if op is aten.as_strided.default else args[2:4]
            args = (self._with_recorded_strides(args[0], geometry), *args[1:])
        try:
            return self._record(op, args, kwargs)
        except (ValueError, RuntimeError):
            if op not in _NEED_SUITABLE_STRIDES:
                raise
        copy = self.record(aten.clone.default, args[:1], {"memory_format": torch.contiguous_format})
        return self._record(op, (copy, *args[1:]), kwargs)

    def replay(self, call: Call, operands: list[torch.Tensor]) -> Any:
        """Record a call again, on other operands."""
        return self.record(call.op, filled(call.args, operands), filled(call.kwargs, operands))

    def append(
        self, action: Action, inputs: Sequence[torch.Tensor], outputs: Sequence[Value]
    ) -> None:
        """Append an op whose outputs the caller has described."""
        self.ops.append(Op(action, tuple(map(self.value, inputs)), tuple(outputs), self._origin()))

    def _record(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        self.require_recording()
        if op is aten.lift_fresh.default and not isinstance(args[0], LazyTensor):
            # The program may change its new tensor, and the next step needs the constant again.
            op, args = aten.clone.default, (self.capture(args[0], "constant"),)
        op, args = inference.with_honest_schema(op, args)
        args, kwargs = map_tensors(self.lazy, (args, kwargs))
        if (result := self._decomposed(op, args, kwargs)) is not NotImplemented:
            return result
        try:
            call, tensors = inference.infer(op, args, kwargs)
        except inference.NeedsValues as unknown:
            return self._by_reading(unknown, args, kwargs)
        if not call.outputs and call.returns is not None:
            return call.returns
        operands = [self.lazy(tensor) for tensor in tensors]
        if self._draws is not None and call.is_random and call.get("generator") is None:
            return filled(call.returns, self._draws.draw(call, operands, self._append_call))
        return filled(call.returns, self._append_call(call, operands))

    def _by_reading(self, unknown: inference.NeedsValues, args: Any, kwargs: dict[str, Any]) -> Any:
        op, reader = unknown.call.op, self.reader
        function = value_ops.VALUES.get(op) or value_ops.SHAPES.get(op)
        if function is None or reader is None:
            raise _unrecordable(unknown) from None
        kind: ReadKind = "size" if op in value_ops.SHAPES else "fixed"
        try:
            with torch.no_grad(), torch_internals.no_autocast():
                return function(lambda x: reader(x, _described(op), kind), *args, **kwargs)
        except Exception as error:
            raise error from error.__cause__  # And not from `unknown`.

    def read(self, tensor: torch.Tensor, what: str, as_condition: bool = False) -> Any:
        """Return what `tolist` or `bool` gives. `what` names the read in errors."""
        if self.reader is None or self._state != "open" or self.is_paused:
            raise values_needed(what)
        if not as_condition:
            if self.float_reader and (floats := self.float_reader(tensor)) is not None:
                return floats
            return torch_internals.tree_map(seen, self.reader(tensor, what, "number"))
        if tensor.numel() != 1:
            raise RuntimeError("Boolean value of Tensor without exactly one value is ambiguous")
        return self.reader(tensor.detach().reshape(()) != 0, what, "fixed")

    def rewind_generator(self) -> None:
        """Give the generator the state with which the first step will start."""
        assert self._draws is not None
        self._draws.restore_generator()

    def _decomposed(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record other ops in this one's place, or return `NotImplemented` to keep it."""
        if op in DECOMPOSITIONS and not (self.keeps_batch_norm and inference.is_batch_norm(op)):
            return DECOMPOSITIONS[op](*args, **kwargs)
        if (grouped := GROUPED.get(base_name(op))) is not None:
            with _Dispatch(self):
                return grouped(*args, **kwargs)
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

    def _append_call(self, call: Call, operands: list[LazyTensor]) -> list[LazyTensor]:
        inputs = [operand._value for operand in operands]
        if placements := [value.layout.placement for value in inputs if value.layout]:
            if self._variables is not None and (pinned := current_scope().placement) is not None:
                checked_layout(pinned, broadcast_on(pinned).sbp)
                self.moves_operands = True
            if self.moves_operands:
                target = self.choose_placement(placements)
                inputs = [replace(v, layout=v.layout and moved(v.layout, target)) for v in inputs]
        outputs = list(infer_values(call, inputs))
        # An op in place returns the operand that it has changed, which keeps its layout.
        returned = inference.returned_arguments(call.op)
        changed = {position: operands[call[name].index] for position, name in returned.items()}
        for position, tensor in changed.items():
            layout = tensor._layout or outputs[position].layout
            outputs[position] = replace(outputs[position], layout=layout)
        self.append(call, operands, outputs)
        for position, tensor in changed.items():
            tensor._become(outputs[position])
        return [changed[i] if i in changed else self.tensor(v) for i, v in enumerate(outputs)]

    def _with_recorded_strides(
        self, x: LazyTensor, geometry: Sequence[Sequence[int]]
    ) -> LazyTensor:
        """`as_strided` addresses memory, so its operand needs the strides that it first had."""
        spec = self._strided_inputs.get(_geometry(x.shape, *geometry))
        if spec is None or spec.stride == x.stride():
            return x
        memory = self.record(aten.new_empty_strided.default, (x, spec.shape, spec.stride), {})
        return self.record(aten.copy.default, (memory, x), {})

    def _latest_stage(self, placements: list[Placement]) -> Placement:
        order = {placement: stage for stage, placement in enumerate(self._stages)}
        return current_scope().placement or max(placements, key=lambda p: order.get(p, -1))

    # Origins: the scope, the user's line and the phase of each op.

    @contextlib.contextmanager
    def at(self, origin: Origin) -> Iterator[None]:
        """Give all ops in a `with` block one origin, as passes do."""
        outer, self._fixed_origin = self._fixed_origin, origin
        try:
            yield
        finally:
            self._fixed_origin = outer

    def next_origin(self) -> Origin:
        """Return the origin of an op recorded now. A backward op has that of its forward op."""
        if self._fixed_origin is not None:
            return self._fixed_origin
        if (node := torch_internals.backward_node_number()) is None:
            return Origin(current_scope(), self.source())
        forward = self._origins_by_node.get(node) or Origin(current_scope(), self.source())
        return replace(forward, phase="backward", is_custom=torch_internals.in_custom_backward())

    def _origin(self) -> Origin:
        origin = self.next_origin()
        if self._fixed_origin is not None or origin.phase == "backward":
            return origin
        # Autograd has just made this op's node, if it needs one.
        if (node := torch_internals.newest_node_number()) not in self._origins_by_node:
            origin = self._origins_by_node[node] = replace(origin, node=node)
        return origin


class _Dispatch(torch_internals.DispatchMode):
    """Hands every ATen op to the recorder, factories such as `ones` too."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        recorder = self._recorder
        with torch_internals.no_torch_functions():
            if not recorder.is_paused:
                return _unwatched(recorder.record, op, args, kwargs or {})
            result = op(*args, **(kwargs or {}))
            if recorder._draws is not None and torch.Tag.nondeterministic_seeded in op.tags:
                recorder._draws.note_eager_draw()
            return result


def _unwatched(function: Callable[..., object], *args: object) -> object:
    """Call without a graph's trace hook, which ignores dispatch but would halve Python's speed.

    Any other hook stays. From Python 3.12 on, changing the hook costs more than it saves.
    """
    hook = sys.gettrace()
    is_own = str(getattr(hook, "__module__", "")).startswith("braidflow.")
    if not is_own or sys.version_info >= (3, 12):
        return function(*args)
    sys.settrace(None)
    try:
        return function(*args)
    finally:
        if sys.gettrace() is None:  # Or else a debugger has started.
            sys.settrace(hook)


def open_recorder() -> Recorder | None:
    """Return the recorder of this thread's open job, paused or not."""
    recorder = this_thread.recorder
    return recorder if isinstance(recorder, Recorder) else None


def operand_layouts(call: Call, inputs: Sequence[Value]) -> tuple[Layout, ...] | None:
    """Return the layouts in which a call finds its operands, or None if all are local."""
    layouts = [value.layout for value in inputs]
    if (placement := common_placement(call, layouts)) is None:
        return None
    if not all(value.layout or value.uniform for value in inputs):
        raise mixed_error(base_name(call.op), call.inputs, layouts)
    return tuple(layout or broadcast_on(placement) for layout in layouts)


def infer_values(call: Call, inputs: Sequence[Value]) -> tuple[Value, ...]:
    """Describe a call's results, with the provisional layouts that its SBP rule gives."""
    if (layouts := operand_layouts(call, inputs)) is None:
        uniform = all(value.uniform for value in inputs)
        return tuple(Value(spec, None, uniform) for spec in call.outputs)
    if inference.uses_batch_statistics(call):
        x = layouts[call["input"].index].reduced()  # As it will be, once decomposed.
        return tuple(Value(s, x if s.ndim > 1 else broadcast_on(x.placement)) for s in call.outputs)
    return tuple(map(Value, call.outputs, choose(call, layouts).outputs))


def smallest_placement(placements: list[Placement]) -> Placement:
    return min(placements, key=lambda placement: len(placement._members))


def map_tensors(function: Callable[[torch.Tensor], object], argument: Any) -> Any:
    """Apply a function to the tensors in nested lists, tuples and dicts."""
    if isinstance(argument, torch.Tensor):
        return function(argument)
    if type(argument) in (list, tuple):
        return type(argument)([map_tensors(function, item) for item in argument])
    if type(argument) is dict:
        return {name: map_tensors(function, item) for name, item in argument.items()}
    return argument


def require_dense(name: str, tensor: torch.Tensor) -> None:
    with torch_internals.no_torch_functions():
        if tensor.layout != torch.strided or tensor.is_nested:
            raise GraphArgumentError(f"{name} is sparse or nested: make it a dense tensor")


def _is_plain_constant(tensor: torch.Tensor) -> bool:
    with torch_internals.no_torch_functions():
        is_weight = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        return not is_weight and layout_of(tensor) is None


def _copy_gradient_hooks(name: str, real: torch.Tensor, lazy: torch.Tensor) -> None:
    if torch_internals.has_accumulation_hooks(real):
        raise JobError(f"{name} has a post-accumulate-grad hook, which a graph cannot run")
    for hook in torch_internals.gradient_hooks(real):
        if not isinstance(hook, GradientAligner):
            lazy.register_hook(hook)


def _geometry(*sizes: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, sizes))


def _used_after_closing(job: str) -> JobError:
    return JobError(
        f"a lazy tensor of {job} is used after that job was built. It never has "
        "values: return the tensor from `build`, and keep the call's result instead"
    )


def _unrecordable(unknown: inference.NeedsValues) -> Exception:
    op = unknown.call.op
    if not unknown.has_fake_kernel:
        hint = "give it one with torch.library.register_fake"
        return JobError(f"{op} has no rule for the shape of its result; {hint}")
    return values_needed(_described(op), LazyItemError)


def _described(op: OpOverload) -> str:
    if op is aten._local_scalar_dense.default:
        return "item(), or a tensor used as a Python number,"
    return "indexing with a mask" if op is aten.index.Tensor else base_name(op).strip("_2")
