"""The result of a background save, and the snapshots of global functions (`get` and `save`)."""

from typing import TYPE_CHECKING

from braidflow._base.namespaces import facade
from braidflow._oneflow import late_names

if TYPE_CHECKING:
    from braidflow._checkpoint.saving import BackgroundSave

__all__ = ["BackgroundSave"]

_LATE = {"BackgroundSave": "braidflow._checkpoint.saving:BackgroundSave"}

__getattr__ = facade(__name__, late=_LATE | late_names.CHECKPOINT)
