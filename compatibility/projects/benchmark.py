"""OneFlow-Benchmark's programs, which use `global_function`, on small generated data.

The checkout `OneFlow-Benchmark` is Oneflow-Inc/OneFlow-Benchmark at de4698a. It needs Pillow,
scikit-learn, six, imageio and matplotlib. Its `"gpu"` falls back to the CPU, so that needs no edit.
The edits are in `EDITS`. OneFlow 0.9 has no `global_function`, so there is no peer.
The hybrid embedding of Wide & Deep is refused, since its shapes depend on values.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from compatibility.harness import Harness, Outcome, Row, row
from compatibility.ofrecords import Sample, labelled_image, write_parts

CHECKOUTS = ("OneFlow-Benchmark",)
EDITS = {
    # DCGAN reads 128 digits, and reports after every fourth batch.
    "reshape((60000": "reshape((96",
    "reshape((10000": "reshape((32",
    "self.eval_interval = 100": "self.eval_interval = 4",
    # NumPy 2 has dropped these names, which DCGAN and GPT use.
    "np.float)": "float)",
    "np.float,": "float,",
    "np.float:": "float:",
    "np.int)": "int)",
}
IMAGE_SIZES = {
    "alexnet": 96,
    "inceptionv3": 299,
    "mobilenetv2": 224,
    "resnet50": 224,
    "resnext50": 224,
    "vgg": 32,
}
Causes = dict[str, str | None]


@dataclass(frozen=True)
class Run:
    """The losses that a program has printed."""

    losses: list[float]
    output: str
    failure: str | None

    def unless(self, holds: bool, what: str) -> str | None:
        """Return the run's own failure, or else `what` if the condition does not hold."""
        return self.failure or (None if holds else f"{what}: the losses are {self.losses}")

    def learns(self) -> str | None:
        return self.failure or self.unless(self.losses[-1] < self.losses[0], "nothing is learnt")

    def continues(self, earlier: Run) -> str | None:
        """It must start nearer to where `earlier` ended than to where that began."""
        if failure := earlier.learns() or self.failure:
            return failure
        halfway = (earlier.losses[0] + earlier.losses[-1]) / 2
        return self.unless(self.losses[0] < halfway, "it starts anew")


@dataclass(frozen=True)
class Program:
    harness: Harness
    script: Path
    flags: str
    loss: str
    """The text before each loss in the output."""

    def run(self, name: str, flags: str, ranks: int = 1) -> Outcome:
        arguments = [self.script, *self.flags.split(), *flags.split()]
        return self.harness.run(
            f"benchmark-{name}", arguments, self.script.parent, ranks=ranks, offline=True
        )

    def train(self, name: str, flags: str = "", ranks: int = 1) -> Run:
        outcome = self.run(name, flags, ranks)
        found = re.findall(rf"{self.loss}\s*(-?(?:[\d.]+(?:e-?\d+)?|nan|inf))", outcome.output)
        losses, failure = list(map(float, found)), outcome.failure
        if not (failure or (len(losses) > 1 and all(map(math.isfinite, losses)))):
            failure = f"the losses are {losses}"
        return Run(losses, outcome.output, failure)


def cnn(harness: Harness, root: Path, script: str = "of_cnn_train_val.py") -> Program:
    flags = (
        "--batch_size_per_device 2 --num_epochs 1 --warmup_epochs 0 --learning_rate 0.002 "
        "--channel_last false"
    )
    return Program(harness, root / "Classification" / "cnns" / script, flags, "loss:")


def synthetic_cnns(harness: Harness, root: Path) -> Causes:
    program = cnn(harness, root)
    return {
        model: program.train(
            model, f"--model {model} --image_size {size} --num_examples 8"
        ).learns()
        for model, size in IMAGE_SIZES.items()
    }


