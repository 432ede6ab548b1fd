"""One signature of a saved model, ready to run at any batch size that it allows."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.errors import InferenceInputError, SavedModelError
from braidflow._compiler.ir.job import Feed, Job, Op
from braidflow._compiler.ir.options import Options
from braidflow._compiler.runtime.executable import Executable
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import as_message
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tools.serving import batch_rules, files
from braidflow._tools.serving.batch_rules import ResizedArguments
from braidflow._tools.serving.net import CPU, Net, inferring, replay

KEPT_PLANS = 64


class Port(NamedTuple):
    """An input or an output, as NumPy sees it. A size that depends on the batch is -1."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, spec: TensorSpec, shape: Iterable[int] | None = None) -> Port:
        dtype = torch.float32 if spec.dtype is torch.bfloat16 else spec.dtype  # NumPy lacks it.
        return cls(spec.shape if shape is None else tuple(shape), dtype)

    @property
    def is_batched(self) -> bool:
        return self.shape[:1] == (-1,)

    def __str__(self) -> str:
        return f"{numpy_dtype(self.dtype)}{list(self.shape)}".replace("-1", "batch")


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[np.generic]:
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise SavedModelError(f"NumPy has no {dtype}, so no input or output may have it") from None


def _blob_name(lbi: Any) -> str:
    return f"{lbi.op_name}/{lbi.blob_name}"


