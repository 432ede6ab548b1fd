"""Buffers and the image modules, against Pillow, PyTorch and NumPy."""

import io

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from record_files import encoded, framed, pixels, write_parts

import braidflow as flow
from braidflow import nn
from braidflow._oneflow.data.pixels import Window
from braidflow.errors import DataError, JobError

MEAN, STD = [120.0, 110.0, 100.0], [50.0, 60.0, 70.0]


def buffers(*arrays):
    return flow.tensor_to_tensor_buffer(flow.tensor(np.stack(arrays)), arrays[0].ndim)


def test_decoding_equals_pillows_and_only_image_decode_turns_the_picture(tmp_path):
    (exif := Image.Exif())[274] = 6
    jpeg = encoded(pixels(0), "JPEG", subsampling=0, exif=exif)
    expected = np.asarray(Image.open(io.BytesIO(jpeg)))
    (tmp_path / "part-0").write_bytes(framed(jpeg=jpeg, gray=encoded(pixels(1)[..., 0])))
    records = nn.OFRecordReader(tmp_path)()
    for name, space, image in [
        ("jpeg", "RGB", expected),
        ("jpeg", "BGR", expected[..., ::-1]),
        ("gray", "RGB", pixels(1)[..., [0, 0, 0]]),
        ("gray", "GRAY", pixels(1)[..., :1]),
    ]:
        assert_array_equal(nn.OFRecordImageDecoder(name, space)(records).numpy(), [image])
    turned = nn.image.decode(flow.float32, "RGB")(nn.OFRecordBytesDecoder("jpeg")(records))
    assert_array_equal(turned.numpy()[0], np.rot90(expected, -1).astype(np.float32), strict=True)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
def test_resizing_equals_pytorchs(mode):
    image = pixels(0).astype(np.float32)
    method = mode.replace("nearest", "nn")
    found, scale, size = nn.image.Resize((7, 13), dtype=flow.float32, interpolation_type=method)(
        buffers(image)
    )
    expected = nn.functional.interpolate(
        torch.tensor(image).permute(2, 0, 1)[None], (13, 7), None, mode
    )
    assert_allclose(found, expected.permute(0, 2, 3, 1), atol=2e-3)
    assert_allclose(scale, [[7 / 12, 13 / 9]], rtol=1e-6)
    assert size is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target_size": 6}, [8, 6]),
        ({"target_size": 18, "max_size": 22}, [22, 16]),
        ({"target_size": 14, "resize_side": "longer"}, [14, 10]),
        ({"target_size": 8, "resize_side": "longer", "min_size": 7}, [9, 7]),
    ],
)
def test_resizing_can_keep_the_ratio(options, expected):
    images, _, size = nn.image.Resize(keep_aspect_ratio=True, **options)(buffers(pixels(0)))
    assert size.tolist() == [expected] and images.numpy()[0].shape == (*expected[::-1], 3)


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("is_dense", [False, True])
def test_crop_mirror_normalize(monkeypatch, is_last, is_dense):
    monkeypatch.setenv("ONEFLOW_ENABLE_NHWC", str(int(is_last)))
    images = np.stack([pixels(0), pixels(4)])
    module = nn.CropMirrorNormalize("RGB", "NCHW", 4, 5, 0.5, 1.0, MEAN, STD)
    found = module(
        flow.tensor(images) if is_dense else buffers(*images), flow.tensor([0, 1]).char()
    )
    expected = (np.stack([images[0, 2:6, 7:], images[1, 2:6, :6:-1]]) - MEAN) / STD
    assert_allclose(found, expected if is_last else expected.transpose(0, 3, 1, 2), atol=1e-6)
    with pytest.raises(DataError, match="element 0: the crop takes 4 rows and 5 columns"):
        module(buffers(images[0, :3]))


@pytest.mark.parametrize(("position", "row"), [(0.29, 29), (0.53, 52)])  # As OneFlow rounds.
def test_a_crops_position_is_rounded_in_float32(position, row):
    image = np.arange(101, dtype=np.uint8).reshape(-1, 1, 1)
    module = nn.CropMirrorNormalize("GRAY", "NCHW", 1, 1, position)
    assert module(flow.tensor(image[None])).item() == module(buffers(image)).item() == row


