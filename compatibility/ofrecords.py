"""Write small OFRecord files for the checks."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

Sample = Mapping[str, object]
"""Each feature: bytes, or numbers whose dtype picks the kind of list."""

_KINDS = {"float32": "float", "float64": "double", "int32": "int32", "int64": "int64"}


def write_parts(folder: Path, parts: Iterable[Iterable[Sample]], suffix_length: int = 0) -> None:
    """Write `part-0`, `part-1` and so on, with the numbers padded to `suffix_length` digits."""
    from oneflow.core.record import record_pb2

    import braidflow.as_oneflow  # noqa: F401

    folder.mkdir(parents=True, exist_ok=True)
    for number, samples in enumerate(parts):
        with open(folder / f"part-{str(number).zfill(suffix_length)}", "wb") as file:
            for sample in samples:
                record = record_pb2.OFRecord()
                for name, value in sample.items():
                    if isinstance(value, bytes):
                        record.feature[name].bytes_list.value.append(value)
                    else:
                        array = np.ravel(value)
                        kind = f"{_KINDS[array.dtype.name]}_list"
                        getattr(record.feature[name], kind).value.extend(array.tolist())
                message = record.SerializeToString()
                file.write(len(message).to_bytes(8, "little") + message)


def labelled_image(label: int, rng: np.random.Generator, size: tuple[int, int]) -> Sample:
    """Return ImageNet's features for a JPEG of this width and height. Its label sets its colour.

    It has detail at several scales, and compresses about as a photograph does.
    """
    from PIL import Image

    pixels = np.random.default_rng(label).uniform(40, 215, 3)
    for coarseness, depth in ((32, 60), (8, 40), (2, 30)):
        shape = (size[1] // coarseness + 2, size[0] // coarseness + 2, 3)
        noise = Image.fromarray(rng.integers(0, depth, shape, np.uint8))
        pixels = pixels + np.asarray(noise.resize(size, Image.BICUBIC)) - depth / 2
    encoded = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(encoded, "JPEG", quality=92)
    return {"encoded": encoded.getvalue(), "class/label": np.int32(label)}
