"""OneFlow's programming model on PyTorch's kernels."""

import gc as _gc
from typing import TYPE_CHECKING

# Imports make no garbage, and looking for it among PyTorch's objects took a third of their time.
_was_collecting = _gc.isenabled()
_gc.disable()
try:
    from braidflow import (
        amp,
        autograd,
        backends,
        boxing,
        checkpoint,
        comm,
        cuda,
        env,
        errors,
        job,
        linalg,
        nn,
        optim,
        parallel,
        sbp,
        scope,
        utils,
    )
    from braidflow._base import lifetime as _lifetime
    from braidflow._base import missing_names as _missing_names
    from braidflow._base import namespaces as _namespaces
    from braidflow._compiler.ir.scope import current_scope
    from braidflow._eager import creation as _creation
    from braidflow._eager import ops as _ops
    from braidflow._eager import torch_names as _torch_names
    from braidflow._eager.creation import tensor
    from braidflow._eager.functional import (
        deform_conv2d,
        quick_gelu,
        roi_align,
        softshrink,
        square_relu,
    )
    from braidflow._oneflow import initializer_confs as _initializer_confs
    from braidflow._oneflow import late_names as _late_names
    from braidflow._oneflow import members as _members
    from braidflow._oneflow import undetermined as _undetermined  # noqa: F401 (extends Tensor)
    from braidflow._tensor.conversion import (
        global_to_global,
        local_to_global,
        to_consistent,
        to_global,
        to_local,
    )
    from braidflow._tensor.deferred import deferred
    from braidflow._tensor.layout.layout import Placement as placement
    from braidflow._tensor.local import Tensor
    from braidflow._tensor.methods import in_top_k, nms
finally:
    if _was_collecting:
        _gc.enable()

if TYPE_CHECKING:
    from braidflow._checkpoint.loading import load
    from braidflow._checkpoint.manager import CheckpointManager
    from braidflow._checkpoint.pretrained import load_pretrained
    from braidflow._checkpoint.pretrained_saving import save_pretrained
    from braidflow._oneflow.embedding.metrics import roc_auc_score
    from braidflow._tools.launcher.calling import launch
    from braidflow._tools.saving import save

__version__ = "0.1.0"

__all__ = [
    "_C", "CheckpointManager", "Tensor", "amp", "autograd", "backends", "boxing", "checkpoint",
    "comm", "cuda", "current_scope", "deferred", "deform_conv2d", "env", "errors",
    "global_to_global", "in_top_k", "job", "launch", "linalg", "load", "load_pretrained",
    "local_to_global", "nms", "nn", "optim", "parallel", "placement", "quick_gelu", "roc_auc_score",
    "roi_align", "save", "save_pretrained", "sbp", "scope", "softshrink", "square_relu", "tensor",
    "to_consistent", "to_global", "to_local", "utils",
]  # fmt: skip

# Few programs need these, so they load at first use.
_LATE = {
    "_C": "braidflow._C",
    "distributed": "braidflow.distributed",
    "hf": "braidflow.hf",
    "one_embedding": "braidflow.one_embedding",
    "saved_model": "braidflow.saved_model",
    "serving": "braidflow.serving",
    "testing": "braidflow.testing",
    "unittest": "braidflow.unittest",
    "CheckpointManager": "braidflow._checkpoint.manager:CheckpointManager",
    "launch": "braidflow._tools.launcher.calling:launch",
    "load": "braidflow._checkpoint.loading:load",
    "load_pretrained": "braidflow._checkpoint.pretrained:load_pretrained",
    "save_pretrained": "braidflow._checkpoint.pretrained_saving:save_pretrained",
    "roc_auc_score": "braidflow._oneflow.embedding.metrics:roc_auc_score",
    "save": "braidflow._tools.saving:save",
}

# This rebinds built-in names too (`bool`, `int`, `max`, `slice`), so keep logic out of this file.
_namespaces.reexport(__name__, _creation, _ops, _initializer_confs, _torch_names.NAMES)
globals().update(_late_names.ops_of_both_apis(globals()))
__getattr__ = _namespaces.facade(__name__, late=_LATE | _late_names.TOP_LEVEL)

_lifetime.die_with_torchrun()
_members.install()
_missing_names.explain_absent_members(nn.Graph, "nn.Graph")
del TYPE_CHECKING