@pytest.mark.parametrize(
    ("kind", "mode"), [("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "P"), ("PNG", "RGBA")]
)
def test_every_kind_of_image_gives_three_colours(tmp_path, kind, mode):
    Image.fromarray(pixels(0)).convert(mode).save(file := io.BytesIO(), kind)
    (tmp_path / "part-0").write_bytes(framed(image=file.getvalue()))
    found = nn.OFRecordImageDecoder("image", "RGB")(nn.OFRecordReader(tmp_path)()).numpy()[0]
    assert_allclose(found.astype(int), Image.open(file).convert("RGB"), atol=2 * (mode == "CMYK"))


def test_random_windows_keep_to_their_ranges():
    rng = np.random.default_rng(0)
    sizes = np.array([Window(10, (0.2, 0.6), (0.5, 2.0)).size_in(90, 80, rng) for _ in range(300)])
    areas, ratios = sizes.prod(axis=1) / 7200, sizes[:, 0] / sizes[:, 1]
    assert_allclose([areas.min(), areas.max()], [0.2, 0.6], atol=0.02)
    assert 0.5 <= ratios.min() < 0.6 and 1.8 < ratios.max() <= 2
    assert Window(3, (0.9, 1.0), (0.5, 2.0)).size_in(100, 10, rng) == (20, 10)


def test_crops_differ_between_calls_and_agree_between_equal_seeds(tmp_path):
    records = nn.OFRecordReader(write_parts(tmp_path, [[0]]), 6)()
    crop = nn.OFRecordImageDecoderRandomCrop
    seeded, twin, fresh = crop("image", random_seed=1), crop("image", random_seed=1), crop("image")
    first, second, third, fourth, fifth = (
        [each.tolist() for each in module(records).numpy()]
        for module in (seeded, twin, seeded, fresh, fresh)
    )
    assert first == second != third and fourth != fifth and first != first[:1] * 6


def test_a_graph_flips_by_a_readers_codes(tmp_path):
    class Flipped(nn.Graph):
        def build(self):
            images, codes = nn.OFRecordImageDecoder("image", "RGB")(self.reader()), self.coin()
            images = nn.image.normalize(STD, MEAN)(nn.image.flip()(images, codes))
            return nn.image.batch_align((12, 12, 3), flow.float32, 4)(images), codes

    graph = Flipped()
    graph.reader = nn.OFRecordReader(write_parts(tmp_path, [range(4)]), 4)
    graph.coin = nn.CoinFlip(4, random_seed=1)
    for found, codes in (graph() for _ in range(2)):
        for number, code in enumerate(codes.tolist()):
            expected = (pixels(number)[:, :: -1 if code else 1] - MEAN) / STD
            assert_allclose(
                found[number], np.pad(expected, [(0, 3 - number), (0, 0), (0, 0)]), atol=1e-6
            )


def test_a_graph_does_not_flip_by_a_buffer_that_may_be_replaced(tmp_path):
    class Flipped(nn.Graph):
        def build(self):
            images = nn.OFRecordImageDecoder("image")(self.reader())
            return nn.image.flip()(images, self.holder.codes)

    graph, holder = Flipped(), nn.Module()
    holder.register_buffer("codes", flow.tensor([1]))
    graph.holder, graph.reader = holder, nn.OFRecordReader(write_parts(tmp_path, [[0]]))
    with pytest.raises(JobError, match="cannot depend on its inputs, variables or ops"):
        graph()


def test_folding_and_unfolding():
    def round_trip(x):
        folded = flow.tensor_to_tensor_buffer(x, 1)
        pieces = flow.tensor_buffer_to_list_of_tensors(folded, [(2, 2)] * 6, [x.dtype] * 6)
        return flow.tensor_buffer_to_tensor(folded, x.dtype, (4,)), pieces[4]

    x = flow.arange(24).reshape(2, 3, 4)
    for whole, piece in (round_trip(x), nn.Graph.trace(round_trip)(x)):
        assert whole.tolist() == x.tolist() and piece.tolist() == [[16, 17], [18, 19]]
    with pytest.raises(DataError, match=r"it is int64 of shape \(4,\), not int64 of \(5,\)"):
        flow.tensor_buffer_to_tensor(flow.tensor_to_tensor_buffer(x, 1), x.dtype, (5,))
