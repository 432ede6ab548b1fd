"""`nn.COCOReader`: the images of a COCO data set, with their boxes, labels and polygons."""

from __future__ import annotations

import collections
import itertools
import os
import pathlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from braidflow._base.errors import DataError
from braidflow._oneflow.data.buffers import Dense, HostTensor, stacked, tensor_buffer, then
from braidflow._oneflow.data.readers import BatchSize, Device, Path, Reader, Sbps, share_of
from braidflow._oneflow.data.streams import Reading, Rows
from braidflow._tensor.layout.layout import Placement

_FEWEST_KEYPOINTS = 10


class COCOReader(Reader):
    """Returns `(image, image_id, image_size, bbox, label, segm, segm_index)`, without end.

    The second and the third are dense, and the others are buffers. Images are still encoded.
    """

    def __init__(
        self,
        annotation_file: Path,
        image_dir: Path,
        batch_size: BatchSize,
        shuffle: bool = True,
        random_seed: int | None = None,
        group_by_aspect_ratio: bool = True,
        remove_images_without_annotations: bool = True,
        stride_partition: bool = True,
        device: Device = None,
        placement: Placement | None = None,
        sbp: Sbps = None,
    ) -> None:
        reading = _DataSet(
            share_of(batch_size, device, placement, sbp),
            os.path.abspath(annotation_file),
            os.path.abspath(image_dir),
            shuffle,
            group_by_aspect_ratio,
            remove_images_without_annotations,
            stride_partition,
        )
        super().__init__(reading, random_seed, device)

    def forward(self) -> tuple[torch.Tensor | HostTensor, ...]:
        samples = self._next(tensor_buffer)
        image, number, size, *objects = (then(samples, getattr, name) for name in _Sample._fields)
        dense = stacked(Dense(number, (), torch.int64), Dense(size, (2,), torch.int32))
        return image, *(each.to(self._device or each.device) for each in dense), *objects


class _Sample(NamedTuple):
    image: np.ndarray
    id: int
    size: tuple[int, int]
    """The height and the width."""
    boxes: np.ndarray
    labels: np.ndarray
    points: np.ndarray
    point_indices: np.ndarray
    """For each point: its number in its polygon, the polygon's in its object, and the object's."""


class _Image(msgspec.Struct):
    id: int
    file_name: str
    height: int
    width: int


class _Annotation(msgspec.Struct):
    image_id: int
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: int | bool = 0
    segmentation: list[list[float]] | dict[str, object] = []
    """Polygons, or a mask in run-length form, which gives none."""
    keypoints: list[float] | None = None


class _Category(msgspec.Struct):
    id: int


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


@dataclass(frozen=True)
class _DataSet(Reading):
    path: str
    folder: str
    shuffles: bool
    groups: bool
    drops_empty: bool
    strides: bool

    @property
    def order(self) -> tuple[int, ...]:
        return self.shuffles, self.groups, self.drops_empty, self.strides

    def batches(self, seed: int, start: int) -> Iterator[Rows]:
        try:
            text = pathlib.Path(self.path).read_text("utf-8-sig")
            file = msgspec.json.decode(text, type=_File)
        except (OSError, ValueError) as error:
            raise DataError(f"cannot read the COCO annotations {self.path}: {error}") from None
        labels = {id: at for at, id in enumerate(sorted(each.id for each in file.categories), 1)}
        objects: dict[int, list[_Annotation]] = collections.defaultdict(list)
        for each in file.annotations:
            objects[each.image_id] += [] if each.iscrowd else [each]
        images = sorted(file.images, key=lambda image: image.id)
        images = [each for each in images if not self.drops_empty or _can_train(objects[each.id])]
        if not images:
            raise DataError(f"{self.path} has no image{' with annotations' * self.drops_empty}")
        shards = [self._batches_of(images, seed, *piece) for piece in self.share.pieces()]

        def batch(parts: tuple[list[_Image], ...]) -> Rows:
            chosen = [*itertools.chain(*parts)]
            paths = [os.path.join(self.folder, image.file_name) for image in chosen]
            pairs = zip(paths, chosen, strict=True)
            return Rows([_sample(path, it, objects[it.id], labels) for path, it in pairs], paths)

        return map(batch, itertools.islice(zip(*shards, strict=True), start, None))

    def _batches_of(
        self, images: list[_Image], seed: int, shard: int, size: int, kept: slice
    ) -> Iterator[list[_Image]]:
        """Each batch has the orientation of the image that has waited longest."""
        source = enumerate(self._images_of(images, seed, shard))
        waiting: list[collections.deque[tuple[int, _Image]]] = [collections.deque() for _ in "ab"]

        def read() -> None:
            number, image = next(source)
            waiting[self.groups and image.height >= image.width].append((number, image))

        while True:
            if not any(waiting):
                read()
            group = min(filter(None, waiting), key=lambda each: each[0][0])
            while len(group) < size:
                read()
            yield [group.popleft()[1] for _ in range(size)][kept]

    def _images_of(self, images: list[_Image], seed: int, shard: int) -> Iterator[_Image]:
        """The shards take turns along the epochs, with one image or an equal part of an epoch."""
        shards, epoch, order = self.share.shards, None, np.arange(len(images))
        turn = 1 if self.strides else -(-len(images) // shards)
        for first in itertools.count(shard * turn, shards * turn):
            for now, at in (divmod(number, len(images)) for number in range(first, first + turn)):
                if self.shuffles and now != epoch:
                    epoch, order = now, np.random.default_rng([seed, now]).permutation(len(images))
                yield images[order[at]]


def _can_train(objects: list[_Annotation]) -> bool:
    if all(min(each.bbox[2:]) <= 1 for each in objects):
        return False
    visible = sum(flag > 0 for each in objects for flag in (each.keypoints or [])[2::3])
    return objects[0].keypoints is None or visible >= _FEWEST_KEYPOINTS


def _sample(
    path: str, image: _Image, objects: list[_Annotation], labels: dict[int, int]
) -> _Sample:
    """An object whose box is empty within the image is left out of all four arrays."""
    try:
        content = np.fromfile(path, np.uint8)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    boxes = np.array([each.bbox for each in objects], np.float32).reshape(-1, 4)
    boxes[:, 2:] = boxes[:, :2] + np.maximum(boxes[:, 2:] - 1, 0)
    boxes = boxes.clip(0, np.array([image.width - 1, image.height - 1] * 2, np.float32))
    is_kept = np.asarray((boxes[:, :2] < boxes[:, 2:]).all(axis=1))
    objects = [*itertools.compress(objects, is_kept)]
    polygons = {
        (part, at): polygon
        for at, each in enumerate(objects)
        if isinstance(each.segmentation, list)
        for part, polygon in enumerate(each.segmentation)
    }
    if unknown := {each.category_id for each in objects} - labels.keys():
        raise DataError(f"{path}: the category {unknown.pop()} of an object is not listed")
    if any(len(polygon) % 2 for polygon in polygons.values()):
        raise DataError(f"{path}: a polygon has an odd number of coordinates")
    indices = [(n, *key) for key, polygon in polygons.items() for n in range(len(polygon) // 2)]
    return _Sample(
        content,
        image.id,
        (image.height, image.width),
        boxes[is_kept],
        np.array([labels[each.category_id] for each in objects], np.int32),
        np.array([*itertools.chain(*polygons.values())], np.float32).reshape(-1, 2),
        np.array(indices, np.int32).reshape(-1, 3),
    )
