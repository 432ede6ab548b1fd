"""Load each sample that OneFlow wrote, and compare it with the expected.json beside it."""

import json
import sys
from pathlib import Path

import braidflow as flow


def plain(value):
    if isinstance(value, flow.Tensor):
        dtype = str(value.dtype).rpartition(".")[2]
        return {"dtype": dtype, "shape": list(value.shape), "values": value.flatten().tolist()}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, (list, tuple)) else value


folder = Path(sys.argv[1])
expected = json.loads((folder / "expected.json").read_text())
del expected["about"]
for name, values in expected.items():
    if (found := plain(flow.load(folder / name))) != values:
        sys.exit(f"{name} differs:\n{found}\n{values}")
print(f"{len(expected)} sample checkpoints match")
