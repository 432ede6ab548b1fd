"""Ready a graph's blocks for one run of `build`, and tidy up after it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import GraphArgumentError, JobError
from braidflow._compiler.graph import nest
from braidflow._compiler.graph.accesses import Use
from braidflow._compiler.graph.block import ModuleBlock, blocks_in, refresh
from braidflow._compiler.graph.effects import Effect, holds_stand_in, settle, stand_ins
from braidflow._compiler.graph.guards import Guards, Place, refill, same
from braidflow._compiler.graph.tensor_block import TensorTable
from braidflow._compiler.graph.watching import Usage, Watch
from braidflow._compiler.ir.job import Value
from braidflow._compiler.trace.capture import Recorder
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._tensor.layout.signatures import base_name


@dataclass
class Footprint:
    """The Python state that the latest run of `build` has read and changed."""

    roots: Mapping[str, object]
    """Where it starts from, besides the blocks: the function itself, and its arguments."""
    guards: Guards = field(default_factory=lambda: Guards((), by_value=True))
    effects: list[Effect] = field(default_factory=list)
    modules: list[torch.nn.Module] = field(default_factory=list)
    """All that it has reached."""
    modes: dict[torch.nn.Module, bool] = field(default_factory=dict)
    """Those that it has read."""
    unrepeatable: str | None = None


_footprint: ContextVar[Footprint] = ContextVar("footprint")


@contextlib.contextmanager
def taking_footprint(roots: Mapping[str, object]) -> Iterator[Footprint]:
    """Have `building` report what it finds."""
    token = _footprint.set(footprint := Footprint(roots))
    try:
        yield footprint
    finally:
        _footprint.reset(token)


class _Carrier:
    """Is assigned a step's results as a module is its buffers, and puts them in their place."""

    lazy_tensors: list[torch.Tensor]

    def __init__(self, place: Place) -> None:
        tensors: list[torch.Tensor] = []
        try:
            structure = _flatten_new(place, tensors)
        except GraphArgumentError:
            raise _not_carried(place.label, "keeps an object for the next step") from None
        vars(self).update(lazy_tensors=tensors, _put=place.put, _structure=structure, _arrived=[])

    def __setattr__(self, name: str, tensor: torch.Tensor) -> None:
        own = vars(self)
        own["_arrived"].append(tensor)
        if len(own["_arrived"]) == len(self.lazy_tensors):
            own["_put"](nest.rebuild(own["_structure"], iter(own["_arrived"])))
            own["_arrived"].clear()


def _flatten_new(place: Place, tensors: list[torch.Tensor]) -> Any:
    """As `nest.flatten`, but a container's items with no lazy tensor stay the objects they are."""
    value = place.get()
    if place.key is not None:
        return nest.flatten(value, tensors)
    keys, items = (tuple(value), value.values()) if isinstance(value, dict) else (None, value)
    parts = [
        nest.flatten(item, tensors) if holds_stand_in(item) else nest.Constant(type(item), item)
        for item in items
    ]
    return nest.Container(type(value), keys, tuple(parts))


