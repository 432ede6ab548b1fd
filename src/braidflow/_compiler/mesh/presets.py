"""Megatron's layouts for Hugging Face models: columns then rows, and a split vocabulary."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from braidflow._tensor.layout.layout import Sbp, Split


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _gpt2(config: Any) -> dict[str, Sbp]:
    head = _head_size(config)
    return {  # These weights are (in, out).
        "*.attn.c_attn.weight": Split(1, 3, head),
        "*.attn.c_attn.bias": Split(0, 3, head),
        "*.attn.c_proj.weight": Split(0, 1, head),
        "*.mlp.c_fc.weight": Split(1),
        "*.mlp.c_fc.bias": Split(0),
        "*.mlp.c_proj.weight": Split(0),
        "*wte.weight": Split(0),
        "lm_head.weight": Split(0),
    }


def _llama(config: Any) -> dict[str, Sbp]:
    head = _head_size(config)
    # The queries that share a key stay with it.
    keys = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    group = head * config.num_attention_heads // keys
    return {
        "*.self_attn.q_proj.*": Split(0, 1, group),
        "*.self_attn.[kv]_proj.*": Split(0, 1, head),
        "*.self_attn.o_proj.weight": Split(1, 1, group),
        "*.mlp.gate_proj.*": Split(0),
        "*.mlp.up_proj.*": Split(0),
        "*.mlp.down_proj.weight": Split(1),
        "*embed_tokens.weight": Split(0),
        "lm_head.weight": Split(0),
    }


def _bert(config: Any) -> dict[str, Sbp]:
    head = _head_size(config)
    return {
        **{f"*.attention.self.{name}.*": Split(0, 1, head) for name in ("query", "key", "value")},
        "*.attention.output.dense.weight": Split(1, 1, head),
        "*.intermediate.dense.*": Split(0),
        "*[0-9].output.dense.weight": Split(1),
        "*word_embeddings.weight": Split(0),
        "*predictions.decoder.*": Split(0),
        "*predictions.bias": Split(0),
    }


PRESETS: dict[str, Callable[[Any], dict[str, Sbp]]] = {
    "gpt2": _gpt2,
    "llama": _llama,
    "bert": _bert,
}
