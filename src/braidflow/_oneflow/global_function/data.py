"""`flow.data`: the batches that a global function reads or draws for itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from braidflow._compiler.ir.scope import current_scope
from braidflow._oneflow.data import images, ofrecord
from braidflow._oneflow.data.buffers import HostTensor
from braidflow._oneflow.data.coco import COCOReader
from braidflow._oneflow.data.readers import (
    CoinFlip,
    GPTIndexedBinDataReader,
    Path,
    Reader,
    positive,
    share_of,
)
from braidflow._oneflow.data.streams import Share
from braidflow._oneflow.global_function import devices, state
from braidflow._oneflow.global_function.body import body, is_training, named
from braidflow._oneflow.global_function.image import placed
from braidflow._oneflow.global_function.variables import checked_shape, parsed_sbp
from braidflow._oneflow.initializer_confs import initialize, random_uniform_initializer
from braidflow._oneflow.scopes.scope_symbols import symbol_of
from braidflow._tensor.comm import world
from braidflow._tensor.creation import create
from braidflow._tensor.layout.layout import Split

if TYPE_CHECKING:
    from google.protobuf.message import Message

__all__ = [
    "ImageDecoderRandomCropResize", "OFRecordBytesDecoder", "OFRecordImageDecoder",
    "OFRecordImageDecoderRandomCrop", "OFRecordRawDecoder", "coco_reader", "decode_random",
    "image_decoder_random_crop_resize", "megatron_gpt_mmap_data_loader", "ofrecord_bytes_decoder",
    "ofrecord_image_decoder", "ofrecord_image_decoder_random_crop", "ofrecord_raw_decoder",
    "ofrecord_reader",
]  # fmt: skip


def decode_random(
    shape: Sequence[int],
    dtype: torch.dtype,
    batch_size: int = 1,
    initializer: Message | None = None,
    name: str | None = None,
) -> torch.Tensor:
    """Draw `batch_size` new samples of `shape` at each call, by default uniformly from [0, 1).

    Under gradient accumulation, each micro-batch draws that many.
    """
    current = body("decode_random")
    sizes = checked_shape("a batch", [batch_size, *checked_shape("a sample", shape)])
    current.note_own_batch()
    if current.is_global:
        placement = current.placement()
        sbp = [Split(0)] * len(placement.hierarchy)
        batch = create(torch.zeros, (sizes,), {"dtype": dtype}, placement, sbp)
    else:
        batch = torch.zeros(sizes, dtype=dtype, device=current.device)
    initialize(batch, initializer or random_uniform_initializer(dtype=dtype))
    return named(batch, name)


def _share(what: str, batch_size: int, nd_sbp: Sequence[str] | None = None) -> Share:
    """Deal the batch over the scope's devices. In the mirrored view, each reads a whole one."""
    current, size = body(what), positive("batch_size", batch_size)
    placement = symbol_of(current_scope()).device_parallel_desc_symbol.placement
    if current.replicas is not None:
        ranks = placement._members if devices.has_real_ranks() else (0,)
        rank = world.get_rank()
        return Share.local(size, len(ranks), ranks.index(rank) if rank in ranks else 0)
    sbp = [parsed_sbp(text, 1) for text in nd_sbp or ["S(0)"] * len(placement.hierarchy)]
    if current.is_global:
        return share_of(size, None, current.placement(), sbp)
    return Share.whole(size, len(placement._members))


def _read(reader: Reader, is_saved: bool = True) -> Any:
    """Call a reader. A train function's positions go into the program's snapshots."""
    current = body("a reader")
    before = set(opened := current.supplies.sources.opened)
    batch = reader()
    for name in opened.keys() - before if is_saved else ():
        state.program().readers[f"System-Reader-{current.name}-{name}"] = opened[name]
    return batch


def ofrecord_reader(
    ofrecord_dir: Path,
    batch_size: int = 1,
    data_part_num: int = 1,
    part_name_prefix: str = "part-",
    part_name_suffix_length: int = -1,
    random_shuffle: bool = False,
    shuffle_buffer_size: int = 1024,
    shuffle_after_epoch: bool = False,
    name: str | None = None,
) -> HostTensor:
    """As `nn.OFRecordReader`, with the parts and the batch split over the scope's devices."""
    parts = data_part_num, part_name_prefix, part_name_suffix_length
    order = random_shuffle, shuffle_buffer_size, shuffle_after_epoch
    share = _share("ofrecord_reader", batch_size)
    return _read(ofrecord.OFRecordReader(ofrecord_dir, share, *parts, *order), is_training())


