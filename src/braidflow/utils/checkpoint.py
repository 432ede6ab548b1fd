"""Activation checkpointing for eager code."""

from braidflow._base.namespaces import facade
from braidflow._eager.autograd import checkpoint, checkpoint_sequential

__all__ = ["checkpoint", "checkpoint_sequential"]

facade(__name__)
