"""`save_pretrained` of a laid-out model, against the same call in one process."""

import copy
import errno
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from pretrained_models import contents, split, tiny, values, with_lora
from torch.testing import assert_close
from training import Train, sgd, train_plain

import braidflow as flow
from braidflow._checkpoint import pretrained_saving
from braidflow._tensor import formulas
from braidflow.errors import CheckpointError, RankError


def assert_saves_alike(make, folder, lay_out=split, **options):
    plain = folder / f"plain-{flow.env.get_rank()}"
    make().save_pretrained(plain, **options)
    lay_out(make()).save_pretrained(folder / "ours", **options)
    assert contents(folder / "ours") == contents(plain)


def save_models(folder):
    assert_saves_alike(tiny, folder / "tied", max_shard_size="2KB", variant="fp32")
    assert_saves_alike(lambda: tiny("ViTModel").bfloat16(), folder / "renamed")
    for axis in range(3):
        assert_saves_alike(
            lambda: tiny("MixtralForCausalLM"),
            folder / f"experts-{axis}",
            lambda model, axis=axis: split(model, axis),
            save_original_format=axis != 1,
        )


def test_the_folder_is_the_librarys_own(two_ranks, tmp_path):
    two_ranks(save_models, tmp_path)


def save_adapters(folder):
    import peft

    def two_adapters():
        model = with_lora(tiny("LlamaForSequenceClassification"), modules_to_save=["score"])
        model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"], use_dora=True))
        return model

    def prefix():
        settings = {"num_virtual_tokens": 2}
        return peft.get_peft_model(
            tiny(), peft.PrefixTuningConfig(task_type="CAUSAL_LM", **settings)
        )

    def injected():
        (model := tiny()).add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
        return model

    assert_saves_alike(two_adapters, folder / "two")
    assert_saves_alike(two_adapters, folder / "pickled", safe_serialization=False)
    assert_saves_alike(prefix, folder / "prefix")
    assert_saves_alike(injected, folder / "injected")


def test_adapters_are_saved_as_peft_saves_them(two_ranks, tmp_path):
    two_ranks(save_adapters, tmp_path)


def train_and_save(folder, axis):
    def loss_of(model, tokens):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    mesh, tokens = flow.parallel.Mesh("cpu", **{axis: 2}), torch.arange(12).view(4, 3)
    reference, model = tiny(), flow.parallel.lay_out(tiny(), mesh)
    graph, optimizer = Train(model, sgd(model.parameters()), loss_of), sgd(reference.parameters())
    if axis == "data":
        graph.config.enable_zero(stage=3, shard_min_size=1)
    for _ in range(2):
        graph(mesh.batch(tokens))
        train_plain(reference, optimizer, loss_of, [[tokens]])
        model.save_pretrained(folder)
        assert_close(type(model).from_pretrained(folder).state_dict(), reference.state_dict())
    weight = model.model.layers[0].mlp.up_proj.weight
    return weight.to_local().numel() / weight.numel()


@pytest.mark.parametrize(("axis", "held"), [("data", [0.5, 0.5]), ("pipeline", [1, 0])])
def test_weights_that_a_graph_has_moved_are_saved(two_ranks, tmp_path, axis, held):
    assert two_ranks(train_and_save, tmp_path, axis) == held


