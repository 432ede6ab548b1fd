"""What the blocks of modules and of tensors share: an original, and settings."""

from __future__ import annotations

from typing import Any

import torch

from braidflow._compiler.graph.settings import GraphBlock

FROM_SETTINGS = ("name", "name_prefix", "scope", "prev_scope", "scope_context")


class _Setting:
    """Declares a name on the class, and leaves its value to `__getattr__`."""

    def __set_name__(self, owner: Any, name: str) -> None:
        self._name = name

    def __get__(self, block: Any, owner: Any = None) -> Any:
        return self if block is None else block.__getattr__(self._name)


class Block:
    name, name_prefix, scope, prev_scope = _Setting(), _Setting(), _Setting(), _Setting()
    _block_origin: Any
    _block_settings: Any

    def _block_attribute(self, name: str) -> Any:
        """Serve the older spellings, such as `block.config`, unless the original has the name."""
        if name == "origin":
            return self._block_origin
        if name == "config":
            return self._block_settings
        if name in FROM_SETTINGS:
            return getattr(self._block_settings, name)
        settings = self._block_settings
        raise AttributeError(f"'{settings.name_prefix}{settings.name}' has no attribute {name!r}")

    def _block_as(self, args: Any) -> Any:
        """Answer `to(GraphModule)`, `to(nn.Module)` and the like; None for any other `to`."""
        if len(args) != 1 or not isinstance(args[0], type):
            return None
        if issubclass(args[0], GraphBlock):
            return self._block_settings
        return self._block_origin if issubclass(args[0], (torch.nn.Module, torch.Tensor)) else None
