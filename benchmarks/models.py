"""The networks, their weights and their data, identical for every contestant.

`library` is the module `torch` or `oneflow`. All numbers come from NumPy, never from a
framework's own generator, except for the weights of the networks in `published`.
"""

from __future__ import annotations

import importlib
import math
from typing import Any

import numpy as np

from benchmarks.workloads import Model

# Enough that the small model does not memorize its data: denormal gradients would skew timings.
_MOST_BATCHES = 64
_IMAGE = (3, 224, 224)
_UNLABELLED = -100
# The lengths of databricks-dolly-15k's conversations in tokens: see docs/benchmarks.md.
_PROMPTS = (40, 43, 43, 44, 47, 49, 51, 54, 63, 76, 105, 128, 166, 216, 299, 401)
_REPLIES = (8, 14, 21, 31, 41, 51, 62, 75, 83, 93, 94, 103, 109, 122, 148, 111)

Batch = tuple[Any, np.ndarray]
"""The inputs and the labels. The inputs of padded rows are a dict, with their mask."""


def build(library: Any, model: Model) -> Any:
    """Return a module that maps `(inputs, labels)` to the mean cross entropy."""
    if model.is_padded:
        published = importlib.import_module("benchmarks.published")
        return published.WithOwnLoss(published.network(model))
    nn = library.nn

    class WithLoss(nn.Module):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.network = _network(library, model)

        def forward(self, inputs: Any, labels: Any) -> Any:
            return loss(library, self.network(inputs), labels)

    module = WithLoss()
    if not model.from_transformers:
        _set_weights(library, module)
    return module


def trained(module: Any) -> list[Any]:
    return [each for each in module.parameters() if each.requires_grad]


def loss(library: Any, logits: Any, labels: Any) -> Any:
    if logits.ndim > 2:
        logits, labels = logits.reshape(-1, logits.shape[-1]), labels.reshape(-1)
    return library.nn.functional.cross_entropy(logits, labels)


def pipeline_cut(model: Model) -> int:
    """How many parts of `network` the first of two stages takes, so that the matmuls balance."""
    work = [2 * model.width * model.hidden] * model.layers  # multiplications for one row
    if model.heads:
        attention = 4 * model.width**2 + 2 * model.width * model.labels[1]
        work = [0, *(each + attention for each in work), model.width * model.classes]
    return min(range(1, len(work)), key=lambda cut: max(sum(work[:cut]), sum(work[cut:])))


def batches(model: Model) -> list[Batch]:
    """Whole batches of inputs and labels, to be used in rotation."""
    rng = np.random.RandomState(1)
    if model.is_chat:
        return _conversations(model, rng)
    if model.shortest_row:
        return [_padded_batch(model, rng) for _ in range(model.timed_steps)]

    def classes() -> np.ndarray:
        return rng.randint(model.classes, size=model.labels, dtype=np.int64)

    def rows() -> np.ndarray:
        row = _IMAGE if model.from_transformers else (model.width,)
        return rng.standard_normal((*model.labels, *row)).astype(np.float32)

    inputs = classes if len(model.labels) == 2 else rows
    return [(inputs(), classes()) for _ in range(min(model.timed_steps, _MOST_BATCHES))]


def shorter_batches(model: Model) -> list[Batch]:
    """The ends of the first batch, at lengths that no other has. Short steps have little noise."""
    inputs, labels = batches(model)[0]
    return [
        ({name: x[:, -length:].copy() for name, x in inputs.items()}, labels[:, -length:].copy())
        for length in range(4, model.shortest_row)
    ]


