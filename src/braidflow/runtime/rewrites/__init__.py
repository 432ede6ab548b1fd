"""Rewrites of one rank's plan. Each is a function from plan to plan that keeps its values."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from braidflow.compiler.plan import Plan, Register
from braidflow.runtime.rewrites.attention import multiply_out_attention
from braidflow.runtime.rewrites.buckets import keep_small_buckets
from braidflow.runtime.rewrites.constants import fold_constants
from braidflow.runtime.rewrites.convolutions import multiply_out_convolutions
from braidflow.runtime.rewrites.cross_entropy import merge_cross_entropy
from braidflow.runtime.rewrites.destinations import write_to_destinations
from braidflow.runtime.rewrites.packing import pack_weights
from braidflow.runtime.rewrites.reshapes import drop_reshapes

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
