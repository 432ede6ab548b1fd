"""`run_clm.py` and `run_glue.py` of huggingface/transformers (3a275d35), on made-up local data.

The one edit is the import of `Trainer`. The edited script runs on two ranks, and must give the logs
and the weights of the unedited one in one process. The scripts need `datasets` and `evaluate`.
"""

from __future__ import annotations

import json
import math
import os
import random
from collections.abc import Iterable
from pathlib import Path

from compatibility.harness import Harness, Row, row

CHECKOUTS = ["transformers"]
IMPORT = {
    "\n    Trainer,\n": "\n",
    "\nfrom transformers import (\n": (
        "\nfrom braidflow.hf import Trainer\nfrom transformers import (\n"
    ),
}
WORDS = [f"w{number}" for number in range(50)]
OPTIONS = (
    "--model_name_or_path model --do_train --do_eval --num_train_epochs 2 --logging_steps 1 "
    "--learning_rate 0.003 --adam_epsilon 1e-4 --gradient_accumulation_steps 2"
)
SCRIPTS = {
    "run_clm.py": (
        "language-modeling",
        "--train_file train.txt --validation_file test.txt --block_size 16 --use_cpu",
    ),
    "run_glue.py": (
        "text-classification",
        "--train_file train.csv --validation_file test.csv --test_file test.csv --do_predict "
        "--no_pad_to_max_length",
    ),
}
# `evaluate.load("accuracy")` takes a folder of that name before it asks the hub.
METRIC = """
import datasets
import evaluate

class Accuracy(evaluate.Metric):
    def _info(self):
        columns = dict.fromkeys(["predictions", "references"], datasets.Value("int32"))
        return evaluate.MetricInfo("", "", features=datasets.Features(columns))

    def _compute(self, predictions, references):
        return {"accuracy": sum(map(int.__eq__, predictions, references)) / len(references)}
"""


def _prepare(folder: Path, is_causal: bool) -> None:
    """Write a tiny model without dropout, its tokenizer, the data and the metric."""
    import tokenizers
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": len(WORDS)}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    if is_causal:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    else:
        dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = transformers.BertModel(transformers.BertConfig(**sizes, **dropout))
    model.save_pretrained(folder / "model")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "w1")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    tokenizer.save_pretrained(folder / "model")
    for name, count in (("train", 45), ("test", 11)):
        lines = [" ".join(random.choices(WORDS[3:], k=random.randint(4, 20))) for _ in range(count)]
        (folder / f"{name}.txt").write_text("\n".join(lines))
        rows = [f"{line},{len(line) % 3}" for line in lines]
        (folder / f"{name}.csv").write_text("\n".join(["sentence,label", *rows]))
    (folder / "accuracy").mkdir()
    (folder / "accuracy" / "accuracy.py").write_text(METRIC)


def _numbers(output: Path) -> dict[str, float]:
    """Return every logged number but the times."""
    entries = json.loads((output / "trainer_state.json").read_text())["log_history"]
    entries.append(json.loads((output / "eval_results.json").read_text()))
    return {
        f"{key} of entry {at}": value
        for at, entry in enumerate(entries)
        for key, value in entry.items()
        if not key.endswith(("runtime", "per_second"))
    }


def _difference(ours: Path, theirs: Path) -> str | None:
    from safetensors.torch import load_file

    found, expected = _numbers(ours), _numbers(theirs)
    for key, value in expected.items():
        if not math.isclose(found.get(key, math.nan), value, rel_tol=1e-4):
            return f"{key} is {found.get(key)}, not {value}"
    weights = load_file(ours / "model.safetensors")
    for name, weight in load_file(theirs / "model.safetensors").items():
        if not weights[name].allclose(weight, atol=1e-5):
            return f"{name} differs"
    for file in theirs.glob("predict_results*"):
        if (ours / file.name).read_text() != file.read_text():
            return f"{file.name} differs"
    return None


def check(harness: Harness) -> Iterable[Row]:
    failures = {}
    for script, (example, options) in SCRIPTS.items():
        checkout = f"transformers/examples/pytorch/{example}"
        folder = harness.copy(checkout, IMPORT)
        _prepare(folder, is_causal=script == "run_clm.py")
        runs = {
            "theirs": ([harness.checkouts / checkout / script], 8),
            "ours": (["-m", "braidflow", "run", "--ranks", "2", script], 4),
        }
        failure = None
        for name, (command, rows) in runs.items():
            sizes = f"--per_device_train_batch_size {rows} --per_device_eval_batch_size {rows}"
            arguments = [*command, *f"{OPTIONS} {options} {sizes} --output_dir {name}".split()]
            variables = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / f"cache-{name}")}
            variables["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
            outcome = harness.run(f"{script}-{name}", arguments, folder, variables=variables)
            failure = failure or outcome.failure
        failures[script] = failure or _difference(folder / "ours", folder / "theirs")
    what = "`run_clm.py` and `run_glue.py` on two ranks, with the numbers of one process"
    yield row("transformers' examples", what, failures)
