"""OneFlow's sums of local tensors that return a result, where `comm.all_reduce` overwrites."""

from __future__ import annotations

from torch import Tensor

from braidflow._eager import collectives
from braidflow._eager.nn.module import Module
from braidflow._oneflow.scopes.symbols import parallel_desc_symbol
from braidflow._tensor import conversion
from braidflow._tensor.layout.layout import B, P


def local_all_reduce(x: Tensor, inplace: bool = False) -> Tensor:
    """The sum of every rank's `x`, without a gradient."""
    total = x if inplace else x.detach().clone()
    collectives.all_reduce(total)
    return total


class AllReduce(Module):
    """Sums the local tensors of some ranks, such as `'device_tag: "cpu", device_name: "0:0-1"'`.

    Every rank of the run calls it, and one that is not named gets an empty tensor.
    """

    def __init__(self, parallel_conf_str: str) -> None:
        super().__init__()
        self.placement = parallel_desc_symbol(parallel_conf_str).placement

    def forward(self, x: Tensor) -> Tensor:
        axes = len(self.placement.hierarchy)
        terms = conversion.local_to_global(x, self.placement, [P] * axes)
        return terms.to_global(sbp=[B] * axes).to_local(copy=True)
