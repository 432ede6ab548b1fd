"""NLP/Transformer of Oneflow-Inc/models (fc7cbf8d): its program that predicts odd numbers.

The one edit is `"cuda"` to `"cpu"`. NumPy is seeded, so that both libraries get the same batches.
The IMDB program does not run: it imports code from a download, and takes `flow.max(x, dim=1)` for
a tensor, which it is not in OneFlow 0.9 either.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from compatibility.harness import Harness, Outcome, Row, row

CHECKOUTS = ["models"]
SEEDED = (
    "import numpy, runpy, sys; numpy.random.seed(0); del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)
MODEL = (
    "--vocab_sz 10000 --d_model 32 --dropout 0 --n_head 2 --dim_feedforward 32 "
    "--n_encoder_layers 1 --n_decoder_layers 1"
)
TRAIN = f"train_transformer_odd_numbers.py {MODEL} --batch_size 256 --n_epochs 2 --lr 0.003"
INFER = f"infer_transformer_odd_numbers.py {MODEL} --input_start 100"


def _losses(outcome: Outcome, kind: str = r"\w+") -> list[float]:
    return [float(loss) for loss in re.findall(rf"{kind} loss: (\S+)", outcome.output)]


def _unless_falling(*outcomes: Outcome) -> str | None:
    losses = [loss for outcome in outcomes for loss in _losses(outcome, "train")]
    falls = len(set(losses)) == 2 * len(outcomes) and losses == sorted(losses, reverse=True)
    is_right = falls and all(map(math.isfinite, losses))
    return outcomes[-1].failure or (None if is_right else f"the losses are {losses}")


def check(harness: Harness) -> Iterable[Row]:
    folder = harness.copy("models/NLP/Transformer", {'"cuda"': '"cpu"'}) / "odd_numbers"

    def run(name: str, command: str, on_peer: bool = False) -> Outcome:
        arguments = ["-c", SEEDED, *command.split()]
        return harness.run(f"transformer-{name}", arguments, folder, on_peer=on_peer, offline=True)

    # With a peer, its checkpoint gives both the same weights.
    first = run("first", f"{TRAIN} --save_dir first", on_peer=bool(harness.peer))
    second = run("second", f"{TRAIN} --load_dir first --save_dir second")
    inferred = run("infer", f"{INFER} --load_dir second")
    failures = {
        "train from a checkpoint": first.failure or _unless_falling(first, second),
        "infer": inferred.failure or (None if "pred:" in inferred.output else "no prediction"),
    }
    if harness.peer:
        fresh = run("fresh", f"{TRAIN} --save_dir fresh")
        failures["train"] = _unless_falling(fresh)
        peer = run("second", f"{TRAIN} --load_dir first --save_dir peer", on_peer=True)
        ours, theirs = _losses(second), _losses(peer)
        agree = len(ours) == len(theirs) == 4 and all(
            math.isclose(a, b, rel_tol=1e-4) for a, b in zip(ours, theirs, strict=True)
        )
        failures["OneFlow's losses"] = peer.failure or (None if agree else f"{ours} != {theirs}")
    what = "trains, resumes and infers" + ", with OneFlow's losses" * bool(harness.peer)
    yield row("models: Transformer", what, failures)
