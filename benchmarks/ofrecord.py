"""Race reading and decoding OFRecord JPEG images against the real OneFlow.

    python -m benchmarks.ofrecord --oneflow PYTHON

Both run the same program, ImageNet's pipelines for training and for validation, in turns and on
the same cores, from which each sizes its pool of threads. The target is to be no slower.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BATCH, PARTS, IMAGES_PER_PART, IMAGE_SIZE = 32, 4, 32, (500, 375)
MEAN, STD = [123.68, 116.779, 103.939], [58.393, 57.12, 57.375]
ONE_LEVEL = 1.01 / min(STD)


def pipelines(folder):
    """Yield each case's name, and the function that gives its next images and labels."""
    import oneflow as flow
    from oneflow import nn

    class Loader(nn.Module):
        def __init__(self, trains):
            super().__init__()
            order = {"random_shuffle": trains, "shuffle_after_epoch": trains}
            self.reader = nn.OFRecordReader(folder, BATCH, PARTS, **order)
            self.label = nn.OFRecordRawDecoder("class/label", (), flow.int32)
            self.coin, crop = None, {"crop_h": 224, "crop_w": 224}
            if trains:
                self.decode = nn.OFRecordImageDecoderRandomCrop("encoded", "RGB")
                self.resize, self.coin, crop = nn.image.Resize([224, 224]), nn.CoinFlip(BATCH), {}
            else:
                self.decode = nn.OFRecordImageDecoder("encoded", "RGB")
                self.resize = nn.image.Resize(256, keep_aspect_ratio=True)
            self.normalize = nn.CropMirrorNormalize("RGB", mean=MEAN, std=STD, **crop)

        def forward(self):
            records = self.reader()
            images = self.resize(self.decode(records))[0]
            return self.normalize(images, self.coin and self.coin()), self.label(records)

    class Reading(nn.Graph):
        def __init__(self, loader):
            super().__init__()
            self.loader = loader

        def build(self):
            return self.loader()

    for name, trains in (("training", True), ("validation", False)):
        yield f"{name}, eager", Loader(trains)
        yield f"{name}, graph", Reading(Loader(trains))


def measure(folder, batches):
    """Print each case's seconds for one image, on the clock and of all threads together.

    A sample of the last batch's pixels goes with them.
    """
    found = {}
    for name, source in pipelines(folder):
        for count in (4, batches):  # Each has run ahead at both ends of the timed part.
            clock, cpu = time.perf_counter(), time.process_time()
            for _ in range(count):
                images, labels = (each.numpy() for each in source())
                assert images.shape == (BATCH, 3, 224, 224) and labels.shape == (BATCH,)
        found[name] = {
            "clock": (time.perf_counter() - clock) / (batches * BATCH),
            "cpu": (time.process_time() - cpu) / (batches * BATCH),
            "pixels": images[:, :, ::100, ::100].ravel().tolist(),
        }
        time.sleep(0.5)  # What it has started must not slow the next case.
    print("RESULT", json.dumps(found), flush=True)


def write_images(folder):
    import numpy as np

    from compatibility.ofrecords import labelled_image, write_parts

    rng = np.random.default_rng(0)
    parts = [
        [labelled_image(n, rng, IMAGE_SIZE) for n in range(IMAGES_PER_PART)] for _ in range(PARTS)
    ]
    write_parts(folder, parts)
    return sum(file.stat().st_size for file in folder.iterdir()) / (PARTS * IMAGES_PER_PART)


def run(python, folder, batches, is_oneflow):
    from benchmarks import loopback, processes

    command = [python, __file__, "--measure", folder, "--batches", str(batches)]
    libraries = {"LD_LIBRARY_PATH": processes.cuda_libraries(python)} if is_oneflow else {}
    with loopback.private_network() if is_oneflow else contextlib.nullcontext([]) as prefix:
        done = subprocess.run(
            prefix + command, cwd=folder, env=os.environ | libraries, capture_output=True, text=True
        )
    if done.returncode:
        sys.exit(f"{python} has failed:\n{done.stderr}")
    return json.loads(done.stdout.rpartition("RESULT")[2].splitlines()[0])


def report(rounds):
    """Print the table, and return what misses the target."""
    print("| pipeline | library | images a second | range | CPU ms an image |")
    print("| --- | --- | --- | --- | --- |")
    misses = []
    for case in rounds["braidflow"][0]:
        medians = {}
        for who, found in rounds.items():
            rates = [1 / each[case]["clock"] for each in found]
            medians[who] = statistics.median(rates)
            spread = f"{min(rates):.0f} to {max(rates):.0f}"
            cpu = statistics.median(each[case]["cpu"] for each in found)
            print(f"| {case} | {who} | {medians[who]:.0f} | {spread} | {cpu * 1000:.2f} |")
        if medians["braidflow"] < medians.get("OneFlow", 0):
            misses.append(f"{case}: slower than OneFlow")
        pixels = zip(*(found[0][case]["pixels"] for found in rounds.values()), strict=True)
        if "validation" in case and any(max(each) - min(each) > ONE_LEVEL for each in pixels):
            misses.append(f"{case}: other pixels than OneFlow's")
    return misses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--oneflow", metavar="PYTHON", help="an interpreter with OneFlow 0.9.0")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, default=30, help="timed in each round and case")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure, options.batches)

    pythons = {"braidflow": sys.executable}
    if options.oneflow:
        pythons["OneFlow"] = os.path.abspath(options.oneflow)
    rounds = {who: [] for who in pythons}
    with tempfile.TemporaryDirectory() as folder:
        size = write_images(Path(folder))
        for _ in range(options.rounds):
            for who, python in pythons.items():
                rounds[who].append(run(python, folder, options.batches, who == "OneFlow"))
    cores = len(os.sched_getaffinity(0))
    print(f"JPEG images of {IMAGE_SIZE} and {size / 1000:.0f} kB, on {cores} cores; medians\n")
    return "\n".join(report(rounds)) or None


if __name__ == "__main__":
    sys.exit(main())
