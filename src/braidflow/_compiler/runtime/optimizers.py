"""An executable's link to the user's optimizers, schedulers and loss scale.

They own their state, and the executable works on it in place. An optimizer whose formula braidflow
knows is updated inside the plan. Any other is given its gradients, and steps eagerly after it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError, GraphSetupError
from braidflow._base.watch import NEVER, Watch, attributes, current
from braidflow._checkpoint.restoring import LoadPlan
from braidflow._compiler.ir.options import Group
from braidflow._compiler.runtime.binding import StepUpdates
from braidflow._eager.optim import muon
from braidflow._eager.optim.gradients import GradScaler, StaticGradScaler
from braidflow._eager.optim.offload import OFFLOADING
from braidflow._eager.optim.optimizer import CLIP_OPTIONS, clip_settings, refuse_misspelt_options
from braidflow._eager.optim.slots import follow_parameters
from braidflow._eager.optim.standard import Stepper, stepper_for
from braidflow._eager.optim.updates import GroupUpdate, count_steps
from braidflow._tensor.comm import world
from braidflow._tensor.comm.transport import untagged
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.wrapper import layout_of, local_piece

TrainerTraits = tuple[bool, tuple[tuple[tuple[int, ...], tuple[float, float] | None], ...]]
"""Whether there are step hooks, and each group's parameter ids and clipping."""

_update_counts: weakref.WeakKeyDictionary[torch.optim.Optimizer, _UpdateCount]
_update_counts = weakref.WeakKeyDictionary()


@dataclass
class _UpdateCount:
    """The updates of one optimizer, in eager code and in all graphs."""

    value: int = 0
    leads: dict[int, tuple[int, object, object]] = field(default_factory=dict)
    """What `Trainer._scheduler_lead` gave after the latest update, by the scheduler's id."""

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> _UpdateCount:
        if optimizer not in _update_counts:
            count = _update_counts[optimizer] = cls()
            torch_internals.add_own_step_hook(count.add_one, optimizer)
        return _update_counts[optimizer]

    def add_one(self, *_: object) -> None:
        self.value += 1


@dataclass
class Trainer:
    """An optimizer with its scheduler, as given to `add_optimizer`.

    Each update is followed by a step of the scheduler. OneFlow's layer has a subclass that differs.
    """

    optimizer: torch.optim.Optimizer
    scheduler: Any
    steps: int = 0
    spare_slots: dict[int, dict[str, Callable[[], object]]] = field(default_factory=dict)
    """What makes the loaded slots of parameters that are in no group yet, by the parameter's id."""
    stepped_groups: int = 0
    """How many groups the optimizer had at the latest step."""

    def __post_init__(self) -> None:
        self._first_groups = len(self.optimizer.param_groups)
        self._updates = _UpdateCount.of(self.optimizer)
        self.watch = NEVER
        """Holds while `traits` gives what it gave last."""

    @property
    def _steps_scheduler(self) -> bool:
        return self.scheduler is not None and not needs_metric(self.scheduler)

    def has_added_groups_after(self, count: int) -> bool:
        """Whether the run has itself gone from `count` groups to more, and trained them."""
        return self._first_groups <= count < self.stepped_groups == len(self.optimizer.param_groups)

    def traits(self) -> TrainerTraits:
        """Return what a plan assumes. All other hyperparameters are read at each step."""
        if self.watch.holds():
            return self._traits
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        described = [(tuple(map(id, group["params"])), clip_settings(group)) for group in groups]
        self._traits: TrainerTraits = torch_internals.has_step_hooks(optimizer), tuple(described)
        reads, tables = torch_internals.step_hooks_watch(optimizer)
        reads += attributes([optimizer], "param_groups")
        reads += [current(group.get, "params") for group in groups]
        clipping = [current(group.get, key) for group in groups for key in CLIP_OPTIONS]
        tables += [groups, *(group["params"] for group in groups)]
        is_fixed = all(value is None or isinstance(value, (int, float)) for _, value in clipping)
        self.watch = Watch(reads + clipping, tables) if is_fixed else NEVER
        return self._traits

    def steps_done(self) -> int:
        """A flow optimizer also counts its steps in eager code and in other graphs."""
        return max(self.steps, getattr(self.optimizer, "_steps_done", 0))

    def own_schedule_step(self) -> int | None:
        """Return the schedule's step, if the scheduler itself does not stand at it."""
        return None

    def begin_call(self) -> None:
        """Do nothing. A subclass may set the groups' options for one call of a graph."""

    def end_call(self) -> None:
        """Undo `begin_call`, whether or not the call has made an update."""

    def step_eagerly(self) -> None:
        if muon.can_share_step(self.optimizer):
            muon.share_step(self.optimizer)
        else:
            self.optimizer.step()

    def after_update(self) -> None:
        self._updates.value += 1
        self.steps += 1
        self.stepped_groups = len(self.optimizer.param_groups)
        if self._steps_scheduler:
            self.scheduler.step()
            self._updates.leads[id(self.scheduler)] = self._scheduler_lead()

    def refuse_extra_scheduler_steps(self) -> None:
        """Raise if, since the latest update, the scheduler has taken steps without updates."""
        if (lead := self._updates.leads.get(id(self.scheduler))) is None:
            return
        (before, old_rates, old_groups), (now, rates, groups) = lead, self._scheduler_lead()
        if now > before and rates is old_rates is not None and groups is old_groups:
            self.forget_scheduler_position()
            raise GraphSetupError(
                f"{type(self.scheduler).__name__} is stepped twice: by the program, and after each "
                "update by the graph that has it as lr_sch. Remove the call of its step(), or "
                "leave lr_sch out of add_optimizer"
            )

    def forget_scheduler_position(self) -> None:
        self._updates.leads.pop(id(self.scheduler), None)

    def _scheduler_lead(self) -> tuple[int, object, object]:
        """Return the scheduler's steps less the updates, and two lists that a load replaces."""
        part, position = self.scheduler, None
        while True:
            if position is None:
                position = getattr(part, "last_step", getattr(part, "last_epoch", None))
            if (inner := torch_internals.first_inner_scheduler(part)) is None:
                lead = (position or 0) - self._updates.value
                return lead, getattr(part, "base_lrs", None), self.optimizer.param_groups
            part = inner


