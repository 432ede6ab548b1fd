"""Networks from `transformers`, in training mode but without dropout, so that losses compare."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from benchmarks.workloads import Model

_GPT2 = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}


class Logits(torch.nn.Module):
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


def _sizes(model: Model) -> dict[str, Any]:
    return {
        "vocab_size": model.classes,
        "hidden_size": model.width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.key_heads,
        "tie_word_embeddings": True,
        "use_cache": False,
    }


def llama(model: Model, **settings: Any) -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **_sizes(model),
        intermediate_size=model.hidden,
        **settings,
    )
    return transformers.LlamaForCausalLM(config)


def moe(model: Model) -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        **_sizes(model),
        moe_intermediate_size=model.hidden,
        num_experts=model.experts,
        num_experts_per_tok=2,
        head_dim=model.width // model.heads,
    )
    return transformers.Qwen3MoeForCausalLM(config)


def gpt2(model: Model, **settings: Any) -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=model.classes,
        n_embd=model.width,
        n_inner=model.hidden,
        n_layer=model.layers,
        n_head=model.heads,
        activation_function="gelu_pytorch_tanh",  # GPT-2's own function, as one kernel.
        **_GPT2,
        **settings,
    )
    return transformers.GPT2LMHeadModel(config)


def network(model: Model) -> torch.nn.Module:
    if model.name == "distilgpt2":
        module = _pretrained(transformers.GPT2LMHeadModel, "distilbert/distilgpt2", **_GPT2)
    elif model.name == "resnet50":
        module = _pretrained(transformers.ResNetForImageClassification, "microsoft/resnet-50")
    elif model.name == "smollm":
        source, settings = "HuggingFaceTB/SmolLM2-135M-Instruct", {"use_cache": False}
        module = _pretrained(transformers.LlamaForCausalLM, source, dtype=torch.float32, **settings)
    elif model.experts:
        module = moe(model)
    elif model.adapter_rank:
        module = _with_adapters(llama(model), model.adapter_rank)
    elif not model.avoids_mask:
        module = llama(model)
    else:
        # Under a compiler, "sdpa" builds a mask, which rules out flash attention. Under any other
        # name the same function gets none, and asks for causal attention.
        transformers.AttentionInterface.register(
            "causal", transformers.AttentionInterface()["sdpa"]
        )
        with torch.device(model.device):  # A CPU takes long to draw a billion weights.
            build = {"gpt2": gpt2, "llama": llama}[model.family]
            module = build(model, attn_implementation="causal")
    return module.train()


def _with_adapters(module: torch.nn.Module, rank: int) -> torch.nn.Module:
    import peft

    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(module, config)


def _pretrained(kind: Any, source: str, **settings: Any) -> Any:
    """Ask the hub only if the files are not here: its delay would count in the first step."""
    try:
        return kind.from_pretrained(source, local_files_only=True, **settings)
    except OSError:
        return kind.from_pretrained(source, **settings)
