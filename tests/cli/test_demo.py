"""examples/train_gpt.py, which `./scripts/demo` runs."""

import importlib
import re
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
# An 8-bit code page can only be guessed, and the guess needs some natural text to go on.
PROSE = """\
The café by the river opened at seven, and Zoë was always the first to arrive.
She ordered a crème brûlée, read the paper, and wrote to her brother in Málaga.
“It is quiet here,” she wrote, “and the rent is only £300 a month.”
He never answered, but she kept writing all the same.
"""


@pytest.fixture
def demo(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("train_gpt")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--text missing.txt", "missing.txt: No such file"),
        ("--text .", "Is a directory"),
        ("--text empty.txt", "empty.txt is empty"),
        ("--text short.txt", "short.txt is too short"),
        ("--text binary.txt", "binary.txt is not a text file"),
        ("--steps 0", "at least 1"),
        ("--steps many", "--steps"),
        ("--checkpoint", "--checkpoint"),
        ("--model ./no/such/model", "cannot load the model ./no/such/model"),
    ],
)
def test_bad_input_gets_one_line(demo, line, complaint, monkeypatch):
    Path("empty.txt").touch()
    Path("short.txt").write_text("A few words.")
    Path("binary.txt").write_bytes(bytes(range(256)) * 8)
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", *line.split()])
    with pytest.raises(SystemExit) as stop:
        demo.main()
    [message] = stop.value.code.splitlines()
    assert complaint in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_usual_encodings_give_the_same_text(demo, encoding):
    Path("text.txt").write_text(PROSE, encoding=encoding, newline="\r\n")
    assert demo.read_text(Path("text.txt")) == PROSE.rstrip()


def test_two_ranks_complain_once(shell):
    result = shell.run("--ranks", 2, EXAMPLES / "train_gpt.py", "--text", "missing.txt")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "cannot read missing.txt: No such file or directory\n"


def test_two_ranks_learn_a_text(shell):
    shell.write("text.txt", "[bold]the quick\a brown fox[/] " * 40)
    shell.environment["CUDA_VISIBLE_DEVICES"] = ""
    result = shell.run("--ranks", 2, EXAMPLES / "train_gpt.py", "--text", "text.txt", "--steps", 40)
    assert (result.returncode, result.stderr) == (0, "")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses[0] > 5 and losses[-1] < 1
    assert result.stdout.count("step 40/40") == 1
    assert "tokens/s" in result.stdout
    assert "[bold]th" in result.stdout and "quick" in result.stdout
    assert "\a" not in result.stdout


def test_a_run_outlives_a_killed_rank(shell):
    shell.write("text.txt", PROSE * 9)
    shell.write(
        "dying.py",
        f"""
        import os, signal, sys
        import braidflow as flow
        sys.path.append({str(EXAMPLES)!r})
        import train_gpt

        def save(manager, step, save=flow.CheckpointManager.save):
            if step == 6 and flow.env.get_rank() == 1 and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            save(manager, step)

        flow.CheckpointManager.save = save
        train_gpt.main()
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
