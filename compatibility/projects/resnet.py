"""ResNet-50 of Oneflow-Inc/models (fc7cbf8d), which trains from OFRecord files.

The one edit is `"cuda"` to `"cpu"`. The program has no seed, so the runs whose losses are compared
also have `TO_COMPARE`, and start from the weights that the first of them has saved.

On a split batch, OneFlow's batch norm takes each rank's statistics, and braidflow's the whole
batch's. So the global runs on two ranks answer to OneFlow's on one rank, with the same batches.
"""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from compatibility.harness import Harness, Outcome, Row, row
from compatibility.ofrecords import labelled_image, write_parts

CHECKOUTS = ("models",)
PROGRAM = "models/Vision/classification/image/resnet50"
ON_CPU = {'"cuda"': '"cpu"'}
TO_COMPARE = {
    '= True if mode == "train" else False': "= False",
    "OFRecordImageDecoderRandomCrop": "OFRecordImageDecoder",
    "batch_size=self.batch_size, placement": "self.batch_size, probability=1.0, placement",
    # OneFlow's own graph cannot clip by these tuples.
    "= (1.0,)": "= 1.0",
    "= (2.0,)": "= 2.0",
}
STEPS = 3
TRAIN = (
    "train.py --ofrecord-part-num 3 --train-batch-size 2 --val-batch-size 2 "
    f"--num-epochs 1 --batches-per-epoch {STEPS} --val-batches-per-epoch 1 --warmup-epochs 0 "
    "--lr 0.002 --print-interval 1"
)
CLIPPED = "--graph --grad-clipping 1"


def write_images(folder: Path) -> None:
    """Write parts of different lengths, and in `joined` the batches that two ranks make of them."""
    rng = np.random.default_rng(0)
    sizes = [(90, 70), (64, 80), (300, 260)] * 2
    images = [labelled_image(rng.integers(4), rng, size) for size in sizes]
    joined = [images[number] for number in (0, 1, 4, 5, 2, 3, 4, 5)]
    for name in ("train", "validation"):
        write_parts(folder / name, [images[:3], images[3:4], images[4:]], suffix_length=5)
        write_parts(folder / "joined" / name, [joined], suffix_length=5)


def write_channels_last(source: Path, target: Path) -> None:
    """Save the same model for `--channel-last`, in which images have a fourth channel of zeros."""
    import braidflow as flow

    state = flow.load(source)
    state["conv1.weight"] = flow.nn.functional.pad(state["conv1.weight"], (0, 0, 0, 0, 0, 1))
    moved = {name: x.permute(0, 2, 3, 1) if x.ndim == 4 else x for name, x in state.items()}
    flow.save(moved, target)


def losses(outcome: Outcome) -> list[float]:
    return [*map(float, re.findall(r"rank:0\] \[train\].*? loss: ([^,]+)", outcome.output))]


def unless_complete(outcome: Outcome, saved: Path) -> str | None:
    """Return what is missing of the steps, the evaluation and the saved model."""
    found = losses(outcome)
    if outcome.failure or len(found) != STEPS or not all(map(math.isfinite, found)):
        return outcome.failure or f"the losses are {found}"
    return None if "[eval]" in outcome.output and any(saved.glob("epoch_0_*")) else "no result"


def unless_equal(ours: Outcome, theirs: Outcome, factor: int) -> str | None:
    mine, other = [loss * factor for loss in losses(ours)], losses(theirs)
    agree = len(mine) == len(other) and np.allclose(mine, other, rtol=5e-4, atol=0)
    return theirs.failure or (None if agree else f"the losses are {mine}, not {other}")


def check(harness: Harness) -> Iterable[Row]:
    write_images(data := harness.scratch / "resnet-images")

    def run(
        name: str, ranks: int, options: str, on_peer: bool = False
    ) -> tuple[Outcome, str | None]:
        saved = folder / f"{name}{'-oneflow' * on_peer}"
        arguments = [
            *TRAIN.split(),
            "--ofrecord-path",
            data,
            "--save",
            saved,
            *shlex.split(options),
        ]
        outcome = harness.run(f"resnet-{name}", arguments, folder, ranks=ranks, on_peer=on_peer)
        return outcome, unless_complete(outcome, saved)

    folder = harness.copy(PROGRAM, ON_CPU)
    fused = "--fuse-bn-relu --fuse-bn-add-relu"
    failures = {
        "shuffled": run("shuffled", 1, "--grad-clipping 1")[1],
        "shuffled, graph": run("shuffled-graph", 1, "--graph --grad-clipping 1")[1],
        "shuffled, graph, 2 ranks, channels last": run(
            "shuffled-graph-2", 2, f"--graph --channel-last --use-gpu-decode {fused}"
        )[1],
    }
    yield row("models: ResNet-50", "trains from OFRecord, evaluates and saves", failures)

    # OneFlow has no kernels for channels last on a CPU, so those runs answer to the first order.
    folder, has_peer = harness.copy(PROGRAM, ON_CPU | TO_COMPARE), harness.peer is not None
    first, failure = run("first", 1, "--save-init", has_peer)
    if failure:
        yield row("models: ResNet-50", "saves its first weights", {"first": failure})
        return
    start = folder / f"first{'-oneflow' * has_peer}" / "init"
    write_channels_last(start, folder / "last")
    load = f"--load {start.relative_to(folder)}"

    def reference(name: str, ranks: int, options: str) -> Outcome:
        return run(f"{name}-reference", ranks, f"{load} {options}", has_peer)[0]

    def compare(name: str, ranks: int, options: str, theirs: Outcome, factor: int = 1) -> None:
        ours, failure = run(name, ranks, f"{load} {options}")
        failures[name] = failure or unless_equal(ours, theirs, factor)

    failures = {}
    if has_peer:
        compare("eager", 1, "", first)
        compare("clipped-graph", 1, CLIPPED, reference("clipped-graph", 1, CLIPPED))
        compare("ddp-2", 2, "--ddp", reference("ddp-2", 2, "--ddp"))
    joined = f"--ofrecord-path {shlex.quote(str(data / 'joined'))} --ofrecord-part-num 1"
    whole = reference("joined", 1, f"{joined} --train-batch-size 4")
    compare("eager-2", 2, "--metric-local false", whole, 2)  # It prints the loss over the ranks.
    compare("graph-2", 2, "--graph --metric-local false --scale-grad", whole)
    compare("last", 1, "--channel-last --load last", first)
    compare("last-graph", 1, "--graph --channel-last --load last", first)
    what = "OneFlow's losses" if has_peer else "the same losses"
    yield row("models: ResNet-50", f"{what}, on 1 and 2 ranks and with channels last", failures)