class Build:
    """The blocks of one run of `build`, and what their modules held before it."""

    def __init__(self, blocks: list[ModuleBlock], watch: Watch) -> None:
        self._blocks, self._watch = blocks, watch
        self._attributes = [dict(vars(block._block_origin)) for block in blocks]
        self._buffers = [dict(block._block_origin._buffers) for block in blocks]
        self._containers = [
            (value, copy.copy(value))
            for attributes in self._attributes
            for name, value in attributes.items()
            if isinstance(value, (list, dict, set)) and name not in torch_internals.MODULE_TABLES
        ]
        self.carried: list[Place] = []
        self.unused: set[int] = set()
        """The ids of the tensors that were in the carried places, and that no op has read."""

    def rebound_buffers(self) -> list[tuple[torch.nn.Module, str, Any]]:
        """List what the step is to assign: buffers, and attributes that the next step reads."""
        found: list[tuple[Any, Any, Any]] = []
        for place in self.carried:
            carrier = _Carrier(place)
            found += [(carrier, place.label, tensor) for tensor in carrier.lazy_tensors]
        for block, before in zip(self._blocks, self._buffers, strict=True):
            for name, buffer in block._block_origin._buffers.items():
                if name not in before:
                    raise JobError(f"register {_path(block, name)} before the graph is built")
                if buffer is not before[name]:
                    found.append((block._block_origin, name, buffer))
        return found

    def write_rebound_buffers(self, recorder: Recorder) -> list[Any]:
        """Turn rebinding into writing in place, which the next micro-batch sees. None remain."""
        # Collected terms of a loss are spent by their backward, and no later one can use them.
        self.carried = [p for p in self.carried if p.key is not None or not _has_history(p.get())]
        if self.carried:
            raise _not_carried(self.carried[0].label, "keeps a tensor for the next micro-batch")
        rebound = self.rebound_buffers()
        before = {b._block_origin: old for b, old in zip(self._blocks, self._buffers, strict=True)}
        with torch.no_grad():
            for module, name, new in [(m, n, t if t is None else t.clone()) for m, n, t in rebound]:
                old = before[module][name]
                if old is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
                    raise JobError(
                        f"with gradient accumulation, the buffer {name!r} of "
                        f"{type(module).__name__} must keep its shape and dtype"
                    )
                recorder.lazy(old).copy_(new)
        return []

    def find_carried_tensors(self, recorder: Recorder) -> None:
        """Find the places that pass a tensor to the next step, and refuse those that cannot."""
        usages = [u for u in self._watch.usages() if u.use & Use.READ and u.place.has_changed()]
        for place in (usage.place for usage in usages):
            old = place.before
            if isinstance(old, torch.Tensor) and recorder.is_computed_from(place.get(), old):
                raise _not_carried(place.label, "is assigned a value made from its last one")
        carried = [p for p in _read_by_next_step(usages) if _differs_by_step(p.get(), recorder)]
        whole = {id(place.owner) for place in carried if place.key is None}
        self.carried = [p for p in carried if p.key is None or id(p.owner) not in whole]
        staying = {id(x) for x in _tensors_in([place.get() for place in carried])}
        before = _tensors_in([place.before for place in carried])
        self.unused = {id(x) for x in before if not recorder.has_captured(x)} - staying

    def lazy_attributes(self) -> list[dict[str, Any]]:
        """Return, for each block, what `forward` has assigned that its module cannot keep."""
        return [
            {
                name: value
                for name, value in (vars(block._block_origin) | block._block_assigned).items()
                if value is not before.get(name) and holds_stand_in(value)
            }
            for block, before in zip(self._blocks, self._attributes, strict=True)
        ]

    def restore_modules(self) -> None:
        """A lazy tensor left in a module, as by a cache, would break it in eager use."""
        for block, attributes, buffers in zip(
            self._blocks, self._attributes, self._buffers, strict=True
        ):
            own = vars(block._block_origin)
            refill(own["_buffers"], buffers)
            for name in [n for n, value in own.items() if value is not attributes.get(n)]:
                if holds_stand_in(own[name]):
                    del own[name]
                    own.update({name: attributes[name]} if name in attributes else {})
        for container, original in self._containers:
            if not same(container, original) and holds_stand_in(container):
                refill(container, original)


@contextlib.contextmanager
def building(roots: Sequence[ModuleBlock]) -> Iterator[Build]:
    """Watch a run of `build`, and then undo its changes to Python state, so that it can run again.

    A call of the graph makes those changes, from the footprint.
    """
    for root in roots:
        refresh(root)
    blocks = [block for root in roots for block in blocks_in(root)]
    footprint = _footprint.get(None) or Footprint({})
    watch = Watch(footprint.roots, blocks)
    build, before = Build(blocks, watch), [dict(vars(block)) for block in blocks]
    for block in blocks:
        _prepare(block)
    in_modes = roots[0]._block_settings._in_modes if roots else contextlib.nullcontext
    try:
        with in_modes(), watch.tracing():
            yield build
    finally:
        leaves_hooks = any(map(_has_new_hooks, blocks))
        for block, outside, left in zip(blocks, before, build.lazy_attributes(), strict=True):
            refill(vars(block), outside | {"_block_left": left})
        footprint.guards, footprint.effects = settle(
            watch.usages(), build.carried, build.unused, leaves_hooks
        )
        footprint.modules, footprint.modes = watch.heap.modules(), watch.heap.modes
        footprint.unrepeatable = watch.unrepeatable
        build.restore_modules()


