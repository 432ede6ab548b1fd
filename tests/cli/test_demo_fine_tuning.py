"""`braidflow demo --model` ends with a folder that has the weights of one PyTorch process."""

import contextlib
import io
import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from chat_model import save_chat_model

import braidflow as flow
from braidflow.demo.options import parse_options
from braidflow.demo.training import run
from braidflow.errors import LaunchError

WORDS = ["one", "two", "three", "four", "five", "six", "seven"]
CHATS = [(f"Count up to {last}", " ".join(WORDS[:n])) for n, last in enumerate(WORDS, 1)]
STEPS, BATCH, RATE = 4, 3, 1e-3
COMMAND = (
    f"--model base --chat chats.jsonl --steps {STEPS} --batch-size {BATCH} --learning-rate {RATE}"
)


@pytest.fixture(autouse=True)
def files(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    save_chat_model("base")
    Path("base/generation_config.json").write_text('{"temperature": 0.5, "eos_token_id": 1}')
    lines = [json.dumps({"prompt": asked, "completion": answer}) for asked, answer in CHATS]
    Path("chats.jsonl").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")


def in_one_process(lora):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    if lora:
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), weight_decay=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    order = np.concatenate([np.random.default_rng(n).permutation(len(CHATS)) for n in range(2)])
    for rows in order[: STEPS * BATCH].reshape(STEPS, BATCH):
        total = count = 0
        for asked, answer in (CHATS[row] for row in rows):  # One by one, so with no padding.
            start = tokenizer.encode(
                f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n"
            )
            end = tokenizer.encode(f"{answer}<|im_end|>\n")
            labels = torch.tensor([[-100] * len(start) + end])
            total += model(torch.tensor([start + end]), labels=labels).loss * len(end)
            count += len(end)
        (total / count).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return (model.merge_and_unload() if lora else model).state_dict()


def demo(folder, flags, stop_at=None):
    def save(manager, step, save=flow.CheckpointManager.save):
        if step == stop_at:
            raise InterruptedError
        save(manager, step)

    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(printed := io.StringIO()),
        mock.patch.object(flow.CheckpointManager, "save", save),
        contextlib.suppress(InterruptedError),
    ):
        run(parse_options(f"{COMMAND} {flags}".split()))
    return printed.getvalue()


def assert_tuned(folder, lora=False):
    tuned = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(tuned.state_dict(), in_one_process(lora), rtol=0, atol=RATE / 50)
    assert tuned.generation_config.temperature == 0.5 and tuned.config.use_cache
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template


def test_a_resumed_run_saves_the_weights_of_one_process(two_ranks, tmp_path):
    Path("tuned").mkdir()
    Path("tuned/config.json").write_text("mine")
    flags = "--checkpoint run"
    two_ranks(demo, tmp_path, f"{flags} --zero 3", 3)
    printed = two_ranks(demo, tmp_path, f"{flags} --pipeline 2 --accumulate 3 --recompute")[0]
    assert re.findall(r"step (\d)/4", printed) == ["3", "4"]
    assert f"{tmp_path / 'tuned-2'}'" in printed
    assert_tuned("tuned-2")
    assert [file.read_text() for file in Path("tuned").iterdir()] == ["mine"]

    with pytest.raises(LaunchError, match="differs in --learning-rate"):
        demo(tmp_path, f"{flags} --learning-rate 0.1")
    with pytest.raises(LaunchError, match="over the model's limit of 48"):
        demo(tmp_path, "--max-length 49")
    Path("chats.jsonl").write_text('{"text": "Other words."}')
    with pytest.raises(LaunchError, match="differs in its data"):
        demo(tmp_path, flags)


def test_lora_is_merged_into_the_saved_weights(two_ranks, tmp_path):
    two_ranks(demo, tmp_path, "--lora --tensor 2 --output new/model")
    assert_tuned("new/model", lora=True)
