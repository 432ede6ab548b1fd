"""`flow.train`: OneFlow's oldest checkpoint API."""

from __future__ import annotations

import os

from braidflow._oneflow.global_function import checkpoints

__all__ = ["CheckPoint"]


class CheckPoint:
    """Saves and loads the variables of all global functions, as a snapshot."""

    def init(self) -> None:
        """Do nothing, since variables are initialized when they are created."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write to a path that is absent or empty. Every rank calls this."""
        checkpoints.save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Overwrite the variables that the snapshot has."""
        checkpoints.load_variables(checkpoints.get(path))
