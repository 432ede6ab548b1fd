"""`oneflow.framework.function_util`."""

from braidflow.legacy.function import global_function_or_identity

__all__ = ["global_function_or_identity"]
