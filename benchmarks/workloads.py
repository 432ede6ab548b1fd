"""The workloads: a model trained in a layout, as in `gpt-dp`."""

from __future__ import annotations

from dataclasses import dataclass, replace

ADAMW = {"lr": 1e-3, "weight_decay": 0.01}
RANKS = {"1": 1, "dp": 2, "zero": 2, "tp": 2, "pp": 2, "cp": 2, "ep": 2}
MICRO_BATCHES = 4
SLOW_LINK = "2gbit"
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
    is_chat: bool = False
    """If so, rows are padded conversations, and the figure is the mean of the timed steps."""
    adapter_rank: int = 0
    """If set, the model is frozen, and LoRA adapters on its queries and values train."""
    through_trainer: bool = False
    """If so, a Hugging Face `Trainer` takes each batch in two micro-batches, and clips."""
    is_long: bool = False
    """If so, it also runs along a context axis, and a step's tensors are measured."""
    avoids_mask: bool = False
    """If so, attention is told that it is causal, and gets no mask even under a compiler."""
    learning_rate: float = ADAMW["lr"]
    device: str = "cpu"
    bfloat16: bool = False

    @property
    def adamw(self) -> dict[str, float]:
        return ADAMW | {"lr": self.learning_rate}

    @property
    def is_padded(self) -> bool:
        return self.is_chat or self.shortest_row > 0

    @property
    def loss_tolerance(self) -> float:
        # Rounding moves the loss of `ffn` by 1e-4 of itself; one update moves `mlp`'s by 6e-3.
        return 1e-2 if self.bfloat16 else 1e-3


def _published(name: str, classes: int, labels: tuple[int, ...]) -> Model:
    return Model(
        name, classes, labels, 2, 3, from_transformers=True, learning_rate=_FINE_TUNING_RATE
    )


_LLAMA = Model(
    "llama",
    16384,
    (4, 128),
    2,
    9,
    layers=8,
    width=256,
    hidden=704,
    heads=4,
    key_heads=2,
    from_transformers=True,
    family="llama",
)
_SFT = replace(
    _LLAMA,
    name="sft",
    labels=(4, 159),
    warm_steps=0,
    timed_steps=60,
    whole_run=True,
    shortest_row=24,
)
_LONG = {"labels": (1, 4096), "layers": 2, "warm_steps": 1, "timed_steps": 3, "is_long": True}
_MOE = {"layers": 4, "hidden": 256, "experts": 16, "family": "moe"}
_ON_GPU = {"from_transformers": True, "device": "cuda", "bfloat16": True, "avoids_mask": True}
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
        _LLAMA,
        replace(_LLAMA, name="bf16", bfloat16=True),
        replace(_LLAMA, name="lora", adapter_rank=8),
        _SFT,
        replace(_SFT, name="trainer", through_trainer=True),
        replace(_LLAMA, name="long", **_LONG),
        replace(_LLAMA, name="moe", warm_steps=4, timed_steps=11, **_MOE),
        replace(_published("smollm", 49152, (4, 512)), is_chat=True, timed_steps=4),
        _published("distilgpt2", 50257, (2, 64)),
        _published("resnet50", 1000, (2,)),
        _GPT2_SMALL,
        replace(_GPT2_SMALL, name="tiny-gpt2", **_TINY),
        replace(_LLAMA_1B, name="tiny-llama", key_heads=2, learning_rate=ADAMW["lr"], **_TINY),
    )
}


@dataclass(frozen=True)
class Workload:
    model: Model
    layout: str
    has_slow_link: bool = False
    """If so, its ranks talk as two hosts do, over a link of the rate `SLOW_LINK`."""

    @property
    def name(self) -> str:
        layout = "cuda" if self.on_gpu else self.layout
        return f"{self.model.name}-{layout}{'-net' * self.has_slow_link}"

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
        return ["1", "dp"] if model.whole_run or model == _LLAMA else ["1"]
    return ["1", "dp", "zero", *["tp"] * (not model.heads), "pp"]


WORKLOADS = {
    workload.name: workload
    for model in (*MODELS.values(), _LLAMA_1B)
    for layout in _layouts(model)
    for workload in (Workload(model, layout), Workload(model, layout, has_slow_link=True))
    if workload.ranks > 1 or not workload.has_slow_link
}
# In the order of the chart: pretrained models, then transformers' own code, then the rest.
DEFAULT_WORKLOADS = (
    "smollm-1",
    "distilgpt2-1",
    "resnet50-1",
    "sft-1",
    "sft-dp",
    "trainer-dp",
    "llama-1",
    "bf16-1",
    "lora-1",
    "llama-dp-net",
    "moe-1",
    "moe-ep",
    "gpt-1",
    "gpt-dp",
    "gpt-dp-net",
    "gpt-zero",
    "gpt-pp",
    "ffn-tp",
    "mlp-1",
    "mlp-dp",
)
