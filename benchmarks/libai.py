"""Race LiBai's GPT, training in graph mode, against real OneFlow.

python benchmarks/libai.py CHECKOUT --peer PYTHON [--rounds 3]

CHECKOUT is LiBai 0.3, unedited, and PYTHON can import OneFlow 0.9. Both Pythons need the packages
that compatibility/projects/libai.py lists. The model, optimizer, schedule and graph are those of
LiBai's `gpt2_pretrain.py`, smaller, in float32 and without dropout, on one rank with one thread.
LiBai's fused ops are raced on and off. OneFlow lacks CPU kernels for those and for layer norm, so
it gets the formulas in compatibility/drivers/libai_cpu_kernels.py.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
ROWS, LENGTH, VOCABULARY = 8, 128, 8192
SIZES = {"hidden_layers": 4, "hidden_size": 256, "ffn_hidden_size": 1024, "num_attention_heads": 4}
WARM_STEPS, TIMED_STEPS, TARGET = 2, 5, 2.0
SWITCHES = {"fused ops on": True, "fused ops off": False}


def measure(fused: bool) -> dict[str, list[float]]:
    """Return each step's loss and seconds, on whichever `oneflow` this Python has."""
    from libai.config import LazyConfig
    from libai.engine import DefaultTrainer
    from libai.utils import distributed
    from libai_cpu_kernels import install_on_real_oneflow

    import oneflow as flow

    install_on_real_oneflow()
    flow.set_num_threads(1)
    config = LazyConfig.load("configs/gpt2_pretrain.py")
    config.model.cfg.update(SIZES, vocab_size=VOCABULARY, max_seq_length=LENGTH)
    config.model.cfg.update(embedding_dropout_prob=0.0, attention_dropout_prob=0.0)
    for switch in ("bias_gelu_fusion", "bias_dropout_fusion", "scale_mask_softmax_fusion"):
        config.model.cfg[switch] = fused
    config.optim.lr = 1e-3
    config.train.amp.enabled = False
    config.train.num_accumulation_steps = 1
    config.train.scheduler.update(max_iter=100, warmup_iter=1)
    config.train.dist.device_type = "cpu"
    distributed.setup_dist_util(config.train.dist)

    random = np.random.RandomState(0)
    where = {"placement": distributed.get_layer_placement(0), "sbp": flow.sbp.broadcast}
    model = DefaultTrainer.build_model(config)
    weights = {
        name: flow.tensor(random.normal(0, 0.02, tuple(weight.shape)).astype("float32"), **where)
        for name, weight in model.state_dict().items()
        if weight.ndim == 2  # The others start as ones or zeros.
    }
    model.load_state_dict(weights, strict=False)
    optimizer = DefaultTrainer.build_optimizer(config, model)
    scheduler = DefaultTrainer.build_lr_scheduler(config, optimizer)
    graph = DefaultTrainer.build_graph(config, model, optimizer, scheduler)

    # One batch: on fresh random tokens the loss would hardly depend on the updates.
    tokens = random.randint(VOCABULARY, size=(2, ROWS, LENGTH))
    input_ids, labels = (flow.tensor(each, **where) for each in tokens)
    result: dict[str, list[float]] = {"losses": [], "seconds": [], "CPU seconds": []}
    for _ in range(WARM_STEPS + TIMED_STEPS):
        start, cpu_start = time.perf_counter(), time.process_time()
        loss = graph(input_ids=input_ids, labels=labels)["lm_loss"]
        result["losses"].append(float(loss.numpy()))  # OneFlow's call returns before its step ends.
        result["seconds"].append(time.perf_counter() - start)
        result["CPU seconds"].append(time.process_time() - cpu_start)
    return result


def run(python: Path, checkout: Path) -> dict[str, dict[str, list[float]]]:
    """Measure with the fused ops on and off, in a fresh process."""
    paths = [checkout, ROOT, ROOT / "compatibility" / "drivers"]
    variables = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    variables["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    with tempfile.NamedTemporaryFile("r") as report:
        command = [python, "-c", "from benchmarks.libai import work; work()", report.name]
        done = subprocess.run(
            command, cwd=checkout, env=os.environ | variables, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{python} failed:\n{done.stderr[-3000:]}")
        return json.load(report)


def work() -> None:
    results = {name: measure(fused) for name, fused in SWITCHES.items()}
    Path(sys.argv[1]).write_text(json.dumps(results))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a checkout of LiBai 0.3")
    parser.add_argument("--peer", type=Path, required=True, help="a Python with OneFlow 0.9")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    pythons = Path(sys.executable), options.peer.absolute()
    checkout = options.checkout.resolve()
    rounds = [[run(python, checkout) for python in pythons] for _ in range(options.rounds)]

    print(f"| LiBai's GPT | clock | braidflow | OneFlow | speedup | target, {TARGET:g}x |")
    print("| --- " * 6 + "|")
    verdicts = []
    for name in SWITCHES:
        for ours, theirs in ((side[name]["losses"] for side in sides) for sides in rounds):
            agree = (math.isclose(*pair, rel_tol=1e-4) for pair in zip(ours, theirs, strict=True))
            if not all(agree) or not ours[-1] < ours[0]:
                sys.exit(f"with {name}, the losses differ or do not fall: {ours} and {theirs}")
        for clock in ("seconds", "CPU seconds"):
            steps = np.array(
                [[statistics.median(s[name][clock][WARM_STEPS:]) for s in each] for each in rounds]
            )
            (ours, theirs), ratios = np.median(steps, axis=0), steps[:, 1] / steps[:, 0]
            verdicts.append("met" if theirs / ours >= TARGET else "missed")
            speedup = f"{theirs / ours:.2f}x ({ratios.min():.2f}-{ratios.max():.2f})"
            print(f"| {name} | {clock} | {ours:.3f} | {theirs:.3f} | {speedup} | {verdicts[-1]} |")
    return int("missed" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
