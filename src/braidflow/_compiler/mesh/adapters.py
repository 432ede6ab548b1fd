"""LoRA adapters as PEFT names them, and the layouts that they take from their base weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from braidflow._tensor.layout.layout import B, Sbp, Split


class Adapter(NamedTuple):
    """A parameter whose axis `dim` runs along the axis `base_dim` of the weight `base`."""

    name: str
    dim: int
    base: str
    base_dim: int

    def following(self, sbp: Sbp) -> Sbp:
        """Return the adapter's SBP, given its base weight's. The low rank is never split."""
        if isinstance(sbp, Split) and sbp.dim == self.base_dim:
            return Split(self.dim, sbp.outer, sbp.inner)
        return B


def adapters_in(model: torch.nn.Module) -> Iterator[Adapter]:
    """Yield the parameters of the adapters on a model's linear layers and embeddings."""
    for path, layer in model.named_modules(remove_duplicate=False):
        base = dict(layer.named_children()).get("base_layer")
        weight = getattr(base, "weight", None)
        if weight is None or weight.ndim != 2:
            continue
        prefix = f"{path}." if path else ""
        is_transposed = isinstance(base, torch.nn.Embedding) or getattr(
            layer, "fan_in_fan_out", False
        )
        inputs, outputs = (0, 1) if is_transposed else (1, 0)
        for name, parameter in layer.named_parameters():
            kind = name.partition(".")[0]
            if kind in ("lora_A", "lora_embedding_A"):
                dim, base_dim = parameter.ndim - 1, inputs
            elif kind in ("lora_B", "lora_embedding_B", "lora_magnitude_vector"):
                dim, base_dim = 0, outputs
            else:
                continue
            if parameter.shape[dim] == weight.shape[base_dim]:
                yield Adapter(prefix + name, dim, f"{prefix}base_layer.weight", base_dim)
