"""`oneflow.nn.Graph`: braidflow's graph, with the conventions that OneFlow's programs count on."""

from __future__ import annotations

import functools
import math
import os
import socket
from collections.abc import Callable, Iterator
from numbers import Real
from pathlib import Path
from typing import Any

from braidflow._base.errors import ArgumentError, GraphSetupError
from braidflow._compiler.graph import nest
from braidflow._compiler.graph.blocks import TensorBlock, blocks_in
from braidflow._compiler.graph.config import Conventions
from braidflow._compiler.graph.graph import Graph as NativeGraph
from braidflow._compiler.graph.graph import name_counters
from braidflow._compiler.runtime.optimizers import Trainer
from braidflow._eager.optim.optimizer import Optimizer
from braidflow._eager.optim.schedulers import LRScheduler
from braidflow._oneflow.alias.adapters import parse_boolean_from_env
from braidflow._oneflow.job_calls import placeholder
from braidflow._oneflow.members import job_conf_of
from braidflow._oneflow.proto import messages
from braidflow._oneflow.scopes.session import default_session


class Graph(NativeGraph):
    """A graph with OneFlow's conventions for modes, accumulation, in-place ops and rates."""

    _full_graph_proto: messages.Job  # From `members.py`.
    _child_init_cnt = name_counters
    _is_compiled = NativeGraph.is_compiled

    def __init__(self) -> None:
        super().__init__()
        self.config._conventions = Conventions(
            freezes_modes=True,
            exact_accumulation=False,
            cuts_by_shard=True,
            writes_callers_tensors=False,
            takes_first_seed=True,
            finds_modules=False,
            outside_advice="its module is called in a nn.Graph, but not registered into a nn.Graph",
            trainer=_OwnRates,
        )

    def build_graph(self, *args: object, **kwargs: object) -> tuple[messages.Job, Any]:
        """Compile without running a step. Return the job, and a result with zeros for values."""
        result = self._compile(*args, **kwargs)
        return self._full_graph_proto, result

    def finish_complie_and_init_runtime(self) -> None:  # OneFlow's spelling.
        """Check that `build_graph` has been called. It leaves nothing to finish."""
        if not self.is_compiled:
            raise GraphSetupError(f"call {self.name}.build_graph(...) first")

    def enable_shared(self, mode: bool = True) -> None:
        """Has no effect: any graph can be given to `share_from`."""

    def share_from(self, shared_graph: NativeGraph) -> None:
        """Use another graph's modules, and so its variables, in place of this one's."""
        if (modules := shared_graph._origins()).keys() != self._blocks.keys():
            raise GraphSetupError(
                f"{self.name} has the modules {[*self._blocks]}, and cannot share {[*modules]}"
            )
        for name, module in modules.items():
            if module is not self._origins()[name]:
                self._add_module(name, module)

    @staticmethod
    def with_dynamic_input_shape(
        size: int = 10, enable_shared: bool = True
    ) -> Callable[[Callable[..., None]], Callable[..., None]]:
        """Decorate an `__init__`, to keep the plans of `size` shapes. They share the variables."""

        def decorate(build: Callable[..., None]) -> Callable[..., None]:
            @functools.wraps(build)
            def __init__(self: Graph, *args: object, **kwargs: object) -> None:
                build(self, *args, **kwargs)
                self.config.set_plan_cache_size(size)

            return __init__

        return decorate

    def _before_compiling(self) -> None:
        super()._before_compiling()
        if self._trainers and parse_boolean_from_env("ONEFLOW_DEBUG_MODE", False):
            assert isinstance(self._trainers[0], _OwnRates)
            self._trainers[0].start_log()

    def _compile(self, *args: object, **kwargs: object) -> Any:
        """Compile without running a step. The result is that of a call, with zeros for values."""
        super()._compile(*args, **kwargs)
        assert self._latest is not None
        recording = self._latest.concrete()._recording
        return nest.rebuild(recording.result, map(placeholder, recording.job.outputs))

    def _generate_config_proto(self) -> messages.JobConfigProto:
        return job_conf_of(self.config)

    _config_proto = property(_generate_config_proto)

    @property
    def _optimization_conf_proto(self) -> messages.Resource:
        return default_session().resource

    def _state(self) -> Iterator[TensorBlock]:
        """Yield the blocks of each module's parameters, and then of its buffers."""
        for root in self._blocks.values():
            tables = [block._parameters for block in blocks_in(root)]
            tables += [block._buffers for block in blocks_in(root)]
            yield from (x for table in tables for x in table.values() if isinstance(x, TensorBlock))

    def _filter_states(self) -> list[str]:
        """Return the variables' names. A shared tensor has only its first."""
        names: dict[int, str] = {}
        for block in self._state():
            names.setdefault(id(block._block_origin), block.name_prefix + block.name)
        return list(names.values())


