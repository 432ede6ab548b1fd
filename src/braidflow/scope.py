"""Contexts that change the scope under which a job's ops are recorded."""

from braidflow._base.namespaces import facade
from braidflow._oneflow.scopes.contexts import ConsistentView as consistent_view
from braidflow._oneflow.scopes.contexts import MirroredView as mirrored_view
from braidflow._oneflow.scopes.contexts import (
    config,
    consistent_view_enabled,
    mirrored_view_enabled,
    namespace,
    placement,
)

__all__ = [
    "config", "consistent_view", "consistent_view_enabled", "mirrored_view",
    "mirrored_view_enabled", "namespace", "placement",
]  # fmt: skip

facade(__name__)
