"""OneFlow's environment variables that change results. Each is obeyed or refused.

The others tune speed or logging, or only permit coarser rounding.
"""

from __future__ import annotations

import os

import torch

from braidflow._base.errors import UnsupportedError
from braidflow._oneflow.alias.adapters import parse_boolean_from_env

_REFUSED_SWITCHES = {
    "ONEFLOW_DISABLE_VIEW": "views always share memory here, so call clone() where a copy is meant",
    "ONEFLOW_DEBUG_KERNEL_SYNC_CHECK_NUMERICS": (
        "use torch.autograd.detect_anomaly() on an eager step to find the op that gives NaN"
    ),
}
_FILE_SYSTEMS = ("ONEFLOW_DATA_FILE_SYSTEM_TYPE", "ONEFLOW_SNAPSHOT_FILE_SYSTEM_TYPE")


def wants_channels_last() -> bool:
    return os.environ.get("ONEFLOW_ENABLE_NHWC") == "1"  # OneFlow takes no other spelling.


def obey_tf32_variable() -> None:
    """Turn TF32 off if the program asks. PyTorch uses it for convolutions by default."""
    if not parse_boolean_from_env("ONEFLOW_EP_CUDA_ENABLE_TF32_EXECUTION", True):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def refuse_unsupported_variables() -> None:
    for name, way_out in _REFUSED_SWITCHES.items():
        if parse_boolean_from_env(name, False):
            raise _refusal(name, way_out)
    if "ONEFLOW_DRY_RUN" in os.environ:
        raise _refusal("ONEFLOW_DRY_RUN", "`braidflow explain` compiles a step without running it")
    for name in _FILE_SYSTEMS:
        if os.environ.get(name, "local").lower() != "local":
            raise _refusal(name, "mount the file system, and use local paths")


def _refusal(name: str, way_out: str) -> UnsupportedError:
    return UnsupportedError(f"{name}={os.environ[name]} is not supported. Unset it: {way_out}")
