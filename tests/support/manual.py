"""The examples in the README and the docs, as scripts and shell commands."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
_FENCE = re.compile(r"^ *(?:```|~~~)(.*)\n((?:.*\n)*?) *(?:```|~~~) *$", re.MULTILINE)
_HEADING = re.compile(
    r"# (?:(?P<runner>braidflow run|python|pytest)(?: --ranks (?P<ranks>\d+))? )?(?P<name>\w+\.py)"
)


@dataclass
class Script:
    name: str
    runner: str | None
    """None for a module that is only imported."""
    ranks: int
    code: str = ""


def blocks(markdown):
    """Yield each fenced block's language, the number of lines before it, and its text."""
    for fence in _FENCE.finditer(markdown):
        yield fence[1].strip(), markdown.count("\n", 0, fence.start(2)), textwrap.dedent(fence[2])


def examples(markdown):
    """Return a page's scripts and commands in order. Scripts keep the page's line numbers."""
    found, script = [], None
    for language, line, text in blocks(markdown):
        if language == "sh":
            lines = text.replace("\\\n", " ").splitlines()
            found += filter(None, (shlex.split(each, comments=True) for each in lines))
        elif language == "python":
            first = text.partition("\n")[0].strip()
            if heading := _HEADING.fullmatch(first):
                script = Script(heading["name"], heading["runner"], int(heading["ranks"] or 1))
                found.append(script)
            elif re.match(r"# (braidflow|python|pytest|torchrun) ", first):
                raise ValueError(f"line {line + 1}: the tests cannot follow {first!r}")
            elif script is None:
                found.append(script := Script("page.py", "braidflow run", 1))
            script.code += "\n" * (line - script.code.count("\n")) + text
    return found
