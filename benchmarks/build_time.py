"""How the time to build a training graph grows with its ops: `python benchmarks/build_time.py`."""

import time

import torch
from torch import nn

import braidflow as flow


class Train(flow.nn.Graph):
    def __init__(self, layers: int) -> None:
        super().__init__()
        model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32) for _ in range(layers)))
        self.model = model
        for block in self.model:
            block.config.activation_checkpointing = True
        self.add_optimizer(torch.optim.AdamW(model.parameters()))

    def build(self, x: torch.Tensor) -> torch.Tensor:
        loss = self.model(x).square().mean()
        loss.backward()
        return loss


def measure(layers: int) -> tuple[int, float]:
    graph, started = Train(layers), time.process_time()
    graph._compile(torch.ones(4, 2, 16))
    return len(graph._compiled_job.ops), time.process_time() - started


if __name__ == "__main__":
    measure(2)  # The first build also fills the caches of shapes.
    for layers in (10, 100):
        ops, seconds = measure(layers)
        print(
            f"{layers:3} layers: {ops:5} ops in {seconds:.2f} s, {seconds / ops * 1e6:.0f} us each"
        )
