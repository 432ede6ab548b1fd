"""Small data files, written without braidflow's readers."""

import io

import numpy as np
from PIL import Image

from braidflow._oneflow.proto.messages import OFRecord


def framed(**features):
    record = OFRecord()
    for name, value in features.items():
        if isinstance(value, bytes):
            record.feature[name].bytes_list.value.append(value)
        else:
            kind = "float_list" if np.asarray(value).dtype.kind == "f" else "int64_list"
            getattr(record.feature[name], kind).value.extend(np.ravel(value).tolist())
    message = record.SerializeToString()
    return len(message).to_bytes(8, "little") + message


def pixels(number):
    return np.random.default_rng(number).integers(0, 256, (9 + number % 4, 12, 3), np.uint8)


def encoded(array, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(array).save(file, kind, **options)
    return file.getvalue()


def write_parts(folder, parts):
    """Each number becomes a record with that `id`, and an `x` and an `image` made from it."""
    for at, part in enumerate(parts):
        records = (framed(id=n, x=[n / 8, 1.0], image=encoded(pixels(n))) for n in part)
        (folder / f"part-{at}").write_bytes(b"".join(records))
    return folder
