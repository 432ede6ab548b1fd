"""OneFlow's table of raw ops. A name that is not its own is looked up in the public API."""

import braidflow
from braidflow._base.namespaces import facade, reexport
from braidflow._eager import raw_ops
from braidflow._oneflow import late_names
from braidflow._oneflow.job_calls import (
    dispatch_feed_input,
    dispatch_feed_variable,
    dispatch_fetch_output,
)

__all__ = ["dispatch_feed_input", "dispatch_feed_variable", "dispatch_fetch_output"]

reexport(__name__, raw_ops)
_own = list(__all__)
# `nn.functional` comes first: under its names, `torch` has kernels with other arguments.
__getattr__ = facade(
    __name__, forward=[braidflow.nn.functional, braidflow], late=late_names.RAW_OPS
)
__all__[:] = _own  # So that `import *` does not bring in the whole API.