class Model:
    """Keeps a job and an executable for each recent batch size."""

    def __init__(
        self,
        name: str,
        op_list: Iterable[object],
        signature: Any,
        device: torch.device = CPU,
        fused: bool = False,
    ) -> None:
        self._options = Options(fused=fused)
        # Fused kernels are compiled at their first call, and CUDA graphs reuse their buffers.
        self._turn = threading.Lock() if fused else contextlib.nullcontext()
        ops = [as_message(messages.OperatorConf, conf) for conf in op_list]
        rule = ops.pop().batch_rule_conf if ops and ops[-1].HasField("batch_rule_conf") else None
        if not signature.outputs:
            raise SavedModelError(f"{name} needs a signature with at least one output")
        self.name, self.device, self.output_names = name, device, sorted(signature.outputs)
        inputs = {key: _blob_name(signature.inputs[key].lbi) for key in sorted(signature.inputs)}
        outputs = [_blob_name(signature.outputs[key].lbi) for key in self.output_names]
        with inferring:
            net = Net.read(name, ops)
            self._exact = {
                size: Net.read(name, held.op).cut(inputs, outputs)
                for size, held in (rule.exact.items() if rule else ())
            }
        self._job = net.cut(inputs, outputs)
        self._inputs = self._job.feeds[: len(inputs)]
        self._largest: int | None = None
        self._slopes: batch_rules.Slopes | None = None
        self._batched = [feed for feed in self._inputs if feed.value.spec.ndim]
        if rule is not None:
            self._largest, self._slopes = rule.largest, _read_slopes(rule, net.job)
            self._batched = [feed for feed in self._batched if inputs[feed.name] in rule.input]
        if len({feed.value.spec.shape[0] for feed in self._batched}) > 1:
            self._batched = []  # The inputs share no batch, so they keep their shapes.
        self._recorded_size = self._batched[0].value.spec.shape[0] if self._batched else 1
        self.inputs = {
            feed.name: Port.of(spec, (-1, *spec.shape[1:]) if feed in self._batched else None)
            for feed in self._inputs
            for spec in [feed.value.spec]
        }
        self.only_size: int | None = None
        self.default_size = self._declared_size(signature)
        self._tensors: dict[str, torch.Tensor] = {}
        self.job = functools.lru_cache(KEPT_PLANS)(self._resized)
        self._plans = functools.lru_cache(KEPT_PLANS)(self._compiled)

    @classmethod
    def load(
        cls, directory: Path, device: torch.device = CPU, fused: bool = False
    ) -> tuple[str, Model]:
        """Return the name in a version's directory, and its default graph and signature."""
        saved, variables = files.read_model(directory)
        name, graph = files.chosen(saved.graphs, None, saved.default_graph_name, "graph")
        signature = files.chosen(graph.signatures, None, graph.default_signature_name, "signature")
        model = cls(name, graph.op_list, signature[1], device, fused)
        model.bind(files.read_tensors(variables, model.feeds), {})
        return saved.name, model

    @property
    def feeds(self) -> dict[str, Feed]:
        """The variables and constants that any batch size needs."""
        jobs = self._job, *self._exact.values()
        return {feed.name: feed for job in jobs for feed in job.feeds if feed.kind != "input"}

    def allows(self, size: int) -> bool:
        if not self._batched or self.only_size is not None:
            return size == (self.only_size or 1)
        if size == self._recorded_size or size in self._exact:
            return True
        return size >= 1 if self._largest is None else 2 <= size <= self._largest

    def require_size(self, size: int) -> None:
        if self.allows(size):
            return
        if not self._batched:
            raise InferenceInputError(f"the inputs of {self.name} share no batch dimension")
        if self.only_size is not None:
            sizes = f"{self.only_size}, as it was opened with"
        elif self._largest:
            sizes = f"{1 if self.allows(1) else 2} to {self._largest}"
        else:
            listed = sorted({self._recorded_size, *self._exact})
            sizes = "1 or more" if self._largest is None else " or ".join(map(str, listed))
        raise InferenceInputError(f"{self.name} takes a batch size of {sizes}, not {size}")

    def fix_size(self, size: int) -> None:
        """Allow this batch size only."""
        self.only_size = None
        self.require_size(size)
        self.job(size)
        self.only_size = self.default_size = size

    def is_resizable(self) -> bool:
        """Whether one program serves a range of batch sizes."""
        try:
            return self._largest != 0 and all(self.allows(n) and self.job(n) for n in (2, 3))
        except InferenceInputError:
            return False

    def some_sizes(self) -> list[int]:
        """Return enough batch sizes to show which sizes of the outputs depend on the batch."""
        return [*self._exact, *((2, 3) if self.is_resizable() else ())]

    def is_uniform(self) -> bool:
        """Whether the sizes that have their own recordings compute what that program would."""
        try:
            return self.is_resizable() and all(
                batch_rules.computes_alike(job, self._general(size, CPU))
                for size, job in self._exact.items()
            )
        except SavedModelError:
            return False

    def outputs(self, size: int) -> dict[str, Port]:
        ports = (Port.of(value.spec) for value in self.job(size).outputs)
        return dict(zip(self.output_names, ports, strict=True))

    def bind(
        self,
        tensors: Mapping[str, torch.Tensor],
        shared: dict[tuple[str, TensorSpec], torch.Tensor],
    ) -> None:
        """Take the variables' values. `shared` lets the jobs of a session hold each one once."""
        for name, feed in self.feeds.items():
            spec, found = feed.value.spec.resized(feed.value.spec.shape), tensors.get(name)
            if found is None:
                raise SavedModelError(f"the checkpoint has no tensor {name!r}")
            with torch_internals.real_tensors():
                if (tuple(found.shape), found.dtype) != (spec.shape, spec.dtype):
                    raise SavedModelError(f"{name} must be {spec}, not {TensorSpec.of(found)}")
                if (name, spec) not in shared:
                    shared[name, spec] = torch.empty_strided(
                        spec.shape, spec.stride, dtype=spec.dtype, device=self.device
                    ).copy_(found)
            self._tensors[name] = shared[name, spec]
        self._plans(self.default_size)

    def tensor(self, name: str) -> torch.Tensor:
        return self._tensors[name]

    def release(self) -> None:
        self._tensors.clear()
        self._plans.cache_clear()
        self.job.cache_clear()

    def batch_size(self, arrays: Mapping[str, object]) -> int:
        """Check a call's inputs, and return their batch size."""
        if arrays.keys() != self.inputs.keys():
            wanted = list(self.inputs)
            raise InferenceInputError(f"{self.name} takes the inputs {wanted}, not {list(arrays)}")
        sizes = {}
        for name, port in self.inputs.items():
            if not isinstance(array := arrays[name], np.ndarray):
                raise InferenceInputError(f"{name} must be an ndarray, not {type(array).__name__}")
            batched = port.is_batched
            shape = (-1, *array.shape[1:]) if batched and array.ndim else array.shape
            if shape != port.shape or array.dtype != numpy_dtype(port.dtype):
                found = f"{array.dtype}{list(array.shape)}"
                raise InferenceInputError(f"{name} must be {port}, not {found}")
            if batched:
                sizes[name] = len(array)
        if len(set(sizes.values())) > 1:
            raise InferenceInputError(f"the inputs must share one batch size, but have {sizes}")
        self.require_size(size := next(iter(sizes.values()), 1))
        return size

    def run(self, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        executable = self._plans(self.batch_size(arrays))
        weights = [tensor for tensor in executable.bound if tensor is not None]
        with self._turn, torch_internals.no_torch_functions():
            fed = [
                torch.from_numpy(np.require(arrays[feed.name], None, ("C", "A", "W", "E"))).to(
                    self.device, feed.value.spec.dtype
                )
                for feed in self._inputs
            ]
            return [_array(result) for result in executable.run(fed + weights)]

    def _compiled(self, size: int) -> Executable:
        with inferring:
            job = self.job(size)
            bound = [None if f.kind == "input" else self._tensors[f.name] for f in job.feeds]
            executable = Executable(job, bound, self._options)
            executable.load(is_frozen=True)
            return executable

    def _resized(self, size: int) -> Job:
        if size in self._exact:
            return replay(self._exact[size], self.device)
        try:
            return self._general(size, self.device)
        except SavedModelError as error:
            fault = f"{self.name} cannot take a batch of {size}: {error}"
            raise InferenceInputError(fault) from error

    def _general(self, size: int, device: torch.device) -> Job:
        shapes = {feed.value: (size, *feed.value.spec.shape[1:]) for feed in self._batched}
        if (slopes := self._slopes) is not None:
            rows = size - self._recorded_size
            return replay(
                self._job, device, shapes, lambda op, _: batch_rules.shifted(op, slopes, rows)
            )
        try:
            return replay(self._job, device, shapes, ResizedArguments(leading_size_is_batch=False))
        except SavedModelError:
            # In `reshape(x, (x.shape[0], -1))` it is the first size that stands for the batch.
            return replay(self._job, device, shapes, ResizedArguments(leading_size_is_batch=True))

    def _declared_size(self, signature: Any) -> int:
        sizes = set()
        for name, port in self.inputs.items():
            conf = signature.inputs[name].blob_conf
            shape = tuple(conf.shape.dim) if conf.HasField("shape") else None
            if shape and port.is_batched:
                sizes.add(shape[0])
                shape = (-1, *shape[1:])
            if shape not in (None, port.shape):
                raise SavedModelError(f"{name} is {port}, not {list(conf.shape.dim)} as declared")
        if len(sizes) > 1:
            raise SavedModelError(f"the signature's inputs differ in batch size: {sorted(sizes)}")
        self.require_size(size := next(iter(sizes), self._recorded_size))
        return size


def _array(tensor: torch.Tensor) -> np.ndarray:
    dtype = torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype
    return tensor.to("cpu", dtype).contiguous().numpy(force=True)


def _read_slopes(rule: Any, job: Job) -> batch_rules.Slopes:
    slopes: dict[Op, dict[int, int]] = {}
    for slope in rule.slope:
        values = batch_rules.leaves(job.ops[slope.op].call) if slope.op < len(job.ops) else []
        if slope.position >= len(values) or type(values[slope.position]) is not int:
            raise SavedModelError(f"op {slope.op} has no integer argument {slope.position}")
        slopes.setdefault(job.ops[slope.op], {})[slope.position] = slope.per_row
    return slopes
