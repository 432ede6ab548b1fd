"""Plan a Llama for a cluster that is not there: `python -m benchmarks.plan_llama 7B`.

The other sizes are `70B`, and `8B-128k`, which splits a row of 131,072 tokens along a context axis.
"""

from __future__ import annotations

import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import braidflow as flow

_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
# Each with its hosts of eight devices, its stages and its micro-batches.
SIZES = {
    "7B": (_7B, 8, 1, 1),
    "70B": ({**_70B, "num_attention_heads": 64, "num_key_value_heads": 8}, 128, 8, 16),
}
_8B = {**_7B, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
LONG, LONG_TOKENS, LONG_RANKS = "8B-128k", 1 << 17, 64
CLUSTER = """{"flops": 5e13, "half_flops": 5e14, "memory_bandwidth": 2e12, "op_seconds": 6e-6,
"memory": 80e9, "links": [{"ranks": 8, "latency": 1e-5, "bandwidth": 2e11},
{"latency": 3e-5, "bandwidth": 2.5e10}]}"""


class Train(flow.nn.Graph):
    def build(self, tokens):
        loss = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        return loss


def _graph(sizes: dict[str, int], mesh: flow.parallel.Mesh) -> Train:
    graph = Train()
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
    graph.model = flow.parallel.lay_out(model, mesh)
    graph.add_optimizer(flow.optim.AdamW(model.parameters()))
    graph.config.enable_amp(dtype=flow.bfloat16)
    return graph


def _plan_long(cluster: Path) -> tuple[int, int]:
    with flow.parallel.simulate(LONG_RANKS):
        mesh = flow.parallel.Mesh("cpu", context=-1, tensor=8)
        graph = _graph(_8B | {"max_position_embeddings": LONG_TOKENS}, mesh)
        graph.config.enable_auto_parallel(cluster=cluster)
        print(graph.explain(mesh.batch(torch.zeros(1, LONG_TOKENS, dtype=torch.int64))))
    return 1, LONG_TOKENS


def _plan(name: str, cluster: Path) -> tuple[int, int]:
    sizes, hosts, stages, micro_batches = SIZES[name]
    with flow.parallel.simulate(8 * hosts):
        mesh = flow.parallel.Mesh("cpu", data=hosts, tensor=8)
        graph = _graph(sizes, mesh)
        graph.config.set_gradient_accumulation_steps(micro_batches)
        graph.config.enable_auto_parallel(cluster=cluster, stages=stages)
        rows = 8 * hosts // stages * micro_batches // (4 if stages > 1 else 1)
        where = {"placement": mesh.placement, "sbp": mesh.sbp(data=flow.sbp.split(0))}
        print(graph.explain(flow.zeros(rows, 4096, dtype=flow.int64, **where)))
    return rows, 4096


def main(name: str) -> None:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        (cluster := Path(folder, "cluster.json")).write_text(CLUSTER)
        rows, tokens = _plan_long(cluster) if name == LONG else _plan(name, cluster)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    seconds = time.perf_counter() - started
    print(f"{rows} x {tokens} tokens, planned in {seconds:.0f} s, {peak / 1e9:.1f} GB")


if __name__ == "__main__":
    main(sys.argv[1])