def _prepare(block: ModuleBlock) -> None:
    own, origin = vars(block), block._block_origin
    for name, value in (vars(origin) | block._block_assigned).items():
        if name in torch_internals.MODULE_HOOKS:
            own[name] = copy.copy(value)  # Some models add hooks to themselves in `forward`.
        elif hasattr(type(block), name):
            own[name] = block._adopted(value)  # The class's default would hide it.
    own["_compiled_call_impl"] = None
    # The buffers' table is the module's own, so that all who reach the module see a rebinding.
    own["_parameters"] = TensorTable(dict(origin._parameters), own["_parameters"])
    own["_buffers"] = TensorTable(origin._buffers, own["_buffers"])
    block._block_settings._scope = None


def _has_new_hooks(block: ModuleBlock) -> bool:
    tables = (
        (name, table) for name, table in vars(block).items() if name in torch_internals.MODULE_HOOKS
    )
    return any(table.keys() - vars(block._block_origin).get(name, {}) for name, table in tables)


def _read_by_next_step(usages: list[Usage]) -> Iterator[Place]:
    """Of the places that `build` reads and changes, yield those whose new value it may read."""
    counters = [u for u in usages if u.is_input and u.use & (Use.COUNT | Use.UPDATE)]
    # What sets a flag beside its tensor, as in `if self.first:`, will read that tensor later.
    flags = [u for u in usages if u.is_input and u not in counters]
    flagging = {code for u in flags if not holds_stand_in(u.place.get()) for code in u.writers}
    for usage in usages:
        if usage.place.key is None:  # With a counter, each step may fill another item.
            stays = bool(counters) or usage.use & (Use.APPEND | Use.CLEAR) == Use.APPEND
        else:
            stays = bool(usage.writers & flagging)
        if stays or usage.is_read_first:
            yield usage.place


def _has_history(value: object) -> bool:
    return all(x.requires_grad for x in stand_ins(value) if isinstance(x, LazyTensor))


def _tensors_in(values: object) -> list[torch.Tensor]:
    return [x for x in torch_internals.tree_flatten(values)[0] if isinstance(x, torch.Tensor)]


def _differs_by_step(value: object, recorder: Recorder) -> bool:
    """Tell whether it holds a tensor made from the data, or a detached one from what is trained."""
    if not (tensors := [x for x in stand_ins(value) if isinstance(x, LazyTensor)]):
        return False
    inputs = {feed.value for feed in recorder.feeds if feed.kind == "input"}
    if _dependents(inputs, recorder) & {t._value for t in tensors}:
        return True
    detached = {t._value for t in tensors if not t.requires_grad}
    return bool(detached and _dependents(set(recorder.gradients()), recorder) & detached)


def _dependents(sources: set[Value], recorder: Recorder) -> set[Value]:
    """Return the values that change with the sources, and those that are random."""
    found = set(sources)
    for op in recorder.ops:
        name = base_name(op.call.op) if op.call else ""
        takes_shape_only = name.startswith("new_") or name.endswith("_like")
        if (op.call and op.call.is_random) or not (takes_shape_only or found.isdisjoint(op.inputs)):
            found.update(op.outputs)
    return found


def _not_carried(name: str, reason: str) -> JobError:
    return JobError(f"{name} {reason}, which a plain attribute cannot do here: use register_buffer")


def _path(block: ModuleBlock, name: str) -> str:
    settings = block._block_settings
    return f"{settings.name_prefix}{settings.name}.{name}"