class _OwnRates(Trainer):
    """Updates at the schedule's rate for the count of updates, times each group's `lr_scale`.

    The groups have those rates only during a call. The scheduler is the program's to step, as many
    programs do to log the rate. One that is no pure function of the step, such as PyTorch's, has
    to be stepped by the graph.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._follows_count = (
            isinstance(self.optimizer, Optimizer)
            and getattr(type(self.scheduler), "step", None) is LRScheduler.step
        )
        self._updates_before = 0
        self._rates: list[float] = []
        self._replaced: list[tuple[dict[str, Any], object]] = []
        """Each group whose rate is replaced for now, with the rate to put back."""
        self._log: Path | None = None
        self._first_rate = 0.0
        """The first group's rate in the latest call, before `lr_scale`."""

    def start_log(self) -> None:
        """From now on, write each update's step and rate to the file in which OneFlow has them."""
        self._log = Path.cwd() / "log" / socket.gethostname() / f"{os.getpid()}-train_step2lr.csv"
        self._log.parent.mkdir(parents=True, exist_ok=True)
        self._log.write_text("train_step, lr\n")

    @property
    def _steps_scheduler(self) -> bool:
        return not self._follows_count and super()._steps_scheduler

    def own_schedule_step(self) -> int | None:
        if not self._follows_count:
            return None
        assert isinstance(self.optimizer, Optimizer)
        counted = self.optimizer._steps_done - self.scheduler._earlier_updates
        return max(counted, self.scheduler._resumed_at)

    def begin_call(self) -> None:
        groups = self.optimizer.param_groups
        if (step := self.own_schedule_step()) is not None:
            rates = self.scheduler._rates_at(step)
            assert isinstance(self.optimizer, Optimizer)
            self._updates_before = self.optimizer._steps_done
            self.scheduler._earlier_updates = self._updates_before - step
            self.scheduler._resumed_at = 0
        elif self._log or any("lr_scale" in group for group in groups):
            rates = [group["lr"] for group in groups]
        else:
            return
        self._first_rate = rates[0]
        rates = [rate * _scale(group) for rate, group in zip(rates, groups, strict=True)]
        if rates != self._rates:  # The ranks compare options again only if the objects are new.
            self._rates = rates
        self._replaced = [(group, group["lr"]) for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate

    def end_call(self) -> None:
        while self._replaced:
            group, rate = self._replaced.pop()
            group["lr"] = rate

    def after_update(self) -> None:
        self.end_call()  # PyTorch's schedulers build each rate on the one before.
        if self._follows_count:
            assert isinstance(self.optimizer, Optimizer)
            # A subclass with a `step` of its own may not have counted.
            self.optimizer._steps_done = max(self.optimizer._steps_done, self._updates_before + 1)
        super().after_update()
        if self._log:
            step = self.own_schedule_step() or self.steps_done()
            with self._log.open("a") as file:
                print(step - 1, float(self._first_rate), sep=", ", file=file)


def _scale(group: dict[str, Any]) -> float:
    scale = group.get("lr_scale", 1.0)
    if not isinstance(scale, (float, Real)) or not 0 <= float(scale) < math.inf:
        raise ArgumentError(f"lr_scale is a number that is not negative, not {scale!r}")
    return float(scale)
