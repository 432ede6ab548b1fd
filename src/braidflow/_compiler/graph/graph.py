"""`nn.Graph`: record `build` once for each input shape, compile it, and run it as one step."""

from __future__ import annotations

import collections
import inspect
import itertools
import os
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from braidflow._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    GraphAttributeError,
    GraphSetupError,
    JobError,
    UnsupportedError,
)
from braidflow._checkpoint.restoring import LoadPlan
from braidflow._compiler.graph import state
from braidflow._compiler.graph.block import ModuleBlock, block_for
from braidflow._compiler.graph.cache import StepCache
from braidflow._compiler.graph.config import GraphConfig
from braidflow._compiler.graph.debugging import Debug
from braidflow._compiler.graph.misuse import Absent, only_on_modules
from braidflow._compiler.graph.printing import graph_text
from braidflow._compiler.graph.step import GraphSpec, Step
from braidflow._compiler.ir.job import Job
from braidflow._compiler.runtime.optimizers import LossScale, Trainer, checked_trainer
from braidflow._compiler.trace.recorder import current_recorder
from braidflow._eager.optim.gradients import GradScaler, StaticGradScaler
from braidflow._eager.optim.optimizer import PendingGroups
from braidflow._tensor.comm import world

if TYPE_CHECKING:
    from braidflow._compiler.search.report import Report

_counters: dict[str, Any] = collections.defaultdict(itertools.count)


class Graph:
    """Subclass it, call `super().__init__()`, assign modules as attributes and write `build`."""

    config: GraphConfig = Absent("its __init__ must first call super().__init__()")  # type: ignore[assignment]
    """The graph's settings, such as ZeRO, accumulation and mixed precision."""

    train, eval, to, cuda, parameters = (only_on_modules() for _ in range(5))

    def __init__(self) -> None:
        kind = type(self).__name__
        self._name = f"{kind}_{next(_counters[kind])}"
        self.config = GraphConfig()
        self.config._job_name = self._name
        self._blocks: dict[str, ModuleBlock] = {}
        self._trainers: list[Trainer] = []
        self._scale: LossScale | None = None
        self._debug = Debug(f"(GRAPH:{self._name}:{kind})")
        self._cache: StepCache | None = None
        self._called: weakref.WeakSet[Step] = weakref.WeakSet()
        self._is_just_loaded = self._loaded_random_state = False

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """One step, written on lazy tensors. To train, call `loss.backward()` in it."""
        raise UnsupportedError(
            f"{type(self).__name__} must define build(), which takes the place of forward()"
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run one step, compiling a plan first if none suits the arguments."""
        step, inputs, variables = self._prepare(args, kwargs)
        try:
            return step.run(inputs, variables)
        except Exception as error:
            self._debug.report(f"run got error: {''.join(str(error).splitlines()[:1])}")
            raise

    def _prepare(self, args: Any, kwargs: Any) -> tuple[Step, list[torch.Tensor], list[Any]]:
        cache = self._steps()
        for trainer in self._trainers:
            if later := PendingGroups.of(trainer.optimizer):
                later.complete(is_stepping=True)
        prepared = cache.prepare(args, kwargs)
        self._called.add(prepared[0])
        if self._is_just_loaded:
            state.settle(self._trainers)
            self._is_just_loaded = False
        return prepared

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

    def add_optimizer(self, optim: Any, *, lr_sch: Any = None, is_sparse: bool = False) -> None:
        """Have every call end with one step of the optimizer, and then of its scheduler."""
        self.config._require_uncompiled("add_optimizer")
        trainer = checked_trainer(optim, lr_sch)
        if is_sparse:
            raise UnsupportedError("is_sparse=True is not supported: every row is updated")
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
        found.update(state.collect(self._origins(), self._trainers, self._scale, draws))
        return found

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Load what `state_dict` gave, before or after compiling.

        With `strict=False`, the modules' keys and the optimizers' groups may differ.
        """
        self._plan_load(plan := LoadPlan(strict), state_dict)
        plan.apply()

    def _plan_load(self, plan: LoadPlan, saved: Mapping[str, Any]) -> None:
        state.plan_load(plan, self._origins(), self._trainers, saved)
        if self._scale is not None:
            self._scale.plan_load(plan, saved)
        draws = state.RANDOM_STATE in saved
        plan.call(lambda: vars(self).update(_is_just_loaded=True, _loaded_random_state=draws))

    def _origins(self) -> dict[str, torch.nn.Module]:
        return {name: block._block_origin for name, block in self._blocks.items()}

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """Report a step's layouts, collectives, memory and time, without running it.

        The arguments are those of a call. Without any, the latest call is explained.
        """
        cache = self._steps()
        latest = None if args or kwargs else cache.latest
        return (latest or cache.unready_step(args, kwargs)).explain()

    def profile(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> Any:
        """Call the graph, and have rank 0 write every rank's timed ops as a trace for Perfetto."""
        if not os.path.isdir(os.path.dirname(path) or ".") and world.get_rank() == 0:
            raise ArgumentError(f"cannot write {path}: its folder does not exist")
        step, inputs, variables = self._prepare(args, kwargs)
        return step.profile(inputs, variables, path)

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
    def trace(cls, func: Callable[..., Any]) -> Graph:
        """Make a graph whose `build` is a plain function."""
        if not inspect.isfunction(func):
            raise ArgumentError(f"Graph.trace takes a plain function, not {type(func).__name__}")
        base = next(kind for kind in cls.__mro__ if kind.__module__.startswith("braidflow."))
        graph: Graph = type(f"{func.__name__}_graph", (base,), {"build": staticmethod(func)})()
        return graph

    def _compile(self, *args: Any, **kwargs: Any) -> None:
        if self.is_compiled:
            raise GraphSetupError(f"{self.name} is compiled already")
        self._prepare(args, kwargs)

    @property
    def _compiled_job(self) -> Job | None:
        return None if self._latest is None else self._latest.job

    @property
    def _latest(self) -> Step | None:
        return None if self._cache is None else self._cache.latest

    def _steps(self) -> StepCache:
        if "_blocks" not in vars(self):
            raise GraphAttributeError(
                f"{type(self).__name__}.__init__ must call super().__init__()"
            )
        if (recorder := current_recorder()) is not None:
            raise JobError(f"cannot call {self.name} while {recorder.name} is being built")
        if self._cache is None or not self.is_compiled:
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
            )
            self._cache = StepCache(spec)
        return self._cache

    def _before_compiling(self) -> None:
        """Do nothing. OneFlow's layer replaces this, to enter the graph in its session."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, torch.nn.Module):
            self._add_module(name, value)
        elif isinstance(value, torch.Tensor):
            raise GraphAttributeError(
                f"a graph cannot hold the tensor {name!r}: put it in a module, as a parameter or "
                "a buffer"
            )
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

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ArgumentTypeError(
            "a graph cannot be copied or pickled: make another, and load its state_dict"
        )

    def __repr__(self) -> str:
        blocks, debug = list(self._blocks.values()), self._debug
        return graph_text(
            debug.title, self._name, self.config, blocks, self._latest, debug.sources_in_repr
        )
