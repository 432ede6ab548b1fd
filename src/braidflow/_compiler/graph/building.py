"""One run of `build`: prepare the blocks and modes, watch it, and put the modules back afterwards.

A tensor that `build` leaves in a plain attribute for the next step to read is "carried": it becomes
an output of the step, and each call assigns it, as it does a buffer that `build` rebinds.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from braidflow._base import torch_internals
from braidflow._base.collector import collect_all
from braidflow._base.errors import GraphArgumentError, JobError
from braidflow._compiler.graph import nest
from braidflow._compiler.graph.blocks import (
    ModuleBlock,
    TensorTable,
    blocks_in,
    follow_origin,
    refresh,
)
from braidflow._compiler.graph.guards.code import Use
from braidflow._compiler.graph.guards.footprint import (
    Footprint,
    followed,
    guards_and_effects,
    holds_proxy,
    is_output,
    keeper_of_size,
    proxies_in,
)
from braidflow._compiler.graph.guards.locations import Location, is_equivalent, refill
from braidflow._compiler.graph.guards.watcher import Usage, Watcher
from braidflow._compiler.ir.job import Update, Value
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.layout.signatures import base_name

_CAST = torch.ops.aten._to_copy.default
_all_modes: weakref.WeakSet[Modes] = weakref.WeakSet()
"""The modes of every graph that has been called."""


class Assignment(NamedTuple):
    """An attribute that each call of the step sets to some of its outputs."""

    owner: torch.nn.Module | _Carrier
    name: str
    value: torch.Tensor | None


@contextlib.contextmanager
def building(top_blocks: Sequence[ModuleBlock], roots: Mapping[str, object]) -> Iterator[BuildRun]:
    """Watch a run of `build`, and then undo its changes to Python state, so that it can run again.

    `roots` are the other objects that it starts from, by name, such as its arguments. Afterwards
    the run has a `footprint`, from which each call of the graph makes those changes.
    """
    for block in top_blocks:
        refresh(block)
    blocks = [block for top in top_blocks for block in blocks_in(top)]
    watcher = Watcher(roots, blocks)
    run, before = BuildRun(blocks, watcher), [dict(vars(block)) for block in blocks]
    for block in blocks:
        _prepare(block)
    in_modes = blocks[0]._block_settings._in_modes if blocks else contextlib.nullcontext
    try:
        with in_modes(), watcher.watching():
            yield run
    except BaseException:
        run.has_failed = True
        raise
    finally:
        for block in blocks:
            follow_origin(block)
        leaves_hooks = any(map(_has_new_hooks, blocks))
        for block, outside, left in zip(blocks, before, run.lazy_attributes(), strict=True):
            refill(vars(block), outside | {"_block_lazy": left})
        usages = watcher.usages()
        # Another try may follow a failure, and would write a second time.
        usages = usages if run.has_failed else followed(usages, run.repeated_writes, run.logs)
        needs_numbers = keeper_of_size(usages) or watcher.exact_type_check()
        guards, effects = guards_and_effects(usages, run.carried, run.unused, leaves_hooks)
        seen = watcher.objects
        run.footprint = Footprint(
            guards, effects, seen.modules(), seen.modes, watcher.unrepeatable, needs_numbers
        )
        run.restore_modules()


class BuildRun:
    """The blocks of one run of `build`, and what their modules held before it."""

    footprint: Footprint
    has_failed = False
    repeated_writes = 0
    """The uses of state outside modules that each call repeats, although nothing reads it."""

    def __init__(self, blocks: list[ModuleBlock], watcher: Watcher) -> None:
        self._blocks, self.watcher = blocks, watcher
        self._attributes = [dict(vars(block._block_origin)) for block in blocks]
        self._buffers = [dict(block._block_origin._buffers) for block in blocks]
        self._containers = [
            (value, copy.copy(value))
            for attributes in self._attributes
            for name, value in attributes.items()
            if isinstance(value, (list, dict, set)) and name not in torch_internals.MODULE_TABLES
        ]
        self.carried: list[Location] = []
        """The locations that pass a tensor to the next step."""
        self.logs: dict[Location, _Carrier] = {}
        """The locations outside modules in which each call leaves tensors for the program."""
        self.unused: set[int] = set()
        """The ids of the tensors that were in the carried locations, and that no op has read."""

    def refuse_float_check(self) -> None:
        """A float that the step computes would fail `type(x) is float`."""
        if line := self.watcher.exact_type_check({"float"}):
            raise JobError(
                f"{line} may ask for the exact type of a float from item(), which only stands for "
                "one in `build`: use isinstance there, or take float(tensor)"
            )

    def find_logs(self, writes: int) -> None:
        """Find the tensors that `build` has left, by one of these uses, and does not read again."""
        for usage in (usage for usage in self._outputs if usage.use & writes):
            at, now = usage.location, usage.location.get()
            if at.key is None and usage.use == Use.APPEND:
                owner: Any = at.owner
                at = Location(owner, None, at.label, now[len(at.before) :].copy, owner.extend)
            elif at.key is None:
                continue
            with contextlib.suppress(JobError):  # An object that a graph cannot return.
                if holds_proxy(at.get()) and (carrier := _Carrier(at)).lazy_tensors:
                    self.logs[usage.location] = carrier

    def rebound_buffers(self) -> list[Assignment]:
        """List what the step is to assign: buffers, and attributes that the next step reads."""
        found: list[Assignment] = []
        for location, carrier in [*((at, _Carrier(at)) for at in self.carried), *self.logs.items()]:
            found += [
                Assignment(carrier, location.label, tensor) for tensor in carrier.lazy_tensors
            ]
        for block, before in zip(self._blocks, self._buffers, strict=True):
            for name, buffer in block._block_origin._buffers.items():
                if name not in before:
                    raise JobError(f"register {_path(block, name)} before the graph is built")
                if buffer is not before[name]:
                    found.append(Assignment(block._block_origin, name, buffer))
        return found

    def write_rebound_buffers(self, recorder: Recorder) -> list[Assignment]:
        """Turn each rebinding into a write in place, which the next micro-batch sees.

        That leaves the step nothing to assign, so the list is empty.
        """
        # Loss terms in a list are consumed by their backward, so no later micro-batch reads them.
        self.carried = [
            at for at in self.carried if at.key is not None or not _requires_grad(at.get())
        ]
        if self.carried:
            raise _not_carried(self.carried[0].label, "keeps a tensor for the next micro-batch")
        rebound = self.rebound_buffers()
        before: dict[object, dict[str, torch.Tensor | None]] = {
            b._block_origin: old for b, old in zip(self._blocks, self._buffers, strict=True)
        }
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

    def find_carried_tensors(self, recorder: Recorder, keeps_caches: bool) -> None:
        """Find the locations that pass a tensor to the next step, and refuse those that cannot.

        Without `keeps_caches`, a tensor that is the same at every step is not passed on.
        """
        every = self.watcher.usages()
        for location in (usage.location for usage in every):
            if _stands_for(location.get(), location.before, recorder):
                location.put(location.before)  # As after `total += x`, which has written to it.
        usages = [u for u in every if u.use & Use.READ and u.location.has_changed()]
        self._outputs = [usage for usage in every if is_output(usage)]
        for location in (usage.location for usage in usages):
            old = location.before
            if isinstance(old, torch.Tensor) and _is_computed_from(location.get(), old, recorder):
                raise _not_carried(location.label, "is assigned a value made from its last one")
        read = list(_read_by_next_step(usages))
        carried = [at for at in read if _differs_by_step(at.get(), recorder)]
        grown = [at for at in read if keeps_caches and _is_replaced(at, recorder)]
        # A cache stays whole: the code that has replaced its length has replaced its table too.
        growers = {code for usage in usages if usage.location in grown for code in usage.writers}
        parts = [usage.location for usage in usages if usage.writers & growers]
        grown += [at for at in parts if _is_unrelated(at.get(), at.before, recorder)]
        carried = [*dict.fromkeys(carried + grown)]
        whole = {id(location.owner) for location in carried if location.key is None}
        self.carried = [at for at in carried if at.key is None or id(at.owner) not in whole]
        staying = {id(x) for x in _tensors_in([location.get() for location in carried])}
        before = _tensors_in([location.before for location in carried])
        self.unused = {id(x) for x in before if not recorder.has_captured(x)} - staying

    def lazy_attributes(self) -> list[dict[str, object]]:
        """Return, for each block, the attributes to which `forward` has assigned a proxy."""
        return [
            {
                name: value
                for name, value in (vars(block._block_origin) | block._block_assigned).items()
                if value is not before.get(name) and holds_proxy(value)
            }
            for block, before in zip(self._blocks, self._attributes, strict=True)
        ]

    def restore_modules(self) -> None:
        """Take lazy tensors out of the modules. One left in a cache would break eager calls."""
        for block, attributes, buffers in zip(
            self._blocks, self._attributes, self._buffers, strict=True
        ):
            own = vars(block._block_origin)
            refill(own["_buffers"], buffers)
            for name in [n for n, value in own.items() if value is not attributes.get(n)]:
                if holds_proxy(own[name]):
                    del own[name]
                    own.update({name: attributes[name]} if name in attributes else {})
        for container, original in self._containers:
            if not is_equivalent(container, original) and holds_proxy(container):
                refill(container, original)


class Modes:
    """The train or eval modes that one graph sees: the modules' own, or those of its first call."""

    def __init__(self) -> None:
        self._first: dict[torch.nn.Module, bool] = {}
        self._seen: dict[torch.nn.Module, bool] = {}
        """As `_first`, but with any mode that was set on the graph's own blocks."""
        self._kept: Mapping[torch.nn.Module, bool] = {}
        """Empty while the graph follows `train()` and `eval()`."""
        self.always_follows = False
        """True for a traced training step, whose loop switches the modes as for eager code."""

    def of(self, modules: Iterable[torch.nn.Module]) -> list[bool]:
        kept = self._kept
        return [kept.get(m, m.training) for m in modules] if kept else [m.training for m in modules]

    def note_first_call(
        self, modules: Iterable[torch.nn.Module], blocks: Iterable[ModuleBlock], keep: bool
    ) -> None:
        """Note the modes. Two graphs that start with a module in different modes keep theirs."""
        self._first = {module: module.training for module in modules}
        self._seen = dict(self._first)
        for block in blocks:
            self._seen[block._block_origin] = block.training
            block._block_settings._in_modes = self.applied
        if self._conflicting():
            collect_all()  # The other graph may have been dropped.
        conflicting = self._conflicting()
        for graph in (self, *conflicting) if conflicting or keep else ():
            graph._kept = {} if graph.always_follows else graph._first
        _all_modes.add(self)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the modules in the modes that this graph keeps, while `build` runs."""
        present = {module: module.training for module in self._kept}
        try:
            for module, mode in self._kept.items():
                module.training = mode
            yield
        finally:
            for module, mode in present.items():
                module.training = mode

    @contextlib.contextmanager
    def evaluating(self, roots: Iterable[torch.nn.Module]) -> Iterator[None]:
        """Put these modules and their parts in eval mode, whichever modes this graph keeps."""
        modes = {part: part.training for root in roots for part in root.modules()}
        kept, self._kept = self._kept, {}
        try:
            for module in modes:
                module.eval()
            yield
        finally:
            self._kept = kept
            for module, mode in modes.items():  # A module may do more in `train` than set its flag.
                module.train(mode)
            for module, mode in modes.items():
                module.training = mode

    def _conflicting(self) -> list[Modes]:
        own = self._seen.items()
        return [g for g in _all_modes if any(g._seen.get(m, mode) != mode for m, mode in own)]


class _Carrier:
    """Collects a step's outputs through `setattr`, and writes them to a carried location."""

    lazy_tensors: list[torch.Tensor]

    def __init__(self, location: Location) -> None:
        tensors: list[torch.Tensor] = []
        try:
            structure = _flatten_new(location, tensors)
        except GraphArgumentError:
            raise _not_carried(location.label, "keeps an object for the next step") from None
        vars(self).update(
            lazy_tensors=tensors, _put=location.put, _structure=structure, _arrived=[]
        )

    def __setattr__(self, name: str, tensor: torch.Tensor) -> None:
        own = vars(self)
        own["_arrived"].append(tensor)
        if len(own["_arrived"]) == len(self.lazy_tensors):
            own["_put"](nest.rebuild(own["_structure"], iter(own["_arrived"])))
            own["_arrived"].clear()


