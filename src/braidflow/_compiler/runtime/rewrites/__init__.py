"""Rewrites of one rank's plan. Each is a function from plan to plan that keeps its values."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from braidflow._compiler.ir.plan import Plan, Register
from braidflow._compiler.runtime.rewrites.attention import multiply_out_attention
from braidflow._compiler.runtime.rewrites.buckets import keep_small_buckets
from braidflow._compiler.runtime.rewrites.constants import fold_constants
from braidflow._compiler.runtime.rewrites.convolutions import multiply_out_convolutions
from braidflow._compiler.runtime.rewrites.cross_entropy import merge_cross_entropy
from braidflow._compiler.runtime.rewrites.destinations import write_to_destinations
from braidflow._compiler.runtime.rewrites.packing import pack_weights
from braidflow._compiler.runtime.rewrites.reshapes import drop_reshapes

_STEPS = (
    drop_reshapes,
    merge_cross_entropy,
    multiply_out_attention,
    multiply_out_convolutions,
    fold_constants,
    write_to_destinations,
    keep_small_buckets,
)


def rewrite(plan: Plan, frozen: Mapping[Register, torch.Tensor]) -> Plan:
    """`frozen` has the tensors of the feeds that will never change."""
    for step in _STEPS:
        plan = step(plan)
    return pack_weights(plan, frozen)
