"""Convert nested containers of tensors, and run code for one device on global tensors."""

from __future__ import annotations

from braidflow._base.namespaces import facade
from braidflow._eager.conversions import to_global, to_local
from braidflow._tensor.creation import current_global_mode, global_mode

__all__ = ["current_global_mode", "global_mode", "to_global", "to_local"]

facade(__name__)
