"""Every Python block of the README and the docs runs.

The blocks of a page run in order, as one script. If the first begins with a comment such as
`# braidflow run --ranks 2 train.py`, they run on that many ranks.
"""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^ *```python *\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def script_of(markdown):
    """The page with its prose blanked out, so that a traceback gives the page's line numbers."""
    script = ""
    for block in BLOCK.finditer(markdown):
        script += "\n" * (markdown.count("\n", 0, block.start(1)) - script.count("\n"))
        script += textwrap.dedent(block[1])
    return script


def ranks_of(script):
    command = re.match(r"\s*# braidflow run --ranks (\d+)", script)
    return command[1] if command else "1"


SCRIPTS = {
    page.name: script
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (script := script_of(page.read_text(encoding="utf-8")))
}


def test_blocks_keep_their_lines_and_ranks():
    first = "# braidflow run --ranks 3 a.py"
    page = f"Title\n```python\n{first}\n```\n```sh\nls\n```\n  ```python\n  x = 1\n  ```\n"
    assert script_of(page).splitlines() == ["", "", first, "", "", "", "", "", "x = 1"]
    assert ranks_of(script_of(page)) == "3"


@pytest.mark.parametrize("page", SCRIPTS)
def test_page_runs(page, tmp_path):
    path = tmp_path / "page.py"
    path.write_text(SCRIPTS[page], encoding="utf-8")
    command = [sys.executable, "-m", "braidflow", "run", "--ranks", ranks_of(SCRIPTS[page]), path]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
