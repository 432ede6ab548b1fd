"""Shrink the default config of any model in `transformers`, and keep each of its kinds of layer."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import transformers as hf

WORDS, WIDTH, IMAGE = 67, 32, 16
_SMALL = {
    r"(decoder_|unpadded_|pronunciation_|shape_|audio_)?vocab_size(_per_layer_input)?": WORDS,
    r"encoder_hash_byte_group_vocab|ngram_vocab_size_base": WORDS,
    r"(out_)?hidden_size(_global)?|d_model|n_embd|dim|lru_width|word_embed_proj_dim": WIDTH,
    r"(.*_)?(emb|embed|embedding|projection)_(dim|size)|classifier_proj_size": WIDTH,
    r"(.*_)?intermediate_size(_mlp)?|(.*_)?ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner": 24,
    r"feed_forward_size|mlp_dim|hidden_dim|router_hidden_size|prompt_mid_dim": 24,
    r"(.*_)?attention_heads|(num|n)_heads?|(index|indexer|linear)_(n|num)_heads": 4,
    r"linear_num_value_heads": 4,
    r"mamba_(n|num)_heads": 8,
    r"(.*_)?num_(key_value|kv)_heads|linear_num_key_heads|num_query_groups": 2,
    r"(swa_|v_|index_|indexer_|linear_(key_|value_)?)?head_dim|d_head|dim_head|d_kv": 8,
    r"kv_channels|attention_head_size|hidden_size_per_layer_input": 8,
    r"qk_(nope|rope)_head_dim|rotary_dim|(.*_)?(d_state|state_size)": 4,
    r".*_(low)?rank": 8,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_groups?|num_expert_group|topk_group|first_k_dense_replace|max_window_layers": 1,
    r"sliding_window(_size)?|attention_chunk_size|attention_window_size|local_attention": 4,
    r"(mamba_)?chunk_size|index_topk|keep_window_size": 8,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx|context_length": 64,
    r"image_size": IMAGE,
    r"patch_size": 4,
}
"""The value of each integer setting whose name matches."""
_DEPTH = re.compile(
    r"(num|n)_(hidden_|decoder_|encoder_)?(layers?|blocks)|(en|de)coder_layers|depth"
)
_RANDOM = re.compile(r".*(drop(out)?|drop(out)?_(prob|rate|p)|drop_path_rate|jitter(_noise|_eps)?)")
_TOKEN = re.compile(r".*_token_(id|index)")
_LATENT = {"num_key_value_heads": 4, "swa_num_key_value_heads": 4, "head_dim": 4}
_MOST_LAYERS = 3


def tiny_config(kind: type[hf.PreTrainedConfig], settings: dict[str, Any]) -> hf.PreTrainedConfig:
    """`settings` come last. Those of a nested config are a dict under its name."""
    return _shrunk(kind(**settings.get("start", {})), settings)


def _shrunk(default: hf.PreTrainedConfig, settings: dict[str, Any]) -> hf.PreTrainedConfig:
    given = {field.name: field.default for field in dataclasses.fields(default)}
    values = {name: value for name, value in vars(default).items() if name in given}
    depth = vars(default).get("num_hidden_layers", vars(default).get("num_layers"))
    per_layer = {n: v for n, v in values.items() if isinstance(v, list | tuple) and len(v) == depth}
    layers = _distinct_layers(per_layer)
    small: dict[str, Any] = {name: [v[at] for at in layers] for name, v in per_layer.items()}
    for name, value in values.items():
        if isinstance(value, hf.PreTrainedConfig):
            small[name] = _shrunk(value, settings.get(name, {}))
        elif _RANDOM.fullmatch(name) and type(value) in (int, float):
            small[name] = type(value)(0)
        elif type(value) is int and _DEPTH.fullmatch(name):
            small[name] = len(layers)
        elif _TOKEN.fullmatch(name) and (value or 0) not in range(WORDS):
            small[name] = 0
        elif type(value) is int and value > 0:
            sizes = (size for pattern, size in _SMALL.items() if re.fullmatch(pattern, name))
            if size := next(sizes, None):
                small[name] = min(size, value)
    if "kv_lora_rank" in given:  # Latent attention has a key for each head.
        small |= {name: size for name, size in _LATENT.items() if name in given}
    if "use_cache" in given:
        small["use_cache"] = False
    nested = {name for name, value in small.items() if isinstance(value, hf.PreTrainedConfig)}
    last = {name: value for name, value in settings.items() if name not in {"start", *nested}}
    return type(default)(**settings.get("start", {}) | small | last)


def _distinct_layers(per_layer: dict[str, Any]) -> list[int]:
    """Choose the first layer of each kind, and at least two."""
    kinds = list(map(repr, zip(*per_layer.values(), strict=True)))
    firsts = sorted({kinds.index(kind) for kind in kinds})[:_MOST_LAYERS]
    return firsts if len(firsts) > 1 else [0, 1]
