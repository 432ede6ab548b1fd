"""Run LiBai's `tools/train_net.py` several times in one process group, to start up only once.

    python libai_runs.py RUNS.json

Run it in a copy of LiBai, on braidflow or on OneFlow. Each run has a `folder`, `arguments`, and
perhaps a checkpoint to `resume`. What LiBai logs goes, unsmoothed, to `scalars.json` in the folder.
"""

from __future__ import annotations

import collections
import json
import logging
import os
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
from libai.data.data_utils.indexed_dataset import MMapIndexedDatasetBuilder
from libai.utils.events import EventStorage
from libai_cpu_kernels import install_on_real_oneflow

import oneflow as flow

VOCABULARY = 256  # LiBai pads it to a multiple of 128 for each tensor-parallel rank.


def write_data() -> None:
    """Write vocabularies and a corpus where LiBai's configs look for them."""
    gpt, bert = Path("data_test/gpt_data"), Path("data_test/bert_data")
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[BOS]", "[EOS]", "<|endoftext|>"]
    special += [f"<extra_id_{number}>" for number in range(100)]
    words = special + [f"w{number}" for number in range(len(special), VOCABULARY)]
    for folder in (gpt, bert):
        folder.mkdir(parents=True)
        prefix, random = folder / "loss_compara_content_sentence", np.random.RandomState(0)
        corpus = MMapIndexedDatasetBuilder(f"{prefix}.bin", np.int32)
        for _document in range(1000):
            for _sentence in range(4):  # Runs of a few words, so that there is something to learn.
                run = (random.randint(20) + np.arange(random.randint(5, 10))) % 20
                corpus.add_item(flow.tensor(len(special) + run))
            corpus.end_document()
        corpus.finalize(f"{prefix}.idx")
    (gpt / "gpt2-vocab.json").write_text(json.dumps({word: at for at, word in enumerate(words)}))
    (gpt / "gpt2-merges.txt").write_text("#version: 0.2\n")
    (bert / "bert-base-chinese-vocab.txt").write_text("\n".join(words) + "\n")


def main() -> None:
    # LiBai's Makefile takes `python3` and `python3-config` from the path.
    programs = [os.path.dirname(sys.executable), f"{sys.base_prefix}/bin", os.environ["PATH"]]
    os.environ["PATH"] = os.pathsep.join(programs)
    install_on_real_oneflow()
    is_first = flow.env.get_rank() == 0
    if is_first and not Path("data_test").exists():
        write_data()

    scalars: dict[str, list[float]] = collections.defaultdict(list)
    put_scalar = EventStorage.put_scalar

    def put_and_keep(storage: EventStorage, name: str, value: float, **options: bool) -> None:
        put_scalar(storage, name, value, **options)
        scalars[name].append(float(value))

    EventStorage.put_scalar = put_and_keep
    for run in json.loads(Path(sys.argv[1]).read_text()):
        folder = Path(run["folder"])
        if is_first and run["resume"]:  # As if a run had been stopped after this checkpoint.
            saved = Path(run["resume"])
            shutil.copytree(saved, folder / saved.name)
            (folder / "last_checkpoint").write_text(saved.name)
        if flow.env.get_world_size() > 1:
            flow.comm.barrier()
        scalars.clear()
        logging.getLogger("libai").handlers.clear()
        sys.argv = ["tools/train_net.py", *run["arguments"], f"train.output_dir={folder}"]
        runpy.run_path(sys.argv[0], run_name="__main__")
        if is_first:
            (folder / "scalars.json").write_text(json.dumps(scalars))


if __name__ == "__main__":
    main()
