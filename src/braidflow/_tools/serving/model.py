"""One signature of a saved model, ready to run at any sizes that it allows."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.errors import InferenceInputError, SavedModelError
from braidflow._compiler.ir.job import Feed, Job
from braidflow._compiler.ir.options import Options
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import as_message
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tools.serving import files, size_rules
from braidflow._tools.serving.equivalence import general_case
from braidflow._tools.serving.net import CPU, Net, inferring, replay
from braidflow._tools.serving.resizing import ResizedArguments
from braidflow._tools.serving.size_rules import BATCH, Axis, Case, Region, Sizes
from braidflow._tools.serving.value_checks import CheckedExecutable

KEPT_PLANS = 64
_UNLIMITED = range(1, 1 << 62)
_MOST_EXAMPLES = 32


class Port(NamedTuple):
    """An input or an output, as NumPy sees it. A size that varies is -1."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, spec: TensorSpec, shape: Iterable[int] | None = None) -> Port:
        dtype = torch.float32 if spec.dtype is torch.bfloat16 else spec.dtype  # NumPy lacks it.
        return cls(spec.shape if shape is None else tuple(shape), dtype)

    def __str__(self) -> str:
        return f"{numpy_dtype(self.dtype)}{list(self.shape)}"


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[np.generic]:
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise SavedModelError(f"NumPy has no {dtype}, so no input or output may have it") from None


def _blob_name(lbi: Any) -> str:
    return f"{lbi.op_name}/{lbi.blob_name}"


