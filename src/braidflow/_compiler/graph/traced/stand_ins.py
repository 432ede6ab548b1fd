"""While a traced function is recorded, stand in for the calls of a training loop.

`optimizer.step()`, `scheduler.step()` and the like become events of a `Script`, which each call of
the graph carries out on the real objects. Those are as they were when the recording ends.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder
from braidflow._base.errors import GraphSetupError, JobError
from braidflow._checkpoint.plain_state import load_scheduler, scheduler_state
from braidflow._compiler.graph.blocks import ModuleBlock, blocks_in
from braidflow._compiler.graph.guards.footprint import Footprint
from braidflow._compiler.graph.guards.locations import Location, StandIn, entry_location
from braidflow._compiler.graph.guards.watcher import Watcher
from braidflow._compiler.graph.traced.roster import Roster, RosterChanged, is_stepped
from braidflow._compiler.graph.traced.script import EVENT, RENEWAL, Event, Script
from braidflow._compiler.ir.job import Feed, Update, Value
from braidflow._compiler.passes.gradients import all_finite
from braidflow._compiler.runtime.executable import variable_traits
from braidflow._compiler.trace.capture import Capture
from braidflow._compiler.trace.lazy_floats import LazyFloat
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._compiler.trace.recorder import map_tensors
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.wrapper import layout_of, spec_of


class _Method(StandIn, functools.partial[Any]):
    pass


class _Groups(StandIn, tuple[Any, ...]):
    pass


@contextlib.contextmanager
def _attributes(owner: object, **values: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


@contextlib.contextmanager
def calling_blocks(roots: Sequence[ModuleBlock]) -> Iterator[None]:
    """Have a call of a module go to its block, which has its name, stage and other settings."""
    with contextlib.ExitStack() as stack:
        for block in reversed([block for root in roots for block in blocks_in(root)]):
            override = {torch_internals.CALL_OVERRIDE: _Method(_call_block, block)}
            stack.enter_context(_attributes(block._block_origin, **override))
        yield


def _call_block(block: ModuleBlock, /, *args: object, **kwargs: object) -> object:
    if active_recorder() is None:
        return torch_internals.call_module(block._block_origin, args, kwargs)
    return block(*args, **kwargs)


class StandIns:
    """The stand-ins of one recording. Use `in_place` around it, and `recording` within that."""

    def __init__(self, roster: Roster, roots: Sequence[ModuleBlock], is_cut: bool) -> None:
        """`is_cut` says that the function sees one micro-batch."""
        self.script, self._roster, self._is_cut = Script(), roster, is_cut
        self._modules = [part for root in roots for part in root._block_origin.modules()]
        self._modes = [module.training for module in self._modules]
        params = (param for root in roots for param in root._block_origin.parameters())
        with torch_internals.no_torch_functions():
            self._earlier = {id(p): (p, p.grad) for p in params}
        """Each parameter with its gradient from before the call, until the function uses that."""
        self._known = set(self._earlier)
        self._feeds: dict[int, Value] = {}
        self._groups: dict[Optimizer, list[_Group]] = {}
        self._rehearsed: dict[LRScheduler, object] = {}
        self._unknown: set[int] = set()
        """The ids of the schedulers that could not be rehearsed, for lack of their metric."""
        self._is_rehearsing = False
        self._unscaled: dict[tuple[GradScaler, Optimizer], torch.Tensor] = {}
        self.options_read: list[Location] = []
        self.unrepeatable: str | None = None

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:

            def stand_in(owner: Any, **methods: Callable[..., object]) -> None:
                bound = {name: _Method(method, owner) for name, method in methods.items()}
                stack.enter_context(_attributes(owner, **bound))

            stack.enter_context(self._for_all_modules())
            for optimizer in self._roster.of_kind(Optimizer):
                groups = [_Group(self, optimizer, n) for n in range(len(optimizer.param_groups))]
                self._groups[optimizer] = groups
                stack.enter_context(_attributes(optimizer, param_groups=_Groups(groups)))
                stand_in(optimizer, step=self._step, zero_grad=self._zero_grad)
            for scheduler in self._roster.of_kind(LRScheduler):
                stand_in(scheduler, step=self._step_scheduler)
            for scaler in self._roster.of_kind(GradScaler):
                stand_in(scaler, scale=self._scale, unscale_=self._unscale)
                stand_in(scaler, step=self._step_scaled, update=self._update_scale)
            yield

    @contextlib.contextmanager
    def _for_all_modules(self) -> Iterator[None]:
        usual = torch.nn.Module.zero_grad

        def zero_grad(module: Any, set_to_none: bool = True) -> None:
            params = [*getattr(module, "_block_origin", module).parameters()]
            if active_recorder() is None or any(isinstance(each, LazyTensor) for each in params):
                return usual(module, set_to_none)
            self._clear(params, set_to_none)

        type.__setattr__(torch.nn.Module, "zero_grad", zero_grad)
        try:
            yield
        finally:
            type.__setattr__(torch.nn.Module, "zero_grad", usual)

    @contextlib.contextmanager
    def recording(self, capture: Capture, watcher: Watcher) -> Iterator[None]:
        self._capture, self._recorder, self._objects = capture, capture.recorder, watcher.objects
        capture.before_backward, capture.before_grad = self._require_trainable, self._use_gradient
        watcher.on_loop_call = self._meet
        try:
            yield
        finally:
            capture.before_grad = watcher.on_loop_call = None
            self.undo_rehearsals()

    def _meet(self, owner: Any, method: str) -> None:
        """The function has entered a method that should have had a stand-in."""
        if not is_stepped(owner):
            return
        if self._roster.add([(self._objects.label(owner), owner)]):
            raise RosterChanged
        raise JobError(
            f"a traced function must call {method}() on the {type(owner).__name__} itself, and not "
            "through its class or a method that was looked up earlier"
        )

    @property
    def trains(self) -> bool:
        """Whether the function has done anything that needs a script."""
        return bool(self.script.events or self._capture.losses or self.script.gradients.dropped)

    def end(self, outputs: Sequence[torch.Tensor]) -> Script:
        """Add the last event, and return the script."""
        use, gradients = self.script.gradients, self._recorder.gradients()
        use.left = [self._recorder.bound[variable] for variable in gradients]
        self._mark(Event(), outputs, gradients)
        return self.script

    def undo_rehearsals(self) -> None:
        """Put the schedulers back as they were, and the modules' modes too."""
        with torch_internals.real_tensors():
            for scheduler, state in self._rehearsed.items():
                with self._on_copies(scheduler):
                    load_scheduler(scheduler, state)
        modes = zip(self._modules, self._modes, strict=True)
        self._switched = {m: m.training for m, before in modes if m.training != before}
        for module, now in self._switched.items():
            module.training = not now

    def complete(self, footprint: Footprint) -> None:
        """Add what the function has read and changed, where the watcher could not see it."""
        if read := footprint.guards.owners().intersection(map(id, self._rehearsed)):
            if read & self._unknown:
                raise JobError("a scheduler's state depends on its metric: read it after the call")
            self.unrepeatable = "it reads a scheduler that it steps; do so outside the function"
        footprint.unrepeatable = footprint.unrepeatable or self.unrepeatable
        footprint.guards = footprint.guards.extended(self.options_read)
        footprint.effects += [
            functools.partial(setattr, module, "training", mode)
            for module, mode in self._switched.items()
        ]

    # Events.

    def _mark(
        self,
        event: Event,
        reads: Sequence[torch.Tensor] = (),
        gradients: dict[Value, LazyTensor] | None = None,
        changed: Sequence[LazyTensor] = (),
    ) -> None:
        recorder, events, gradients = self._recorder, self.script.events, gradients or {}
        if any(group.was_changed_directly() for each in self._groups.values() for group in each):
            raise JobError(
                "a traced function must reach a parameter group that it changes through "
                "optimizer.param_groups"
            )
        event.reads = tuple(map(recorder.value, reads))
        event.gradients = {variable: grad._value for variable, grad in gradients.items()}
        event.changes |= frozenset(map(self._feed_of, changed))
        recorder.append(Update(EVENT, len(events)), [*reads, *gradients.values()], [])
        if changed:
            renewed = [replace(tensor._value) for tensor in changed]
            recorder.append(Update(RENEWAL, len(events)), changed, renewed)
            for tensor, value in zip(changed, renewed, strict=True):
                tensor._become(value)
            # As in eager code, a backward pass that has saved the old values then fails.
            torch.autograd.graph.increment_version(changed)
        events.append(event)

    def defer(
        self,
        subject: object,
        function: Callable[..., object],
        *args: Any,
        changed: Sequence[LazyTensor] = (),
    ) -> None:
        """Have each call of the graph call a function here, with real values for lazy ones."""
        reads = [x._as_tensor() if type(x) is LazyFloat else x for x in filter(_is_lazy, args)]
        kinds = [type(x) if _is_lazy(x) else None for x in args]
        plain = [None if _is_lazy(x) else _as_number(x) for x in args]

        def action(*tensors: torch.Tensor) -> None:
            wholes = (x._whole() if isinstance(x, GlobalTensor) else x for x in tensors)
            real = [
                x if kind is None else next(wholes).item() if kind is LazyFloat else next(wholes)
                for x, kind in zip(plain, kinds, strict=True)
            ]
            function(*real)

        if self._is_cut and reads and not isinstance(subject, GradScaler):
            raise GraphSetupError(
                "with exact=False, a tensor cannot go to an optimizer or scheduler"
            )
        with torch.no_grad():
            self._mark(Event(subject, action=action), [x.clone() for x in reads], None, changed)

    def _step(
        self, optimizer: Optimizer, closure: object = None, *, flag: torch.Tensor | None = None
    ) -> None:
        if closure is not None:
            raise JobError("a graph's optimizer takes no closure: call backward(), and then step()")
        trainer, lazy = self._roster.trainer_of(optimizer), self._with_gradients(optimizer)
        if any(param._data_assigned for param in lazy):
            raise JobError("a traced function cannot assign `.data` before step(): use copy_()")
        found = self._recorder.gradients()
        gradients = {variable: found[variable] for variable in map(self._feed_of, lazy)}
        with torch_internals.no_torch_functions():
            trainable = [param for param in self._parameters(optimizer) if param.requires_grad]
        owned = frozenset(self._feed_of(self._recorder.lazy(param)) for param in trainable)
        event = Event(optimizer, trainer, changes=owned)
        self._mark(event, [] if flag is None else [flag], gradients, lazy)

    def _step_scheduler(self, scheduler: LRScheduler, *args: Any, **kwargs: Any) -> None:
        if self._is_rehearsing:  # It is a part of another scheduler.
            return type(scheduler).step(scheduler, *args, **kwargs)
        args = inspect.signature(type(scheduler).step).bind(scheduler, *args, **kwargs).args[1:]
        self.defer(self._optimizer_of(scheduler), lambda *real: scheduler.step(*real), *args)
        self.rehearse_step(scheduler, args)

    def rehearse_step(self, scheduler: LRScheduler, args: Sequence[Any]) -> None:
        """Step a scheduler on copies of the groups, for a function that goes on to read a rate."""
        is_known = not any(map(_is_lazy, args))
        with torch_internals.real_tensors():
            for group in self._groups[self._optimizer_of(scheduler)]:
                group.note_scheduler_step(is_known)
            with self._on_copies(scheduler):
                if scheduler not in self._rehearsed:
                    self._rehearsed[scheduler] = scheduler_state(scheduler)
                if is_known:
                    scheduler.step(*map(_as_number, args))
                else:
                    self._unknown.add(id(scheduler))

    def _optimizer_of(self, scheduler: LRScheduler) -> Optimizer:
        """Return the one that has the groups, also if the scheduler was given a wrapper of it."""
        if isinstance(group := scheduler.optimizer.param_groups[0], _Group):
            return group.optimizer
        if is_stepped(scheduler.optimizer) and self._roster.add(
            [("optimizer", scheduler.optimizer)]
        ):
            raise RosterChanged
        raise JobError("a traced function must step an optimizer before that optimizer's scheduler")

    @contextlib.contextmanager
    def _on_copies(self, scheduler: LRScheduler) -> Iterator[None]:
        optimizer = self._optimizer_of(scheduler)
        copies = [group.copy for group in self._groups[optimizer]]
        self._is_rehearsing = True
        try:
            with (
                _attributes(optimizer, param_groups=copies),
                warnings.catch_warnings(action="ignore"),
            ):
                yield
        finally:
            self._is_rehearsing = False

    # Gradients.

    def _feed_of(self, lazy: torch.Tensor) -> Value:
        if id(lazy) not in self._feeds:
            self._feeds = {id(each): value for value, each in self._recorder.fed.items()}
        return self._feeds[id(lazy)]

    def _require_trainable(self, params: Iterable[torch.Tensor] = ()) -> None:
        """Start again if the graph lacks a parameter that is in use, or did not know it trains."""
        with torch_internals.no_torch_functions():
            used = [x for x in self._recorder.bound.values() if x.requires_grad and x.is_leaf]
        missing = {id(x): x for x in (*used, *params) if id(x) not in self._known}
        found: list[tuple[str, object]] = []
        for module in self._objects.modules() if missing else ():
            if any(id(param) in missing for param in module.parameters()):
                found.append((self._objects.label(module), module))
        found += [("parameter", param) for param in missing.values()]
        if self._roster.add(found) | self._roster.note_training():
            raise RosterChanged

    def _with_gradients(self, optimizer: Optimizer) -> list[LazyTensor]:
        """Return the lazy tensors of the optimizer's parameters that have a gradient by now."""
        self._require_trainable(params := self._parameters(optimizer))
        for param in params:
            self._take_earlier(param)
        recorder, found = self._recorder, self._recorder.gradients()
        lazy = [recorder.lazy(param) for param in params if recorder.has_captured(param)]
        return [param for param in lazy if self._feed_of(param) in found]

    def _use_gradient(self, lazy: torch.Tensor, is_assigned: bool) -> None:
        """The function reads or assigns `lazy.grad`."""
        recorder = self._recorder
        if id(lazy) in self._feeds or any(lazy is each for each in recorder.fed.values()):
            param = recorder.bound.get(self._feed_of(lazy))
            if param is not None:
                self._drop_earlier(param) if is_assigned else self._take_earlier(param)

    def _drop_earlier(self, param: torch.Tensor) -> torch.Tensor | None:
        if id(param) not in self._earlier:
            return None
        self.script.gradients.dropped.append(param)
        return self._earlier.pop(id(param))[1]

    def _take_earlier(self, param: torch.Tensor) -> None:
        """Add the gradient that earlier calls have left. Until now, only `backward` added to it."""
        if id(param) not in self._earlier:
            return
        recorder, use, earlier = self._recorder, self.script.gradients, self._drop_earlier(param)
        with torch_internals.no_torch_functions(), torch.no_grad():
            use.read.append(param)
            use.traits += variable_traits([earlier])
            if earlier is None:
                return
            value = Value(spec_of(earlier), layout_of(earlier))
            fed = recorder.feed(Feed(f"EarlierGradient-{len(use.fed)}", "free", value))
            use.fed[value], lazy = param, recorder.lazy(param)
            lazy.grad = fed.clone() if lazy.grad is None else lazy.grad + fed

    def _parameters(self, optimizer: Optimizer) -> list[torch.Tensor]:
        return [param for group in self._groups[optimizer] for param in group["params"]]

    def _zero_grad(self, optimizer: Optimizer, set_to_none: Any = None) -> None:
        if set_to_none is None:  # OneFlow's optimizers have another default than PyTorch's.
            default = inspect.signature(type(optimizer).zero_grad).parameters.get("set_to_none")
            set_to_none = default is None or default.default
        self._clear(self._parameters(optimizer), set_to_none)

    def _clear(self, params: list[torch.Tensor], set_to_none: bool) -> None:
        self._require_trainable(params)
        recorder = self._recorder
        recorder.gradients()  # This collects any that an `autograd.Function` has left.
        for param in params:
            self._drop_earlier(param) if set_to_none else self._take_earlier(param)
            with torch_internals.no_torch_functions():
                if recorder.has_captured(param) and (lazy := recorder.lazy(param)).grad is not None:
                    lazy.grad = None if set_to_none else torch.zeros_like(lazy)

    # `torch.amp.GradScaler`. Its scale is a feed, and its bookkeeping happens in events.

    def _scale_of(self, scaler: GradScaler, device: torch.device | None = None) -> LazyTensor:
        with torch_internals.real_tensors():
            scale = torch_internals.loss_scale(scaler, device)
        return self._recorder.capture(scale, "constant")

    def _scale(self, scaler: GradScaler, outputs: Any) -> Any:
        outputs = outputs if isinstance(outputs, (torch.Tensor, list, tuple)) else [*outputs]
        return map_tensors(lambda x: x * self._scale_of(scaler, x.device).to(x.device), outputs)

    def _unscale(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        if self._roster.add([("optimizer", optimizer)]):
            raise RosterChanged
        if (scaler, optimizer) in self._unscaled:
            raise RuntimeError("unscale_() has already been called on this optimizer")
        grads: list[Any] = [param.grad for param in self._with_gradients(optimizer)]
        if not grads or any(grad.dtype == torch.float16 for grad in grads):
            raise ValueError("a GradScaler needs gradients, and none of them in float16")
        self.defer(scaler, torch_internals.require_unused_scaler, scaler, optimizer)
        with torch.no_grad(), torch_internals.no_autocast():
            inverse = self._scale_of(scaler).double().reciprocal().float()
            for grad in grads:
                grad.mul_(inverse)
            flag = self._unscaled[scaler, optimizer] = all_finite(grads)
        self.defer(scaler, torch_internals.note_unscaled, scaler, optimizer, flag)

    def _step_scaled(self, scaler: GradScaler, optimizer: Optimizer, closure: Any = None) -> None:
        if (scaler, optimizer) not in self._unscaled:
            self._unscale(scaler, optimizer)
        self._step(optimizer, closure, flag=self._unscaled[scaler, optimizer])
        self.defer(scaler, torch_internals.note_scaled_step, scaler, optimizer)

    def _update_scale(self, scaler: GradScaler, new_scale: Any = None) -> None:
        self._unscaled = {key: flag for key, flag in self._unscaled.items() if key[0] is not scaler}
        scale = self._scale_of(scaler)
        self.defer(scaler, lambda new: scaler.update(new), new_scale, changed=[scale])


class _Group(StandIn, MutableMapping[str, Any]):
    """Stands in for a parameter group, so that the step depends only on the options it reads."""

    def __init__(self, stand_ins: StandIns, optimizer: Optimizer, number: int) -> None:
        self._stand_ins, self.optimizer, self._number = stand_ins, optimizer, number
        self._real = optimizer.param_groups[number]
        self._first, self.copy = dict(self._real), copy.copy(self._real)
        self._written: set[str] = set()
        self._is_scheduled, self._is_known = False, True

    def was_changed_directly(self) -> bool:
        return any(self._first.get(key) is not value for key, value in self._real.items())

    def note_scheduler_step(self, is_known: bool) -> None:
        self._is_scheduled, self._is_known = True, self._is_known and is_known
        tensors = {key: x.clone() for key, x in self.copy.items() if isinstance(x, torch.Tensor)}
        self.copy.update(tensors)  # A scheduler writes to these in place.

    def __getitem__(self, key: str) -> Any:
        stand_ins, optimizer, number = self._stand_ins, self.optimizer, self._number
        if key != "params" and self._is_scheduled:
            if not self._is_known:
                raise JobError(f"{key!r} depends on a scheduler's metric: read it after the call")
            stand_ins.unrepeatable = f"it reads {key!r} after a scheduler's step; do so outside"
        elif key != "params" and key not in self._written:

            def get() -> object:  # Loading a state replaces the groups.
                return optimizer.param_groups[number].get(key)

            location = entry_location(self._real, self._real, key, f"the option {key!r}")
            location.get, location.before = get, self._first.get(key)
            stand_ins.options_read.append(location)
        return self.copy[key]

    def __setitem__(self, key: str, value: object) -> None:
        if key == "params" or key.startswith("clip_grad"):
            raise JobError(f"a traced function cannot assign a group's {key!r}")
        optimizer, number = self.optimizer, self._number

        def assign(real: Any) -> None:
            optimizer.param_groups[number][key] = real.item() if torch.is_tensor(real) else real

        self._stand_ins.defer(optimizer, assign, value)
        self._written.add(key)
        self.copy[key] = value

    def __delitem__(self, key: str) -> None:
        raise JobError(f"a traced function cannot delete a group's {key!r}")

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy)

    def __len__(self) -> int:
        return len(self.copy)

    # As in OneFlow's groups.
    parameters = property(lambda self: self["params"])
    options = property(lambda self: self)


def _is_lazy(value: object) -> bool:
    return type(value) is LazyFloat or isinstance(value, torch.Tensor)


def _as_number(value: Any) -> Any:
    """Fix a symbolic size, which an event could not work out again."""
    return int(value) if isinstance(value, int) and type(value) not in (int, bool) else value
