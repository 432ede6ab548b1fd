"""Train one small transformer under any mix of settings, beside one plain PyTorch process."""

import copy
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from devices import device_type
from torch import nn
from torch.testing import assert_close
from training import S, Train, assert_same_state, whole

import braidflow as flow
from braidflow.nn.graph import GraphModule
from braidflow.parallel import Mesh, lay_out, set_stages, split_in_units

# Odd numbers of heads, tokens, words and hidden units, so that every split is uneven.
HEADS, HEAD, LENGTH, WORDS, HIDDEN = 3, 4, 5, 11, 7
WIDTH, ROWS = HEADS * HEAD, 12
CLIP = 1.5
"""A norm that the gradients of the default model pass in some steps, and not in others."""
PATTERNS = {
    "*.qkv.*": split_in_units(0, HEAD, groups=3),
    "*.out.weight": split_in_units(1, HEAD),
    "*.up.*": S(0),
    "*.down.weight": S(1),
    "embed.weight": S(0),
}


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (HEADS, HEAD)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=self.drop.p)
        x = x + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.drop(self.down(F.gelu(self.up(self.norm2(x)))))


class Transformer(nn.Module):
    """Its embedding is also its output layer."""

    def __init__(self, layers=2, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.3)
        self.layers = nn.ModuleList(Layer(dropout) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


def token_loss(model, tokens, labels):
    return F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())


def token_batches(rows=ROWS, steps=5, length=LENGTH):
    """Rows differ in their counts of labelled tokens."""
    batches = []
    for _ in range(steps):
        tokens, labels = torch.randint(WORDS, (2, rows, length))
        unlabelled = torch.arange(length) >= torch.randint(1, length + 1, (rows, 1))
        batches.append((tokens, labels.masked_fill(unlabelled, -100)))
    return batches


@dataclass(frozen=True)
class Settings:
    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    sequence: bool = False
    stages: int | None = None
    schedule: str = "1f1b"
    zero: int = 0
    accumulate: int = 1
    recompute: bool = False
    clip: float | None = None
    scale: bool = False
    amp: torch.dtype | None = None
    layers: int = 2
    dropout: float = 0.0

    @property
    def ranks(self):
        return self.data * self.tensor * self.pipeline

    def mesh(self):
        sizes = {"pipeline": self.pipeline, "data": self.data, "tensor": self.tensor}
        return Mesh(device_type(), range(math.prod(sizes.values())), **sizes)

    def graph(self, model, optimizer, loss_of=token_loss, layers=lambda model: model.layers):
        graph = Train(model, optimizer, loss_of)
        graph.config.set_gradient_accumulation_steps(self.accumulate, exact=True)
        graph.config.set_pipeline_schedule(self.schedule)
        graph.config.enable_sequence_parallel(self.sequence)
        if self.zero:
            graph.config.enable_zero(stage=self.zero, shard_min_size=8)
        if self.amp:
            graph.config.enable_amp(dtype=self.amp)
        if self.scale:
            graph.set_grad_scaler(flow.amp.GradScaler(256.0, growth_interval=2))
        if self.pipeline > 1:
            set_stages(layers(graph.model), self.mesh(), self.stages)
        for layer in layers(graph.model):
            layer.to(GraphModule).activation_checkpointing = self.recompute
        return graph


def zero(stage):
    return lambda graph: graph.config.enable_zero(stage=stage, shard_min_size=8)


def accumulate(graph):
    graph.config.set_gradient_accumulation_steps(2)


def recompute(graph):
    for layer in graph.model.layers:
        layer.to(GraphModule).activation_checkpointing = True


def _group(model, clip):
    clipping = {"clip_grad_max_norm": clip, "clip_grad_norm_type": 2} if clip else {}
    return {"params": model.parameters(), **clipping}


def adamw(model, clip=None, lr=0.01):
    # The large eps keeps rounding in gradients that should be zero from becoming updates.
    return flow.optim.AdamW([_group(model, clip)], lr=lr, eps=1e-3, weight_decay=0.1)


def _loss_and_gradients(model, batch, settings, loss_of):
    model.zero_grad()
    with torch.autocast(device_type(), settings.amp, enabled=settings.amp is not None):
        loss = loss_of(model, *batch)
    loss.backward()
    return loss.detach()


def train_in_pytorch(model, batches, settings, loss_of=token_loss, lr=0.01):
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, eps=1e-3, weight_decay=0.1)
    losses, clipped = [], set()
    for batch in batches:
        losses.append(_loss_and_gradients(model, batch, settings, loss_of))
        if settings.clip:
            norm = nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
            clipped.add(bool(norm > settings.clip))
        optimizer.step()
    # If every step were clipped, the scale of the gradients would not matter.
    assert not settings.clip or clipped == {False, True}
    return losses


def train_both(
    settings, model=None, batches=None, patterns=PATTERNS, loss_of=token_loss, **options
):
    """Compare all losses and final weights with PyTorch's. Returns the graph."""
    torch.manual_seed(0)
    model = model or Transformer(settings.layers)
    batches = batches or token_batches()
    reference, mesh = copy.deepcopy(model), settings.mesh()
    expected = train_in_pytorch(reference, batches, settings, loss_of)
    lay_out(model, mesh, patterns if settings.tensor > 1 else None)
    graph = settings.graph(model, adamw(model, settings.clip), loss_of, **options)
    losses = [whole(graph(*map(mesh.batch, batch))).mean() for batch in batches]
    tolerance = {torch.bfloat16: 4e-2, torch.float16: 5e-3, None: 1e-4}[settings.amp]
    assert_close(losses, expected, rtol=0, atol=tolerance)
    assert_same_state(model, reference, rtol=0, atol=tolerance)
    return graph


def compare_gradients(settings):
    """Take one SGD step that is not clipped. AdamW and clipping would both hide a wrong scale."""
    torch.manual_seed(0)
    model, (batch,), mesh = Transformer(settings.layers), token_batches(steps=1), settings.mesh()
    reference = copy.deepcopy(model)
    _loss_and_gradients(reference, batch, settings, token_loss)
    lay_out(model, mesh, PATTERNS if settings.tensor > 1 else None)
    optimizer = flow.optim.SGD([_group(model, settings.clip and 1000.0)], lr=1)
    settings.graph(model, optimizer)(*map(mesh.batch, batch))
    tolerance = {torch.bfloat16: 5e-2, torch.float16: 1e-2, None: 1e-4}[settings.amp]
    for name, before in reference.named_parameters():
        step = before.detach() - whole(model.get_parameter(name))
        assert (step - before.grad).norm() <= tolerance * before.grad.norm(), name
