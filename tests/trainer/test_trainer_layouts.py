"""One run of transformers' Trainer is the reference for every layout, and for resuming."""

from unittest import mock

import pytest
import torch
import transformers
from trainer_runs import (
    arguments,
    assert_same_logs,
    assert_same_weights,
    llama,
    logs_of,
    pad,
    rows_for,
    texts,
    trainer_class,
)

from braidflow._tensor import creation

LAYOUTS = {
    "data": {},
    "tensor": {"mesh": {"tensor": 2}},
    "pipeline": {"mesh": {"pipeline": 2}},
    "zero": {"zero": 3},
    "context": {"mesh": {"context": 2}, "zero": 1},
}


class Watch(transformers.TrainerCallback):
    """Notes what callbacks can see: the order of events, and the clipped gradients."""

    def __init__(self):
        self.seen, self._grad, self.early_sbp = [], torch.zeros(()), None

    def on_substep_end(self, args, state, control, model, **_):
        self._grad = model.model.norm.weight.grad.detach()
        self.seen.append({"substep": state.global_step, "so far": self._grad.sum().item()})
        self.early_sbp = str(getattr(self._grad, "sbp", ""))

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.seen.append({"gradient": model.model.norm.weight.grad.sum().item()})
        self.seen.append({"an earlier view": self._grad.sum().item()})

    def on_optimizer_step(self, args, state, control, model, **_):
        self.seen.append({"weight": model.model.norm.weight.sum().item()})


def accuracy(predicted):
    assert predicted.predictions.shape == predicted.label_ids.shape
    hits = predicted.predictions[:, :-1] == predicted.label_ids[:, 1:]
    return {"hits": hits.sum(), "rows": len(hits), "losses": predicted.losses.sum()}


def fine_tune(folder, layout, checkpoint=None):
    """Each epoch has two steps, the second with one batch of three rows."""
    args = arguments(
        folder,
        rows_for(layout),
        num_train_epochs=2,
        gradient_accumulation_steps=2,
        warmup_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        include_for_metrics=["loss"],
        include_num_input_tokens_seen="non_padding",
        save_strategy="steps",
        save_steps=1,
    )
    model, watch = llama(tie_word_embeddings=False, seed=bool(checkpoint)), Watch()
    trainer = trainer_class(layout)(
        model,
        args,
        pad,
        texts(11),
        texts(3, seed=1),
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        callbacks=[watch],
        **layout or {},
    )
    trainer.train(checkpoint and str(checkpoint))
    trainer.save_model()
    assert layout != {} or "partial_sum" in watch.early_sbp
    weight = model.model.layers[1].mlp.up_proj.weight
    held = [weight, trainer.optimizer.state[weight]["exp_avg"]]
    shards = [each.to_local().numel() if layout is not None else None for each in held]
    return logs_of(trainer), watch.seen, shards, trainer.is_world_process_zero()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    return folder, *fine_tune(folder, None)[:2]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_logs_and_weights_of_one_process(name, reference, two_ranks, tmp_path):
    folder, logs, seen = reference
    results = two_ranks(fine_tune, tmp_path, LAYOUTS[name])
    for found_logs, found_seen, _, _ in results:
        assert_same_logs(found_logs, logs)
        assert_same_logs(found_seen, seen)
    assert_same_weights(tmp_path, folder)
    assert_same_weights(tmp_path / "checkpoint-3", folder / "checkpoint-3")
    whole = 90 * 24
    sizes = {"data": [whole] * 2, "pipeline": [0, whole]}.get(name, [whole // 2] * 2)
    assert [shards for _, _, shards, _ in results] == [[size] * 2 for size in sizes]
    assert [is_first for *_, is_first in results] == [True, False]


def test_a_run_resumes_from_transformers_and_then_in_another_layout(reference, two_ranks, tmp_path):
    folder, logs, _ = reference
    first, second = tmp_path / "first", tmp_path / "second"
    two_ranks(fine_tune, first, LAYOUTS["zero"], folder / "checkpoint-1")
    assert len(list((first / "checkpoint-3" / "optimizer").glob("shard-*"))) == 2
    for found, *_ in two_ranks(fine_tune, second, LAYOUTS["pipeline"], first / "checkpoint-3"):
        assert_same_logs(found[:-1], logs[:-1])  # The last has the mean loss of the resumed steps.
    assert_same_weights(second, folder)


def change_a_batch(folder, layout):
    """Return the logs, and how many tensors the ranks have compared after each early batch."""
    args, counts = (
        arguments(folder, rows_for(layout), gradient_accumulation_steps=4, max_steps=1),
        [],
    )

    class Changing(trainer_class(layout)):
        def get_batch_samples(self, *args):
            self.batches, count = super().get_batch_samples(*args)
            compare.reset_mock()
            return self.batches, count

    class Change(transformers.TrainerCallback):
        def on_substep_end(self, *_, **__):
            counts.append(compare.call_count)
            trainer.batches[2]["input_ids"][:, 0] = 1

    trainer = Changing(llama(layers=1), args, pad, texts(16), callbacks=[Change()])
    with mock.patch.object(
        creation, "difference_between_ranks", wraps=creation.difference_between_ranks
    ) as compare:
        trainer.train()
    return logs_of(trainer), counts


def test_an_updates_batches_are_compared_at_once_and_again_if_changed(two_ranks, tmp_path):
    expected, _ = change_a_batch(tmp_path, None)
    for logs, counts in two_ranks(change_a_batch, tmp_path, {}):
        assert_same_logs(logs, expected)
        assert counts == [16, 16, 20]
