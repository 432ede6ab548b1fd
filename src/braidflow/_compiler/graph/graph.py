"""`nn.Graph`: record `build`, compile it, and run it as one step."""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from braidflow._base.context import active_recorder, this_thread
from braidflow._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    GraphAttributeError,
    GraphSetupError,
    JobError,
    UnsupportedError,
)
from braidflow._base.watch import Read, Watch, attributes
from braidflow._checkpoint.restoring import LoadPlan
from braidflow._compiler.graph import state
from braidflow._compiler.graph.blocks import (
    ModuleBlock,
    block_for,
    block_text,
    port_lines,
    tree_node,
)
from braidflow._compiler.graph.cache import StepCache
from braidflow._compiler.graph.config import GraphConfig
from braidflow._compiler.graph.debugging import Debug
from braidflow._compiler.graph.shortcut import Shortcut
from braidflow._compiler.graph.step import GraphSpec, Step
from braidflow._compiler.graph.traced.roster import Roster, RosterChanged
from braidflow._compiler.graph.traced.scan import unbound
from braidflow._compiler.ir.job import Job, Value, op_type
from braidflow._compiler.runtime.optimizers import LossScale, Trainer, checked_trainer
from braidflow._compiler.trace.supplies import Sources, owners_in
from braidflow._eager.optim.gradients import GradScaler, StaticGradScaler
from braidflow._eager.optim.optimizer import PendingGroups
from braidflow._tensor.comm import world
from braidflow._tensor.layout.calls import dtype_name
from braidflow._tensor.layout.layout import short_name

if TYPE_CHECKING:
    from braidflow._compiler.search.report import Report

_NOT_A_MODULE = "a graph is not a module. Call model.{name}(), before the graph's first call"
name_counters: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


class _Absent:
    """An attribute that only explains why a graph lacks it. A subclass can still define it.

    A `__getattr__` would do the same, but slow down every call of a graph.
    """

    def __init__(self, fix: str) -> None:
        self._fix = fix

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, graph: Graph | None, owner: type | None = None) -> _Absent:
        if graph is None:
            return self
        fix = self._fix.format(name=self._name)
        raise GraphAttributeError(f"{type(graph).__name__} has no attribute {self._name!r}: {fix}")


