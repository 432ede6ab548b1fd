"""Give objects other attributes while a traced function is recorded."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder
from braidflow._compiler.graph.blocks import ModuleBlock, blocks_in
from braidflow._compiler.graph.guards.locations import StandIn


class Method(StandIn, functools.partial[Any]):
    pass


@contextlib.contextmanager
def attributes(owner: object, **values: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


@contextlib.contextmanager
def calling_blocks(roots: Sequence[ModuleBlock]) -> Iterator[None]:
    """Have a module's block take its calls and its new buffers, as in a `build` that uses it.

    The block has the module's name, stage and other settings.
    """
    with contextlib.ExitStack() as stack:
        for block in reversed([block for root in roots for block in blocks_in(root)]):
            methods = {torch_internals.CALL_OVERRIDE: _call, "register_buffer": _register_buffer}
            bound = {name: Method(method, block) for name, method in methods.items()}
            stack.enter_context(attributes(block._block_origin, **bound))
        yield


def _call(block: ModuleBlock, /, *args: object, **kwargs: object) -> object:
    if active_recorder() is None:
        return torch_internals.call_module(block._block_origin, args, kwargs)
    return block(*args, **kwargs)


def _register_buffer(
    block: ModuleBlock, name: str, tensor: torch.Tensor | None, persistent: bool = True
) -> None:
    owner: Any = block._block_origin if active_recorder() is None else block
    type(owner).register_buffer(owner, name, tensor, persistent)
