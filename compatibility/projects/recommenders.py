"""DLRM and DeepFM, on generated clicks that only the sparse keys give away.

The checkout `models` is Oneflow-Inc/models at fc7cbf8d. It needs psutil and pyarrow. The edits:

- `"cuda"` becomes `"cpu"`, and the call of `nvidia-smi` becomes an `echo`.
- `petastorm.reader` becomes `drivers/parquet_batches.py`, as petastorm does not run on NumPy 2.

OneFlow's own lookups need a GPU, so the runs are compared with each other: each starts from the
model that the first one saved, and must repeat its losses and its AUC.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from compatibility.harness import Harness, Row, row

CHECKOUTS = ("models",)
_EDITS = {
    '"cuda"': '"cpu"',
    "nvidia-smi --query-gpu=memory.used --format=csv": "echo; echo none",
    "from petastorm.reader import": "from parquet_batches import",
}
_BATCH, _STEPS, _TESTED, _FIELD_SIZE = 256, 60, 4, 20
_DLRM = f"""
    dlrm/dlrm_train_eval.py --embedding_vec_size 16 --bottom_mlp 32,16 --top_mlp 64,32
    --train_batch_size {_BATCH} --eval_batch_size {_BATCH} --eval_batches {_TESTED}
    --eval_interval {_STEPS} --save_model_after_each_eval
    --learning_rate 0.2 --warmup_batches 5 --decay_start 40
    --decay_batches 30 --table_size_array {",".join([str(_FIELD_SIZE)] * 26)}
"""
_DEEPFM = f"""
    deepfm/deepfm_train_eval.py --embedding_vec_size 4 --dnn 16,16 --net_dropout 0
    --batch_size {_BATCH} --num_train_samples {_BATCH * _STEPS // 2} --learning_rate 0.01
    --num_val_samples {_BATCH * _TESTED} --num_test_samples {_BATCH * _TESTED} --save_best_model
    --table_size_array {",".join([str(_FIELD_SIZE)] * 39)}
"""
_EAGER_DEEPFM = _DEEPFM.replace("deepfm_train", "deepfm_eager_train")
_ON_DISK = " --store_type cached_ssd --cache_memory_budget_mb 1"
_AMP = " --amp --loss_scale_policy"
# The scripts set no seed, and from some first weights DLRM learns nothing in so few steps.
_SEEDED = """
import oneflow, runpy, sys
oneflow.manual_seed(0)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""

# The ranks, the command, and how far its losses and AUC may be from those of the model's first run.
_RUNS = {
    "DLRM": {
        "1 rank": (1, _DLRM, 0.0),
        "2 ranks, on disk": (2, _DLRM + _ON_DISK, 2e-3),
        "2 ranks, AMP": (2, f"{_DLRM}{_AMP} static --store_type device_mem", 0.03),
    },
    "DeepFM": {
        "1 rank": (1, _DEEPFM, 0.0),
        "2 ranks, on disk": (2, _DEEPFM + _ON_DISK, 2e-3),
        "eagerly": (1, _EAGER_DEEPFM, 2e-3),
        "eagerly on 2 ranks": (2, _EAGER_DEEPFM, 2e-3),
    },
}


def check(harness: Harness) -> Iterable[Row]:
    folder = harness.copy("models/RecommenderSystems", _EDITS)
    shutil.copy(Path(__file__).parents[1] / "drivers" / "parquet_batches.py", folder)
    for model, runs in _RUNS.items():
        _write_clicks(folder / model / "data", dense=13 if model == "DLRM" else 0)
        first: list[float] = []
        failures: dict[str, str | None] = {}
        for number, (name, (ranks, command, tolerance)) in enumerate(runs.items()):
            options = f"""
                --data_dir {folder / model}/data --persistent_path {model}/rows-{number}
                --model_save_dir {model}/saved-{number} --train_batches {_STEPS}
                --loss_print_interval 5
            """
            start = f"--model_load_dir {model}/saved-0/initial_checkpoint"
            arguments = f"{command} {options} {start if number else '--save_initial_model'}"
            words = arguments.split() if number else ["-c", _SEEDED, *arguments.split()]
            outcome = harness.run(f"{model}-{number}", words, folder, ranks=ranks)
            losses, areas = (
                [float(found) for found in re.findall(rf", {word} (\S+),", outcome.output)]
                for word in ("Loss", "AUC")
            )
            first = first if number else losses + areas
            failures[name] = outcome.failure or _fault(losses, areas, first, tolerance)
        yield row(
            f"models: {model}", f"trains, evaluates, saves and loads ({'; '.join(runs)})", failures
        )


def _fault(losses: list[float], areas: list[float], first: list[float], most: float) -> str | None:
    if len(losses) != _STEPS // 5 or not np.mean(losses[-3:]) < 0.9 * losses[0]:
        return f"the losses do not fall: {losses}"
    if not areas or not areas[-1] > 0.8:
        return f"the AUC is {areas}"
    if len(first) != len(losses + areas) or not np.allclose(losses + areas, first, 0, most):
        return f"the losses and AUC are {losses + areas}, and the first run's {first}"
    return None


def _write_clicks(folder: Path, dense: int) -> None:
    """Write Criteo's columns, of which the first `dense` are numbers and the others keys."""
    import pyarrow
    from pyarrow import parquet

    rng = np.random.default_rng(0)
    names = [f"I{n}" for n in range(1, 14)] + [f"C{n}" for n in range(1, 27)]
    keys = rng.integers(-(2**63), 2**63, (len(names), _FIELD_SIZE))
    for part, batches in (("train", _STEPS), ("val", _TESTED), ("test", _TESTED)):
        choices = rng.integers(_FIELD_SIZE, size=(len(names), batches * _BATCH))
        clicks = rng.integers(2, size=choices.shape[1])
        choices = np.where(rng.random(choices.shape) < 0.25, clicks, choices)
        columns = dict(zip(names, np.take_along_axis(keys, choices, 1), strict=True))
        columns |= {name: rng.random(choices.shape[1], np.float32) for name in names[:dense]}
        columns["label"] = columns["Label"] = clicks.astype(np.float32)
        (folder / part).mkdir(parents=True)
        # Two ranks, which take the row groups in turn, then see the batches that one rank does.
        table = pyarrow.table(columns)
        parquet.write_table(table, folder / part / "0.parquet", row_group_size=_BATCH // 2)
