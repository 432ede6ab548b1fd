"""The context axis that `lay_out` has found in a model's mesh. A placement's axes have no names."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch

from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.wrapper import layout_of

CONTEXT_AXES: weakref.WeakKeyDictionary[torch.nn.Module, Layout] = weakref.WeakKeyDictionary()
"""For each module of such a model, the layout that splits tensor axis 1 along that mesh axis."""


def context_of(modules: Iterable[torch.nn.Module]) -> Layout | None:
    """Return the context axis of the first module that has one, and is still on its mesh."""
    for module in modules if CONTEXT_AXES else ():
        if (context := CONTEXT_AXES.get(module)) is not None:
            layouts = filter(None, map(layout_of, module.parameters()))
            if any(set(layout.members) <= set(context.members) for layout in layouts):
                return context
    return None