class Graph:
    """Subclass it, call `super().__init__()`, assign modules as attributes and write `build`."""

    config: GraphConfig = _Absent("its __init__ must first call super().__init__()")  # type: ignore[assignment]
    """The graph's settings, such as ZeRO, accumulation and mixed precision."""

    _roster: Roster | None = None
    """What the function of `Graph.trace` reaches."""
    _shortcut: Shortcut | None = None

    train, eval, to, cuda, parameters = map(_Absent, [_NOT_A_MODULE] * 5)

    def __init__(self) -> None:
        kind = type(self).__name__
        self._name = f"{kind}_{next(name_counters[kind])}"
        self.config = GraphConfig()
        self.config._job_name = self._name
        self._blocks: dict[str, ModuleBlock] = {}
        self._trainers: list[Trainer] = []
        self._scale: LossScale | None = None
        self._debug = Debug(f"(GRAPH:{self._name}:{kind})")
        self._sources = Sources()
        self._cache: StepCache | None = None
        self._shortcut = None
        self._called: weakref.WeakSet[Step] = weakref.WeakSet()
        self._is_just_loaded = self._loaded_random_state = False

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """One step, written on lazy tensors. To train, call `loss.backward()` in it."""
        raise UnsupportedError(
            f"{type(self).__name__} must define build(), which takes the place of forward()"
        )

    def __call__(self, *args: Any, **kwargs: object) -> Any:
        """Run one step, compiling a plan first if none suits the arguments."""
        shortcut = self._shortcut
        if shortcut is not None and not kwargs and shortcut.takes(args):
            step, inputs, variables = shortcut.step, [*args], shortcut.variables
        else:
            step, inputs, variables = self._prepare(args, kwargs)
        try:
            return step.run(inputs, variables)
        except Exception as error:
            self._debug.report(f"run got error: {''.join(str(error).splitlines()[:1])}")
            raise

    def _prepare(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[Step, list[torch.Tensor], list[torch.Tensor | None]]:
        """Return the step for a call, with its inputs and variables."""
        cache = self._steps()
        vars(self)["_shortcut"] = None
        for trainer in self._trainers:
            if pending := PendingGroups.of(trainer.optimizer):
                pending.complete(is_stepping=True)
        try:
            prepared = cache.prepare(args, kwargs)
        except RosterChanged:
            prepared = None
        if prepared is None:
            self._follow_roster()
            return self._prepare(args, kwargs)
        self._called.add(prepared[0])
        if self._is_just_loaded:
            state.place_loaded_state(self._trainers, prepared[0].executable.parts)
            self._is_just_loaded = False
        if not kwargs and all(isinstance(each, torch.Tensor) for each in args):
            vars(self)["_shortcut"] = self._new_shortcut(cache, *prepared)
        return prepared

    def _new_shortcut(
        self,
        cache: StepCache,
        step: Step,
        inputs: list[torch.Tensor],
        variables: list[torch.Tensor | None],
    ) -> Shortcut | None:
        """Watch all that `_prepare` has just read."""
        if (reads := cache.reads_of_repeat(inputs)) is None:
            return None
        own: list[Read] = [(functools.partial(getattr, this_thread, "recorder"), None)]
        own += attributes([self], "_cache", "_is_just_loaded")
        own += [(functools.partial(PendingGroups.of, t.optimizer), None) for t in self._trainers]
        return Shortcut(step, inputs, variables, cache.calls, Watch(own + reads, [self._trainers]))

    def _follow_roster(self) -> None:
        if self._cache is not None and self.is_compiled:
            self._cache.spec.blocks = list(self._blocks.values())
            self._cache.start_again("the function uses another module or optimizer")

    @property
    def name(self) -> str:
        """The class's name and a number, such as `Train_0`."""
        return self._name

    @property
    def training(self) -> bool:
        """Whether the graph has an optimizer."""
        return self.config.training

    @property
    def is_compiled(self) -> bool:
        """Whether a first plan exists, after which the settings are fixed."""
        return self.config._compiled

    def add_optimizer(
        self, optim: torch.optim.Optimizer, *, lr_sch: object = None, is_sparse: bool = False
    ) -> None:
        """Have every call end with one step of the optimizer, and then of its scheduler."""
        self.config._require_uncompiled("add_optimizer")
        trainer = checked_trainer(optim, lr_sch, self.config._conventions.trainer)
        if is_sparse:
            raise UnsupportedError("is_sparse=True is not supported: every row is updated")
        if self._roster is not None:
            self._roster.leave_steps_to_graph()
        self._trainers.append(trainer)
        self.config._training = True

    def set_grad_scaler(self, grad_scaler: GradScaler | StaticGradScaler) -> None:
        """Scale the loss for backward, so that small float16 gradients do not become zero."""
        self.config._require_uncompiled("set_grad_scaler")
        if not isinstance(grad_scaler, (GradScaler, StaticGradScaler)):
            raise ArgumentError(
                f"set_grad_scaler takes a scaler from flow.amp, not a {type(grad_scaler).__name__} "
                f"from {type(grad_scaler).__module__}: pass flow.amp.GradScaler()"
            )
        self._scale = LossScale(grad_scaler, self._name)

    def state_dict(self, destination: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return each module's state dict by name, then the optimizers' and schedulers' state."""
        found = collections.OrderedDict() if destination is None else destination
        ops = (op for step in self._called for op in step.recorded.ops)
        draws = self._loaded_random_state or any(op.call and op.call.is_random for op in ops)
        found.update(state.state_dict(self._origins(), self._trainers, self._scale, draws))
        found.update(self._roster.state_dict() if self._roster else {})
        if positions := self._sources.tell(owners_in(self._origins())):
            found[state.READER_POSITIONS] = positions
        return found

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Load what `state_dict` gave, before or after compiling.

        With `strict=False`, the modules' keys and the optimizers' groups may differ.
        """
        self._plan_load(plan := LoadPlan(strict), state_dict)
        plan.apply()

    def _plan_load(self, plan: LoadPlan, saved: Mapping[str, Any]) -> None:
        modules, spare = self._origins(), self._roster.spare_modules() if self._roster else ()
        modules = {name: x for name, x in modules.items() if name in saved or name not in spare}
        state.plan_load(plan, modules, self._trainers, saved)
        if self._roster is not None:
            self._roster.plan_load(plan, saved)
        if self._scale is not None:
            self._scale.plan_load(plan, saved)
        if state.READER_POSITIONS in saved:
            positions, owners = saved[state.READER_POSITIONS], owners_in(self._origins())
            plan.call(self._sources.plan_seek(positions, owners, plan.strict))
        draws = state.RANDOM_STATE in saved
        plan.call(lambda: vars(self).update(_is_just_loaded=True, _loaded_random_state=draws))

    def _origins(self) -> dict[str, torch.nn.Module]:
        """Return the graph's own modules by name. Checkpoints look for this method."""
        if self._roster is not None and self._roster.scan():
            self._follow_roster()
        return {name: block._block_origin for name, block in self._blocks.items()}

    def explain(self, *args: object, **kwargs: object) -> Report:
        """Report a step's layouts, collectives, memory and time, without running it.

        The arguments are those of a call. Without any, the latest call is explained.
        """
        cache = self._steps()
        latest = None if args or kwargs else cache.latest
        try:
            return (latest or cache.unready_step(args, kwargs)).concrete().explain()
        except RosterChanged:
            self._follow_roster()
        return self.explain(*args, **kwargs)

    def profile(self, path: str | os.PathLike[str], /, *args: object, **kwargs: object) -> Any:
        """Call the graph, and have rank 0 write every rank's timed ops as a trace for Perfetto."""
        if not os.path.isdir(os.path.dirname(path) or ".") and world.get_rank() == 0:
            raise ArgumentError(f"cannot write {path}: its folder does not exist")
        step, inputs, variables = self._prepare(args, kwargs)
        return step.concrete().profile(inputs, variables, path)

    def save_layout(self, path: str | os.PathLike[str]) -> None:
        """Have rank 0 write what the search has found, for `enable_auto_parallel(layout=path)`."""
        if self.config._automatic is None:
            raise GraphSetupError("save_layout needs config.enable_auto_parallel()")
        self.config._automatic.save(path)

    def debug(
        self,
        v_level: int = -1,
        *older: Any,
        ranks: int | list[int] | None = None,
        max_py_stack_depth: int = 2,
        only_user_py_stack: bool = True,
        op_repr_with_py_stack: bool = False,
        mode: bool | None = None,
    ) -> None:
        """Print while compiling: 0 phases, 1 also blocks, 2 also ops, 3 also passes and code."""
        if isinstance(v_level, bool):  # Up to OneFlow 0.5: debug(mode, v_level, ranks).
            mode, v_level = v_level, older[0] if older else 0
            ranks = older[1] if len(older) > 1 else ranks
        elif older:
            raise ArgumentTypeError("debug() takes one positional argument, the level")
        if v_level not in range(-1, 4):
            raise ArgumentError(f"the debug level is from -1 (off) to 3, not {v_level!r}")
        listed = [0] if ranks is None else [ranks] if isinstance(ranks, int) else ranks
        if not isinstance(listed, (list, tuple)) or not all(isinstance(r, int) for r in listed):
            raise ArgumentError(f"ranks is an int or a list of them, not {ranks!r}")
        debug = self._debug
        debug.level = v_level if mode is None else max(v_level, 0) if mode else -1
        debug.ranks = range(world.get_world_size()) if -1 in listed else listed
        debug.stack_depth, debug.only_user_stack = max_py_stack_depth, only_user_py_stack
        debug.sources_in_repr = op_repr_with_py_stack

    @classmethod
    def trace(cls, func: Callable[..., object]) -> Graph:
        """Make a graph of a function, such as the whole step of a PyTorch training loop.

        It may be a bound method or a `partial`. A decorated method is one graph for each object.
        """
        if not inspect.isfunction(inner := unbound(func)[0]):
            raise ArgumentError(
                f"Graph.trace takes a function or a method, not {type(inner).__name__}"
            )
        in_class_body = "__qualname__" in sys._getframe(1).f_locals
        if in_class_body and next(iter(inspect.signature(func).parameters), None) == "self":
            method: Any = functools.cached_property(lambda x: cls.trace(types.MethodType(func, x)))
            return method
        base = next(kind for kind in cls.__mro__ if kind.__module__.startswith("braidflow."))
        members = {"build": staticmethod(func), "__getattr__": Graph._reached}
        graph: Graph = type(
            f"{getattr(func, '__name__', inner.__name__)}_graph", (base,), members
        )()
        if graph.config._conventions.finds_modules:
            parts = graph._blocks, graph._trainers, graph.config
            graph._roster = Roster(func, *parts, is_reserved=set(dir(graph)).__contains__)
        elif not inspect.isfunction(func):
            raise ArgumentError(f"Graph.trace takes a plain function, not {type(func).__name__}")
        return graph

    def _reached(self, name: str) -> object:
        """Return the block of a module that a traced function uses, by its variable's name."""
        if not name.startswith("_") and self._roster is not None and name in self._origins():
            return self._blocks[name]
        return object.__getattribute__(self, name)

    def _compile(self, *args: object, **kwargs: object) -> None:
        if self.is_compiled:
            raise GraphSetupError(f"{self.name} is compiled already")
        self._prepare(args, kwargs)

    @property
    def _compiled_job(self) -> Job | None:
        return None if self._latest is None else self._latest.concrete().job

    @property
    def _latest(self) -> Step | None:
        return None if self._cache is None else self._cache.latest

    def _steps(self) -> StepCache:
        """Return the cache of steps, which is made anew until one is compiled."""
        if "_blocks" not in vars(self):
            raise GraphAttributeError(
                f"{type(self).__name__}.__init__ must call super().__init__()"
            )
        if (recorder := active_recorder()) is not None:
            raise JobError(f"cannot call {self.name} while {recorder.name} is being built")
        if self._cache is None or not self.is_compiled:
            self._origins()  # This finds a traced function's modules.
            self._before_compiling()
            blocks = list(self._blocks.values())
            spec = GraphSpec(
                self._name,
                self.build,
                blocks,
                self._trainers,
                self._scale,
                self.config,
                self._debug,
                self._sources,
                self._roster,
            )
            self._cache = StepCache(spec)
        return self._cache

    def _before_compiling(self) -> None:
        """Do nothing. OneFlow's layer replaces this, to enter the graph in its session."""

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, torch.nn.Module):
            self._add_module(name, value)
        elif isinstance(value, torch.Tensor):
            raise GraphAttributeError(
                f"a graph cannot hold the tensor {name!r}: put it in a module, as a parameter or "
                "a buffer"
            )
        elif self._roster is not None and self._roster.assign(name, value):
            super().__setattr__(name, value)
        elif isinstance(value, torch.optim.Optimizer):
            raise GraphAttributeError(
                f"a graph cannot hold the optimizer {name!r}: use add_optimizer()"
            )
        elif name in vars(self).get("_blocks", ()):
            raise GraphAttributeError(
                f"{name!r} is a module of the graph, and only a module replaces it"
            )
        else:
            super().__setattr__(name, value)

    def _add_module(self, name: str, module: torch.nn.Module) -> None:
        if "_blocks" not in vars(self):
            raise GraphAttributeError(
                f"the graph is not set up yet: call super().__init__() before "
                f"assigning the module {name!r}"
            )
        if not name or "." in name or (hasattr(self, name) and name not in self._blocks):
            raise KeyError(f"a module's name must be new, not empty and without a dot: {name!r}")
        self.config._require_uncompiled("assigning a module")
        self._blocks[name] = vars(self)[name] = block_for(module, "", name, self.config)
        if self._roster is not None:
            self._roster.note_assigned(name, self._blocks[name]._block_origin)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise ArgumentTypeError(
            "a graph cannot be copied or pickled: make another, and load its state_dict"
        )

    def __repr__(self) -> str:
        step, name = self._latest, self._name
        operators = {} if step is None else _operators(step.job, self._debug.sources_in_repr)
        lines = [repr(self.config)]
        lines += port_lines("INPUT", name, step.input_summaries if step else [])
        lines += [block_text(block, operators) for block in self._blocks.values()]
        lines += [line for outside_blocks in operators.values() for line in outside_blocks]
        lines += port_lines("OUTPUT", name, step.output_summaries if step else [])
        return tree_node(self._debug.title, lines)


def _operators(job: Job, with_sources: bool) -> dict[str, list[str]]:
    """Describe each op, under the name of the scope in which it was recorded."""
    names = {feed.value: f"{feed.name}/out" for feed in job.feeds}
    lines = collections.defaultdict(list)
    for number, op in enumerate(job.ops):
        name = f"{op.origin.scope.name}-{op_type(op)}-{number}"
        names.update({value: f"{name}/out_{n}" for n, value in enumerate(op.outputs)})
        inputs, outputs = (
            ", ".join(_operand(names[value], value) for value in side)
            for side in (op.inputs, op.outputs)
        )
        line = f"(OPERATOR: {name}({inputs}) -> ({outputs})"
        if values := (*op.outputs, *op.inputs):
            place = values[0].layout.placement if values[0].layout else values[0].spec.device.type
            line += f", placement=({place})"
        if with_sources:
            line += f", location=({'; '.join(op.origin.source)})"
        lines[op.origin.scope.name].append(line + ")")
    return dict(lines)


def _operand(name: str, value: Value) -> str:
    sbp = ", ".join(map(short_name, value.layout.plain().sbp)) if value.layout else "B"
    dtype = dtype_name(value.spec.dtype)
    return f"{name}:(sbp=({sbp}), size={value.spec.shape}, dtype=(oneflow.{dtype}))"
