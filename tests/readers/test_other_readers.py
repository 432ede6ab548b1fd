"""Raw rows, GPT's tokens, COCO and coins."""

import json
import struct

import numpy as np
import pytest
from record_files import encoded, pixels

import braidflow as flow
from braidflow import nn
from braidflow.errors import DataError

DOCUMENTS = [3, 5, 0, 2, 4, 6, 3, 2, 5, 4]


def batches(reader, count):
    return [reader().numpy().tolist() for _ in range(count)]


def write_rows(folder, sizes):
    paths = [folder / f"rows-{at}" for at in range(len(sizes))]
    for path, rows in zip(paths, np.split(np.arange(sum(sizes)), np.cumsum(sizes)), strict=False):
        rows.astype("<i4").tofile(path)
    return paths


def write_tokens(folder):
    np.arange(sum(DOCUMENTS), dtype="<u2").tofile(folder / "text.bin")
    count, offsets = len(DOCUMENTS), 2 * np.cumsum([0, *DOCUMENTS[:-1]])
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, count, count + 1)
    arrays = np.array(DOCUMENTS, "<i4"), offsets.astype("<i8"), np.arange(count + 1, dtype="<i8")
    (folder / "text.idx").write_bytes(header + b"".join(each.tobytes() for each in arrays))
    return folder / "text"


def test_raw_rows_run_across_files_and_each_epoch_starts_at_the_first(tmp_path):
    files = write_rows(tmp_path, [4, 0, 3, 3])
    epoch = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1]]
    assert batches(nn.RawReader(files, (), flow.int32, 4, random_shuffle=False), 6) == epoch * 2
    with pytest.raises(DataError, match="rows-2, offset 8: the last row has 4 bytes"):
        nn.RawReader(files, (2,), flow.int32, 4)()


@pytest.mark.parametrize(("block", "seed"), [(0, None), (2, 1), (3, 2), (50, 3)])
def test_shuffled_raw_readers_stay_aligned_and_miss_no_row(tmp_path, block, seed):
    np.arange(46, dtype="<f4").tofile(tmp_path / "pairs")
    options = {"batch_size": 4, "shuffle_block_size": block, "random_seed": seed}
    labels = nn.RawReader(write_rows(tmp_path, [9, 14]), (), flow.int32, **options)
    pairs = nn.RawReader([tmp_path / "pairs"], (2,), flow.float32, **options)
    found = np.array(batches(labels, 24))
    np.testing.assert_array_equal(np.array(batches(pairs, 24))[..., 0], 2 * found)
    epochs = found.reshape(4, -1).tolist()
    assert all(set(each) == set(range(23)) for each in epochs) and epochs != epochs[:1] * 4


def test_gpt_samples_overlap_by_one_token_and_end(tmp_path):
    prefix, total = write_tokens(tmp_path), sum(DOCUMENTS)
    reader = nn.GPTIndexedBinDataReader(prefix, 7, 6, 2, shuffle=False)
    expected = [[(7 * sample + at) % total for at in range(8)] for sample in range(8)]
    assert [row for batch in batches(reader, 4) for row in batch] == expected
    with pytest.raises(
        DataError, match=r"all 9 samples .* raise num_samples"
    ):  # Two epochs' worth.
        reader()
    share = nn.GPTIndexedBinDataReader(prefix, 1, 9, 9, split_sizes=[3, 1, 1], split_index=1)()
    assert set(share.flatten().tolist()) == set(range(20, 25))
    (tmp_path / "text.bin").write_bytes(b"\0" * 10)
    with pytest.raises(DataError, match=r"text\.bin, offset 6: the file ends"):
        nn.GPTIndexedBinDataReader(prefix, 7, 6, 2, shuffle=False)()


def array_readers(files, prefix, **layout):
    return [
        nn.RawReader(files, (), flow.int32, 5, True, 2, 7, **layout),
        nn.GPTIndexedBinDataReader(prefix, 3, 20, 5, random_seed=7, **layout),
        nn.CoinFlip(5, 7, **layout),
    ]


def split_array_readers(files, prefix):
    """Also save a reader whose blocks depend on the ranks, and return what follows."""
    layout = {"placement": flow.placement.all("cpu"), "sbp": flow.sbp.split(0)}
    raw = nn.RawReader(files, (), flow.int32, 6, **layout)
    raw()
    flow.save(raw.state_dict(), prefix.parent / "saved")
    found = [batches(reader, 4) for reader in array_readers(files, prefix, **layout)]
    return found, batches(raw, 5)


def test_a_split_batch_is_the_one_that_a_single_process_reads(tmp_path, three_ranks):
    paths = write_rows(tmp_path, [9, 8]), write_tokens(tmp_path)
    for found, following in three_ranks(split_array_readers, *paths):
        assert found == [batches(reader, 4) for reader in array_readers(*paths)]
        flow.load(tmp_path / "saved", into=(raw := nn.RawReader(paths[0], (), flow.int32, 6)))
        assert batches(raw, 5) == following
    assert 0.2 < nn.CoinFlip(4000, 1, 0.25)().float().mean() < 0.3


def test_coco_groups_by_orientation_and_keeps_objects_aligned(tmp_path):
    sizes = {9: (8, 12), 3: (12, 8), 5: (8, 12), 7: (8, 12), 1: (12, 8), 2: (8, 8), 8: (8, 12)}
    images = [dict(id=n, height=h, width=w, file_name=f"{n}.png") for n, (h, w) in sizes.items()]  # noqa: C408
    for number in sizes:
        (tmp_path / f"{number}.png").write_bytes(encoded(pixels(number)))

    def thing(image, box, category=2, crowd=0, polygons=([1, 1, 4, 1, 4, 5.5],)):
        fields = "image_id", "bbox", "category_id", "iscrowd", "segmentation"
        return dict(zip(fields, (image, box, category, crowd, polygons), strict=True))

    things = [thing(n, [1, 1, 4, 5]) for n in (1, 2, 3, 9)]
    things += [thing(5, [1, 1, 1, 1]), thing(7, [1, 1, 4, 5], crowd=1), thing(9, [2, 2, 1, 3])]
    things += [thing(9, [2, 2, 40, 3], 4, polygons=[[0, 0], [2, 2, 3, 3]])]
    content = {"images": images, "annotations": things, "categories": [{"id": 4}, {"id": 2}]}
    (tmp_path / "all.json").write_text(json.dumps(content))
    reader = nn.COCOReader(tmp_path / "all.json", tmp_path, 2, shuffle=False)
    found = [reader() for _ in range(4)]
    assert [each[1].tolist() for each in found] == [[1, 2], [3, 1], [9, 9], [2, 3]]  # OneFlow's.
    image, _, size, boxes, labels, points, indices = found[2]
    np.testing.assert_array_equal(nn.image.decode(color_space="RGB")(image).numpy()[0], pixels(9))
    assert size.tolist() == [[8, 12]] * 2 and labels.numpy()[0].tolist() == [1, 2]
    assert boxes.numpy()[0].tolist() == [[1, 1, 4, 5], [2, 2, 11, 4]]
    assert points.numpy()[0][2:].tolist() == [[4, 5.5], [0, 0], [2, 2], [3, 3]]
    assert indices.numpy()[0][2:].tolist() == [[2, 0, 0], [0, 0, 1], [0, 1, 1], [1, 1, 1]]
