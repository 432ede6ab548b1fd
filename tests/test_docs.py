"""The examples of the README and the docs run, and what the pages name exists.

A page's scripts and commands run in order, in one folder. `braidflow run` scripts get fresh ranks
that are forked from a warm process, which spares each its imports.
"""

import ast
import functools
import importlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest
import typer
from chat_model import save_chat_model
from manual import PAGES, ROOT, Script, blocks, examples
from rank_pool import RankPool
from transformers import AutoModelForCausalLM

import braidflow as flow
from braidflow._compiler.passes.driver import compile_job
from braidflow._oneflow.proto.jobs import job_from_message
from braidflow._tools.cli.app import _app, main
from braidflow.demo.options import parse_options

RUN_HERE = {"checkpoint", "explain"}
"""Other subcommands start servers, measurements or long runs, and only have their flags checked."""
NOT_RUN = {
    *("pip", "uv", "git", "cd", "source", "export", "eval", "python3"),  # They set a machine up.
    *("torchrun", "srun", "sbatch"),  # They need a cluster.
    *("python", "pytest", "mkdocs"),  # Benchmarks, and CI's own steps.
    "curl",  # It has a test of its own.
}
OWN_TESTS = ("README.md", "serving.md")
NAME_WHAT_IS_ABSENT = ("from-oneflow.md", "errors.md")


def run_script(folder, name):
    os.chdir(folder)
    sys.argv[:], sys.path[:0] = [name], [str(folder)]
    runpy.run_path(name, run_name="__main__")


def run_command(folder, words):
    os.chdir(folder)
    sys.argv[:] = words
    with pytest.raises(SystemExit) as end:
        main()
    assert not end.value.code, words


def on_fresh_ranks(size, function, *args):
    pool = RankPool(size)
    try:
        pool(function, *args)
    finally:
        pool.close()


def runnable(page):
    return [
        each
        for each in examples(PAGES[page])
        if isinstance(each, Script) or (each[0] == "braidflow" and RUN_HERE.intersection(each[1:2]))
    ]


def run_page(page, folder):
    for example in runnable(page):
        if not isinstance(example, Script):
            on_fresh_ranks(1, run_command, folder, example)
            continue
        (folder / example.name).write_text(example.code, encoding="utf-8")
        if example.runner == "braidflow run":
            on_fresh_ranks(example.ranks, run_script, folder, example.name)
        elif example.runner is not None:
            command = [sys.executable, *["-m", "pytest"] * (example.runner == "pytest")]
            done = subprocess.run([*command, example.name], cwd=folder, capture_output=True)
            assert done.returncode == 0, (done.stdout + done.stderr).decode()


@pytest.mark.parametrize("page", [p for p in PAGES if runnable(p) and p not in OWN_TESTS])
def test_page_runs(page, tmp_path):
    run_page(page, tmp_path)


def test_the_readme_fine_tunes_a_model(tmp_path):
    """A tiny model lies in a folder that has the name of the one on the hub."""
    original = save_chat_model(tmp_path / re.search('name = "(.*)"', PAGES["README.md"])[1])
    (tmp_path / "notes.txt").write_text("Count up to three\n\none two three\n\ntwo one")
    run_page("README.md", tmp_path)
    before, after = map(AutoModelForCausalLM.from_pretrained, (original, tmp_path / "tuned"))
    assert 0 < (after.lm_head.weight - before.lm_head.weight).abs().max() < 1e-3


