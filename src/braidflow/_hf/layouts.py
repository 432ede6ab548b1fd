"""A trainer's mesh and graph settings, and how models, batches and results cross to and from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import recursively_apply

from braidflow._base.errors import ArgumentError, ArgumentTypeError, LayoutError, UnsupportedError
from braidflow._compiler.graph.graph import Graph
from braidflow._compiler.mesh.mesh import CONTEXT, DATA, EXPERT, PIPELINE, TENSOR, Mesh, lay_out
from braidflow._tensor.comm import world
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.wrapper import layout_of

_MICRO_BATCHES_A_STAGE = 4


@dataclass(frozen=True)
class Settings:
    """The keywords that `Trainer` adds to those of transformers."""

    mesh: Mesh | Mapping[str, int] | None = None
    zero: int = 0
    auto_parallel: bool = False
    configure: Callable[[Graph], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh | Mapping | None):
            raise ArgumentTypeError(
                f'mesh is a flow.parallel.Mesh or sizes such as {{"tensor": 2}}, not {self.mesh!r}'
            )
        if isinstance(self.zero, bool) or self.zero not in (0, 1, 2, 3):
            raise ArgumentError(f"zero is the ZeRO stage, from 0 (off) to 3, not {self.zero!r}")
        if not isinstance(self.auto_parallel, bool):
            raise ArgumentTypeError(f"auto_parallel is True or False, not {self.auto_parallel!r}")
        if self.configure is not None and not callable(self.configure):
            raise ArgumentTypeError(f"configure is a function of a graph, not {self.configure!r}")


class Layouts:
    """Applies the settings. In a run of one process, models and batches stay local."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._settings, self.device = settings, device
        self.mesh = _mesh(settings.mesh, device.type)
        self.data_size = self.mesh.sizes.get(DATA, 1) * self.mesh.sizes.get(EXPERT, 1)

    def place_model(self, model: torch.nn.Module) -> None:
        """Lay a model out, unless the program or an earlier call has."""
        if getattr(model, "is_quantized", False):
            raise UnsupportedError("a graph cannot record a model with a quantization_config")
        layouts = [layout_of(param) for param in model.parameters()]
        if world.get_world_size() == 1 and not any(layouts):
            model.to(self.device)
            return
        stages = range(self.mesh.sizes.get(PIPELINE, 0))
        own = {self.mesh.placement, *map(self.mesh.stage, stages)}
        others = [each.placement for each in layouts if each and each.placement not in own]
        if others and self._settings.mesh is None and not self._settings.auto_parallel:
            raise LayoutError(f"the model is laid out on {others[0]}: pass its mesh as mesh=")
        if others or not all(layouts):
            lay_out(model, self.mesh)

    def place_batch(self, model: torch.nn.Module, batch: object) -> Any:
        return self.mesh.batch(batch) if is_laid_out(model) else batch

    def whole(self, values: object) -> Any:
        """Return a nest with whole, local tensors in place of the global ones."""

        def gathered(tensor: torch.Tensor) -> torch.Tensor:
            whole = tensor._whole() if isinstance(tensor, GlobalTensor) else tensor
            return whole.as_subclass(torch.Tensor).to(self.device)

        return recursively_apply(gathered, values)

    def configure(self, graph: Graph, rows: int, fuses: bool) -> None:
        """Make a graph's settings. `rows` is the size of one device's batch."""
        settings, config = self._settings, graph.config
        if (stages := self.mesh.sizes.get(PIPELINE, 1)) > 1:
            config.set_gradient_accumulation_steps(min(rows, _MICRO_BATCHES_A_STAGE * stages))
        if settings.zero:
            config.enable_zero(stage=settings.zero)
        if settings.auto_parallel:
            config.enable_auto_parallel()
        if fuses:
            config.enable_kernel_fusion()
        if settings.configure is not None:
            settings.configure(graph)


def is_laid_out(model: torch.nn.Module) -> bool:
    return any(map(layout_of, model.parameters()))


def _mesh(given: Mesh | Mapping[str, int] | None, device_type: str) -> Mesh:
    if not isinstance(given, Mesh):
        sizes = {DATA: 1 if -1 in (given or {}).values() else -1, **(given or {})}
        if unknown := sizes.keys() - (axes := (PIPELINE, DATA, EXPERT, CONTEXT, TENSOR)):
            raise LayoutError(f"the axes of a mesh are {', '.join(axes)}, not {min(unknown)!r}")
        return Mesh(device_type, None, **{axis: sizes[axis] for axis in axes if axis in sizes})
    if given.placement.type != device_type:
        raise LayoutError(f"the arguments choose {device_type} (see use_cpu), but mesh is {given}")
    if given.placement.ranks.size != world.get_world_size():
        raise LayoutError(f"a Trainer's mesh needs all {world.get_world_size()} ranks: {given}")
    return given
