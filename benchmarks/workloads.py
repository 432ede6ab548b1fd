"""The workloads: a model trained in a layout, as in `gpt-dp`."""

from __future__ import annotations

from dataclasses import dataclass, replace

ADAMW = {"lr": 1e-3, "weight_decay": 0.01}
RANKS = {"1": 1, "dp": 2, "zero": 2, "tp": 2, "pp": 2, "cp": 2, "ep": 2}
MICRO_BATCHES = 4
_FINE_TUNING_RATE = 1e-5


@dataclass(frozen=True)
class Model:
    """A model's sizes, and for how long to run it."""

    name: str
    classes: int
    labels: tuple[int, ...]
    """The shape of one batch's labels. With two axes, the inputs are tokens."""
    warm_steps: int
    timed_steps: int
    """Enough for a second or so, since a shared machine changes its speed from moment to moment."""
    layers: int = 0
    width: int = 0
    hidden: int = 0
    heads: int = 0
    key_heads: int = 0
    """Of a Llama."""
    experts: int = 0
    """Of a Qwen3-MoE, in which each token chooses two."""
    from_transformers: bool = False
    """If so, `published` builds it."""
    family: str | None = None
    """If `gpt2`, `llama` or `moe`, it is that model of transformers, with seeded weights."""
    whole_run: bool = False
    """If so, the figure is the time of all `timed_steps` together, compiling included."""
    shortest_row: int = 0
    """If set, rows have from this many tokens to the length in `labels`, and are padded."""
    through_trainer: bool = False
    """If so, a Hugging Face `Trainer` takes each batch in two micro-batches, and clips."""
    is_long: bool = False
    """If so, it also runs along a context axis, and a step's tensors are measured."""
    learning_rate: float = ADAMW["lr"]
    device: str = "cpu"
    bfloat16: bool = False

    @property
    def adamw(self) -> dict[str, float]:
        return ADAMW | {"lr": self.learning_rate}

    @property
    def loss_tolerance(self) -> float:
        # Rounding moves the loss of `ffn` by 1e-4 of itself; one update moves `mlp`'s by 6e-3.
        return 1e-2 if self.bfloat16 else 1e-3


def _published(name: str, classes: int, labels: tuple[int, ...]) -> Model:
    return Model(
        name, classes, labels, 2, 3, from_transformers=True, learning_rate=_FINE_TUNING_RATE
    )


_SFT = Model(
    "sft",
    16384,
    (4, 159),
    0,
    60,
    layers=8,
    width=256,
    hidden=704,
    heads=4,
    key_heads=2,
    from_transformers=True,
    family="llama",
    whole_run=True,
    shortest_row=24,
)
_LONG = {"labels": (1, 4096), "layers": 2, "warm_steps": 1, "timed_steps": 3}
_LONG |= {"whole_run": False, "shortest_row": 0, "is_long": True}
_MOE = {"labels": (4, 128), "layers": 4, "hidden": 256, "experts": 16, "family": "moe"}
_MOE |= {"whole_run": False, "shortest_row": 0, "warm_steps": 4, "timed_steps": 11}
_ON_GPU = {"from_transformers": True, "device": "cuda", "bfloat16": True}
_GPT2_SMALL = Model(
    "gpt2", 50257, (8, 1024), 10, 40, 12, 768, 3072, heads=12, family="gpt2", **_ON_GPU
)
_LLAMA_1B = Model(  # The sizes of Llama 3.2 1B.
    "llama",
    128256,
    (4, 2048),
    6,
    12,
    layers=16,
    width=2048,
    hidden=8192,
    heads=32,
    key_heads=8,
    family="llama",
    learning_rate=1e-4,
    **_ON_GPU,
)
_TINY = {"classes": 96, "labels": (2, 16), "layers": 2, "width": 64, "hidden": 128, "heads": 4}
MODELS = {
    model.name: model
    for model in (
        Model("mlp", 64, (32,), 100, 5000, layers=2, width=64, hidden=64),
        Model("ffn", 512, (512,), 2, 7, layers=4, width=512, hidden=2048),
        Model("gpt", 8192, (8, 128), 2, 9, layers=4, width=256, hidden=1024, heads=4),
        _SFT,
        replace(_SFT, name="trainer", through_trainer=True),
        replace(_SFT, name="long", **_LONG),
        replace(_SFT, name="moe", **_MOE),
        _published("distilgpt2", 50257, (2, 64)),
        _published("resnet50", 1000, (2,)),
        _GPT2_SMALL,
        _LLAMA_1B,
        replace(_GPT2_SMALL, name="tiny-gpt2", **_TINY),
        replace(_LLAMA_1B, name="tiny-llama", key_heads=2, learning_rate=ADAMW["lr"], **_TINY),
    )
}


@dataclass(frozen=True)
class Workload:
    model: Model
    layout: str

    @property
    def name(self) -> str:
        return f"{self.model.name}-{'cuda' if self.on_gpu else self.layout}"

    @property
    def ranks(self) -> int:
        return RANKS[self.layout]

    @property
    def on_gpu(self) -> bool:
        return self.model.device == "cuda"


def _layouts(model: Model) -> list[str]:
    if model.is_long:
        return ["1", "cp"]
    if model.experts:
        return ["1", "dp", "ep"]
    if model.from_transformers:
        return ["1", "dp"] if model.through_trainer else ["1"]
    return ["1", "dp", "zero", *["tp"] * (not model.heads), "pp"]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(model, layout) for model in MODELS.values() for layout in _layouts(model)
    )
}
DEFAULT_WORKLOADS = (
    "mlp-1",
    "mlp-dp",
    "gpt-1",
    "gpt-dp",
    "gpt-zero",
    "gpt-pp",
    "ffn-tp",
    "distilgpt2-1",
    "resnet50-1",
    "sft-1",
    "trainer-dp",
    "moe-1",
    "moe-ep",
)
