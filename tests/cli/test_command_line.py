"""Command lines that are refused before any process starts."""

import sys
from importlib import metadata
from pathlib import Path

import pytest

import braidflow.demo
from braidflow._tools.cli import app, doctor
from braidflow._tools.serving import server
from braidflow.distributed import launch
from braidflow.errors import LaunchError


@pytest.fixture(autouse=True)
def folder_with_script(tmp_path, monkeypatch):
    (tmp_path / "ok.py").touch()
    (tmp_path / "train.ipynb").touch()
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("run", "PROGRAM"),
        ("run missing.py", "'missing.py': no such file"),
        ("run --ranks 2 missing.py", "'missing.py': no such file"),
        ("run ok", "did you mean 'ok.py'?"),
        ("run okk.py", "did you mean 'ok.py'?"),
        ("run python ok.py", "leave 'python' out"),
        ("run pytest", "write -m pytest"),
        ("run train.ipynb", "flow.launch"),
        ("run --ranks 100000 ok.py", "at most 512 ranks"),
        ("run .", "is a directory"),
        ("run --ranks 0 ok.py", "at least 1, got 0"),
        ("run --ranks -2 ok.py", "at least 1, got -2"),
        ("run --ranks two ok.py", "--ranks"),
        ("run --rank 2 ok.py", "--rank"),
        ("run --nnodes 0 ok.py", "at least 1, got 0"),
        ("run --nnodes 2 ok.py", "--node-rank and --rendezvous"),
        ("run --nnodes 1:2 ok.py", "--node-rank and --rendezvous"),
        ("run --nnodes 0:2 ok.py", "1 <= MIN <= MAX, got 0:2"),
        ("run --nnodes 3:2 ok.py", "1 <= MIN <= MAX, got 3:2"),
        ("run --nnodes 1: ok.py", "such as 1:4, got '1:'"),
        ("run --nnodes 1:2:3 ok.py", "such as 1:4"),
        ("run --node-rank 1 ok.py", "from 0 to 0, got 1"),
        ("run --rendezvous localhost ok.py", "HOST:PORT"),
        ("run --rendezvous localhost:70000 ok.py", "got 70000"),
        ("run --nnodes 2 --node-rank 0 --rendezvous localhost:0 ok.py", "fixed port"),
        ("run --timeout 0 ok.py", "must be positive, got 0"),
        ("run --timeout nan ok.py", "must be positive, got nan"),
        ("run --grace -1 ok.py", "0 or more, got -1"),
        ("run --max-restarts -1 ok.py", "--max-restarts"),
        ("walk", "walk"),
    ],
)
def test_a_bad_command_line_gets_one_line(line, complaint, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["braidflow", *line.split()])
    with pytest.raises(SystemExit) as stop:
        app.main()
    assert stop.value.code == 2
    [message] = capsys.readouterr().err.splitlines()
    assert message.startswith("braidflow: ")
    assert complaint in message


@pytest.mark.parametrize(
    ("line", "shown"), [("--version", "braidflow 0."), ("", "run"), ("run -h", "--ranks N")]
)
def test_help_and_version(line, shown, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["braidflow", *line.split()])
    with pytest.raises(SystemExit) as stop:
        app.main()
    assert not stop.value.code
    assert shown in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("-m --no_python ok.py", "together"),
        ("--no_python ./ok.py", "no such executable"),
        ("--nproc_per_node 0 ok.py", "at least 1"),
        ("--nnodes 2 --node_rank 2 ok.py", "from 0 to 1"),
    ],
)
def test_oneflows_launcher_raises_value_errors(line, complaint, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["launch", *line.split()])
    with pytest.raises(ValueError, match=complaint):
        launch.main()


@pytest.mark.parametrize("module", [doctor, braidflow.demo])
def test_a_script_started_by_path_has_no_sibling_that_hides_a_module(module):
    siblings = {path.stem for path in Path(module.__file__).parent.glob("[a-z]*.py")}
    assert siblings and not siblings & {
        *sys.stdlib_module_names,
        *metadata.packages_distributions(),
    }


@pytest.mark.parametrize(("flags", "expected"), [([], False), (["--fuse"], True)])
def test_serve_passes_on_whether_to_fuse(flags, expected, monkeypatch, capsys):
    def load_repository(*arguments, fused):
        raise LaunchError(f"fused is {fused}")

    monkeypatch.setattr(server, "load_repository", load_repository)
    monkeypatch.setattr(sys, "argv", ["braidflow", "serve", ".", "--cpu", *flags])
    with pytest.raises(SystemExit):
        app.main()
    assert f"fused is {expected}" in capsys.readouterr().err