def checked_trainer(optim: object, lr_sch: object, kind: type[Trainer] = Trainer) -> Trainer:
    if not isinstance(optim, torch.optim.Optimizer):
        raise ArgumentError(f"add_optimizer takes an optimizer, not {type(optim).__name__}")
    if lr_sch is not None and getattr(lr_sch, "optimizer", None) is not optim:
        raise ArgumentError("lr_sch must be a scheduler of the optimizer that it is added with")
    closure = inspect.signature(type(optim).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ArgumentError(f"{type(optim).__name__} needs a closure, and a graph has none")
    return kind(optim, lr_sch)


class Updates:
    """One plan's link to the optimizers: `begin`, run the plan, `finish`."""

    def __init__(
        self,
        trainers: Sequence[Trainer],
        trained: Mapping[int, str],
        scale: LossScale | None,
        may_skip: bool = False,
    ) -> None:
        """`trained` has the name of each parameter with a gradient, by its id.

        `may_skip` says that the job itself decides whether to update, with no `scale`.
        """
        self._scale = scale if trainers and scale is not None and scale.is_dynamic else None
        self.may_skip = may_skip or self._scale is not None
        self.groups: list[Group] = []
        self.slots: dict[str, int] = {}
        """How many tensors of its own size the optimizer keeps beside each variable."""
        self._trainers = trainers
        self._planned: list[tuple[Stepper, list[_PlannedGroup]]] = []
        self._eager: list[tuple[Trainer, list[torch.Tensor]]] = []
        self.functions: list[Any] = []
        self._watch = NEVER
        for trainer in trainers:
            optimizer, stepper = trainer.optimizer, stepper_for(trainer.optimizer)
            planned, eager = [], []
            for index, group in enumerate(optimizer.param_groups):
                refuse_misspelt_options(group, optimizer.defaults)
                params = [p for p in group["params"] if id(p) in trained]
                if not params:
                    continue
                names = tuple(trained[id(p)] for p in params)
                algorithm = None if stepper is None else stepper.algorithm.name
                self.groups.append(Group(names, algorithm, clip_settings(group)))
                count = _count_slots(optimizer, stepper, group)
                for name, param in zip(names, params, strict=True):
                    self.slots[name] = count if param.is_cpu or optimizer not in OFFLOADING else 0
                if stepper is None:
                    eager += params
                else:
                    planned.append(_PlannedGroup(optimizer, stepper, index, params))
                self.functions.append(planned[-1] if stepper else None)
            if stepper is None:
                self._eager.append((trainer, eager))
            else:
                self._planned.append((stepper, planned))

    def share_out(self, shares: Mapping[str, Layout | None]) -> None:
        """Have the slots follow the rows that each rank updates, given by the variables' names."""
        for group, function in zip(self.groups, self.functions, strict=True):
            if function is not None:
                function.shares = [shares[name] for name in group.variables]

    def begin(self) -> StepUpdates:
        """Make sure that every slot exists, and return the functions that the plan calls."""
        for trainer in self._trainers:
            if trainer.scheduler is not None:
                trainer.refuse_extra_scheduler_steps()
        is_as_before = self._watch.holds()
        if not is_as_before:
            self._watch = NEVER  # In case a group is refused below.
        for stepper, groups in self._planned:
            if not is_as_before:
                stepper.notice_changes()
            for group in groups:
                is_as_before = group.prepare(stepper.next_step, is_as_before)
        if not is_as_before:
            self._watch = self._new_watch()
        for trainer, _ in self._eager:
            follow_parameters(trainer.optimizer, adopts_local=not trainer.steps)
        return StepUpdates(self.functions)

    def _new_watch(self) -> Watch:
        """Watch what the planned groups' slots come from: the optimizers' state, and the shards."""
        groups = [group for _, groups in self._planned for group in groups]
        reads = attributes(dict.fromkeys(group.optimizer for group in groups), "state")
        states: list[Any] = [state for _, state in reads]
        # To read the shard of a shared-out parameter would be to wait for it.
        params = [param for group in groups if not any(group.shares) for param in group.params]
        reads += attributes(params, "_local")
        return Watch(reads, [*states, *(slots for state in states for slots in state.values())])

    def finish(self, step: StepUpdates, grads: Iterator[torch.Tensor]) -> None:
        """Count the step, and take it for the optimizers that the plan does not hold."""
        was_finite = not self.may_skip or step.is_finite(local_piece(next(grads)))
        if self._scale is not None:
            self._scale.after_step(was_finite)
        if not was_finite:
            return
        for stepper, groups in self._planned:
            stepper.advance()
            for group in groups:
                if group.other_counts:
                    group.count_elsewhere()
        for trainer, params in self._eager:
            given = {id(param): next(grads) for param in params}
            # An `item()` in there reaches ranks outside the plan too, which lack its transfer tag.
            with _grads_replaced(trainer.optimizer, given), untagged():
                trainer.step_eagerly()
        for trainer in self._trainers:
            trainer.after_update()


class _PlannedGroup(GroupUpdate):
    """The update of one parameter group inside a plan, on the shards that this rank holds."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        stepper: Stepper,
        index: int,
        params: list[torch.Tensor],
    ) -> None:
        self.optimizer, self._stepper, self._index = optimizer, stepper, index
        self.params, self.algorithm = params, stepper.algorithm
        self.other_counts: list[torch.Tensor] = []
        self._slot_names: dict[str, float] | None = None
        self.shares: Sequence[Layout | None] = ()

    @functools.cached_property
    def _held(self) -> list[int]:
        """Known only after compiling, which may take a parameter to its stage."""
        layouts = map(layout_of, self.params)
        return [i for i, a in enumerate(layouts) if a is None or a.holds(world.get_rank())]

    def prepare(self, step: int, is_as_before: bool) -> bool:
        """Ready the update, and tell whether it has kept its slots.

        `is_as_before` says that the optimizer's state and the shards are the latest step's.
        """
        self.options, self.step = self.optimizer.param_groups[self._index], step
        names = self.algorithm.slots(self.options)
        if is_as_before and names == self._slot_names:
            return True
        self.slots = self._stepper.slots(self.options, self.params, self.shares)
        self._slot_names = names
        if len(self._held) < len(self.params):
            held = set(self._held)
            counts = self.slots.get("step", ())
            self.other_counts = [count for i, count in enumerate(counts) if i not in held]
            self.slots = {n: [column[i] for i in self._held] for n, column in self.slots.items()}
        return False

    def count_elsewhere(self) -> None:
        """Step counts are local tensors, so a rank also counts for other stages' parameters."""
        with torch_internals.no_torch_functions():
            count_steps(self.other_counts)


def _count_slots(optimizer: torch.optim.Optimizer, stepper: Stepper | None, group: Any) -> int:
    if algorithm := stepper.algorithm if stepper else getattr(optimizer, "_algorithm", None):
        return len(algorithm.slots(group).keys() - {"step"})
    if isinstance(optimizer, torch.optim.Muon):
        return 1
    return bool(group["momentum"]) if isinstance(optimizer, torch.optim.SGD) else 2  # A guess.


def require_own_parameters(trainers: list[Trainer], known: Mapping[int, str], graph: str) -> None:
    seen: set[int] = set()
    for trainer in trainers:
        for param in (p for group in trainer.optimizer.param_groups for p in group["params"]):
            if id(param) not in known:
                raise GraphSetupError(
                    f"an optimizer of {graph} has a parameter of shape {tuple(param.shape)} that "
                    "is in none of the graph's modules; assign its module to the graph"
                )
            if id(param) in seen:
                raise GraphSetupError(f"{known[id(param)]} is in two optimizers of {graph}")
            seen.add(id(param))


@contextlib.contextmanager
def steps_refused(trainers: list[Trainer]) -> Iterator[None]:
    def refuse(*args: object) -> None:
        raise GraphSetupError("`build` must not call step(): the graph does, once a call")

    with contextlib.ExitStack() as hooks:
        for trainer in trainers:
            hooks.enter_context(trainer.optimizer.register_step_pre_hook(refuse))
        yield


def needs_metric(scheduler: object) -> bool:
    return any(kind.__name__ == "ReduceLROnPlateau" for kind in type(scheduler).__mro__)


@contextlib.contextmanager
def _grads_replaced(
    optimizer: torch.optim.Optimizer, given: dict[int, torch.Tensor]
) -> Iterator[None]:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    before = [param.grad for param in params]
    try:
        for param in params:
            param.grad = given.get(id(param))
        yield
    finally:
        for param, grad in zip(params, before, strict=True):
            param.grad = grad


class LossScale:
    """The factor by which `backward` multiplies the loss, as it changes from step to step."""

    def __init__(self, settings: GradScaler | StaticGradScaler, graph: str) -> None:
        self._dynamic = settings if isinstance(settings, GradScaler) else None
        start = settings.init_scale if isinstance(settings, GradScaler) else settings.scale_factor
        self._tensors: dict[torch.device, torch.Tensor] = {}
        self._set(start)
        self._good_steps = 0
        self._prefix = f"System-Train-DynamicLossScale-{graph}"

    @property
    def is_dynamic(self) -> bool:
        return self._dynamic is not None

    def on(self, device: torch.device) -> torch.Tensor:
        """Return the tensor from which plans read the factor. The host never reads it back."""
        if device not in self._tensors:
            with torch_internals.real_tensors(), torch.inference_mode(False):
                self._tensors[device] = torch.full(
                    (), self.value, dtype=torch.float32, device=device
                )
        return self._tensors[device]

    def _set(self, value: float) -> None:
        self.value = float(np.float32(value))
        for tensor in self._tensors.values():
            tensor.fill_(self.value)

    def after_step(self, was_finite: bool) -> None:
        assert self._dynamic is not None
        factor, scale = self._dynamic.growth_factor, self.value
        self._good_steps = self._good_steps + 1 if was_finite else 0
        if not was_finite:
            self._set(max(scale / factor, 1))
        elif self._good_steps >= self._dynamic.growth_interval:
            self._good_steps = 0
            self._set(min(scale * factor, torch.finfo(torch.float32).max))

    def state(self) -> dict[str, torch.Tensor]:
        if not self.is_dynamic:
            return {}
        return {
            f"{self._prefix}-LossScale": torch.tensor(
                [self.value], dtype=torch.float32, device="cpu"
            ),
            f"{self._prefix}-GoodStepCounter": torch.tensor([self._good_steps]),
        }

    def plan_load(self, plan: LoadPlan, state: Mapping[str, torch.Tensor]) -> None:
        """The state may come from a graph of another name."""
        for key, value in state.items():
            if self.is_dynamic and key.startswith("System-Train-DynamicLossScale-"):
                if key.endswith("-LossScale"):
                    plan.call(functools.partial(self._set, value.item()))
                elif key.endswith("-GoodStepCounter"):
                    plan.call(functools.partial(setattr, self, "_good_steps", int(value.item())))
