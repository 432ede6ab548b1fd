"""`flow.save`, which writes a graph as a saved model, and anything else as a checkpoint."""

from __future__ import annotations

import os

from braidflow._base.errors import ArgumentError
from braidflow._checkpoint import saving
from braidflow._compiler.graph.graph import Graph


def save(
    obj: object,
    path: saving.PathOrFile | None,
    global_dst_rank: int | None = None,
    save_as_external_data: bool = False,
    *,
    consistent_dst_rank: int | None = None,
    background: bool = False,
) -> saving.BackgroundSave | None:
    """Save tensors, containers and state dicts to a path or a binary file, atomically.

    With global tensors every rank must call. Each writes its own shards, or `global_dst_rank`
    writes all. With `background`, the values are copied, and the result has `wait()` and `done()`.

    A graph becomes the next version of a saved model in the folder `path`.
    """
    writer = saving.chosen_rank("dst", global_dst_rank, consistent_dst_rank)
    if not isinstance(obj, Graph):
        return saving.save(obj, path, writer, save_as_external_data, background)
    if not isinstance(path, (str, os.PathLike)) or background or writer:
        raise ArgumentError(
            "a graph is saved to a folder, by rank 0, and not in the background: for a "
            "checkpoint, save its state_dict()"
        )
    from braidflow._tools.serving.saving import save_as_called  # It needs protobuf.

    save_as_called(obj, path)
    return None
