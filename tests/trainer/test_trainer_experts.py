"""A mixture trains through `Trainer` along an expert axis, and resumes in another layout."""

import torch
from mixtures import EXPERTS, hub_model
from trainer_runs import (
    ROWS,
    VOCABULARY,
    arguments,
    assert_same_logs,
    assert_same_weights,
    logs_of,
    pad,
    texts,
    trainer_class,
)


def fine_tune(folder, layout, checkpoint=None):
    torch.manual_seed(bool(checkpoint))
    model = hub_model("Qwen3Moe", vocab_size=VOCABULARY)
    rows = ROWS if layout is None else ROWS // 2
    args = arguments(folder, rows, max_steps=2, save_strategy="steps", save_steps=1)
    trainer = trainer_class(layout)(model, args, pad, texts(8), **layout or {})
    trainer.train(checkpoint and str(checkpoint))
    trainer.save_model()
    weight = model.model.layers[0].mlp.experts.down_proj
    held = [weight, trainer.optimizer.state[weight]["exp_avg"]]
    return logs_of(trainer), [len(each.to_local()) for each in held if layout is not None]


def test_logs_saved_weights_and_checkpoints_are_those_of_one_process(two_ranks, tmp_path):
    plain, split, resumed = (tmp_path / name for name in ("plain", "split", "resumed"))
    logs, _ = fine_tune(plain, None)
    results = two_ranks(fine_tune, split, {"mesh": {"expert": 2}})
    assert [held for _, held in results] == [[3, 3], [2, 2]]
    assert_same_logs(results[0][0], logs)
    assert_same_weights(split, plain)
    for _, held in two_ranks(fine_tune, resumed, {}, split / "checkpoint-1"):
        assert held == [EXPERTS] * 2
    assert_same_weights(resumed, plain)
