"""The works: a model trained in a layout, as in `gpt-dp`."""

from __future__ import annotations

from dataclasses import dataclass

ADAMW = {"lr": 1e-3, "weight_decay": 0.01}
RANKS = {"1": 1, "dp": 2, "zero": 2, "tp": 2, "pp": 2}
MICRO_BATCHES = 4


@dataclass(frozen=True)
class Model:
    """A model's sizes, and for how long to run it."""

    name: str
    layers: int
    width: int
    hidden: int
    classes: int
    labels: tuple[int, ...]
    """The shape of one batch's labels."""
    warm_steps: int
    timed_steps: int
    heads: int = 0
    """Attention heads. A model that has them reads tokens; the others read rows of floats."""


MODELS = {
    "mlp": Model("mlp", 2, 64, 64, 64, (32,), warm_steps=200, timed_steps=2000),
    "ffn": Model("ffn", 4, 512, 2048, 512, (512,), warm_steps=2, timed_steps=12),
    "gpt": Model("gpt", 4, 256, 1024, 8192, (8, 128), warm_steps=2, timed_steps=12, heads=4),
}


@dataclass(frozen=True)
class Work:
    model: Model
    layout: str

    @property
    def name(self) -> str:
        return f"{self.model.name}-{self.layout}"

    @property
    def ranks(self) -> int:
        return RANKS[self.layout]


WORKS = {
    work.name: work
    for work in (Work(model, layout) for model in MODELS.values() for layout in RANKS)
    if not (work.layout == "tp" and work.model.heads)
}
