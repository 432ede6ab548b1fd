"""`flow.train`: the oldest checkpoint calls."""

from __future__ import annotations

import os

from braidflow.legacy import checkpoints

__all__ = ["CheckPoint"]


class CheckPoint:
    def init(self) -> None:
        """Nothing is left to do: variables are initialized when they are created."""

    def save(self, path: str | os.PathLike[str]) -> None:
        checkpoints.save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        checkpoints.load_variables(checkpoints.get(path))
