"""The body of a global function while it is recorded, and its blobs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from braidflow._base.errors import ArgumentError, FunctionError
from braidflow._base.torch_internals import OpOverload
from braidflow._compiler.ir import job as ir
from braidflow._compiler.ir.job import Origin, ToLayout, Value
from braidflow._compiler.ir.scope import Scope, current_scope
from braidflow._compiler.runtime.optimizers import LossScale
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._compiler.trace.recorder import Recorder, map_tensors, open_recorder
from braidflow._oneflow.global_function import devices, distribute, state
from braidflow._oneflow.handbuilt import Job, JobBuilder
from braidflow._oneflow.proto import messages
from braidflow._oneflow.scopes import runtime_mode
from braidflow._oneflow.scopes.scope_symbols import edited_scope, symbol_of
from braidflow._tensor.comm import world
from braidflow._tensor.layout.layout import Layout, Placement, Sbp, moved
from braidflow._tensor.relayout import boxed_spec, relayout
from braidflow._tensor.wrapper import layout_of, spec_of


class Blob(LazyTensor):
    """The lazy tensor of a global function, which has a name."""

    _recorder: Recorder
    _op_name: str | None = None
    _blob_name = "out_0"
    is_dynamic = False
    """A body runs again for each shape, so none is left open."""

    @property
    def logical_blob_name(self) -> str:
        """`"op/blob"`, by which a saved model's signature finds this value."""
        return self._body.name_blob(self)

    def with_distribute(self, distribute: object) -> torch.Tensor:
        """Return the same value, split or broadcast over the current placement."""
        return self._body.distributed(self, distribute)

    def _not_in_place(self, other: object) -> Any:
        """A blob never changes. Python goes on to `x = x + y`, which only binds the name anew."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _not_in_place
    __ipow__ = __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _not_in_place  # type: ignore[assignment]

    @property
    def _body(self) -> Body:
        found = self._recorder.front_end
        assert isinstance(found, Body)
        return found


@dataclass(frozen=True)
class Watch:
    """A blob whose value or gradient goes to a handler after each call."""

    blob: torch.Tensor
    handler: Callable[..., object]
    of_gradient: bool


class Body(JobBuilder):
    """A function's job while its body runs. Each op runs on the devices of its scope."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        job._sources = state.program().sources[job.name]
        self.recorder.tensor_class = Blob
        self.recorder.prepare_operands = self._moved_to_scope
        self.recorder.choose_placement = lambda placements: placements[0]
        self.blobs: dict[str, Value] = {}
        self.variables: dict[str, torch.Tensor] = {}
        self.fed_variables: dict[str, Blob] = {}
        """The same, before they are moved to where this job wants them."""
        self.trainable: list[str] = []
        self.minimized: list[tuple[Any, list[str]]] = []
        """Each optimizer, with the names of its variables."""
        self.added_losses: list[torch.Tensor] = []
        """Those of `losses.add_loss`, which every `minimize` adds to its own."""
        self.losses: dict[int, torch.Tensor] = {}
        """All that have been minimized, by id."""
        self.watches: list[Watch] = []
        self.assigned: dict[str, torch.Tensor] = {}
        """The values that variables take at the end of a call."""
        self.replicas: dict[str, torch.Tensor] | None = None
        """In the job of one mirrored device, the local tensors that stand for the variables."""
        self.loss_scale: LossScale | None = None
        self.root = current_scope()
        self.device = torch.device("cpu")

    def start(self, root: Scope) -> None:
        self.root = root
        tag = symbol_of(root).device_parallel_desc_symbol.device_tag
        self.device = world.device_for(devices.usable_type(tag))

    @property
    def is_global(self) -> bool:
        return devices.has_real_ranks() and self.replicas is None

    def placement(self) -> Placement:
        return devices.placement_of(current_scope(), self.device.type)

    def name_blob(self, blob: Blob) -> str:
        """Return a blob's logical name, which is made unique when it is first read."""
        stem = name = blob._op_name or f"Blob-{len(self.blobs)}"
        repeats = 0
        while self.blobs.setdefault(f"{name}/{blob._blob_name}", blob._value) is not blob._value:
            name = f"{stem}-{(repeats := repeats + 1)}"
        blob._op_name = name
        return f"{name}/{blob._blob_name}"

    def distributed(self, blob: Blob, wanted: object) -> torch.Tensor:
        sbp = distribute.sbp_of(wanted, blob.ndim)
        return self.laid_out(blob, [sbp] * len(_hierarchy()))

    def laid_out(self, blob: Blob, sbp: Sequence[Sbp]) -> torch.Tensor:
        """Return the same value on the current placement, with an SBP for each of its axes."""
        if len(sbp) != len(hierarchy := _hierarchy()):
            raise ArgumentError(f"the hierarchy {hierarchy} needs an sbp for each axis, not {sbp}")
        if not self.is_global or (blob._layout is None and not blob._value.uniform):
            return blob
        return relayout(blob, Layout(self.placement(), sbp))

    def _moved_to_scope(self, op: OpOverload, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Move an op's operands to the devices of its scope."""
        origin = replace(self.recorder.next_origin(), node=None, is_custom=False)
        scope = origin.scope
        self._require_one_view(scope)
        if not devices.has_real_ranks():
            state.program().advise_ranks(symbol_of(scope).device_parallel_desc_symbol.parallel_num)
        elif self.is_global and not op.is_view:
            # A tensor that is written stays where it is, or the write would go to a copy.
            written = op.overloadpacket.__name__.endswith("_") and getattr(args[0], "_layout", None)
            target = written.placement if written else devices.placement_of(scope, self.device.type)
            return map_tensors(lambda tensor: self._moved(tensor, target, origin), (args, kwargs))
        return args, kwargs

    def _require_one_view(self, scope: Scope) -> None:
        is_mirrored = self.replicas is not None
        if (
            symbol_of(scope).is_mirrored not in (is_mirrored, symbol_of(self.root).is_mirrored)
            and symbol_of(scope).device_parallel_desc_symbol.parallel_num > 1
        ):
            raise FunctionError(
                f"on several devices, all ops of {self.name} need the same view: choose it "
                "with the function config's default_logical_view()"
            )

    def _moved(self, tensor: torch.Tensor, target: Placement, origin: Origin) -> torch.Tensor:
        if (layout := layout_of(tensor)) is None or layout.placement == target:
            return tensor
        layout = moved(layout.plain().reduced(), target)
        value = Value(boxed_spec(spec_of(tensor), layout), layout)
        with self.recorder.at(origin):
            self.recorder.append(ToLayout(), [tensor], [value])
        return self.recorder.tensor(value)

    def _finish(self) -> ir.Job:
        job = super()._finish()
        return job.rewritten(map(self._unpinned, job.ops))

    def _unpinned(self, op: ir.Op) -> ir.Op:
        """The compiler would take a scope's placement for a stage, and move shared variables."""
        scope = op.origin.scope
        if (pinned := scope.placement) is None:
            return op
        if not self.is_global or scope.stage is None:
            scope = edited_scope(scope, lambda message: message.ClearField("pins_placement"))
        elif pinned.type != self.device.type:  # A stage has the function's kind of device.
            placement = devices.placement_of(scope, self.device.type)
            scope = scope.child(scope.name, placement=placement, is_module=scope.is_module)
        return replace(op, origin=replace(op.origin, scope=scope))


def body(what: str) -> Body:
    """Return the body that is running. `what` names the caller, for the error if there is none."""
    found = (recorder := open_recorder()) and recorder.front_end
    if runtime_mode.current_mode() != runtime_mode.GLOBAL_MODE or not isinstance(found, Body):
        raise FunctionError(f"{what} belongs in the body of a global_function")
    return found


def _hierarchy() -> Sequence[int]:
    return symbol_of(current_scope()).device_parallel_desc_symbol.placement.hierarchy


def job_conf() -> messages.JobConfigProto:
    return symbol_of(current_scope()).job_desc_symbol._message


def is_training() -> bool:
    return job_conf().HasField("train_conf")


def full_name(name: str) -> str:
    if not isinstance(name, str) or not name:
        raise FunctionError(f"a name is a string that is not empty, not {name!r}")
    return "-".join([*symbol_of(current_scope())._message.scope_op_name_prefixes, name])


def named(result: torch.Tensor, name: str | None) -> torch.Tensor:
    """Return an op's result as a blob of that name. OneFlow 0.4 has no 0-d blobs."""
    if result.ndim == 0:
        result = result.unsqueeze(0)
    if name is not None and isinstance(result, Blob):
        # The result may be the op's own input, which keeps its name.
        blob = torch.ops.aten.alias(result)
        blob._op_name = full_name(name)
        return blob
    return result