def cnns_from_records(harness: Harness, root: Path) -> Causes:
    program, rng, folder = cnn(harness, root), np.random.default_rng(0), root / "images"
    write_parts(folder, [[labelled_image(i % 2, rng, (90, 70)) for i in range(4)]] * 2, 5)
    data = (
        "--train_data_dir ../../images --train_data_part_num 2 --val_data_dir ../../images "
        "--val_data_part_num 2 --num_val_examples 4 --val_batch_size_per_device 2"
    )

    def validates(run: Run) -> str | None:
        """Of the 1000 classes, the two in the data must have come to be among the best five."""
        is_right = re.search(r"validation: .* top_k: 1\.0", run.output) is not None
        return run.learns() or run.unless(is_right, "it misclassifies")

    resnet = (
        f"{data} --model resnet50 --channel_last true --pad_output true --fuse_bn_relu true "
        "--fuse_bn_add_relu true"
    )
    first = program.train(
        "saving", f"{resnet} --num_examples 16 --save_last --model_save_dir saved"
    )
    evaluated = cnn(harness, root, "of_cnn_evaluate.py").run(
        "evaluating", f"{resnet} --model_load_dir saved/snapshot_epoch_last"
    )
    before, after = (
        re.findall(r"validation: .*(top_1: .* top_k: [\d.]+)", each.output)
        for each in (first, evaluated)
    )
    differs = None if before == after != [] else f"it gives {after}, not {before}"
    two = f"{data} --model mobilenetv2 --gpu_num_per_node 2 --num_examples 20"
    return {
        "resnet50, channels last": validates(first),
        "resnet50, loaded and evaluated": evaluated.failure or differs,
        "mobilenetv2 on two ranks": validates(program.train("two-ranks", two, ranks=2)),
    }


def sentence(rng: np.random.Generator) -> Sample:
    """Return the features of pretraining, of the classifier and of SQuAD."""
    label = rng.integers(0, 2, dtype=np.int32)
    ids = rng.integers(0, 4, 16, np.int32) + 4 * label
    return {
        "input_ids": ids,
        "input_mask": np.int32(np.arange(16) < 14),
        "segment_ids": np.int32(np.arange(16) > 7),
        "masked_lm_positions": np.int32([1, 5, 9]),
        "masked_lm_ids": ids[[1, 5, 9]],
        "masked_lm_weights": np.float32([1, 1, 0]),
        "is_real_example": np.int32(1),
        "end_positions": label + 3,
        **dict.fromkeys(("next_sentence_labels", "label_ids", "start_positions"), label),
    }


def bert(harness: Harness, root: Path) -> Causes:
    folder, rng = root / "LanguageModeling" / "BERT", np.random.default_rng(0)
    write_parts(folder / "text", [[sentence(rng) for _ in range(16)] for _ in range(2)])

    def program(script: str, flags: str) -> Program:
        model = (
            "--seq_length 16 --max_position_embeddings 16 --max_predictions_per_seq 3 "
            "--vocab_size 64 --num_hidden_layers 2 --num_attention_heads 1 "
            "--batch_size_per_device 8 --learning_rate 0.002 --loss_print_every_n_iter 4"
        )
        loss = " loss:" if script == "run_classifier.py" else "total_loss:"
        return Program(harness, folder / script, f"{model} {flags}", loss)

    pretraining = program("run_pretraining.py", "--data_dir text --data_part_num 2 --iter_num 32")
    first = pretraining.train("bert", "--save_last_snapshot true --model_save_dir saved")
    loading = "--model_load_dir saved/snapshot_last_snapshot"
    lamb = "--optimizer_type lamb --learning_rate 0.02 --num_accumulation_steps 2"
    tuning = f"{loading} --train_data_dir text --train_example_num 64 --num_epochs 4"
    classifier = program(
        "run_classifier.py",
        f"{tuning} --train_data_prefix part- --eval_data_dir text --eval_data_prefix part- "
        "--eval_example_num 16 --eval_batch_size_per_device 8",
    ).train("classifier")
    is_right = "eval accuarcy: 1.000" in classifier.output
    return {
        "pretraining": first.learns(),
        "loaded": pretraining.train("bert-loading", f"{loading} --iter_num 8").continues(first),
        "LAMB, accumulated, on two ranks": pretraining.train(
            "bert-two-ranks", f"{lamb} --gpu_num_per_node 2", ranks=2
        ).learns(),
        "classifier": classifier.learns() or classifier.unless(is_right, "it misclassifies"),
        "SQuAD": program("run_squad.py", f"{tuning} --do_train").train("squad").learns(),
    }


