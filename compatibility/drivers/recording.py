"""For a driver that runs on braidflow and on OneFlow: `python DRIVER FOLDER [PATTERN...]`.

Each case leaves its arrays, or its error, in `FOLDER/GROUP/NAME.npz`. A case that has a file is not
run again, so a driver that one case has crashed goes on with the next when it is restarted.
"""

import fnmatch
import random
import sys
import time
import traceback
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import oneflow as flow

IS_PEER = "braidflow" not in sys.modules
_NOISE = np.random.RandomState(0).standard_normal(100_003).astype(np.float32)


def noise(*shape, seed=0):
    """Normal values that are the same in both libraries, and quick to make."""
    return flow.tensor(np.resize(np.roll(_NOISE, 7919 * seed % len(_NOISE)), shape))


def leaves(value, path=""):
    """Flatten dicts, lists and tuples to one dict, without the Nones."""
    if isinstance(value, list | tuple) and not all(isinstance(v, str | int | float) for v in value):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {} if value is None else {path: value}
    return {k: v for key in value for k, v in leaves(value[key], f"{path}/{key}").items()}


def record(group, name, case, *arguments):
    folder, *patterns = sys.argv[1:]
    file = Path(folder, group, f"{name}.npz")
    if file.exists() or not any(fnmatch.fnmatch(f"{group}/{name}", p) for p in patterns or "*"):
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    np.savez(file, error="the process died")
    for seed in (random.seed, np.random.seed, flow.manual_seed):
        seed(0)
    start = time.process_time()
    try:
        found = leaves({"": case(*arguments)})
        arrays = {
            path.strip("/") or "result": v.numpy() if flow.is_tensor(v) else np.asarray(v)
            for path, v in found.items()
        }
    except Exception as error:
        traceback.print_exc()
        arrays = {"error": f"{type(error).__name__}: {str(error).strip()[:300]}"}
    np.savez(file, **arrays)
    print(f"{group}/{name}: {time.process_time() - start:.1f} s", flush=True)
