"""Let `transformers` leave out a long sequence's attention mask, as it does in eager mode.

It asks for causal attention, with no mask, if a batch has neither padding nor packed documents.
Under a compiler it does not look, and always builds the square mask, which doubles attention's
work. A graph can guard on what it reads, and for a long sequence that is worth another plan.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable

import torch

from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._compiler.trace.recorder import Recorder, open_recorder
from braidflow._tensor.layout.rules.arithmetic import HALF_PRECISION
from braidflow._tensor.wrapper import spec_of

LONG_SEQUENCE = 2048


def has_long_sequences(inputs: Iterable[torch.Tensor]) -> bool:
    tokens = (x for x in inputs if x.ndim == 2 and not x.is_floating_point())
    return any(x.shape[1] >= LONG_SEQUENCE for x in tokens)


def follow_recorder() -> None:
    """Have the code that builds masks ask the open recorder whether it may read their values.

    The change stays, since a step guards the functions that it has called. It has no other effect.
    """
    masks = sys.modules.get("transformers.masking_utils")
    asks = getattr(masks, "is_tracing", None)
    if asks is not None and getattr(asks, "func", None) is not _is_tracing:
        vars(masks)["is_tracing"] = functools.partial(_is_tracing, asks)


def _is_tracing(original: Callable[..., bool], tensor: torch.Tensor | None = None) -> bool:
    recorder = open_recorder()
    if recorder is not None and recorder.reads_masks and isinstance(tensor, LazyTensor):
        return not (_has_causal_kernel(recorder, tensor) and recorder.is_cheap_to_read(tensor))
    return original(tensor)


def _has_causal_kernel(recorder: Recorder, tensor: torch.Tensor) -> bool:
    """In float32, no fused GPU kernel shares key heads, so there the mask saves the scores."""
    device = spec_of(tensor).device.type
    is_half = any(feed.value.spec.dtype in HALF_PRECISION for feed in recorder.feeds)
    return device == "cpu" or is_half or torch.is_autocast_enabled(device)
