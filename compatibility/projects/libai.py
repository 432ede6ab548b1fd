"""LiBai's GPT, BERT and T5, through its own `tools/train_net.py`, configs, data sets and trainer.

Checkouts: `libai-0.3` and `libai-0.2` are the tags v0.3.0 and v0.2.0 of Oneflow-Inc/libai. Both
Pythons need flowvision 0.1.0 (with `--no-deps`), hydra-core 1.3.2, omegaconf 2.3.0,
`setuptools<80`, boto3, cloudpickle, dill, jieba, nltk, portalocker, pybind11, regex, scipy,
sentencepiece, six, tabulate, tensorboardX, termcolor and wget. LiBai also runs make and g++.

The one edit is `"cuda"` to `"cpu"`. All else is on LiBai's command line, in `_arguments`: small
sizes, and for runs that are compared, no dropout or shuffling. A resumed run is told how many
samples were consumed, since LiBai does not pass that to its loader.

Each setting trains from weights that the peer wrote, evaluates and saves. A second run resumes from
the middle. The losses, rates and perplexities of both must be those of the peer, which trains on
the same batches with no setting but data parallelism and accumulation. OneFlow lacks CPU kernels
for four of LiBai's ops, so the peer gets them from `drivers/libai_cpu_kernels.py`, with two shims
for LiBai 0.2. Without a peer, braidflow takes its place.

The loaders and generation are compared with `transformers`, by `drivers/libai_generation.py`.
"""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from compatibility.harness import Harness, Row, row

CHECKOUTS = ("libai-0.3", "libai-0.2")
DRIVERS = Path(__file__).parent.parent / "drivers"
CONFIGS = {"gpt": "gpt2_pretrain", "bert": "bert_large_pretrain", "t5": "t5_large_pretrain"}
ROWS, LENGTH = 4, 32
Scalars = dict[str, list[float]]


@dataclass(frozen=True)
class Setting:
    model: str
    graph: bool = True
    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    accumulation: int = 1
    zero: int = 0
    recompute: bool = False
    amp: bool = False
    auto: bool = False
    unpinned: bool = False
    """Let auto-parallel ignore the model's own SBPs."""
    global_mode: bool = False
    fused: bool = True
    random: bool = False
    """Keep dropout, shuffling and the loader's workers. Then the loss only has to fall."""
    steps: int = 6

    @property
    def name(self) -> str:
        plain = vars(Setting(self.model, self.graph))
        changed = [f"{key}={value}" for key, value in vars(self).items() if value != plain[key]]
        return " ".join([self.model, "graph" if self.graph else "eager", *changed])

    @property
    def ranks(self) -> int:
        return self.data * self.tensor * self.pipeline

    @property
    def iterations(self) -> int:
        """LiBai's eager trainer counts micro-batches."""
        return self.steps if self.graph else self.steps * self.accumulation

    def reference(self) -> Setting:
        """The plainest setting with the same numbers. LiBai's GPT is causal only when fused."""
        fused = self.fused or self.model != "gpt"
        return Setting(self.model, self.graph, self.data, 1, 1, self.accumulation, fused=fused)


SETTINGS = {
    "libai-0.3": [
        *(Setting(model, graph) for model in CONFIGS for graph in (False, True)),
        *(Setting(model, graph=model != "bert", fused=False) for model in CONFIGS),
        Setting("gpt", amp=True),
        Setting("bert", amp=True, recompute=True),
        Setting("t5", amp=True, fused=False),
        Setting("gpt", recompute=True, random=True),
        Setting("bert", graph=False, random=True),
        Setting("gpt", graph=False, data=2, accumulation=2),
        Setting("bert", graph=False, tensor=2),
        Setting("t5", graph=False, pipeline=2),
        Setting("gpt", data=2, zero=1),
        Setting("bert", data=2, zero=2, accumulation=2),
        Setting("t5", data=2, zero=3, recompute=True),
        Setting("gpt", tensor=2, amp=True),
        Setting("t5", tensor=2, fused=False),
        Setting("gpt", pipeline=2, accumulation=2, recompute=True),
        Setting("bert", pipeline=2, accumulation=2),
        Setting("t5", pipeline=2, accumulation=2),
        Setting("gpt", data=2, auto=True),
        Setting("bert", tensor=2, auto=True),
        Setting("t5", tensor=2, auto=True, unpinned=True),
        Setting("gpt", data=2, global_mode=True),
        Setting("t5", graph=False, data=2, tensor=2),
        Setting("bert", data=2, tensor=2, zero=2, accumulation=2, amp=True),
        Setting("gpt", data=2, pipeline=2, zero=3, accumulation=2),
        Setting("t5", tensor=2, pipeline=2, accumulation=2, recompute=True),
        Setting("gpt", data=2, tensor=2, pipeline=2, zero=1, accumulation=2, recompute=True),
    ],
    "libai-0.2": [
        *(Setting(model, graph) for model in CONFIGS for graph in (False, True)),
        Setting("bert", fused=False, recompute=True),
        # Its loss scale starts at 2**30, so the first dozen steps overflow and are skipped.
        Setting("gpt", amp=True, random=True, steps=40),
        Setting("gpt", graph=False, tensor=2),
        # Its eager trainer has no pipelines: rank 0 would log a loss that only the last stage has.
        Setting("gpt", graph=False, data=2, accumulation=2),
        Setting("gpt", data=2, zero=2),
        Setting("gpt", data=2, auto=True),
        Setting("bert", tensor=2),
        Setting("t5", pipeline=2, accumulation=2, recompute=True),
        Setting("gpt", data=2, tensor=2, zero=3),
    ],
}


