"""Read the small JSON files that users keep and edit: clusters and layouts."""

from __future__ import annotations

import json
import os
from typing import Any

from braidflow.errors import PlanningError

VERSION = 1
_MOST_BYTES = 16 << 20


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(f"it has more than {_MOST_BYTES} bytes")
        content = json.loads(data)  # From bytes, it tells UTF-8, -16 and -32 apart.
    except OSError as error:
        raise PlanningError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise PlanningError(f"cannot read {path} as JSON: {error}") from None
    if not isinstance(content, dict):
        raise PlanningError(f"{path} must hold a JSON object")
    if (version := content.pop("version", VERSION)) != VERSION:
        raise PlanningError(f"{path} has version {version!r:.20}, and this release reads {VERSION}")
    return content
