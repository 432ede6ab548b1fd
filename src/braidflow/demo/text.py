"""The text that the demo learns."""

from __future__ import annotations

from pathlib import Path

import charset_normalizer

from braidflow.errors import LaunchError


def python_manual() -> str:
    """Real text that needs no download, without its indentation, tables and rules."""
    from pydoc_data.topics import topics

    lines = (line.strip() for topic in topics.values() for line in topic.splitlines())
    return "\n".join(line for line in lines if line and line[0] not in "|+*=-")


def read_text(path: Path) -> str:
    try:
        decoded = charset_normalizer.from_bytes(path.read_bytes()).best()
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}") from None
    if decoded is None:
        raise LaunchError(f"{path} is not a text file")
    text = "\n".join(str(decoded).splitlines())
    if not text.strip():
        raise LaunchError(f"{path} is empty")
    return text
