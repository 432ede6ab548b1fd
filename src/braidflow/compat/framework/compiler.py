"""`oneflow.framework.compiler`."""

from braidflow.legacy.interpreting import interpret_scope as InterpretScope
from braidflow.legacy.interpreting import job_context as _JobBuildAndInferCtx

__all__ = ["InterpretScope", "_JobBuildAndInferCtx"]