@dataclass(frozen=True)
class Run:
    """One call of `train_net.py`. `folder` is its output, within the copy of LiBai."""

    setting: Setting
    folder: Path
    weights: Path | None = None
    resume: Path | None = None

    def checkpoint(self) -> Path:
        return self.folder / f"model_{self.setting.iterations // 2 - 1:07d}"


def check(harness: Harness) -> Iterable[Row]:
    for checkout, settings in SETTINGS.items():
        harness.copy(checkout, {'"cuda"': '"cpu"'})
        yield from _check_release(harness, checkout, settings)
    yield _check_generation(harness)


def _check_generation(harness: Harness) -> Row:
    folder, faults = harness.scratch / "libai-0.3", {}
    for ranks in (1, 2):
        name = f"libai-generation-{ranks}"
        report = folder / f"{name}.json"
        outcome = harness.run(name, [DRIVERS / "libai_generation.py", report], folder, ranks=ranks)
        faults |= {name: outcome.failure} if outcome.failure else json.loads(report.read_text())
    what = "Hugging Face's GPT-2, Llama, T5 and BERT load, and give the same outputs"
    return row("LiBai 0.3", what, faults)


def _check_release(harness: Harness, checkout: str, settings: list[Setting]) -> Iterator[Row]:
    def plan(kind: str, setting: Setting, weights: Path | None, resume: Path | None = None) -> Run:
        name = setting.name.replace(" ", "-").replace("=", "")
        return Run(setting, harness.scratch / checkout / "runs" / kind / name, weights, resume)

    starts = {model: plan("start", Setting(model, graph=False), None) for model in CONFIGS}
    weights = {model: run.checkpoint() for model, run in starts.items()}
    plain = dict.fromkeys(each.reference() for each in settings if not each.random)
    references = {each: plan("reference", each, weights[each.model]) for each in plain}
    whole = {each: plan("whole", each, weights[each.model]) for each in settings}
    resumed = {each: plan("resumed", each, None, run.checkpoint()) for each, run in whole.items()}
    moved = {
        each: plan("moved", each, None, references[each].checkpoint())
        for each in settings
        if each in references and harness.peer
    }
    results = _run_all(harness, checkout, [*starts.values(), *references.values()], on_peer=True)
    results |= _run_all(harness, checkout, [*whole.values(), *resumed.values(), *moved.values()])

    def fault(run: Run) -> str | None:
        setting, found = run.setting, results[run]
        if isinstance(found, str):
            return found
        if setting.random:
            losses = found["total_loss"]
            return None if losses[-1] < losses[0] else f"the loss does not fall: {losses}"
        if isinstance(expected := results[references[setting.reference()]], str):
            return f"the reference failed: {expected}"
        return _difference(found, expected, run)

    project = checkout.replace("libai-", "LiBai ")
    for graph, mode in ((False, "eagerly"), (True, "in graphs")):
        chosen = [each for each in settings if each.graph == graph]
        faults = {each.name: fault(whole[each]) or fault(resumed[each]) for each in chosen}
        yield row(project, f"GPT, BERT and T5 train, evaluate, save and resume {mode}", faults)
    if moved:
        faults = {f"{each.name}, from OneFlow": fault(run) for each, run in moved.items()}
        yield row(project, "runs that OneFlow saved resume", faults)


