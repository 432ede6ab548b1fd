"""A small GPT whose tokens are bytes. It is an ordinary module, written for one device."""

from typing import NamedTuple

import braidflow as flow
import braidflow.nn.functional as F
from braidflow import nn

HEAD = 32
# Columns then rows, so that each half of a block needs one all-reduce.
TENSOR_PARALLEL = {
    "*.qkv.*": flow.parallel.split_in_units(0, HEAD, groups=3),
    "*.project.weight": flow.parallel.split_in_units(1, HEAD),
    "*.mlp.1.*": flow.sbp.split(0),
    "*.mlp.3.weight": flow.sbp.split(1),
}


class ByteTokenizer:
    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="ignore")


class Prediction(NamedTuple):
    """Named like the output of a Hugging Face model, so that one script trains either."""

    logits: flow.Tensor


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        batch, length, width = x.shape
        q, k, v = (
            part.view(batch, length, -1, HEAD).transpose(1, 2)
            for part in self.qkv(self.norm(x)).split(width, dim=2)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(x)


class ByteGPT(nn.Module):
    def __init__(self, context: int, width: int = 128, layers: int = 2) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.positions = nn.Parameter(0.1 * flow.randn(context, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: flow.Tensor) -> Prediction:
        x = self.embed(tokens) + self.positions[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return Prediction(self.head(self.norm(x)))
