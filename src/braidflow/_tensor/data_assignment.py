"""Catch `plain.data = wrapper`, which would give an ordinary tensor a wrapper's null memory.

The assignment asks neither tensor's class, and the next read crashes the process. It does ask the
dispatcher whether the two are compatible, and that is where we listen.
"""

from __future__ import annotations

import torch

from braidflow._base import torch_internals

_QUESTION = "_has_compatible_shallow_copy_type"
_library = torch.library.Library("aten", "IMPL")


def listen(wrapper: type) -> None:
    """Call a wrapper's `_lend_memory()` before an ordinary tensor takes its memory."""

    def is_compatible(target: torch.Tensor, source: torch.Tensor) -> bool:
        with torch_internals.no_torch_functions():
            if isinstance(source, wrapper) and not isinstance(target, wrapper):
                source._lend_memory()  # type: ignore[attr-defined]
            return torch_internals.decomposed(
                getattr(torch.ops.aten, _QUESTION).default, target, source
            )

    # Only calls with a tensor subclass or a mode have this key, and they get the usual answer.
    _library.impl(_QUESTION, is_compatible, "PythonTLSSnapshot")