def _flatten_new(location: Location, tensors: list[torch.Tensor]) -> nest.Structure:
    """Like `nest.flatten`, but a container's items without a lazy tensor are kept whole."""
    value = location.get()
    if location.key is not None:
        return nest.flatten(value, tensors)
    keys, items = (tuple(value), value.values()) if isinstance(value, dict) else (None, value)
    parts = [
        nest.flatten(item, tensors) if holds_proxy(item) else nest.Constant(type(item), item)
        for item in items
    ]
    return nest.Container(type(value), keys, tuple(parts))


def _prepare(block: ModuleBlock) -> None:
    """Give a block the hooks and the tables of tensors that it has while `build` runs."""
    own, origin = vars(block), block._block_origin
    follow_origin(block)
    # The buffers' table is the module's own, so that a rebinding is seen through both.
    own["_parameters"] = TensorTable(dict(origin._parameters), own["_parameters"])
    own["_buffers"] = TensorTable(origin._buffers, own["_buffers"])
    block._block_settings._scope = None


def _has_new_hooks(block: ModuleBlock) -> bool:
    tables = (
        (name, table) for name, table in vars(block).items() if name in torch_internals.MODULE_HOOKS
    )
    return any(table.keys() - vars(block._block_origin).get(name, {}) for name, table in tables)


