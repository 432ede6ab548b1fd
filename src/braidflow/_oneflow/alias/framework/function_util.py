"""`oneflow.framework.function_util`."""

from braidflow._oneflow.global_function.function import global_function_or_identity

__all__ = ["global_function_or_identity"]
