import argparse
import collections
import json
import math

import numpy as np
import torch

import braidflow as flow
from braidflow._checkpoint import manifest
from braidflow._checkpoint.files import MANIFEST


def assert_same(found, expected):
    if isinstance(expected, torch.Tensor):
        assert isinstance(found, flow.Tensor)
        assert isinstance(found, torch.nn.Parameter) == isinstance(expected, torch.nn.Parameter)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tolist() == expected.tolist()
        return
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


def sample_values():
    """What the sample of version 1 holds beside its sharded tensors. This must never change."""
    return {
        "plain": [None, True, 2**70, 0.1, -math.inf, "naïve", b"\x00\xff", (1, (2,))],
        7: collections.OrderedDict(b=1, a=2),
        "kinds": [torch.bfloat16, torch.Size([2, 3]), torch.device("cuda", 1)],
        "layouts": [flow.placement("cpu", [[0], [1]]), flow.sbp.split(1), flow.sbp.broadcast],
        "sum": flow.sbp.partial_sum,
        "array": np.arange(6, dtype=np.int16).reshape(2, 3),
        "pickled": [{1, 2}, argparse.Namespace(rate=0.5), np.float32(1.5)],
        "parameter": torch.nn.Parameter(torch.tensor([1.5, -2], dtype=torch.bfloat16)),
        "tensors": [torch.tensor(1 + 2j, dtype=torch.complex128), torch.ones(0, 3)],
    }


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def rewrite_manifest(folder, change):
    """Change a manifest and give it a matching checksum."""
    top = json.loads((folder / MANIFEST).read_text())
    change(top)
    if "contents" in top:
        top["checksum"] = manifest.checksum_of(top["contents"])
    (folder / MANIFEST).write_text(json.dumps(top))
