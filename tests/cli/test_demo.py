"""`braidflow demo`. tests/install/test_wheel.py has a whole run of it."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from braidflow._tools.cli import app
from braidflow._tools.cli.app import default_ranks, demo
from braidflow.demo.options import parse_options
from braidflow.demo.text import read_text
from braidflow.demo.training import run
from braidflow.errors import LaunchError, MissingExtraError

PROSE = """\
The café by the river opened at seven, and Zoë was always the first to arrive.
She ordered a crème brûlée, read the paper, and wrote to her brother in Málaga.
“It is quiet here,” she wrote, “and the rent is only £300 a month.”
Son frère y va très souvent, même à Noël, e a informação não está disponível.
"""


@pytest.fixture(autouse=True)
def empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--text missing.txt", "missing.txt: No such file"),
        ("--text .", "Is a directory"),
        ("--text empty.txt", "empty.txt is empty"),
        ("--text short.txt", "short.txt is too short"),
        ("--text binary.txt", "binary.txt is not a text file"),
        ("--text short.txt --encoding ansii", "--encoding ansii is not"),
        ("--steps 0", "at least 1"),
        ("--steps many", "--steps"),
        ("--step 3", "--step"),
        ("--checkpoint", "--checkpoint"),
        ("--accumulate 5", "must divide the batch of 32"),
        ("--ranks 3 --tensor 2", "a multiple of 2 ranks"),
        ("--ranks 2", "--ranks 2 goes before -m"),
        ("--max-restarts 2", "--max-restarts goes before -m"),
        ("--model ./no/such/model", "cannot load the model ./no/such/model"),
        ("--chat short.txt", "--chat needs --model"),
        ("--lora", "--lora needs --model"),
        ("--model ./m --chat short.txt --text short.txt", "not allowed with"),
        ("--model ./m --learning-rate nan", "must be positive"),
        ("--model ./m --max-length 1", "at least 2"),
        ("--model ./m --output .", "--output . exists"),
        ("--model ./m --output short.txt", "--output short.txt exists"),
        ("--model ./m --output short.txt/new", "short.txt is no folder"),
        ("--model ./m --output new --checkpoint new/run", "must be outside --output"),
    ],
)
def test_bad_input_gets_one_line(line, complaint):
    Path("empty.txt").touch()
    Path("short.txt").write_text("A few words.")
    Path("binary.txt").write_bytes(bytes(range(256)) * 8)
    with pytest.raises(LaunchError) as refusal:
        run(parse_options(line.split()))
    [message] = str(refusal.value).splitlines()
    assert complaint in message


def test_a_pretrained_model_asks_for_its_extra_before_ranks_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(MissingExtraError, match=r"--model needs .*\[hf\].* 'transformers[<>]"):
        demo(SimpleNamespace(args=["--model", "gpt2"]))
    with pytest.raises(MissingExtraError, match=r"--model needs .*\[hf\]"):
        run(parse_options(["--model", "gpt2"]))  # As under `-m braidflow.demo`.


@pytest.mark.parametrize(
    ("gpus", "per_copy", "ranks"),
    [(0, 1, 2), (0, 3, 3), (1, 1, 1), (1, 2, 2), (8, 2, 8), (8, 3, 6)],
)
def test_the_default_ranks_fit_the_layout(gpus, per_copy, ranks, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert default_ranks(per_copy) == ranks


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_byte_order_mark_and_line_ends_are_not_text(encoding):
    Path("text.txt").write_text(PROSE, encoding=encoding, newline="\r\n")
    assert read_text(Path("text.txt")) == PROSE.rstrip()


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1252", PROSE), ("utf-16", PROSE), ("utf-16-le", "Plain words.")]
)
def test_other_encodings_are_named_and_never_guessed(encoding, text):
    Path("text.txt").write_text(text, encoding=encoding, newline="\r\n")
    with pytest.raises(LaunchError, match=r"not a text file in UTF-8.*--encoding cp1252"):
        run(parse_options(["--text", "text.txt"]))
    assert read_text(Path("text.txt"), encoding) == text.rstrip()


@pytest.mark.parametrize("flag", ["--chat", "--text"])
def test_a_bad_line_is_found_before_ranks_start(flag, monkeypatch):
    monkeypatch.setattr(app, "run", lambda *_, **__: pytest.fail("ranks were started"))
    Path("chats.jsonl").write_text('{"text": "a"}\n{"text": "b"')
    with pytest.raises(LaunchError, match=r"chats\.jsonl, line 2: not valid JSON"):
        demo(SimpleNamespace(args=["--model", "./m", flag, "chats.jsonl"]))


def test_two_ranks_complain_once(shell):
    result = shell.run("--ranks", 2, "-m", "braidflow.demo", "--text", "missing.txt")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "braidflow: cannot read missing.txt: No such file or directory\n"


def test_a_run_outlives_a_killed_rank(shell):
    shell.write("text.txt", PROSE * 9)
    shell.write(
        "dying.py",
        """
        import os, runpy, signal
        import braidflow as flow

        def save(manager, step, save=flow.CheckpointManager.save):
            if step == 6 and flow.env.get_rank() == 1 and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            save(manager, step)

        flow.CheckpointManager.save = save
        runpy.run_module("braidflow.demo", run_name="__main__")
        """,
    )
    shell.environment["CUDA_VISIBLE_DEVICES"] = ""
    options = ("--text", "text.txt", "--steps", 20, "--checkpoint", "run")
    result = shell.run("--ranks", 2, "--max-restarts", 1, "dying.py", *options)
    assert result.returncode == 0, result.stderr
    lines = re.findall(r"step (\d+)/20  loss (\S+)", result.stdout)
    assert [int(step) for step, _ in lines] == [1, 2, 4, 6, 5, *range(6, 21, 2)]
    assert lines[3] == lines[5]
    assert sorted(path.name for path in (shell.folder / "run").iterdir()) == ["step-18", "step-20"]
