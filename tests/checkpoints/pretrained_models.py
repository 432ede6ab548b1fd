"""Tiny transformers and PEFT models, and the contents of their folders."""

import torch
from safetensors.torch import load_file

import braidflow as flow

SIZES = {
    "hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "vocab_size": 37,
}  # fmt: skip
MODELS = {
    "LlamaForCausalLM": {"tie_word_embeddings": True},
    "MixtralForCausalLM": {"num_local_experts": 3},
    "GPTNeoXForCausalLM": {},
    "ViTModel": {"image_size": 8, "patch_size": 4},
    "LlamaForSequenceClassification": {"num_labels": 3},
}


def tiny(name="LlamaForCausalLM", seed=0, **changes):
    import transformers

    torch.manual_seed(seed)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SIZES | MODELS[name] | changes))


def with_lora(model, **changes):
    import peft

    settings = {"r": 3, "target_modules": ["v_proj", "o_proj"], "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**settings | changes))


def split(model, axis=0):
    """Lay a model out with every matrix split, along `axis` if it has so many."""
    patterns = {
        name: flow.sbp.split(min(axis, weight.ndim - 1))
        for name, weight in model.named_parameters()
        if weight.ndim > 1
    }
    return flow.parallel.lay_out(model, flow.parallel.Mesh("cpu", tensor=-1), patterns)


def values(tensors):
    return {name: (tensor.dtype, tensor.tolist()) for name, tensor in tensors.items()}


def contents(folder):
    """Each file's tensors or text, and None for a folder."""
    readers = {".safetensors": load_file, ".bin": torch.load}
    return {
        str(path.relative_to(folder)): values(readers[path.suffix](path))
        if path.suffix in readers
        else path.is_file() and path.read_text()
        for path in folder.rglob("*")
    }
