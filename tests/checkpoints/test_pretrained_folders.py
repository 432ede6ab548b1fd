"""`load_pretrained` on renamed weights, new heads, other files and adapters."""

import json
from unittest import mock

import pytest
import torch
from pretrained_models import contents, split, tiny, values, with_lora
from safetensors.torch import load_file, save_file

import braidflow as flow
from braidflow._checkpoint.tensor_files import StoredTensor
from braidflow._tools.cli.checkpoint import convert_checkpoint
from braidflow.errors import CheckpointError


def deferred(*args, **changes):
    with flow.deferred():
        return tiny(*args, seed=1, **changes)


def assert_same(model, reference):
    assert values(model.state_dict()) == values(reference.state_dict())


def load_renamed(folder):
    folder /= str(flow.env.get_rank())
    sizes, compute = [], StoredTensor.compute

    def counted(*args):
        sizes.append((part := compute(*args)).numel())
        return part

    for name, axis in (
        *(("MixtralForCausalLM", axis) for axis in range(3)),
        ("GPTNeoXForCausalLM", 0),
        ("ViTModel", 1),
    ):
        (saved := tiny(name)).bfloat16().save_pretrained(folder / name, max_shard_size="2KB")
        model = split(deferred(name), axis)
        with mock.patch.object(StoredTensor, "compute", counted):
            assert flow.load_pretrained(model, folder / name) == [] and not sizes
            assert sum(weight.to_local().numel() for weight in model.parameters()) == sum(sizes)
        sizes.clear()
        assert_same(model, saved.float())


def test_ranks_read_only_their_parts_of_renamed_and_fused_weights(two_ranks, tmp_path):
    two_ranks(load_renamed, tmp_path)


def test_a_base_models_experts_take_the_prefix_or_lose_it(tmp_path):
    saved = tiny("MixtralForCausalLM")
    saved.save_pretrained(tmp_path / "head")
    saved.model.save_pretrained(tmp_path / "base")
    first, second = deferred("MixtralForCausalLM"), deferred("MixtralForCausalLM")
    with pytest.warns(UserWarning, match="lacks lm_head.weight"):
        assert flow.load_pretrained(first, tmp_path / "base") == ["lm_head.weight"]
    with pytest.warns(UserWarning, match="left out lm_head.weight"):
        flow.load_pretrained(second.model, tmp_path / "head")
    assert_same(first.model, saved.model)
    assert_same(second.model, saved.model)
    state = load_file(file := tmp_path / "head" / "model.safetensors")
    save_file({key: value for key, value in state.items() if "experts.2.w3" not in key}, file)
    with pytest.raises(CheckpointError, match=r"do not make .*gate_up_proj"):
        flow.load_pretrained(first, file)


