"""The recorder of a job whose feeds and outputs the program names one by one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError, ArgumentTypeError, JobError
from braidflow._base.source_lines import user_lines
from braidflow._compiler.graph.micro_batches import MicroBatches
from braidflow._compiler.ir.job import Job, Origin, Value
from braidflow._compiler.ir.scope import current_scope
from braidflow._compiler.trace.draws import _generator_state
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._compiler.trace.step_recorder import StepRecorder
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.cfg import as_message
from braidflow._oneflow.proto.data_types import DTYPES
from braidflow._oneflow.scopes import lazy_mode

_DESCRIPTIONS = {
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")),
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_leaf", "requires_grad")
    ),
}


class HandRecorder(StepRecorder):
    def __init__(self, name: str) -> None:
        self._names_by_id: dict[int, str] = {}
        super().__init__(name, user_lines, self._names_by_id, (), None)
        self.conf: Any = None
        self.completed: Job | None = None
        self.outputs: dict[str, LazyTensor] = {}
        self.owner: Any = None
        self._op_names: set[str] = set()
        self._inputs: dict[str, torch.Tensor] = {}
        self._batches: MicroBatches | None = None
        self._regularized: dict[LazyTensor, tuple[float, float]] = {}
        self._generator_after_eager_draw: torch.Tensor | None = None

    def configure(self, job_conf: Any) -> None:
        conf = as_message(messages.JobConfigProto, job_conf)
        if self.conf is not None:
            raise JobError(f"job {self.name} has its config already")
        if conf.job_name != self.name:
            raise JobError(f"the config is for {conf.job_name!r}, not for {self.name!r}")
        if conf.num_gradient_accumulation_steps < 0:
            raise JobError("num_gradient_accumulation_steps cannot be negative")
        if conf.enable_auto_mixed_precision:
            dtype = DTYPES.get(conf.mixed_precision_data_type)
            if dtype not in (torch.float16, torch.bfloat16):
                raise JobError(f"mixed precision is float16 or bfloat16, not {dtype}")
            assert self._contexts is not None
            self._contexts.enter_context(self.autocasting(dtype))
        self.conf = conf

    def add_input(self, name: str, example: torch.Tensor) -> torch.Tensor:
        with self._naming(name, example):
            if (count := micro_batches(self.conf)) == 1:
                return self.feed_input(name, example)
            batches = MicroBatches(self, count, {**self._inputs, name: example})
            if self._batches is not None and self._batches._shards != batches._shards:
                raise JobError(f"{name} would be cut unlike the inputs before it: feed it first")
            self._batches, self._inputs[name] = batches, example
            return batches.cut(self.feed_input(name, example))

    def add_variable(
        self, name: str, tensor: torch.Tensor, l1: float = 0, l2: float = 0
    ) -> torch.Tensor:
        with self._naming(name, tensor):
            if isinstance(tensor, LazyTensor):
                advice = "make its tensor before the job opens, or with lazy mode off"
                raise JobError(f"the variable {name} needs real values: {advice}")
            if id(tensor) in self._captured:
                advice = "feed a variable once, before its first use"
                raise JobError(f"the tensor of {name} is in the job already: {advice}")
            if not all(isinstance(weight, (int, float)) and weight >= 0 for weight in (l1, l2)):
                raise ArgumentError(f"l1 and l2 are numbers from 0, not {l1!r} and {l2!r}")
            self._names_by_id[id(tensor)] = name
            lazy = self.lazy(tensor)
        if l1 or l2:
            self._regularized[lazy] = l1, l2
        return lazy

    def add_output(self, name: str, tensor: torch.Tensor) -> LazyTensor:
        with self._naming(name, tensor), torch.no_grad():
            # A copy, since later ops may change the tensor in place.
            output = self.lazy(tensor).clone()
            output = self._batches.join(output) if self._batches else output
            self.outputs[name] = self.lazy(output)
        return self.outputs[name]

    def complete(self) -> Job:
        if self.completed is None:
            with lazy_mode.guard(True):
                self.require_recording()
                job = self.finish(list(self.outputs.values()))
            feeds = sorted(job.feeds, key=lambda feed: feed.kind != "input")
            self.completed = replace(job, feeds=tuple(feeds))
        return self.completed

    def gradients(self) -> dict[Value, Value]:
        found = super().gradients()
        for feed, lazy in self._fed.items():
            if lazy in self._regularized and feed.value in found:
                (l1, l2), gradient = self._regularized[lazy], self.tensor(found[feed.value])
                origin = Origin(feed.scope or current_scope(), phase="backward")
                with self.at(origin), torch.no_grad():
                    total = gradient.add(lazy, alpha=l2) if l2 else gradient
                    total = total.add(lazy.sign(), alpha=l1) if l1 else total
                found[feed.value] = self.lazy(total)._value
        return found

    def differentiate(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if function is not torch.autograd.grad and not self.conf.HasField("train_conf"):
            raise JobError(f"backward() needs a train job, and {self.name} only predicts")
        return super().differentiate(function, args, kwargs)

    def require_recording(self) -> None:
        super().require_recording()
        if self.conf is None:
            raise JobError(f"job {self.name} needs its config before any op")
        if self.completed is not None:
            raise JobError(f"job {self.name} is complete, and no op may follow")

    def leaves_alone(self, function: Any, args: Any) -> bool:
        # Asking a real tensor for its shape must not feed it, for it may yet become a variable.
        if function in _DESCRIPTIONS and id(args[0]) not in self._captured:
            return True
        return super().leaves_alone(function, args)

    def run_eagerly(self, op: torch_internals.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().run_eagerly(op, args, kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._next_state = _generator_state()
            self._generator_after_eager_draw = torch.get_rng_state()
        return result

    def _lazy_mode(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # The program switches it.

    def _modes(self) -> list[Any]:
        return [self._keeping_eager_draws(), *super()._modes()]

    @contextlib.contextmanager
    def _keeping_eager_draws(self) -> Iterator[None]:
        """Closing rewinds the generator, which must not hand out these numbers again."""
        try:
            yield
        finally:
            if self._generator_after_eager_draw is not None:
                torch.set_rng_state(self._generator_after_eager_draw)

    @contextlib.contextmanager
    def _naming(self, name: str, tensor: Any) -> Iterator[None]:
        self.require_recording()
        if not isinstance(name, str) or not name:
            raise JobError(f"an op's name is a string that is not empty, not {name!r}")
        if name in self._op_names:
            raise JobError(f"job {self.name} already has an op called {name!r}")
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentTypeError(f"{name} takes a tensor, not {type(tensor).__name__}")
        if isinstance(tensor, LazyTensor):
            self.lazy(tensor)
        yield
        self._op_names.add(name)


def micro_batches(job_conf: Any) -> int:
    return (
        max(job_conf.num_gradient_accumulation_steps, 1) if job_conf.HasField("train_conf") else 1
    )
