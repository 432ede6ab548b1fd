"""The small JSON files that users keep and edit: clusters and layouts."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from braidflow._base.errors import PlanningError

VERSION = 1
_MOST_BYTES = 16 << 20


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(f"it has more than {_MOST_BYTES} bytes")
        # From bytes, it tells UTF-8, -16 and -32 apart.
        content = json.loads(data, object_pairs_hook=_each_key_once)
    except OSError as error:
        raise PlanningError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1].strip()
        raise PlanningError(
            f"cannot read {path} as JSON: {error}, in {line!r:.80}; JSON has no comments, and no "
            "comma after a last entry"
            if error.doc.strip()
            else f"cannot read {path} as JSON: the file is empty"
        ) from None
    except (ValueError, RecursionError) as error:
        raise PlanningError(f"cannot read {path} as JSON: {error}") from None
    if not isinstance(content, dict):
        raise PlanningError(f"{path} must hold a JSON object")
    if (version := content.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        raise PlanningError(f"{path} has version {version!r:.20}, and this release reads {VERSION}")
    return content


def write_json(path: str | os.PathLike[str], content: Mapping[str, Any]) -> None:
    text = json.dumps({"version": VERSION, **content}, indent=2)
    Path(path).write_text(text + "\n", encoding="utf-8")


def require_known_keys(given: Mapping[str, Any], known: Collection[str], what: str) -> None:
    """A misspelt key must not leave its setting at the default."""
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"{what} has the keys {list(known)}, not {unknown[0]!r:.60}")


def whole_number(value: Any, what: str, least: int) -> int:
    if type(value) not in (int, float) or not value >= least or value % 1 != 0:
        raise ValueError(f"{what} must be a whole number from {least}, not {value!r:.50}")
    return int(value)


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"the key {key!r:.60} is given twice, with different values")
        found[key] = value
    return found