def test_a_head_may_be_new_or_resized_but_a_layer_may_not_be_missing(tmp_path):
    (saved := tiny("LlamaForSequenceClassification")).save_pretrained(tmp_path)
    model = deferred("LlamaForSequenceClassification", num_labels=5)
    with pytest.raises(CheckpointError, match=r"score\.weight has shape"):
        flow.load_pretrained(model, tmp_path)
    with pytest.warns(UserWarning, match="other shapes for score.weight"):
        assert flow.load_pretrained(model, tmp_path, ignore_mismatched_sizes=True) == [
            "score.weight"
        ]
    assert_same(model.model, saved.model)
    with pytest.raises(CheckpointError, match=r"lacks model\.layers\.2"):
        flow.load_pretrained(deferred(num_hidden_layers=3), tmp_path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorch_files_and_variants_are_read(tmp_path, is_zip):
    state = (saved := tiny()).state_dict()
    shards = {key: f"{at % 2}.bin" for at, key in enumerate(state)}
    for name in "0.bin", "1.bin":
        part = {key: value for key, value in state.items() if shards[key] == name}
        torch.save(part, tmp_path / name, _use_new_zipfile_serialization=is_zip)
    index = json.dumps({"weight_map": shards})
    (tmp_path / "pytorch_model.bin.index.json").write_text(index)
    (other := tiny(seed=2)).save_pretrained(tmp_path, variant="b", max_shard_size="2KB")
    for variant, expected in (None, saved), ("b", other):
        flow.load_pretrained(model := deferred(), tmp_path, variant=variant)
        assert_same(model, expected)


def test_a_name_on_the_hub_is_read_with_its_generation_config(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    saved, commit, model = tiny(), "a" * 40, deferred()
    saved.generation_config.eos_token_id = [3, 4]
    snapshot = tmp_path / "models--owner--name" / "snapshots" / commit
    saved.save_pretrained(snapshot / "inner", max_shard_size="2KB")
    flow.load_pretrained(model, "owner/name", revision=commit, subfolder="inner")
    assert_same(model, saved)
    assert model.generation_config.eos_token_id == [3, 4]
    model.generation_config.eos_token_id = 5
    flow.load_pretrained(model, snapshot / "inner")
    assert model.generation_config.eos_token_id == 5
    with pytest.raises(CheckpointError, match="owner/other: no such file or folder; the hub"):
        flow.load_pretrained(model, "owner/other")


def load_adapters(folder):
    import peft

    def adapted(base):
        model = with_lora(base, modules_to_save=["lm_head"])
        model.add_adapter(
            "other", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        )
        return model

    own = folder / str(flow.env.get_rank())
    (base := tiny()).save_pretrained(own / "base")
    saved = adapted(type(base).from_pretrained(own / "base"))
    with flow.deferred():
        fresh, tuned = adapted(tiny(seed=1)), adapted(tiny(seed=2))
    assert flow.load_pretrained(split(fresh), own / "base") == []
    assert_same(fresh.lm_head, saved.lm_head)
    torch.nn.init.ones_(saved.lm_head.modules_to_save["default"].weight)
    saved.save_pretrained(own / "adapter")
    for model in fresh, split(tuned, 1):  # The second finds its base through the adapter.
        assert flow.load_pretrained(model, own / "adapter") == []
        assert_same(model, saved)
    tuned.save_pretrained(own / "again")
    name = "other/adapter_model.safetensors"
    assert contents(own / "again")[name] == contents(own / "adapter")[name]


def test_a_peft_model_loads_its_base_and_its_adapters(two_ranks, tmp_path):
    two_ranks(load_adapters, tmp_path)


def test_adapters_that_do_not_fit_are_refused(tmp_path):
    with_lora(tiny()).save_pretrained(tmp_path / "adapter")
    tiny().save_pretrained(tmp_path / "base")
    for changes, folder, message in (
        (None, "adapter", "get_peft_model"),
        ({"lora_alpha": 3}, "adapter", "lora_alpha=8"),
        ({"r": 2}, "adapter", "size mismatch"),
        ({"target_modules": ["v_proj"]}, "adapter", "no place for .*o_proj"),
        ({"target_modules": ["v_proj", "o_proj", "k_proj"]}, "adapter", "lacks .*k_proj"),
        ({"use_dora": True}, "base", "before get_peft_model"),
    ):
        model = tiny(seed=1) if changes is None else with_lora(tiny(seed=1), **changes)
        before = values(model.state_dict())
        with pytest.raises(CheckpointError, match=message):
            flow.load_pretrained(model, tmp_path / folder)
        assert values(model.state_dict()) == before


def test_convert_refuses_a_folder_for_a_model_with_adapters(tmp_path):
    flow.save({"model": with_lora(tiny()).state_dict()}, tmp_path / "run")
    with pytest.raises(CheckpointError, match=r"adapters.*save_pretrained"):
        convert_checkpoint(tmp_path / "run", tmp_path / "tuned")
    assert not (tmp_path / "tuned").exists()
    assert convert_checkpoint(tmp_path / "run", tmp_path / "state.safetensors").exists()
    flow.load_pretrained(model := with_lora(tiny(seed=1)), tmp_path / "state.safetensors")
    assert_same(model, with_lora(tiny()))


def load_untied(folder):
    folder /= str(flow.env.get_rank())
    (saved := tiny(tie_word_embeddings=False)).save_pretrained(folder)
    flow.load_pretrained(model := split(deferred()), folder)
    assert model.lm_head.weight.sbp == (flow.sbp.split(0),)
    assert_same(model, saved)


def test_an_untied_weight_keeps_the_layout(two_ranks, tmp_path):
    two_ranks(load_untied, tmp_path)
