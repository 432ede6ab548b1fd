"""The fine-tuning example, killed inside an epoch, has the numbers of one unbroken process."""

import os
import re
import runpy
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from chat_model import save_chat_model
from rank_pool import RankPool

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "fine_tune.py")
LINE = re.compile(r"step (\d+): loss (\S+), gradient norm (\S+)")


def in_one_process(name):
    example = runpy.run_path(EXAMPLE)
    model = example["load_model"](name)
    loader = example["make_loader"](transformers.AutoTokenizer.from_pretrained(name))
    (optimizer, schedule), log = example["make_optimizer"](model), {}
    for step, batch in zip(range(example["STEPS"]), example["endless"](loader), strict=False):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        log[step] = loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        schedule.step()
    return model, log


def run_example(folder, name, last_words=None):
    def log(line, flush):
        with open(folder / "log", "a") as file:
            print(line, file=file)
        if last_words and line.startswith(last_words):
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(sys, "argv", [EXAMPLE, str(folder / "run"), name]):
        runpy.run_path(EXAMPLE, {"print": log}, "__main__")


def test_killed_resumed_saved_and_reloaded(two_ranks, tmp_path):
    name = save_chat_model(tmp_path / "model")
    model, expected = in_one_process(name)

    # The checkpoint is from before an epoch's last batch. The other rank may fail first.
    with pytest.raises((EOFError, AssertionError)):
        RankPool(2)(run_example, tmp_path, name, "step 2:")
    two_ranks(run_example, tmp_path, name)

    log = LINE.findall((tmp_path / "log").read_text())
    assert [int(step) for step, _, _ in log] == [0, 1, 2, 2, 3, 4, 5]
    for step, loss, norm in log:
        assert (float(loss), float(norm)) == pytest.approx(expected[int(step)], abs=1e-4)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "tuned")
    torch.testing.assert_close(tuned.state_dict(), model.state_dict(), rtol=0, atol=1e-6)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run" / "tuned").chat_template
