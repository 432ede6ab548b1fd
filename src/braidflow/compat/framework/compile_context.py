"""`oneflow.framework.compile_context`."""

from braidflow.legacy.interpreting import current_job_conf as GetCurJobConfigProto

__all__ = ["GetCurJobConfigProto"]
