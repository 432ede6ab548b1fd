"""Load and save each architecture's files, and compare with transformers' own, in one process.

Run it as `python -m compatibility.architectures.files [NAME ...]`.
"""

from __future__ import annotations

import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file
from torch.testing import assert_close

import braidflow as flow
from compatibility.architectures.catalog import ARCHITECTURES, build


def check(name: str, folder: Path) -> str:
    """Return "right", or the step that fails and why."""
    step = "no reference"
    try:
        original = build(name)
        with torch.no_grad():  # Constant weights would hide a wrong order.
            for weight in original.parameters():
                weight.normal_()
        original.save_pretrained(folder / "first", max_shard_size="40KB")
        reference = type(original).from_pretrained(folder / "first")
        reference.save_pretrained(folder / "theirs")

        step = "load"
        with flow.deferred():
            model = type(original)(original.config_class.from_pretrained(folder / "first"))
        flow.parallel.lay_out(model, flow.parallel.Mesh("cpu", data=1))
        flow.load_pretrained(model, folder / "first")
        state = {key: value.to_local() for key, value in model.state_dict().items()}
        assert_close(state, reference.state_dict(), rtol=0, atol=0, check_dtype=False)

        step = "save"
        model.save_pretrained(folder / "ours")
        ours, theirs = (load_file(folder / at / "model.safetensors") for at in ("ours", "theirs"))
        assert_close(ours, theirs, rtol=0, atol=0)
    except Exception as error:
        return f"{step}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return "right"


def main(names: list[str]) -> int:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    verdicts = Counter[str]()
    for name in names or ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            if (outcome := check(name, Path(folder))) != "right":
                print(f"{name}: {outcome}", flush=True)
        verdicts[outcome.partition(":")[0]] += 1
    print(dict(verdicts))
    return bool(verdicts["load"] or verdicts["save"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
