"""Who races, and with which settings."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from benchmarks.works import RANKS


@dataclass(frozen=True)
class Contestant:
    name: str
    about: str
    steps: str
    """The module of `benchmarks.steps` that makes its step function."""
    layouts: tuple[str, ...] = tuple(RANKS)
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    is_peer: bool = True
    """Whether braidflow's ratio is taken against it. The others show where a gain comes from."""


OURS = "braidflow"
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}

CONTESTANTS = {
    contestant.name: contestant
    for contestant in (
        Contestant(OURS, "nn.Graph, default settings", "graph", is_peer=False),
        Contestant(
            "braidflow-fused", "with kernel fusion", "graph", options={"fused": True}, is_peer=False
        ),
        Contestant("eager", "PyTorch with fused AdamW", "pytorch", ("1",)),
        Contestant("compile", "eager under torch.compile", "pytorch", ("1",), {"compiled": True}),
        Contestant("ddp", "DistributedDataParallel with fused AdamW", "pytorch", ("dp",)),
        Contestant(
            "ddp-compile", "ddp under torch.compile", "pytorch", ("dp",), {"compiled": True}
        ),
        Contestant("fsdp2", "fully_shard on each layer", "pytorch", ("zero",)),
        Contestant("fsdp2-compile", "fsdp2, compiled", "pytorch", ("zero",), {"compiled": True}),
        Contestant("dtensor", "parallelize_module, columns then rows", "pytorch", ("tp",)),
        Contestant("dtensor-compile", "dtensor, compiled", "pytorch", ("tp",), {"compiled": True}),
        Contestant("pipelining", "torch.distributed.pipelining, 1F1B", "pytorch", ("pp",)),
        Contestant("oneflow", "OneFlow's nn.Graph", "graph", options={"framework": "oneflow"}),
        Contestant(
            "braidflow-aten",
            "braidflow on the same matrix library as PyTorch",
            "graph",
            environment={"BRAIDFLOW_MATMUL": "aten"},
            is_peer=False,
        ),
        Contestant(
            "pytorch-malloc",
            "eager or ddp, with glibc told to keep freed memory",
            "pytorch",
            environment=_KEEP_FREED_MEMORY,
            is_peer=False,
        ),
    )
}
