"""Read, validate and write the JSON files that users keep and edit: clusters and layouts."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from braidflow._base.errors import PlanningError

VERSION = 1
_MAX_BYTES = 16 << 20

Count = Annotated[int, msgspec.Meta(ge=1)] | Annotated[float, msgspec.Meta(ge=1, multiple_of=1)]
Index = Annotated[int, msgspec.Meta(ge=0)] | Annotated[float, msgspec.Meta(ge=0, multiple_of=1)]
"""Whole numbers from 1 and from 0. Other tools may write 2 as 2.0."""
_Schema = TypeVar("_Schema", bound=msgspec.Struct)


def read_json(path: str | os.PathLike[str]) -> dict[str, object]:
    """Return a file's JSON object, without its version, which must be this release's.

    The standard parser is used because msgspec's reads only UTF-8, gives no line numbers and
    accepts a repeated key.
    """
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it has more than {_MAX_BYTES} bytes")
        # Given bytes, `json` detects UTF-8, UTF-16 and UTF-32.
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


def write_json(path: str | os.PathLike[str], content: Mapping[str, object]) -> None:
    """Write a JSON object, with the version as its first key."""
    text = json.dumps({"version": VERSION, **content}, indent=2)
    Path(path).write_text(text + "\n", encoding="utf-8")


def validated(
    content: object, schema: type[_Schema], source: object, what: str, hint: str
) -> _Schema:
    """Convert parsed JSON to `schema`, or raise an error that names the source and the field.

    `what` says what the source should have been, and `hint` what that is made of.
    """
    try:
        return msgspec.convert(content, schema)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise PlanningError(f"{source} is not {what}: {error!s:.200}. {hint}") from None


def _each_key_once(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"the key {key!r:.60} is given twice, with different values")
        found[key] = value
    return found
