"""Have blocks take the calls of their modules while a traced function is recorded."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder, replaced
from braidflow._compiler.graph.blocks import ModuleBlock, blocks_in
from braidflow._compiler.graph.guards.locations import StandIn


class Method(StandIn, functools.partial[Any]):
    pass


@contextlib.contextmanager
def calling_blocks(roots: Sequence[ModuleBlock]) -> Iterator[None]:
    """Have a module's block take its calls and its new buffers, as in a `build` that uses it.

    The block has the module's name, stage and other settings.
    """
    with contextlib.ExitStack() as stack:
        for block in reversed([block for root in roots for block in blocks_in(root)]):
            methods = {
                torch_internals.CALL_OVERRIDE: Method(_call, block),
                "register_buffer": Method(_register_buffer, block),
            }
            stack.enter_context(replaced(block._block_origin, **methods))
        yield


def _call(block: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
    if isinstance(owner := _in_charge(block), ModuleBlock):
        return owner(*args, **kwargs)
    return torch_internals.call_module(owner, args, kwargs)


def _register_buffer(
    block: torch.nn.Module, name: str, tensor: torch.Tensor | None, persistent: bool = True
) -> None:
    owner = _in_charge(block)
    type(owner).register_buffer(owner, name, tensor, persistent)


def _in_charge(block: Any) -> Any:
    """Return the block, or its module in eager code. A deep copy has itself for a block."""
    return block if active_recorder() else getattr(block, "_block_origin", block)