def save_with_options(folder):
    rank, model = flow.env.get_rank(), split(tiny())
    tiny().save_pretrained(plain := folder / f"plain-{rank}")
    model.save_pretrained(folder / "none", is_main_process=False)
    assert not (folder / "none").exists()
    model.save_pretrained(folder / f"main-{rank}", rank == 1)
    assert contents(folder / "main-1") == contents(plain) and not (folder / "main-0").exists()
    for at, twin in enumerate([copy.deepcopy(model), pickle.loads(pickle.dumps(model))]):
        torch.nn.init.zeros_(twin.model.norm.weight)
        twin.save_pretrained(own := folder / f"twin-{at}-{rank}")
        assert contents(own)["model.safetensors"]["model.norm.weight"][1] == [0] * 12

    def part(model):
        return {
            k: v * 2 if "mlp" in k else v for k, v in model.state_dict().items() if "1" not in k
        }

    tiny().save_pretrained(plain, state_dict=part(tiny()))
    for size in "1GB", "1KB", "2KB", "1GB":  # Each save removes the weights of the one before.
        model.save_pretrained(folder / "part", state_dict=part(model), max_shard_size=size)
        assert (folder / "part" / "model.safetensors").exists() == (size == "1GB")
    assert contents(folder / "part") == contents(plain)
    model.save_pretrained(folder / "tied", state_dict=model.state_dict())
    assert "lm_head.weight" not in contents(folder / "tied")["model.safetensors"]


def test_the_librarys_options_hold(two_ranks, tmp_path):
    two_ranks(save_with_options, tmp_path)


def save_deferred(folder):
    with flow.deferred():
        model = tiny("MixtralForCausalLM")
    split(model, 1)
    sizes, ask = [], pretrained_saving._Weights._ask

    def counted(*args):
        sizes.append((block := ask(*args)).numel())
        return block

    with (
        mock.patch.object(pretrained_saving._Weights, "_ask", counted),
        mock.patch.object(formulas, "_BLOCK", 100),
    ):
        model.save_pretrained(folder)
    assert not any(weight.is_determined for weight in model.parameters())
    assert values(type(model).from_pretrained(folder).state_dict()) == values(model.state_dict())
    return max(sizes, default=0), sum(sizes) / model.num_parameters()


def test_weights_travel_once_in_small_blocks_and_stay_deferred(two_ranks, tmp_path):
    (largest, share), other = two_ranks(save_deferred, tmp_path)
    assert largest <= 100 and share == 1 and other == (0, 0)


def fail_to_save(folder):
    split(tiny()).save_pretrained(folder, max_shard_size="2KB")
    before, model, replace = contents(folder), split(tiny(seed=1, rms_norm_eps=0.1)), Path.replace
    full = OSError(errno.ENOSPC, "No space left")

    def fails_at_the_index(source, target):
        if "new" in source.parts and "index" in source.name:
            raise full
        return replace(source, target)

    reads = {"side_effect": full} if flow.env.get_rank() == 1 else {"wraps": formulas.evaluate}
    for fault in (
        mock.patch.object(pretrained_saving, "write_file", side_effect=[{}, full]),
        mock.patch.object(pretrained_saving, "evaluate", **reads),
        mock.patch.object(Path, "replace", fails_at_the_index),
    ):
        with fault, pytest.raises(CheckpointError, match="No space left"):
            model.save_pretrained(folder, max_shard_size="1KB")
        assert contents(folder) == before
    with pytest.raises(CheckpointError, match="needs a folder"):
        model.save_pretrained(folder / "config.json")
    with pytest.raises(CheckpointError, match="different tensors"):
        model.save_pretrained(folder, state_dict=model.state_dict() if flow.env.get_rank() else {})


def test_a_failed_save_raises_on_all_ranks_and_loses_nothing(two_ranks, tmp_path):
    two_ranks(fail_to_save, tmp_path)


def save_alone(folder):
    model = split(tiny())
    with pytest.raises(RankError, match="save out of `if rank ==`"):
        if flow.env.get_rank() == 0:
            model.save_pretrained(folder)
        flow.comm.barrier()
    assert not folder.exists()


def test_a_rank_that_saves_alone_is_told_so(two_ranks, tmp_path):
    two_ranks(save_alone, tmp_path / "tuned")
    two_ranks.close()  # Ranks that were out of step cannot use their connections again.


def test_a_simulated_model_is_not_saved(tmp_path):
    with flow.parallel.simulate(2), pytest.raises(CheckpointError, match="simulate"):
        split(tiny()).save_pretrained(tmp_path)
