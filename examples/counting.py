"""The task that the short examples share. They all print the same losses, up to rounding."""

import numpy as np

import braidflow as flow
import braidflow.nn.functional as F


class Train(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.AdamW(model.parameters(), lr=3e-3))

    def build(self, tokens, targets):
        loss = F.cross_entropy(self.model(tokens).logits.flatten(0, 1), targets.flatten())
        loss.backward()
        return loss


def learn_to_count(graph, mesh):
    generator = np.random.default_rng(0)
    for step in range(1, 11):
        rows = generator.integers(20, size=(8, 1)) + np.arange(9)
        loss = graph(mesh.batch(rows[:, :-1]), mesh.batch(rows[:, 1:])).mean().item()
        if flow.env.get_rank() == 0:
            print(f"step {step}: loss {loss:.4f}")