def _padded_batch(model: Model, rng: np.random.RandomState) -> Batch:
    """Rows are padded to the longest, and the first half of each has no labels."""
    rows, longest = model.labels
    lengths = rng.randint(model.shortest_row, longest + 1, size=(rows, 1))
    return _padded(model, rng, lengths // 2, lengths)


def _conversations(model: Model, rng: np.random.RandomState) -> list[Batch]:
    """Only the replies have labels. The warm steps get short rows, since they only compile."""
    order = rng.permutation(len(_PROMPTS)).reshape(model.timed_steps, model.labels[0], 1)
    prompts, replies = np.take(_PROMPTS, order), np.take(_REPLIES, order)
    timed = list(zip(prompts, prompts + replies, strict=True))
    warm = [(prompt // 6, whole // 6) for prompt, whole in timed[: model.warm_steps]]
    return [_padded(model, rng, *each) for each in (*warm, *timed)]


def _padded(
    model: Model, rng: np.random.RandomState, prompts: np.ndarray, lengths: np.ndarray
) -> Batch:
    """Random tokens, given a column of the rows' lengths and one of their unlabelled starts."""
    positions = np.arange(lengths.max())
    tokens = rng.randint(model.classes, size=(len(lengths), len(positions)), dtype=np.int64)
    mask = positions < lengths
    labels = np.where(mask & (positions >= prompts), tokens, _UNLABELLED)
    return {"input_ids": tokens, "attention_mask": mask.astype(np.int64)}, labels


def _network(library: Any, model: Model) -> Any:
    if model.from_transformers:
        published = importlib.import_module("benchmarks.published")
        return published.Logits(published.network(model))
    return _gpt(library, model) if model.heads else _feed_forward(library.nn, model)


def _expand_and_contract(nn: Any, model: Model, activation: Any) -> Any:
    up, down = nn.Linear(model.width, model.hidden), nn.Linear(model.hidden, model.width)
    return nn.Sequential(up, activation, down)


def _feed_forward(nn: Any, model: Model) -> Any:
    return nn.Sequential(*(_expand_and_contract(nn, model, nn.ReLU()) for _ in range(model.layers)))


def _gpt(library: Any, model: Model) -> Any:
    nn, length = library.nn, model.labels[1]
    head_width = model.width // model.heads
    fused_attention = getattr(nn.functional, "scaled_dot_product_attention", None)

    class Layer(nn.Module):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(model.width), nn.LayerNorm(model.width)
            self.qkv = nn.Linear(model.width, 3 * model.width)
            self.out = nn.Linear(model.width, model.width)
            self.mlp = _expand_and_contract(nn, model, nn.GELU())
            if fused_attention is None:
                future = np.triu(np.full((length, length), -1e9, np.float32), 1)
                self.register_buffer("future", library.tensor(future))

        def attend(self, q: Any, k: Any, v: Any) -> Any:
            if fused_attention is not None:
                return fused_attention(q, k, v, is_causal=True)
            scores = library.matmul(q, k.transpose(2, 3)) / math.sqrt(head_width)
            return library.matmul(library.softmax(scores + self.future, dim=-1), v)

        def forward(self, x: Any) -> Any:
            q, k, v = (
                part.reshape(-1, length, model.heads, head_width).transpose(1, 2)
                for part in self.qkv(self.norm1(x)).chunk(3, dim=-1)
            )
            x = x + self.out(self.attend(q, k, v).transpose(1, 2).reshape(-1, length, model.width))
            return x + self.mlp(self.norm2(x))

    return nn.Sequential(
        nn.Embedding(model.classes, model.width),
        *(Layer() for _ in range(model.layers)),
        nn.Linear(model.width, model.classes, bias=False),
    )


def weights(shapes: dict[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """The first value of each parameter, by name."""
    rng = np.random.RandomState(0)

    def drawn(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if "norm" in name:
            return np.full(shape, name.endswith("weight"))
        return rng.uniform(-1, 1, shape) / math.sqrt(shape[-1])

    return {name: drawn(name, shapes[name]).astype(np.float32) for name in sorted(shapes)}


def _set_weights(library: Any, module: Any) -> None:
    parameters = dict(module.named_parameters())
    with library.no_grad():
        for name, values in weights({n: tuple(p.shape) for n, p in parameters.items()}).items():
            parameters[name].copy_(library.tensor(values))
