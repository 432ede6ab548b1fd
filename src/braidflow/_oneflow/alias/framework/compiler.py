"""`oneflow.framework.compiler`."""

from braidflow._oneflow.global_function.interpreting import interpret_scope as InterpretScope
from braidflow._oneflow.global_function.interpreting import job_context as _JobBuildAndInferCtx

__all__ = ["InterpretScope", "_JobBuildAndInferCtx"]