def _difference(found: Scalars, expected: Scalars, run: Run) -> str | None:
    """Compare each loss, rate and perplexity. A resumed run has the second half of them."""
    tolerance = 1e-2 if run.setting.amp else 1e-4
    if not any(name.endswith("loss_PPL") for name in found):
        return f"{run.folder} has no evaluation"
    for name, values in expected.items():
        if name != "lr" and "loss" not in name:
            continue
        wanted, ours = values[len(values) // 2 if run.resume else 0 :], found.get(name, [])
        if len(ours) != len(wanted) or not all(
            math.isclose(*pair, rel_tol=tolerance) for pair in zip(ours, wanted, strict=True)
        ):
            return f"{name} in {run.folder} is {ours}, not {wanted}"
    return None


def _run_all(
    harness: Harness, checkout: str, runs: list[Run], on_peer: bool = False
) -> dict[Run, Scalars | str]:
    """Return what each run logged, or why it failed. After a failure the rest start afresh."""
    folder = harness.scratch / checkout
    results: dict[Run, Scalars | str] = {}
    while waiting := [run for run in runs if run not in results]:
        ranks = waiting[0].setting.ranks
        group = [run for run in waiting if run.setting.ranks == ranks]
        for run in group:
            shutil.rmtree(run.folder, ignore_errors=True)
        listed = [
            {"folder": run.folder, "resume": run.resume, "arguments": _arguments(checkout, run)}
            for run in group
        ]
        (folder / "runs.json").write_text(json.dumps(listed, default=str))
        outcome = harness.run(
            f"{checkout}-from-{group[0].folder.parent.name}-{group[0].folder.name}",
            [DRIVERS / "libai_runs.py", "runs.json"],
            folder,
            ranks=ranks,
            on_peer=on_peer and harness.peer is not None,
            variables={"PYTHONDONTWRITEBYTECODE": ""},
            seconds=1200,
        )
        for run in group:
            if not (file := run.folder / "scalars.json").exists():
                results[run] = outcome.failure or "nothing was logged"
                break
            results[run] = json.loads(file.read_text())
    return results


def _arguments(checkout: str, run: Run) -> list[str]:
    setting, half = run.setting, run.setting.iterations // 2
    is_gpt, is_old = setting.model == "gpt", checkout == "libai-0.2"
    model: dict[str, object] = {
        "num_layers" if is_gpt and is_old else "hidden_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "ffn_hidden_size" if is_gpt else "intermediate_size": 64,
        "max_seq_length" if is_gpt else "max_position_embeddings": LENGTH,
        "bias_gelu_fusion": setting.fused,
        "bias_dropout_fusion": setting.fused,
        "scale_mask_softmax_fusion": setting.fused,
    }
    options: dict[str, object] = {
        "graph.enabled": setting.graph,
        "graph.auto_parallel.enabled": setting.auto,
        "optim.lr": 0.01,
        "train.train_iter": setting.steps,
        "train.warmup_ratio": 0.3,
        "train.log_period": half,
        "train.train_micro_batch_size": ROWS,
        "train.test_micro_batch_size": ROWS,
        "train.num_accumulation_steps": setting.accumulation,
        "train.checkpointer.period": half,
        "train.evaluation.enabled": bool(run.weights or run.resume),
        "train.evaluation.eval_period": half,
        "train.evaluation.eval_iter": 3,
        "train.amp.enabled": setting.amp,
        "train.activation_checkpoint.enabled": setting.recompute,
        "train.zero_optimization.enabled": setting.zero > 0,
        "train.zero_optimization.stage": setting.zero,
        "train.dist.data_parallel_size": setting.data,
        "train.dist.tensor_parallel_size": setting.tensor,
        "train.dist.pipeline_parallel_size": setting.pipeline,
        "train.dist.pipeline_num_layers": 4 if setting.model == "t5" else 2,
    }
    if setting.unpinned:
        options["graph.auto_parallel.enable_auto_parallel_ignore_user_sbp_config"] = True
    if setting.global_mode:
        options["graph.global_mode.enabled"] = True
    loaders = {"dataloader.train": "dataset.0"} | (
        {} if is_old else {"dataloader.test.0": "dataset"}
    )
    for loader, dataset in loaders.items():
        options[f"{loader}.num_workers"] = int(setting.random)
        options[f"{loader}.{dataset}.max_seq_length"] = LENGTH
        if setting.model == "t5":
            options[f"{loader}.{dataset}.max_seq_length_dec"] = LENGTH // 2
    if not setting.random:
        dropouts = ["attention", "embedding"] if is_gpt else ["hidden", "attention_probs"]
        dropouts += ["embedding"] * (setting.model == "t5")
        model |= {f"{place}_dropout_prob": 0.0 for place in dropouts}
        sampler = "{_target_:libai.data.samplers.CyclicSampler,shuffle:false}"
        options["dataloader.train.train_sampler"] = sampler
    if run.weights:
        options["train.load_weight"] = f"'{run.weights}'"
    if run.resume:
        consumed = setting.steps // 2 * ROWS * setting.data * setting.accumulation
        options["dataloader.train.consumed_samples"] = consumed
    options |= {f"model.cfg.{key}": value for key, value in model.items()}
    flags = [f"--config-file=configs/{CONFIGS[setting.model]}.py", *["--resume"] * bool(run.resume)]
    return flags + [f"{key}={value}" for key, value in options.items()]
