"""Keep the GPU's memory-efficient attention from the masks that it refuses.

Each row of its mask must start at an aligned address, so PyTorch pads the rows and hands it a
slice. Boxing and other copies leave the padding out, and it is put back here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.torch_internals import OpOverload
from braidflow._tensor.layout.rules.attention import aligned_mask

aten = torch.ops.aten


def _with_aligned_mask(op: OpOverload) -> Callable[..., Any]:
    at = [argument.name for argument in torch_internals.schema(op).arguments].index("attn_bias")

    def attend(*args: Any, **kwargs: Any) -> Any:
        mask = None if args[at] is None else aligned_mask(args[at])
        return op(*args[:at], mask, *args[at + 1 :], **kwargs)

    attend.__name__ = op.overloadpacket.__name__
    return attend


KERNELS = {
    op: _with_aligned_mask(op)
    for op in (
        aten._scaled_dot_product_efficient_attention.default,
        aten._scaled_dot_product_efficient_attention_backward.default,
    )
}
"""What runs in the place of each op, on a rank's own tensors."""
