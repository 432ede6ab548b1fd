"""The text that the demo learns from: a file of the user's, or Python's own manual."""

from __future__ import annotations

import re
from pathlib import Path

from braidflow.errors import LaunchError

_ENCODING_HINT = (
    "save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
)


def python_manual() -> str:
    """Return Python's own manual, which needs no download, without indents, tables and rules."""
    from pydoc_data.topics import topics

    lines = (line.strip() for topic in topics.values() for line in topic.splitlines())
    return "\n".join(line for line in lines if line and line[0] not in "|+*=-")


def read_text(path: Path, encoding: str = "UTF-8") -> str:
    """Return a file's text, with LF for CRLF or CR, and no byte order mark or trailing space."""

    def not_text(before: str, cause: str) -> LaunchError:
        line = len(re.findall("\r\n?|\n", before)) + 1
        return LaunchError(
            f"{path} is not a text file in {encoding} (line {line}: {cause}): {_ENCODING_HINT}"
        )

    try:
        text = path.read_text(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}") from None
    except LookupError:
        raise LaunchError(f"--encoding {encoding} is not a text encoding") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        raise not_text(before, error.reason) from None
    except UnicodeError as error:
        raise not_text("", str(error)) from None
    if "\0" in text:
        raise not_text(text.partition("\0")[0], "a null byte")
    if not text.strip():
        raise LaunchError(f"{path} is empty")
    return text.rstrip()
