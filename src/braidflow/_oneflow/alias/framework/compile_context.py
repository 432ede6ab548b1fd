"""`oneflow.framework.compile_context`."""

from braidflow._oneflow.global_function.interpreting import current_job_conf as GetCurJobConfigProto

__all__ = ["GetCurJobConfigProto"]
