"""Give real OneFlow the four ops of LiBai that it has only on GPUs, made of its own simpler ops.

LiBai 0.2 is older than OneFlow 0.9, and needs two more shims. braidflow gets none of this.
"""

from __future__ import annotations

import inspect

import numpy as np
from libai.models.utils import GraphBase
from oneflow.nn import functional as F

import oneflow as flow
from oneflow import Tensor


def layer_norm_affine(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    begin_norm_axis: int,
    begin_params_axis: int,
    epsilon: float,
) -> Tensor:
    assert begin_norm_axis == begin_params_axis == x.ndim - 1
    centred = x - x.mean(-1, keepdim=True)
    return centred * flow.rsqrt(centred.square().mean(-1, keepdim=True) + epsilon) * gamma + beta


def fused_bias_add_gelu(x: Tensor, bias: Tensor, axis: int) -> Tensor:
    return flow.gelu(flow._C.bias_add(x, bias, axis))


def fused_scale_mask_softmax_dropout(
    x: Tensor, mask: Tensor, fill_value: float, scale: float, p: float
) -> tuple[Tensor, Tensor]:
    kept = mask.to(x.dtype)
    weights = flow.softmax(x * (kept * scale) + (1 - kept) * fill_value, dim=-1)
    return F.dropout(weights, p) if p else weights, weights


def fused_scale_tril_softmax_mask_scale(
    x: Tensor, p: float, diagonal: int, tril_scale_value: float, tril_fill_value: float = 0.0
) -> tuple[Tensor, Tensor]:
    ones = flow.ones(*x.shape[-2:], placement=x.placement, sbp=[flow.sbp.broadcast] * len(x.sbp))
    mask = flow.tril(ones, diagonal)
    return fused_scale_mask_softmax_dropout(x, mask, tril_fill_value, tril_scale_value, p)


def install_on_real_oneflow() -> None:
    if not flow.Tensor.__module__.startswith("oneflow"):
        return
    for op in (
        layer_norm_affine,
        fused_bias_add_gelu,
        fused_scale_mask_softmax_dropout,
        fused_scale_tril_softmax_mask_scale,
    ):
        setattr(flow._C, op.__name__, op)
    flow.cuda.manual_seed = lambda seed: None  # Without a GPU's driver, it aborts.
    np.bool = bool  # LiBai 0.2 uses it. NumPy 2 has it again, but OneFlow needs NumPy 1.
    if "global_mode" not in inspect.signature(GraphBase.__init__).parameters:
        # LiBai 0.2 marks stages through `origin`, which is gone. The peer runs only one stage.
        GraphBase.set_pipeline_stage_id = lambda graph: None
