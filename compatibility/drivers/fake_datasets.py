"""Write small files in the formats of flowvision's datasets. An image's brightness is its class."""

import hashlib
import pickle
import struct

import numpy as np
from flowvision import datasets
from PIL import Image


def write(dataset, root, count):
    """Write `count` images to each part of the class `dataset` under `root`."""
    if issubclass(dataset, datasets.MNIST):
        _write_mnist(root / dataset.__name__ / "raw", count)
    elif issubclass(dataset, datasets.CIFAR10):
        _write_cifar(dataset, root / dataset.base_folder, count)
    else:
        for i, (image, label) in enumerate(zip(*_samples(count, 9, 11, 3), strict=True)):
            (root / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / str(label) / f"{i}.png")


def _samples(count, *shape):
    labels = np.arange(count, dtype=np.uint8) % 3
    pixels = np.random.RandomState(0).randint(0, 50, (count, *shape), np.uint8)
    return pixels + 100 * labels.reshape(-1, *[1] * len(shape)), labels


def _write_mnist(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        for kind, array in zip(("images", "labels"), _samples(count, 28, 28), strict=True):
            header = struct.pack(f">{array.ndim + 1}i", 0x800 + array.ndim, *array.shape)
            (folder / f"{part}-{kind}-idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())


def _write_cifar(dataset, folder, count):
    """Also give the class the checksums of these files, or it would download the real ones."""

    def saved(name, content):
        (folder / name).write_bytes(pickled := pickle.dumps(content))
        return hashlib.md5(pickled).hexdigest()

    folder.mkdir(parents=True, exist_ok=True)
    images, labels = _samples(count, 3 * 32 * 32)
    batch = {"data": images, "labels": labels.tolist()}
    dataset.train_list = dataset.test_list = [["batch", saved("batch", batch)]]
    meta = dataset.meta
    meta["md5"] = saved(meta["filename"], {meta["key"]: ["dark", "grey", "light"]})
