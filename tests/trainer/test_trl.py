"""TRL's trainers on braidflow's give TRL's own losses and metrics."""

import os
from unittest import mock

import datasets
import pytest
import tokenizers
import transformers
import trl
from trainer_runs import VOCABULARY, arguments, assert_same_logs, llama, logs_of, rows_for, texts

import braidflow as flow


class Supervised(flow.hf.Trainer, trl.SFTTrainer):
    pass


class Preference(trl.DPOTrainer, flow.hf.Trainer):
    pass


def tokenizer():
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w1")
    splitting = tokenizers.Tokenizer(words)
    splitting.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitting, pad_token="w0", eos_token="w2"
    )


def dataset(count, *columns):
    def sentences(seed):
        return ["".join(f" w{i}" for i in row["input_ids"]) for row in texts(count, (2, 6), seed)]

    return datasets.Dataset.from_dict({name: sentences(i) for i, name in enumerate(columns)})


def run(folder, layout, method):
    is_supervised = method == "sft"
    config = trl.SFTConfig if is_supervised else trl.DPOConfig
    args = arguments(
        folder,
        rows_for(layout),
        config,
        max_steps=4,
        gradient_accumulation_steps=2,
        bf16=False,
        logging_steps=2,
    )
    if is_supervised:
        kind, options = trl.SFTTrainer if layout is None else Supervised, {}
        data = dataset(32, "prompt", "completion")
    else:
        kind, options = (
            trl.DPOTrainer if layout is None else Preference,
            {"ref_model": llama(layers=1, seed=1)},
        )
        data = dataset(32, "prompt", "chosen", "rejected")
    options |= {"args": args, "train_dataset": data, "processing_class": tokenizer()}
    with mock.patch.dict(os.environ, CI="1"):  # TRL then sends no telemetry.
        trainer = kind(llama(layers=1), **options, **layout or {})
    trainer.train()
    # The second plan takes any count of tokens, and so all the later batches.
    assert layout is None or trainer.graph._cache._compilations <= 2
    return logs_of(trainer)


@pytest.mark.parametrize(("method", "layout"), [("sft", {}), ("dpo", {"zero": 3})])
def test_trl_logs_its_own_numbers(method, layout, two_ranks, tmp_path):
    expected = run(tmp_path, None, method)
    assert {"entropy", "num_tokens", "mean_token_accuracy"} < expected[0].keys()
    for found in two_ranks(run, tmp_path, layout, method):
        assert_same_logs(found, expected)
