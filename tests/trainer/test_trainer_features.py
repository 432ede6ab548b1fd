"""Each run mixes several of Trainer's features, and is compared with one of transformers."""

import random
import warnings

import pytest
import torch
import transformers
from trainer_runs import (
    VOCABULARY,
    arguments,
    assert_same_logs,
    assert_same_weights,
    llama,
    logs_of,
    pad,
    rows_for,
    texts,
    trainer_class,
    with_adapters,
)

import braidflow as flow


def compared(run, ranks, folder, layout, tolerance=2e-4):
    """Return the reference's result, after comparing its logs, which come first, on every rank."""
    expected = run(folder / "theirs", None)
    found = ranks(run, folder / "ours", layout)
    for each in found:
        assert_same_logs(each[0], expected[0], tolerance)
    return found, expected


def adapters(folder, layout):
    """The best checkpoint is the first, since a larger loss counts as better."""
    args = arguments(
        folder,
        rows_for(layout),
        max_steps=3,
        activation_checkpointing=True,
        label_smoothing_factor=0.1,
        max_grad_norm=0,
        eval_strategy="steps",
        save_strategy="steps",
        save_steps=1,
        save_total_limit=1,
        load_best_model_at_end=True,
        greater_is_better=True,
    )
    data = texts(4)
    model = with_adapters(llama())
    trainer = trainer_class(layout)(model, args, pad, data, data, **layout or {})
    trainer.train()
    trainer.save_model()
    return (logs_of(trainer),)


def test_adapters_with_checkpointing_smoothing_and_the_best_model(two_ranks, tmp_path):
    compared(adapters, two_ranks, tmp_path, {"mesh": {"tensor": 2}})
    ours = tmp_path / "ours"
    assert [each.name for each in ours.glob("checkpoint-*")] == ["checkpoint-1"]
    assert_same_weights(ours, ours / "checkpoint-1", tolerance=0)
    assert_same_weights(ours, tmp_path / "theirs")


def own_loss(folder, layout):
    class Summing(trainer_class(layout)):
        calls = 0

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            logits = model(**inputs).logits
            loss = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="sum")
            self.calls += 1
            self.log({"largest": logits.max().item()})
            return loss

        def training_step(self, model, inputs, num_items_in_batch=None):
            inputs["input_ids"] = inputs["input_ids"].flip(1)
            return super().training_step(model, inputs, num_items_in_batch)

    def configure(graph):
        graph.config.allow_recompile(False)

    args = arguments(folder, rows_for(layout), max_steps=3, torch_empty_cache_steps=2)
    options = {} if layout is None else layout | {"configure": configure}
    trainer = Summing(llama(), args, pad, texts(12), **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs `build` again")
        trainer.train()
    return logs_of(trainer), trainer.calls


def test_a_subclass_has_its_own_loss_step_and_logs_compiled_once(two_ranks, tmp_path):
    found, _ = compared(own_loss, two_ranks, tmp_path, {"mesh": {"pipeline": 2}})
    assert [calls for _, calls in found] == [3, 3]


def half_precision(folder, layout):
    model, dtypes = llama(layers=1), []
    model.lm_head.register_forward_hook(lambda _, inputs, output: dtypes.append(output.dtype))
    args = arguments(folder, rows_for(layout), max_steps=2, bf16=True)
    trainer = trainer_class(layout)(model, args, pad, texts(8), **layout or {})
    trainer.train()
    return logs_of(trainer), set(dtypes), model.lm_head.weight.dtype


def test_bfloat16(two_ranks, tmp_path):
    found, _ = compared(half_precision, two_ranks, tmp_path, {}, tolerance=0.02)
    assert found[0][1:] == ({torch.bfloat16}, torch.float32)


class Regression(torch.nn.Module):
    """A model that is not from transformers, and that compiles quickly."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))

    def forward(self, x, labels=None):
        logits = self.layers(x)[:, 0]
        return {"loss": (logits - labels).square().mean(), "logits": logits}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(points(self.count))


def points(count):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(count))
    return [
        {"x": row, "labels": row.sum(), "input_ids": [0] * (i * 7 % 5)} for i, row in enumerate(x)
    ]


def noisy(examples):
    batch = transformers.default_data_collator(examples)
    batch["x"] += random.random() * torch.rand_like(batch["x"])
    return batch


class Unsettle(transformers.TrainerCallback):
    """Leaves the ranks' generators out of step, as a callback on one rank does."""

    def on_step_end(self, args, state, control, **_):
        if args.process_index == 1:
            random.random(), torch.rand(())


LOADING = {
    "shuffled": {"data_seed": 5},
    "dropping": {"dataloader_drop_last": True, "optim": "sgd", "gradient_accumulation_steps": 2},
    "grouped": {"train_sampling_strategy": "group_by_length", "optim": "adafactor"},
    "stream": {"max_steps": 5},
    "whole_batches": {"accelerator_config": {"split_batches": True}},
}


def regression(folder, layout, case):
    rows = 4 if case == "whole_batches" else rows_for(layout)
    args = arguments(folder, rows, num_train_epochs=2, **LOADING[case])
    dataset = Stream if case == "stream" else points
    trainer = trainer_class(layout)(
        Regression(), args, noisy, dataset(13), callbacks=[Unsettle()], **layout or {}
    )
    trainer.train()
    trainer.save_model()
    predicted = trainer.predict(dataset({"shuffled": 5, "stream": 5}.get(case, 4)))
    return logs_of(trainer), predicted.predictions, predicted.metrics["test_loss"]


@pytest.mark.parametrize("case", LOADING)
def test_every_rank_has_the_batches_of_one_process(case, two_ranks, tmp_path):
    logs, *predicted = regression(tmp_path / "theirs", None, case)
    for found_logs, *found in two_ranks(regression, tmp_path / "ours", {}, case):
        assert_same_logs(found_logs, logs)
        torch.testing.assert_close(found, predicted, atol=1e-5, rtol=1e-5)
    saved = [flow.load(tmp_path / name / "model.safetensors") for name in ("ours", "theirs")]
    torch.testing.assert_close(*map(dict, saved))


def test_one_plain_process_with_a_short_last_update(tmp_path):
    logs, *predicted = regression(tmp_path, None, "dropping")
    found_logs, *found = regression(tmp_path, {}, "dropping")
    assert_same_logs(found_logs, logs)
    torch.testing.assert_close(found, predicted, atol=1e-5, rtol=1e-5)


def searched(folder, layout):
    args = arguments(folder, rows_for(layout), max_steps=3)
    trainer = trainer_class(layout)(Regression(), args, None, points(8), **layout or {})
    trainer.train()
    if layout is not None:
        trainer.graph.save_layout(folder / "layout.json")  # This needs a search.
    return (logs_of(trainer),)


def test_the_layout_search(two_ranks, tmp_path):
    compared(searched, two_ranks, tmp_path, {"auto_parallel": True})


def translation(folder, layout):
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, dropout_rate=0, decoder_start_token_id=0, **sizes
    )
    kind = transformers.Seq2SeqTrainingArguments
    args = arguments(
        folder,
        rows_for(layout),
        kind,
        max_steps=1,
        predict_with_generate=True,
        generation_max_length=3,
    )
    library = transformers if layout is None else flow.hf
    model = transformers.T5ForConditionalGeneration(config)
    trainer = library.Seq2SeqTrainer(model, args, pad, texts(4))
    trainer.train()
    predicted = trainer.predict(texts(3))
    return [*logs_of(trainer), {"loss": predicted.metrics["test_loss"]}], predicted.predictions


