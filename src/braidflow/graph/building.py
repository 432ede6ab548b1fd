"""Ready a graph's blocks for one run of `build`, and tidy up after it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

from braidflow import _torch
from braidflow.graph.block import ModuleBlock, blocks_in, refresh
from braidflow.tensor.lazy import LazyTensor

_OWN = ("_modules", "_parameters", "_buffers")
_HOOKS = ("_hooks", "_hooks_with_kwargs", "_hooks_always_called")
_ABSENT = object()


@contextlib.contextmanager
def building(roots: Sequence[ModuleBlock]) -> Iterator[list[ModuleBlock]]:
    """Give every block, each as it was before any build, and keep lazy tensors from leaking."""
    for root in roots:
        _forget_last_build(root)
        refresh(root)
    blocks = [block for root in roots for block in blocks_in(root)]
    containers = [
        (value, copy.copy(value))
        for block in blocks
        for name, value in vars(block._block_origin).items()
        if type(value) in (list, dict, set) and name not in _OWN
    ]
    before = [dict(vars(block)) for block in blocks]
    for block in blocks:
        _prepare(block)
    try:
        yield blocks
    finally:
        for block, outside in zip(blocks, before, strict=True):
            _finish(block, outside)
        for container, original in containers:
            # A cache that `forward` filled with lazy tensors would break the module in eager use.
            if _holds_lazy(container):
                container.clear()
                (container.extend if type(container) is list else container.update)(original)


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
    own.update(training=settings._training, _compiled_call_impl=None, _block_rebound={})
    settings._scope = None


def _finish(block: ModuleBlock, outside: dict[str, Any]) -> None:
    """Keep what `forward` assigned, for the program to read, until the next build."""
    own = vars(block)
    for name in [name for name in own if name.endswith(_HOOKS)]:
        del own[name]
    own["_block_outside"] = {
        name: outside.get(name, _ABSENT)
        for name, value in own.items()
        if value is not outside.get(name, _ABSENT) and not name.startswith("_block_")
    }


def _holds_lazy(container: Any) -> bool:
    items = list(container) if isinstance(container, set) else container
    return any(isinstance(leaf, LazyTensor) for leaf in _torch.tree_flatten(items)[0])
