"""Which ops give results that lie in their first operand's memory."""

from __future__ import annotations

import torch

from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.signatures import base_name

RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
"""The same elements in the same order, under another shape."""
# Their schemas hide the aliasing from autograd.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


def shares_memory(call: Call) -> bool:
    return call.op.is_view or base_name(call.op) in _UNDECLARED_VIEWS