def _read_by_next_step(usages: list[Usage]) -> Iterator[Location]:
    """Of the locations that `build` reads and changes, yield those whose new value it may read."""
    counters = [u for u in usages if u.is_input and u.use & (Use.COUNT | Use.UPDATE)]
    # Code that sets a flag along with a tensor, as for `if self.first:`, reads the tensor later.
    flags = [u for u in usages if u.is_input and u not in counters]
    flagging = {code for u in flags if not holds_proxy(u.location.get()) for code in u.writers}
    for usage in usages:
        if usage.location.key is None:  # With a counter, each step may fill another item.
            stays = bool(counters) or usage.use & (Use.APPEND | Use.CLEAR) == Use.APPEND
        else:
            stays = bool(usage.writers & flagging)
        if stays or usage.is_read_first:
            yield usage.location


def _requires_grad(value: object) -> bool:
    return all(x.requires_grad for x in proxies_in(value) if isinstance(x, LazyTensor))


def _tensors_in(values: object) -> list[torch.Tensor]:
    return [x for x in torch_internals.tree_flatten(values)[0] if isinstance(x, torch.Tensor)]


def _differs_by_step(value: object, recorder: Recorder) -> bool:
    """Tell whether a value holds a tensor made from inputs, or a detached one from weights."""
    if not (tensors := [x for x in proxies_in(value) if isinstance(x, LazyTensor)]):
        return False
    inputs = {feed.value for feed in recorder.feeds if feed.kind == "input"}
    if _dependents(inputs, recorder) & {t._value for t in tensors}:
        return True
    detached = {t._value for t in tensors if not t.requires_grad}
    updates = (op for op in recorder.ops if isinstance(op.action, Update))
    trained = {*recorder.gradients(), *(value for op in updates for value in op.inputs)}
    return bool(detached and _dependents(trained, recorder) & detached)


