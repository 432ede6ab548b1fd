"""How much a 1 GB model, built deferred and split, adds to each rank's peak memory (Linux).

braidflow run --ranks 4 benchmarks/deferred_memory.py [--pretrained]
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import torch

import braidflow as flow
from braidflow._tensor.comm.groups import gather_values

LIMIT_GB = 0.35


def build() -> torch.nn.Module:
    layers = (torch.nn.Linear(4096, 4096) for _ in range(8))
    return torch.nn.Sequential(torch.nn.Embedding(28672, 4096, padding_idx=0), *layers)


def memory_gb(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e9


def measure(weights: Path | None) -> None:
    everyone = flow.placement.all("cpu")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = memory_gb("VmRSS"), time.perf_counter()
    with flow.deferred():
        model = build()
    built = memory_gb("VmHWM") - before
    flow.to_global(model, everyone, flow.sbp.broadcast)
    flow.to_global(model, everyone, flow.sbp.split(0))
    if weights is not None:
        flow.load_pretrained(model, weights)
    for parameter in model.parameters():
        parameter.determine()
    seconds = time.perf_counter() - start
    peaks = list(gather_values(memory_gb("VmHWM") - before).values())
    if flow.env.get_rank() == 0:
        size = sum(parameter.nbytes for parameter in model.parameters()) / 1e9
        print(f"{size:.3f} GB model: building adds {built:.3f} GB; all of it takes {seconds:.1f} s")
        print("added to each rank's peak, GB:", *(f"{peak:.3f}" for peak in peaks))
    if len(peaks) >= 4 and max(peaks) > LIMIT_GB:
        raise SystemExit(f"over the limit of {LIMIT_GB} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", action="store_true", help="fill the model from a file")
    if not parser.parse_args().pretrained:
        return measure(None)
    from safetensors.torch import save_file

    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "model.safetensors")
        if flow.env.get_rank() == 0:
            save_file(build().state_dict(), weights)
        measure(Path(gather_values(str(weights))[0]))


if __name__ == "__main__":
    main()
