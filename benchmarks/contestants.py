"""Who races, and with which settings."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.workloads import Workload

DEFAULT_TIER, FUSED, FUSED_ATEN = "braidflow", "braidflow-fused", "braidflow-fused-aten"
MATMULS, ONEFLOW, JAX = "products", "oneflow", "jax"
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# The uncompiled PyTorch contestant of each layout.
EAGER = {"1": "eager", "dp": "ddp", "zero": "fsdp2", "tp": "dtensor", "pp": "pipelining"}
EAGER |= {"cp": "two-threads", "ep": "ddp"}
ONE_RANK = {DEFAULT_TIER: "braidflow-one-rank", FUSED: "braidflow-fused-one-rank"}


@dataclass(frozen=True)
class Contestant:
    name: str
    about: str
    steps: str
    """The module of `benchmarks.steps` that makes its step function."""
    runs: Callable[[Workload], bool] = lambda workload: True
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    is_peer: bool = False
    """Whether braidflow's ratio is taken against it."""
    by_default: bool = True
    most_timed_steps: int = sys.maxsize
    is_one_process: bool = False
    """Whether it runs the workload's model in one process, whatever the layout."""

    def own_form(self, workload: Workload) -> Workload:
        return Workload(workload.model, "1") if self.is_one_process else workload

    @property
    def compiles(self) -> bool:
        """Whether it keeps kernels in a cache on disk."""
        return "fused" in self.options or "compile_mode" in self.options


def on_pytorchs_backend(workload: Workload) -> str:
    """The fused contestant that gains nothing from a CPU on which PyTorch's matmuls are slow."""
    return FUSED_ATEN if CONTESTANTS[FUSED_ATEN].runs(workload) else FUSED


def _eager(layout: str, about: str) -> Contestant:
    name = EAGER[layout]
    return Contestant(
        name, about, "pytorch", lambda workload: EAGER[workload.layout] == name, is_peer=True
    )


def _compiled(name: str, layout: str) -> Contestant:
    return Contestant(
        name,
        f"{EAGER[layout]} under torch.compile",
        "pytorch",
        lambda workload: EAGER[workload.layout] == EAGER[layout] and _is_compiled(workload),
        {"compile_mode": "default"},
        is_peer=True,
    )


def _is_compiled(workload: Workload) -> bool:
    model = workload.model
    return model.family is not None or model.is_chat or not model.from_transformers


def _beside_context(name: str, about: str, steps: str, **options: Any) -> Contestant:
    threads = str(options.get("threads", 1))
    return Contestant(
        name,
        about,
        steps,
        lambda workload: workload.layout == "cp",
        options,
        {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads},
        is_peer=steps == "pytorch",
        is_one_process=True,
    )


def _has_large_matmuls(workload: Workload) -> bool:
    return workload.model.name != "mlp" and not workload.on_gpu


_ATEN = {"BRAIDFLOW_MATMUL": "aten"}

CONTESTANTS = {
    contestant.name: contestant
    for contestant in (
        _eager("1", "PyTorch with fused AdamW"),
        _eager("dp", "DistributedDataParallel, with a static graph and gradients in buckets"),
        _eager("zero", "fully_shard on each layer"),
        _eager("tp", "parallelize_module, columns then rows"),
        _eager("pp", "torch.distributed.pipelining, 1F1B"),
        _beside_context(
            EAGER["cp"], "eager, in one process with two threads", "pytorch", threads=2
        ),
        Contestant(DEFAULT_TIER, "nn.Graph, default settings", "graph"),
        Contestant(FUSED, "nn.Graph with kernel fusion", "graph", options={"fused": True}),
        _compiled("compile", "1"),
        _compiled("ddp-compile", "dp"),
        _compiled("fsdp2-compile", "zero"),
        _compiled("dtensor-compile", "tp"),
        _beside_context(
            "two-threads-compile",
            "two-threads under torch.compile",
            "pytorch",
            threads=2,
            compile_mode="default",
        ),
        _beside_context(ONE_RANK[DEFAULT_TIER], "braidflow, on one rank", "graph"),
        _beside_context(ONE_RANK[FUSED], "braidflow-fused, on one rank", "graph", fused=True),
        Contestant(
            "reduce-overhead",
            "eager under torch.compile with CUDA graphs",
            "pytorch",
            lambda workload: workload.on_gpu,
            {"compile_mode": "reduce-overhead"},
            is_peer=True,
        ),
        Contestant(
            MATMULS,
            "a step's matmuls alone, each in its fastest backend",
            "matmuls",
            lambda workload: workload.name == "gpt-1",
            environment=KEEP_FREED_MEMORY,
        ),
        Contestant(
            FUSED_ATEN,
            "braidflow-fused on the same matmul backend as PyTorch",
            "graph",
            _has_large_matmuls,
            {"fused": True},
            _ATEN,
        ),
        Contestant(
            ONEFLOW,
            "OneFlow's nn.Graph",
            "oneflow",
            # Its ZeRO stage 3 aborts on CPU ranks, in a check of its own.
            lambda workload: (
                not (workload.model.from_transformers or workload.has_slow_link)
                and workload.layout != "zero"
            ),
            is_peer=True,
            by_default=False,
            most_timed_steps=500,  # It crashes in longer runs of `mlp-1`.
        ),
        Contestant(
            JAX,
            "JAX, with the whole step under one jit, on one core",
            "jax",
            lambda workload: workload.name in ("mlp-1", "gpt-1"),
            environment={"JAX_PLATFORMS": "cpu"},
            is_peer=True,
            by_default=False,
        ),
        Contestant(
            "braidflow-aten",
            "braidflow on the same matmul backend as PyTorch",
            "graph",
            _has_large_matmuls,
            environment=_ATEN,
            by_default=False,
        ),
        Contestant(
            "pytorch-malloc",
            "uncompiled PyTorch, with glibc told to keep freed memory",
            "pytorch",
            lambda workload: not workload.on_gpu,
            environment=KEEP_FREED_MEMORY,
            by_default=False,
        ),
    )
}
