"""Tiny runs that transformers' Trainer and braidflow's can both make, and their comparison."""

import os
import random
from unittest import mock

import peft
import pytest
import torch
import transformers

import braidflow as flow

VOCABULARY, ROWS = 41, 4
"""The size of the vocabulary, and of a whole batch."""
TIMES = ("runtime", "per_second", "preparation_time")


def llama(kind=transformers.LlamaForCausalLM, layers=2, seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 24, "intermediate_size": 90, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 3, "num_key_value_heads": 3, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(pad_token_id=0, initializer_range=0.2, **sizes, **heads)
    config.update(options)
    return kind(config)


def with_adapters(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def texts(count, lengths=(5, 13), seed=0):
    draw = random.Random(seed)
    rows = [draw.choices(range(3, VOCABULARY), k=draw.randrange(*lengths)) for _ in range(count)]
    return [{"input_ids": row} for row in rows]


def pad(examples):
    """Pad to one length, which saves a plan, and leave each row's first third without labels."""
    tokens = torch.tensor([(example["input_ids"] + [0] * 12)[:12] for example in examples])
    mask = (tokens != 0).long()
    is_prompt = torch.arange(tokens.shape[1]) < mask.sum(1, keepdim=True) // 3
    labels = tokens.masked_fill(is_prompt | (mask == 0), -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def arguments(folder, rows=ROWS, kind=transformers.TrainingArguments, **options):
    """`rows` is one device's. Accelerate must not start a default group in a pool's ranks."""
    usual = {
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,  # Rounding must not decide the sign of an update.
        "weight_decay": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    with mock.patch.dict(os.environ, LOCAL_RANK="-1", WORLD_SIZE="1"):
        return kind(str(folder), **usual | options)


def rows_for(layout):
    """Return one device's share of a batch."""
    if layout is None:
        return ROWS
    return ROWS * max(layout.get("mesh", {"": 1}).values()) // flow.env.get_world_size()


def trainer_class(layout):
    """A layout is the keywords of braidflow's Trainer, or None for that of transformers."""
    return transformers.Trainer if layout is None else flow.hf.Trainer


def logs_of(trainer):
    history = trainer.state.log_history
    return [{k: v for k, v in entry.items() if not k.endswith(TIMES)} for entry in history]


def assert_same_logs(found, expected, tolerance=2e-4):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10), (ours, theirs)


def assert_same_weights(found, expected, tolerance=1e-4):
    """Compare two folders, as transformers and PEFT read them."""

    def weights(folder):
        if (folder / "adapter_config.json").exists():
            return peft.PeftModel.from_pretrained(llama(), folder).state_dict()
        kind = getattr(
            transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0]
        )
        model, report = kind.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        return model.state_dict()

    torch.testing.assert_close(weights(found), weights(expected), atol=tolerance, rtol=0)
