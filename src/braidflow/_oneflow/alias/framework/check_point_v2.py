"""`oneflow.framework.check_point_v2`."""

from braidflow._oneflow.global_function.state import sync_default_session_if_normal

__all__ = ["sync_default_session_if_normal"]
