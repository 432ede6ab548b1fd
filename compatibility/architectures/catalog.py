"""The architectures of the sweep, each with its batches and its loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from compatibility.architectures.configs import IMAGE, WORDS, tiny_config

Batch = dict[str, Any]
_LENGTHS = (9, 13, 11)
"""The first length compiles for itself, and the second for any."""
_FIRST_WORD, _IMAGE_TOKEN, _CLASSES = 4, 3, 3


def _text(rows: int, length: int) -> Batch:
    tokens = torch.randint(_FIRST_WORD, WORDS, (rows, length))
    mask = torch.arange(length) < length - torch.randperm(rows)[:, None]
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def _classes(rows: int) -> Batch:
    return {"labels": torch.randint(_CLASSES, (rows,))}


def _pixels(rows: int, side: int = IMAGE) -> Batch:
    return {"pixel_values": torch.randn(rows, 3, side, side)}


def _classified_text(rows: int, length: int) -> Batch:
    return _text(rows, length) | _classes(rows)


def _translation(rows: int, length: int) -> Batch:
    return _text(rows, length) | {"labels": _text(rows, length - 2)["labels"]}


def _images(rows: int, length: int) -> Batch:
    return _pixels(rows) | _classes(rows)


def _segments(rows: int, length: int) -> Batch:
    return _pixels(rows, 2 * IMAGE) | {
        "labels": torch.randint(_CLASSES, (rows, 2 * IMAGE, 2 * IMAGE))
    }


def _objects(rows: int, length: int) -> Batch:
    labels = [
        {"class_labels": torch.randint(_CLASSES, (count,)), "boxes": 0.2 + torch.rand(count, 4) / 4}
        for count in range(1, rows + 1)
    ]
    return _pixels(rows) | {"labels": labels}


def _sound(rows: int, length: int) -> Batch:
    mask = _text(rows, length)["attention_mask"].repeat_interleave(20, 1)
    return {"input_values": torch.randn(mask.shape), "attention_mask": mask} | _classes(rows)


def _transcribed_sound(rows: int, length: int) -> Batch:
    return _sound(rows, length) | {"labels": _text(rows, length // 2)["labels"]}


def _spectrogram(rows: int, length: int) -> Batch:
    return {"input_values": torch.randn(rows, IMAGE, IMAGE)} | _classes(rows)


def _transcribed_spectrogram(rows: int, length: int) -> Batch:
    return {"input_features": torch.randn(rows, 8, IMAGE), "labels": _text(rows, length)["labels"]}


def _codes(rows: int, length: int) -> Batch:
    """Each row has four sequences, one from each codebook."""
    codes = torch.randint(_FIRST_WORD, WORDS, (rows, length, 4))
    return {"input_ids": codes.transpose(1, 2).contiguous(), "labels": codes}


def _pairs(rows: int, length: int) -> Batch:
    text = _text(rows, length)
    del text["labels"]
    return text | _pixels(rows) | {"return_loss": True}


def _captions(rows: int, length: int) -> Batch:
    return _text(rows, length) | _pixels(rows)


def _prompts(rows: int, length: int) -> Batch:
    """Four tokens of each row stand for its image."""
    batch = _text(rows, length)
    batch["input_ids"][:, 1:5], batch["labels"][:, 1:5] = _IMAGE_TOKEN, -100
    return batch | _pixels(rows)


def _prompts_with_types(rows: int, length: int) -> Batch:
    batch = _prompts(rows, length)
    return batch | {"token_type_ids": (torch.arange(length) > 4).long().repeat(rows, 1)}


def _prompts_with_patches(rows: int, length: int) -> Batch:
    batch = _prompts(rows, length)
    return batch | {
        "pixel_values": torch.randn(rows * 16, 3 * 2 * 4 * 4),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * rows),
        "mm_token_type_ids": (batch["input_ids"] == _IMAGE_TOKEN).long(),
    }


class Architecture(NamedTuple):
    family: str
    model: str
    """The name of its class."""
    batch: Callable[[int, int], Batch] = _text
    settings: dict[str, Any] = {}  # noqa: RUF012
    """What its config needs beyond shrinking."""


_HEAD = {"head_dim": 8}
_STEADY = {"initializer_range": 0.1}
"""For models in which each step multiplies rounding errors by ten, in plain PyTorch too."""
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "intermediate_size": 24,
    "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_CAUSAL_SETTINGS: dict[str, dict[str, Any]] = {
    "BambaForCausalLM": {"attn_layer_indices": [1]},
    "BltForCausalLM": {"encoder_config": {"intermediate_size": 24}},
    "CohereCompassForCausalLM": {"rope_parameters": {"full_attention": _ROPE}},
    "CpmAntForCausalLM": {"init_std": 0.1},  # As `_STEADY`.
    "DbrxForCausalLM": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "DeepseekV2ForCausalLM": {"num_experts_per_tok": 2},
    "Dots1ForCausalLM": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "Gemma3nForCausalLM": _SHARED_KEYS,
    "Gemma4ForCausalLM": _STEADY,
    "Gemma4ForConditionalGeneration": {"text_config": _STEADY},
    "GPTNeoForCausalLM": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "HunYuanDenseV1ForCausalLM": _HEAD,
    "HunYuanMoEV1ForCausalLM": _HEAD,
    "JambaForCausalLM": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "Kolibri1_1ForCausalLM": {"head_dim": 16, "index_num_heads": 2},
    "Lfm2MoeForCausalLM": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "Mamba2ForCausalLM": {"num_heads": 8},
    "MinistralForCausalLM": _HEAD,
    "NemotronForCausalLM": {"num_key_value_heads": 2},
    "Qwen4ExpForCausalLM": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "RecurrentGemmaForCausalLM": {"block_types": ["recurrent", "attention"]},
    "ReformerModelWithLMHead": {
        "is_decoder": True,
        "axial_pos_embds": False,
        "attn_layers": ["local", "lsh"],
        "hash_seed": 0,
    },
    "XmodForCausalLM": {"default_language": "en_XX"},
    "ZambaForCausalLM": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
    },
}
_CAUSAL_BATCHES = {
    "GitForCausalLM": _captions,
    "MusicgenForCausalLM": _codes,
    "MusicgenMelodyForCausalLM": _codes,
}
_LABELS = {"num_labels": _CLASSES}
_STAGES = {**_LABELS, "hidden_sizes": [8, 16], "depths": [1, 1]}
_WAVES = {
    "conv_dim": [8, 8],
    "conv_stride": [4, 2],
    "conv_kernel": [6, 3],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_prob": 0.0,
}
_SEEING = {"image_token_index": _IMAGE_TOKEN, "vision_config": {"patch_size": IMAGE // 2}}
_OTHERS = [
    Architecture("encoder", "BertForMaskedLM"),
    Architecture("encoder", "RobertaForMaskedLM"),
    Architecture("encoder", "AlbertForMaskedLM"),
    Architecture("encoder", "DistilBertForMaskedLM"),
    Architecture("encoder", "ElectraForMaskedLM"),
    Architecture("encoder", "ModernBertForMaskedLM"),
    Architecture("encoder", "MPNetForMaskedLM"),
    Architecture("encoder", "DebertaV2ForSequenceClassification", _classified_text, _LABELS),
    Architecture(
        "encoder", "T5ForConditionalGeneration", _translation, {"decoder_start_token_id": 0}
    ),
    Architecture("encoder", "BartForConditionalGeneration", _translation),
    Architecture("vision", "ViTForImageClassification", _images, _LABELS),
    Architecture("vision", "DeiTForImageClassification", _images, _LABELS),
    Architecture("vision", "BeitForImageClassification", _images, _LABELS),
    Architecture("vision", "Dinov2ForImageClassification", _images, _LABELS),
    Architecture(
        "vision",
        "SwinForImageClassification",
        _images,
        {**_LABELS, "depths": [2, 1], "num_heads": [2, 4], "window_size": 2},
    ),
    Architecture("vision", "ConvNextForImageClassification", _images, _STAGES | {"num_stages": 2}),
    Architecture("vision", "ResNetForImageClassification", _images, _STAGES),
    Architecture("vision", "RegNetForImageClassification", _images, _STAGES),
    Architecture(
        "vision",
        "SegformerForSemanticSegmentation",
        _segments,
        _STAGES | {"num_encoder_blocks": 2, "decoder_hidden_size": 8},
    ),
    Architecture(
        "vision",
        "DetrForObjectDetection",
        _objects,
        _LABELS
        | {
            "num_queries": 5,
            "init_std": 0.3,
            "backbone_config": {**_STAGES, "out_features": ["stage2"]},
            "start": {"backbone_config": hf.ResNetConfig(out_features=["stage4"])},
        },
    ),
    Architecture("audio", "Wav2Vec2ForCTC", _transcribed_sound, _WAVES | {"vocab_size": WORDS}),
    Architecture("audio", "HubertForSequenceClassification", _sound, _WAVES | _LABELS),
    Architecture("audio", "WavLMForSequenceClassification", _sound, _WAVES | _LABELS),
    Architecture(
        "audio",
        "ASTForAudioClassification",
        _spectrogram,
        _LABELS | {"max_length": IMAGE, "num_mel_bins": IMAGE},
    ),
    Architecture(
        "audio",
        "WhisperForConditionalGeneration",
        _transcribed_spectrogram,
        {"num_mel_bins": 8, "max_source_positions": IMAGE // 2},
    ),
    Architecture("multimodal", "CLIPModel", _pairs),
    Architecture("multimodal", "SiglipModel", _pairs),
    Architecture("multimodal", "BlipForConditionalGeneration", _captions),
    Architecture("multimodal", "LlavaForConditionalGeneration", _prompts, _SEEING),
    Architecture("multimodal", "PaliGemmaForConditionalGeneration", _prompts_with_types, _SEEING),
    Architecture(
        "multimodal",
        "Qwen2VLForConditionalGeneration",
        _prompts_with_patches,
        {"image_token_id": _IMAGE_TOKEN, "text_config": {"rope_parameters": _ROPE}},
    ),
]
_OPTIONS = {
    "LlamaWithDynamicRope": Architecture(
        "options",
        "LlamaForCausalLM",
        settings={
            "max_position_embeddings": 10,
            "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0},
        },
    ),
    "BartWithLayerDrop": Architecture(
        "options",
        "BartForConditionalGeneration",
        _translation,
        {"encoder_layerdrop": 0.4, "decoder_layerdrop": 0.4},
    ),
    "Wav2Vec2WithSpecAugment": Architecture(
        "options",
        "Wav2Vec2ForCTC",
        _transcribed_sound,
        _WAVES | {"vocab_size": WORDS, "mask_time_prob": 0.3, "mask_time_length": 2},
    ),
}
ARCHITECTURES = (
    {
        name: Architecture(
            "causal", name, _CAUSAL_BATCHES.get(name, _text), _CAUSAL_SETTINGS.get(name, {})
        )
        for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    }
    | {each.model: each for each in _OTHERS}
    | _OPTIONS
)


def build(name: str) -> hf.PreTrainedModel:
    """Make the same model at every call."""
    torch.manual_seed(0)
    kind = getattr(hf, ARCHITECTURES[name].model)
    return kind(tiny_config(kind.config_class, ARCHITECTURES[name].settings)).train()


def batches(name: str, rows: int) -> Iterator[Batch]:
    """Yield the same batches at every call. Each step starts from the same random state too."""
    for length in _LENGTHS:
        hf.set_seed(length)
        yield ARCHITECTURES[name].batch(rows, length)


def loss_of(model: Callable[..., Any], batch: Batch) -> torch.Tensor:
    return model(**batch).loss
