"""Ready a graph's blocks for one run of `build`, and tidy up after it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from braidflow import _torch
from braidflow.errors import JobError
from braidflow.graph.block import ModuleBlock, blocks_in, refresh
from braidflow.graph.tensor_block import TensorTable
from braidflow.tensor.lazy import LazyTensor
from braidflow.tensor.recording.capture import ProgramRecorder

_OWN = ("_modules", "_parameters", "_buffers")
_HOOKS = ("_hooks", "_hooks_with_kwargs", "_hooks_always_called")
_ABSENT = object()


class Build:
    """The blocks of one run of `build`, and what their modules held before it."""

    def __init__(self, blocks: list[ModuleBlock]) -> None:
        self._blocks = blocks
        self._attributes = [dict(vars(block._block_origin)) for block in blocks]
        self._buffers = [dict(block._block_origin._buffers) for block in blocks]
        self._containers = [
            (value, copy.copy(value))
            for attributes in self._attributes
            for name, value in attributes.items()
            if isinstance(value, (list, dict, set)) and name not in _OWN
        ]

    def rebound_buffers(self) -> list[tuple[torch.nn.Module, str, Any]]:
        found = []
        for block, before in zip(self._blocks, self._buffers, strict=True):
            for name, buffer in block._block_origin._buffers.items():
                if name not in before:
                    raise JobError(f"register {_path(block, name)} before the graph is built")
                if buffer is not before[name]:
                    found.append((block._block_origin, name, buffer))
        return found

    def write_rebound_buffers(self, recorder: ProgramRecorder) -> list[Any]:
        """Turn rebinding into writing in place, which the next micro-batch sees. None remain."""
        rebound = self.rebound_buffers()
        before = {b._block_origin: old for b, old in zip(self._blocks, self._buffers, strict=True)}
        with torch.no_grad():
            for module, name, new in [(m, n, t if t is None else t.clone()) for m, n, t in rebound]:
                old = before[module][name]
                if old is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
                    raise JobError(
                        f"with gradient accumulation, the buffer {name!r} of "
                        f"{type(module).__name__} must keep its shape and dtype"
                    )
                recorder.lazy(old).copy_(new)
        return []

    def refuse_carried_attributes(self, recorder: ProgramRecorder) -> None:
        """Every step would start again from the value that such an attribute has now."""
        for block, before in zip(self._blocks, self._attributes, strict=True):
            for name, value in (vars(block._block_origin) | vars(block)).items():
                old = before.get(name)
                if isinstance(old, torch.Tensor) and recorder.is_computed_from(value, old):
                    raise JobError(
                        f"{_path(block, name)} is assigned a value made from its last one, and a "
                        "graph keeps no plain attribute from step to step: use register_buffer"
                    )

    def restore_modules(self) -> None:
        """A lazy tensor left in a module, as by a cache, would break it in eager use."""
        for block, attributes, buffers in zip(
            self._blocks, self._attributes, self._buffers, strict=True
        ):
            own = vars(block._block_origin)
            _refill(own["_buffers"], buffers)
            for name in [n for n, value in own.items() if value is not attributes.get(n)]:
                if _holds_lazy(own[name]):
                    del own[name]
                    own.update({name: attributes[name]} if name in attributes else {})
        for container, original in self._containers:
            if _holds_lazy(container):
                _refill(container, original)


@contextlib.contextmanager
def building(roots: Sequence[ModuleBlock]) -> Iterator[Build]:
    """Put every block as it was before any build, and keep lazy tensors from leaking."""
    for root in roots:
        _forget_last_build(root)
        refresh(root)
    blocks = [block for root in roots for block in blocks_in(root)]
    build, before = Build(blocks), [dict(vars(block)) for block in blocks]
    for block in blocks:
        _prepare(block)
    try:
        yield build
    finally:
        build.restore_modules()
        for block, outside in zip(blocks, before, strict=True):
            _finish(block, outside)


def _forget_last_build(root: ModuleBlock) -> None:
    for block in blocks_in(root):
        for name, value in (block._block_outside or {}).items():
            if value is _ABSENT:
                vars(block).pop(name, None)
            else:
                vars(block)[name] = value
        vars(block)["_block_outside"] = None


def _prepare(block: ModuleBlock) -> None:
    own, settings = vars(block), block._block_settings
    for name, value in vars(block._block_origin).items():
        if name.endswith(_HOOKS):
            own[name] = copy.copy(value)  # Some models add hooks to themselves in `forward`.
        elif name not in own and hasattr(type(block), name):
            own[name] = block._adopted(value)  # The class's default would hide it.
    if settings._training is None or not settings._config._compiled:
        settings._training = block.training
    own.update(training=settings._training, _compiled_call_impl=None)
    # The buffers' table is the module's own, so that all who reach the module see a rebinding.
    origin = block._block_origin
    own["_parameters"] = TensorTable(dict(origin._parameters), own["_parameters"])
    own["_buffers"] = TensorTable(origin._buffers, own["_buffers"])
    settings._scope = None


def _finish(block: ModuleBlock, outside: dict[str, Any]) -> None:
    """Keep what `forward` assigned, for the program to read, until the next build."""
    own = vars(block)
    own.update({name: outside[name] for name in _OWN})
    for name in [name for name in own if name.endswith(_HOOKS)]:
        del own[name]
    own["_block_outside"] = {
        name: outside.get(name, _ABSENT)
        for name, value in own.items()
        if value is not outside.get(name, _ABSENT) and not name.startswith("_block_")
    }


def _path(block: ModuleBlock, name: str) -> str:
    settings = block._block_settings
    return f"{settings.name_prefix}{settings.name}.{name}"


def _refill(container: Any, original: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(original)


def _holds_lazy(container: Any) -> bool:
    items = list(container) if isinstance(container, set) else container
    return any(isinstance(leaf, LazyTensor) for leaf in _torch.tree_flatten(items)[0])