def ofrecord_raw_decoder(
    input_blob: HostTensor,
    blob_name: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    dim1_varying_length: bool = False,
    auto_zero_padding: bool = False,
    name: str | None = None,
    *,
    truncate: bool = False,
) -> torch.Tensor:
    """As `nn.OFRecordRawDecoder`."""
    fitting = dim1_varying_length, truncate, auto_zero_padding
    return placed(ofrecord.OFRecordRawDecoder(blob_name, shape, dtype, *fitting)(input_blob), name)


def ofrecord_bytes_decoder(
    input_blob: HostTensor, blob_name: str, name: str | None = None
) -> HostTensor:
    """As `nn.OFRecordBytesDecoder`."""
    return ofrecord.OFRecordBytesDecoder(blob_name)(input_blob)


def ofrecord_image_decoder(
    input_blob: HostTensor, blob_name: str, color_space: str = "BGR", name: str | None = None
) -> HostTensor:
    """As `nn.OFRecordImageDecoder`."""
    return images.OFRecordImageDecoder(blob_name, color_space)(input_blob)


def ofrecord_image_decoder_random_crop(
    input_blob: HostTensor,
    blob_name: str,
    color_space: str = "BGR",
    num_attempts: int = 10,
    seed: int | None = None,
    random_area: Sequence[float] = images.AREAS,
    random_aspect_ratio: Sequence[float] = images.RATIOS,
    name: str | None = None,
) -> HostTensor:
    """As `nn.OFRecordImageDecoderRandomCrop`."""
    crop = num_attempts, seed, random_area, random_aspect_ratio
    return images.OFRecordImageDecoderRandomCrop(blob_name, color_space, *crop)(input_blob)


def image_decoder_random_crop_resize(
    input_blob: HostTensor,
    target_width: int,
    target_height: int,
    num_attempts: int | None = None,
    seed: int | None = None,
    random_area: Sequence[float] | None = None,
    random_aspect_ratio: Sequence[float] | None = None,
    num_workers: int | None = None,
    warmup_size: int | None = None,
    max_num_pixels: int | None = None,
    name: str | None = None,
) -> torch.Tensor:
    """As `nn.OFRecordImageGpuDecoderRandomCropResize`."""
    crop = (
        num_attempts or 10,
        seed,
        random_area or images.AREAS,
        random_aspect_ratio or images.RATIOS,
    )
    decoder = images.OFRecordImageGpuDecoderRandomCropResize(target_width, target_height, *crop)
    return placed(decoder._on_host(input_blob), name)


def megatron_gpt_mmap_data_loader(
    data_file_prefix: Path,
    seq_length: int,
    num_samples: int,
    batch_size: int,
    dtype: torch.dtype = torch.int64,
    shuffle: bool = True,
    random_seed: int | None = None,
    split_sizes: Sequence[int] | None = None,
    split_index: int | None = None,
    parallel_distribution: Sequence[str] | None = None,
    start_from_saved_progress: bool = False,
    name: str | None = None,
    *,
    nd_sbp: Sequence[str] | None = None,
) -> torch.Tensor:
    """As `nn.GPTIndexedBinDataReader`. Only `start_from_saved_progress` has snapshots resume it."""
    share = _share("megatron_gpt_mmap_data_loader", batch_size, nd_sbp or parallel_distribution)
    order = shuffle, random_seed, split_sizes, split_index
    reader = GPTIndexedBinDataReader(
        data_file_prefix, seq_length, num_samples, share, dtype, *order
    )
    return placed(_read(reader, start_from_saved_progress), name)


def coco_reader(
    annotation_file: Path,
    image_dir: Path,
    batch_size: int,
    shuffle: bool = True,
    random_seed: int | None = None,
    group_by_aspect_ratio: bool = True,
    stride_partition: bool = True,
    remove_images_without_annotations: bool = True,
    name: str | None = None,
) -> tuple[torch.Tensor | HostTensor, ...]:
    """As `nn.COCOReader`."""
    share = _share("coco_reader", batch_size)
    chosen = group_by_aspect_ratio, remove_images_without_annotations, stride_partition
    reader = COCOReader(annotation_file, image_dir, share, shuffle, random_seed, *chosen)
    found = _read(reader, is_training())
    return tuple(each if isinstance(each, HostTensor) else placed(each, None) for each in found)


def coin_flip(
    batch_size: int = 1, seed: int | None = None, probability: float = 0.5, name: str | None = None
) -> torch.Tensor:
    """As `nn.CoinFlip`."""
    coins = CoinFlip(_share("coin_flip", batch_size), seed, probability)
    return placed(_read(coins, is_training()), name)


OFRecordRawDecoder, OFRecordBytesDecoder = ofrecord_raw_decoder, ofrecord_bytes_decoder
OFRecordImageDecoder = ofrecord_image_decoder
OFRecordImageDecoderRandomCrop = ofrecord_image_decoder_random_crop
ImageDecoderRandomCropResize = image_decoder_random_crop_resize