class Model:
    """Keeps a job and an executable for each of the recent sizes."""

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
        has_rule = ops and ops[-1].WhichOneof("op_type") in ("batch_rule_conf", "size_rule_conf")
        rule = ops.pop() if has_rule else None
        if not signature.outputs:
            raise SavedModelError(f"{name} needs a signature with at least one output")
        self.name, self.device, self.output_names = name, device, sorted(signature.outputs)
        inputs = {key: _blob_name(signature.inputs[key].lbi) for key in sorted(signature.inputs)}
        outputs = [_blob_name(signature.outputs[key].lbi) for key in self.output_names]
        with inferring:
            net = Net.read(name, ops)
            self.axes, cases = size_rules.read(net, rule) if rule else _as_written(net, inputs)
        self.has_rule = rule is not None
        """A global function has none."""
        cut = {id(net): net for net in (net, *(case.net for case in cases))}
        jobs = {key: each.cut(inputs, outputs) for key, each in cut.items()}
        self._jobs = {case: jobs[id(case.net)] for case in cases}
        self._inputs = jobs[id(net)].feeds[: len(inputs)]
        self.free_dims = {
            key: {dim: n for n, axis in enumerate(self.axes) for b, dim in axis.places if b == blob}
            for key, blob in inputs.items()
        }
        """For each input, the number of the axis that each of its free dimensions has."""
        self.inputs = {
            feed.name: Port.of(feed.value.spec, self._shape(feed, [-1] * len(self.axes)))
            for feed in self._inputs
        }
        self.only_size: int | None = None
        self.default_sizes = self._declared_sizes(signature, net)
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
        """The variables and constants that any sizes need."""
        jobs = {id(job): job for job in self._jobs.values()}.values()
        return {feed.name: feed for job in jobs for feed in job.feeds if feed.kind != "input"}

    @property
    def batched(self) -> list[str]:
        """The inputs that start with the batch. None counts if the batch is also elsewhere."""
        places = [(key, d) for key, dims in self.free_dims.items() for d in dims if not dims[d]]
        return [] if any(dim for _, dim in places) else [key for key, _ in places]

    def allows(self, sizes: Sizes) -> bool:
        return self._refusal(sizes) is None

    def require_sizes(self, sizes: Sizes) -> None:
        if (refusal := self._refusal(sizes)) is not None:
            raise InferenceInputError(refusal)

    def _refusal(self, sizes: Sizes) -> str | None:
        if self.only_size not in (None, sizes[0]):
            opened = f"{self.only_size}, as it was opened with"
            return f"{self.name} takes a batch size of {opened}, not {sizes[0]}"
        for axis, size in zip(self.axes, sizes, strict=True):
            if size not in axis.values:
                if not axis.places:
                    return f"the inputs of {self.name} share no batch dimension"
                what = "a batch size of" if axis.name == BATCH else f"{axis.name} ="
                values = "1 or more" if axis.values == _UNLIMITED else axis.described()
                return f"{self.name} takes {what} {values}, not {size}"
        if not any(case.admits(sizes) for case in self._jobs):
            return (
                f"no recording of {self.name} holds for {size_rules.named(self.axes, sizes)}: if "
                "its graph takes that, save it again with an example of these sizes"
            )
        return None

    def fix_size(self, size: int) -> None:
        """Allow this batch size only."""
        self.only_size, sizes = None, (size, *self.default_sizes[1:])
        self.require_sizes(sizes)
        self.job(sizes)
        self.only_size, self.default_sizes = size, sizes

    def is_resizable(self) -> bool:
        """Whether some recording serves a range of sizes."""
        if self.has_rule:
            regions = (region for case in self._jobs for region in case.regions)
            return any(low < high for region in regions for low, high in region.limits)
        try:
            return all(self.allows((n,)) and self.job((n,)) for n in (2, 3))
        except InferenceInputError:
            return False

    def some_sizes(self) -> list[Sizes]:
        """Return enough sizes to show which dimensions of the outputs vary."""
        if not self.has_rule:
            return [(2,), (3,)] if self.is_resizable() else []
        regions = [region for case in self._jobs for region in case.regions][:_MOST_EXAMPLES]
        lows = (tuple(low for low, _ in region.limits) for region in regions)
        return [*filter(self.allows, {*size_rules.corners(self.axes), *lows})]

    def general(self) -> tuple[Case, Job] | None:
        """Return the one case that computes what the model does at all sizes, with its job."""
        if not self.is_resizable():
            return None
        case: Case | None = next(iter(self._jobs))
        if len(self._jobs) > 1:
            with inferring:
                case = general_case(self.axes, self._jobs, self.default_sizes)
        return None if case is None else (case, self._jobs[case])

    def outputs(self, sizes: Sizes) -> dict[str, Port]:
        ports = (Port.of(value.spec) for value in self.job(sizes).outputs)
        return dict(zip(self.output_names, ports, strict=True))

    def input_shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {feed.name: self._shape(feed, sizes) for feed in self._inputs}

    def _shape(self, feed: Feed, sizes: Sequence[Any]) -> tuple[Any, ...]:
        dims, shape = self.free_dims[feed.name], feed.value.spec.shape
        return tuple([sizes[dims[dim]] if dim in dims else n for dim, n in enumerate(shape)])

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
        self._plans(self.default_sizes)

    def tensor(self, name: str) -> torch.Tensor:
        return self._tensors[name]

    def release(self) -> None:
        self._tensors.clear()
        self._plans.cache_clear()
        self.job.cache_clear()

    def sizes_of(self, arrays: Mapping[str, object]) -> Sizes:
        """Check a call's inputs, and return their free sizes."""
        if arrays.keys() != self.inputs.keys():
            wanted = list(self.inputs)
            raise InferenceInputError(f"{self.name} takes the inputs {wanted}, not {list(arrays)}")
        shapes = {}
        for name, port in self.inputs.items():
            if not isinstance(array := arrays[name], np.ndarray):
                raise InferenceInputError(f"{name} must be an ndarray, not {type(array).__name__}")
            if not self._fits(name, array.shape) or array.dtype != numpy_dtype(port.dtype):
                found = f"{array.dtype}{list(array.shape)}"
                raise InferenceInputError(f"{name} must be {self._described(name)}, not {found}")
            shapes[name] = array.shape
        self.require_sizes(sizes := self._read_sizes(shapes, self.default_sizes))
        return sizes

    def _fits(self, name: str, shape: Sequence[int]) -> bool:
        free = self.free_dims[name]
        return self.inputs[name].shape == tuple(
            [-1 if d in free else n for d, n in enumerate(shape)]
        )

    def _described(self, name: str) -> str:
        port, dims = self.inputs[name], self.free_dims[name]
        shape = (self.axes[dims[d]].name if d in dims else str(n) for d, n in enumerate(port.shape))
        return f"{numpy_dtype(port.dtype)}[{', '.join(shape)}]"

    def _read_sizes(self, shapes: Mapping[str, Sequence[int]], defaults: Sizes) -> Sizes:
        found: dict[int, int] = {}
        for name, shape in shapes.items():
            for dim, axis in self.free_dims[name].items():
                if found.setdefault(axis, shape[dim]) != shape[dim]:
                    raise InferenceInputError(
                        f"the inputs must share one {self.axes[axis].name} size, but {name} has "
                        f"{shape[dim]} and not {found[axis]}"
                    )
        return tuple([found.get(axis, size) for axis, size in enumerate(defaults)])

    def run(self, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        executable = self._plans(self.sizes_of(arrays))
        with self._turn, torch_internals.no_torch_functions():
            inputs = [
                torch.from_numpy(np.require(arrays[feed.name], None, ("C", "A", "W", "E")))
                for feed in self._inputs
            ]
            return [_array(result) for result in executable.run(inputs)]

    def _compiled(self, sizes: Sizes) -> CheckedExecutable:
        with inferring:
            job = self.job(sizes)
            bound = [None if f.kind == "input" else self._tensors[f.name] for f in job.feeds]
            return CheckedExecutable(job, bound, self._options)

    def _resized(self, sizes: Sizes) -> Job:
        case = next(case for case in self._jobs if case.admits(sizes))
        job, device = self._jobs[case], self.device
        try:
            if self.has_rule:
                return case.job_at(job, self.axes, sizes, device)
            shapes = size_rules.shapes_at(case.net, self.axes, sizes)
            try:
                return replay(job, device, shapes, ResizedArguments(leading_size_is_batch=False))
            except SavedModelError:
                # In `reshape(x, (x.shape[0], -1))` it is the first size that stands for the batch.
                return replay(job, device, shapes, ResizedArguments(leading_size_is_batch=True))
        except SavedModelError as error:
            at = size_rules.named(self.axes, sizes) if sizes[1:] else f"a batch of {sizes[0]}"
            raise InferenceInputError(f"{self.name} cannot take {at}: {error}") from error

    def _declared_sizes(self, signature: Any, net: Net) -> Sizes:
        confs = {name: signature.inputs[name].blob_conf for name in self.inputs}
        shapes = {name: list(c.shape.dim) for name, c in confs.items() if c.HasField("shape")}
        for name, shape in shapes.items():
            if not self._fits(name, shape):
                raise SavedModelError(f"{name} is {self._described(name)}, not {shape} as declared")
        try:
            sizes = self._read_sizes(shapes, size_rules.recorded_sizes(net, self.axes))
        except InferenceInputError as error:
            raise SavedModelError(f"the signature's inputs differ in a size: {error}") from None
        self.require_sizes(sizes)
        return sizes


def _as_written(net: Net, inputs: Mapping[str, str]) -> tuple[list[Axis], list[Case]]:
    """Describe a global function. Its inputs keep their shapes if they share no first size."""
    firsts = {blob: shape[0] for blob in inputs.values() if (shape := net.blob(blob).spec.shape)}
    batch = Axis(BATCH, tuple((blob, 0) for blob in firsts), _UNLIMITED)
    if len(set(firsts.values())) != 1:
        batch = Axis(BATCH, (), range(1, 2))
    return [batch], [Case(net, {}, [Region(((1, batch.values[-1]),))])]


def _array(tensor: torch.Tensor) -> np.ndarray:
    dtype = torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype
    return tensor.to("cpu", dtype).contiguous().numpy(force=True)