def gpt(harness: Harness, root: Path) -> Causes:
    folder, documents, length = root / "LanguageModeling" / "GPT" / "oneflow_gpt", 100, 50
    (np.arange(documents * length) % 23).astype("<u2").tofile(folder / "text.bin")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, documents, documents + 1)
    counts = np.arange(documents + 1, dtype="<i8")
    index = np.full(documents, length, "<i4"), counts[:-1] * 2 * length, counts
    (folder / "text.idx").write_bytes(header + b"".join(each.tobytes() for each in index))
    flags = (
        "--num-layers 2 --hidden-size 32 --num-attention-heads 2 --seq-length 16 --vocab-size 256 "
        "--dataset text --split 8,1,1 --micro-batch-size 2 --num-accumulation-steps 2 "
        "--attention-dropout 0 --hidden-dropout 0 --learning-rate 0.01 --lr-decay-style cosine "
        "--lr-decay-iters 50 --log-interval 1 --metric-print-format normal --train-iters 20 "
        "--save-interval 15 --node-ips 127.0.0.1"
    )
    program = Program(harness, folder / "training.py", flags, "loss=")
    first = program.train("gpt", "--save saved")
    loaded = program.train("gpt-loading", "--load saved")
    causes = {"training": first.learns(), "loaded": loaded.continues(first)}
    for kind in ("tensor", "pipeline"):
        flags = f"--load saved --num-gpus-per-node 2 --{kind}-model-parallel-size 2"
        run = program.train(f"gpt-{kind}", f"{flags} --checkpoint-activations", ranks=2)
        expected = sorted(loaded.losses * 2)  # Both ranks print.
        is_same = len(run.losses) == len(expected)
        is_same = is_same and np.allclose(sorted(run.losses), expected, atol=1e-3)
        causes[f"{kind} parallel"] = run.unless(is_same, "one process gives others")
    return causes


def wide_and_deep(harness: Harness, root: Path) -> Causes:
    folder, rng = root / "ClickThroughRate" / "WideDeepLearning", np.random.default_rng(0)
    clicks = [
        {
            "labels": np.int32(ids[0] % 2),
            "dense_fields": rng.random(13, np.float32),
            "wide_sparse_fields": ids[:2],
            "deep_sparse_fields": ids,
        }
        for ids in rng.integers(0, 20, (256, 26), np.int32)
    ]
    write_parts(folder / "clicks", [clicks[:128], clicks[128:]])
    flags = (
        "--train_data_dir clicks --train_data_part_num 2 --eval_data_dir clicks "
        "--eval_data_part_num 2 --gpu_num_per_node 1 --batch_size 32 --learning_rate 0.02 "
        "--wide_vocab_size 40 --deep_vocab_size 40 --hidden_units_num 2 --hidden_size 16 "
        "--max_iter 40 --loss_print_every_n_iter 10 --eval_interval 40 --eval_batchs 4"
    )

    def cause(script: str, more: str = "") -> str | None:
        run = Program(harness, folder / f"{script}.py", flags, " loss").train(script, more)
        ranks_well = re.search(r"eval_auc (0\.9|1\.0)", run.output) is not None
        return run.learns() or run.unless(ranks_well, "the AUC is below 0.9")

    hybrid = "--hf_wide_vocab_size 10 --hf_deep_vocab_size 10"
    return {
        "plain embedding": cause("wdl_train_eval"),
        "hybrid embedding": cause("wdl_train_eval_with_hybrid_embd", hybrid),
    }


def dcgan(harness: Harness, root: Path) -> Causes:
    (folder := root / "Generative" / "data" / "mnist").mkdir(parents=True)
    for name, count in (("train", 96), ("t10k", 32)):
        pixels = np.random.default_rng(count).integers(0, 60, count * 28 * 28, np.uint8)
        (folder / f"{name}-images-idx3-ubyte").write_bytes(bytes(16) + pixels.tobytes())
        (folder / f"{name}-labels-idx1-ubyte").write_bytes(bytes(8 + count))
    program = Program(harness, root / "Generative" / "dcgan.py", "-e 1 -b 16", "dloss:")
    return {"dcgan": program.train("dcgan").learns()}


PARTS: dict[str, Callable[[Harness, Path], Causes]] = {
    "the CNNs train on synthetic data": synthetic_cnns,
    "CNNs from OFRecord, with validation: saved, evaluated, and on two ranks": cnns_from_records,
    "BERT from OFRecord: pretraining, loaded, on two ranks, the classifier and SQuAD": bert,
    "GPT: trained, loaded, and with the same losses tensor and pipeline parallel": gpt,
    "Wide & Deep, with plain and with hybrid embeddings": wide_and_deep,
    "DCGAN": dcgan,
}


def check(harness: Harness) -> Iterable[Row]:
    root = harness.copy("OneFlow-Benchmark", EDITS)
    for what, part in PARTS.items():
        yield row("OneFlow-Benchmark", what, part(harness, root))