def _is_replaced(location: Location, recorder: Recorder) -> bool:
    """Tell whether a tensor has filled a cache, or replaced what was there, as when one grows.

    Later steps may depend on the sizes that it was made for, even with other inputs.
    """
    return _is_unrelated(location.get(), location.before, recorder)


def _is_unrelated(new: object, old: object, recorder: Recorder) -> bool:
    """Tell whether `new` is a lazy tensor that needs no gradient and is not made from `old`."""
    if not isinstance(new, LazyTensor) or new.requires_grad:
        return False
    sources = {value for value, tensor in recorder.bound.items() if tensor is old}
    return not (sources and new._value in _dependents(sources, recorder))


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


def _stands_for(new: object, old: object, recorder: Recorder) -> bool:
    """Tell whether `new` is the lazy tensor of the captured tensor `old`."""
    return (
        isinstance(old, torch.Tensor) and recorder.has_captured(old) and recorder.lazy(old) is new
    )


def _is_computed_from(new: object, real: torch.Tensor, recorder: Recorder) -> bool:
    """Tell whether `new` depends on a captured tensor, and is more than a view or a cast of it."""
    if not isinstance(new, LazyTensor) or not recorder.has_captured(real):
        return False
    if recorder.lazy(real) is new:
        return False
    same = {value for value, tensor in recorder.bound.items() if tensor is real}
    computed: set[Value] = set()
    for op in recorder.ops:
        if not computed.isdisjoint(op.inputs):
            computed.update(op.outputs)
        elif not same.isdisjoint(op.inputs):
            keeps = op.call is None or op.call.op.is_view or op.call.op is _CAST
            (same if keeps else computed).update(op.outputs)
    return new._value in computed