def test_the_serving_page_runs_and_its_request_gets_the_answer_shown(tmp_path):
    run_page("serving.md", tmp_path)
    if shutil.which("curl") is None:
        pytest.skip("the request needs curl")
    commands = [each for each in examples(PAGES["serving.md"]) if not isinstance(each, Script)]
    (serve,) = [words for words in commands if words[:2] == ["braidflow", "serve"]]
    (curl,) = [words for words in commands if words[0] == "curl"]
    (shown,) = [text for language, _, text in blocks(PAGES["serving.md"]) if language == "json"]
    command = [sys.executable, "-m", *serve, "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stdout if "listening" in line).split()[-1]
            request = [word.replace("http://127.0.0.1:8000", address) for word in curl]
            assert request != curl
            answer = subprocess.check_output([*request, "--noproxy", "*"])
        finally:
            server.kill()
    rounded = functools.partial(json.loads, parse_float=lambda text: round(float(text), 2))
    assert rounded(answer) == rounded(shown)


@pytest.mark.parametrize("page", PAGES)
def test_no_example_goes_unnoticed(page):
    found = list(blocks(PAGES[page]))
    assert 2 * len(found) == len(re.findall(r"^[ >]*(?:```|~~~)", PAGES[page], re.MULTILINE))
    for language, line, text in found:
        assert language in ("python", "sh", "text", "json", "toml", "yaml"), f"line {line}"
        if language == "text" and re.search(r"\b(flow|torch)\.\w", text):
            with pytest.raises(SyntaxError):
                ast.parse(text)  # Code belongs in a python block, where it runs.
    scripts = [each for each in examples(PAGES[page]) if isinstance(each, Script)]
    for name in (script.name[:-3] for script in scripts if script.runner is None):
        assert any(re.search(rf"(from|import) {name}\b", other.code) for other in scripts), name


@pytest.mark.parametrize("page", PAGES)
def test_commands_are_well_formed(page):
    commands = [each for each in examples(PAGES[page]) if not isinstance(each, Script)]
    commands += [text.split() for text in re.findall(r"`(python -m bench[^`]*)`", PAGES[page])]
    for words in commands:
        while words and re.match(r"\w+=", words[0]):
            words = words[1:]
        for word in words:
            if re.match(r"(\./)?(scripts|examples|benchmarks|tests)/\w", word):
                assert (ROOT / word).exists(), word
            elif re.fullmatch(r"benchmarks(\.\w+)+", word):
                path = ROOT / word.replace(".", "/")
                assert path.is_dir() or path.with_suffix(".py").is_file(), word
        if words[:1] == ["braidflow"]:
            parse(words[1:])
        elif words:
            assert words[0] in NOT_RUN or words[0].startswith("./scripts/"), words


def parse(words, command=None):
    command = command or typer.main.get_command(_app)
    if hasattr(command, "commands") and words and not words[0].startswith("-"):
        parse(words[1:], command.commands[words[0]])
    elif "--help" in words:
        return
    elif command.name == "demo":
        parse_options(words)
    else:
        command.make_context("braidflow", ["1" if w.startswith("$") else w for w in words])


@pytest.mark.parametrize("page", [page for page in PAGES if page not in NAME_WHAT_IS_ABSENT])
def test_names_and_paths_exist(page):
    for dotted in set(re.findall(r"(?<![\w./])flow((?:\.\w+)+)(?![\w*])", PAGES[page])):
        functools.reduce(getattr, dotted.split(".")[1:], flow)
    for path in re.findall(r"`((?:src|tests|examples|benchmarks|scripts)/[\w./-]*)`", PAGES[page]):
        assert (ROOT / path).exists(), path
    for path in re.findall(r"`(_\w+/[\w./]*)`", PAGES[page]):
        assert (ROOT / "src" / "braidflow" / path).exists(), path
    for module in re.findall(r"`import (braidflow\.\w+)`", PAGES[page]):
        assert importlib.util.find_spec(module), module


def test_the_architecture_page_lists_the_passes_in_order():
    x = flow.ones(2)
    with flow.job.build("listed_passes") as built:
        built.output("y", built.input("x", x) + 1)
    ran = []
    compile_job(job_from_message(built.to_message()), observe=lambda name, *_: ran.append(name))
    table = PAGES["architecture.md"].partition("\n| pass |")[2].partition("\n\n")[0]
    assert re.findall(r"^\| `(.+?)` \|", table, re.MULTILINE) == ran


def test_blocks_become_scripts_that_keep_their_line_numbers():
    page = (
        "Title\n```python\n# braidflow run --ranks 3 a.py\n```\n```sh\nls \\\n -l # all\n```\n"
        "  ```python\n  x = 1\n  ```\n```python\n# b.py\n```\n"
    )
    first, command, second = examples(page)
    assert (first.name, first.ranks, first.code.splitlines()[9:]) == ("a.py", 3, ["x = 1"])
    assert (command, second.name, second.runner) == (["ls", "-l"], "b.py", None)
    with pytest.raises(ValueError, match="cannot follow"):
        examples("```python\n# braidflow run --ranks=2 a.py\n```")


def test_a_failing_example_or_a_wrong_flag_is_caught(tmp_path, monkeypatch):
    script = "# braidflow run --ranks 2 a.py\nimport os\nassert os.environ['RANK'] == '0'"
    monkeypatch.setitem(PAGES, "broken.md", f"```python\n{script}\n```")
    with pytest.raises(AssertionError, match=r"(?s)rank 1 failed.*line 4"):
        run_page("broken.md", tmp_path)
    with pytest.raises(Exception, match="--rank"):
        parse(["run", "--rank", "2", "a.py"])
