"""Networks from `transformers`, in training mode but without dropout, so that losses compare."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from benchmarks.workloads import Model

_GPT2 = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}


class _Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.model(inputs).logits


class WithOwnLoss(torch.nn.Module):
    """Has the model compute its loss, as a fine-tuning script does."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
        return self.model(**inputs, labels=labels).loss


def llama(model: Model) -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=model.classes,
        hidden_size=model.width,
        intermediate_size=model.hidden,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        num_key_value_heads=model.heads // 2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def network(name: str) -> torch.nn.Module:
    if name == "distilgpt2":
        model = _pretrained(transformers.GPT2LMHeadModel, "distilbert/distilgpt2", **_GPT2)
    elif name == "resnet50":
        model = _pretrained(transformers.ResNetForImageClassification, "microsoft/resnet-50")
    else:  # GPT-2 small with seeded weights, so that it needs no download.
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**_GPT2))
    return _Logits(model).train()


def _pretrained(kind: Any, source: str, **settings: Any) -> Any:
    """Ask the hub only if the files are not here: its delay would count in the first step."""
    try:
        return kind.from_pretrained(source, local_files_only=True, **settings)
    except OSError:
        return kind.from_pretrained(source, **settings)