def test_seq2seq_generates(two_ranks, tmp_path):
    found, expected = compared(translation, two_ranks, tmp_path, {})
    assert found[1][1].tolist() == expected[1].tolist()


REFUSED = {
    "optim": "adamw_bnb_8bit",
    "fsdp": True,
    "use_liger_kernel": True,
    "torch_compile_backend": "aot_eager",
    "torch_compile_mode": "max-autotune",
    "activation_checkpointing_kwargs": {"offload": True},
    "debug": "underflow_overflow",
    "ddp_bucket_cap_mb": 5,
    "ddp_broadcast_buffers": False,
    "average_tokens_across_devices": False,
    "train_sampling_strategy": "batch_rebalance",
    "auto_find_batch_size": True,
    "enable_jit_checkpoint": True,
}


def refusals(folder):
    for name, value in REFUSED.items():
        with pytest.raises(flow.errors.UnsupportedError, match=f"cannot honour {name}="):
            flow.hf.Trainer(Regression(), arguments(folder, **{name: value}))
    for options, message in [
        ({"zero": 4}, "ZeRO stage"),
        ({"zero": True}, "ZeRO stage"),
        ({"mesh": "tensor"}, "sizes such as"),
        ({"mesh": {"tensors": 2}}, "not 'tensors'"),
        ({"mesh": {"tensor": 3}}, "a multiple of 3"),
        ({"mesh": flow.parallel.Mesh("cpu", [0], data=1)}, "needs all 2 ranks"),
    ]:
        with pytest.raises(flow.errors.BraidflowError, match=message):
            flow.hf.Trainer(Regression(), arguments(folder), **options)
    trainer = flow.hf.Trainer(Regression(), arguments(folder))
    with pytest.raises(flow.errors.CheckpointError, match="no such folder"):
        trainer.train(str(folder / "checkpoint-7"))
    sampler = torch.utils.data.DistributedSampler(range(4), 2, flow.env.get_rank())
    with pytest.raises(ValueError, match="DistributedSampler"):
        trainer.accelerator.prepare(torch.utils.data.DataLoader(range(4), sampler=sampler))
    loader = torch.utils.data.DataLoader(range(5), batch_sampler=[[0], [1, 2], [4, 3]])
    return [batch.tolist() for batch in trainer.accelerator.prepare(loader)]


def test_what_cannot_be_honoured_is_refused_by_name(two_ranks, tmp_path):
    assert two_ranks(refusals, tmp_path) == [[[0, 1, 2], [4, 3]]] * 2
