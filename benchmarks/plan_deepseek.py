"""Plan DeepSeek-V3 for 1,024 ranks that are not there: `python -m benchmarks.plan_deepseek`."""

from __future__ import annotations

import os
import resource
import tempfile
import time
from pathlib import Path

import transformers

import braidflow as flow
from benchmarks.plan_llama import CLUSTER, Train

MESH = {"pipeline": 8, "data": 2, "expert": 64}
MICRO_BATCHES, LENGTH = 16, 4096


def main() -> None:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, flow.parallel.simulate(1024):
        (cluster := Path(folder, "cluster.json")).write_text(CLUSTER)
        os.environ["BRAIDFLOW_CLUSTER"] = str(cluster)
        mesh, graph = flow.parallel.Mesh("cpu", **MESH), Train()
        # The defaults are the published sizes: 61 layers, and 8 of 256 experts for each token.
        config = transformers.DeepseekV3Config(use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=flow.bfloat16)
        graph.model = flow.parallel.lay_out(model, mesh)
        graph.add_optimizer(flow.optim.AdamW(model.parameters()))
        graph.config.set_gradient_accumulation_steps(MICRO_BATCHES)
        graph.config.enable_zero(stage=1)
        for layer in graph.model.model.layers:
            layer.to(flow.nn.graph.GraphModule).activation_checkpointing = True
        rows = MESH["data"] * MESH["expert"] * MICRO_BATCHES
        by_rows = mesh.sbp(data=flow.sbp.split(0), expert=flow.sbp.split(0))
        tokens = flow.zeros(rows, LENGTH, dtype=flow.int64, placement=mesh.placement, sbp=by_rows)
        print(graph.explain(tokens))
        weights = sum(weight.numel() for weight in model.parameters())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    seconds = time.perf_counter() - started
    print(f"{weights / 1e9:.0f}B weights, {rows} x {LENGTH} tokens", end=", ")
    print(f"planned in {seconds:.0f} s, {peak / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
