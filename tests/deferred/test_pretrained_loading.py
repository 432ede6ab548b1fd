"""`load_pretrained` against transformers' own loading."""

import json

import pytest
import torch
from deferred_models import built, is_deferred, tensors
from devices import device_type, on_every_device
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.testing import assert_close
from training import B, S, everyone, whole

import braidflow as flow
from braidflow._checkpoint.tensor_files import TensorFile
from braidflow._tensor import formulas
from braidflow.errors import CheckpointError

pytestmark = on_every_device

SMALL = {"vocab_size": 37, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 12}
MODELS = {
    "GPT2LMHeadModel": {"bos_token_id": 0, "eos_token_id": 0},
    "LlamaForCausalLM": {"intermediate_size": 10, "pad_token_id": 1},
    "BertForMaskedLM": {"intermediate_size": 10},
}


def maker(name, **changes):
    import transformers

    kind = getattr(transformers, name)
    return lambda: kind(kind.config_class(**SMALL | MODELS[name] | changes)).eval()


@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
@pytest.mark.parametrize("name", MODELS)
def test_a_deferred_model_gives_the_saved_ones_logits(name, shard_size, tmp_path):
    saved, model = maker(name)(), built(maker(name))
    saved.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert flow.load_pretrained(model, tmp_path) == []
    # BERT pads its output bias while it ties weights, which computes that one vector.
    computed = {key for key, p in model.named_parameters() if getattr(p, "is_determined", True)}
    assert computed <= {"cls.predictions.bias"}
    assert tensors(model).keys() == tensors(saved).keys()
    tokens = torch.arange(10).view(2, 5)
    assert_close(whole(model(tokens).logits), saved(tokens).logits)


def test_base_models_and_heads_load_each_others_files(tmp_path):
    make = maker("GPT2LMHeadModel")
    saved, model, base = make(), make(), make().transformer
    saved.save_pretrained(tmp_path / "head")
    saved.transformer.save_pretrained(tmp_path / "base")
    flow.load_pretrained(model, tmp_path / "base" / "model.safetensors")
    flow.load_pretrained(base, tmp_path / "head")
    assert_close(model.state_dict(), saved.state_dict())
    assert_close(base.state_dict(), saved.transformer.state_dict())


@pytest.mark.parametrize("saved_part", ["", "model"])
@pytest.mark.parametrize("loaded_part", ["", "model"])
@pytest.mark.parametrize(
    ("more", "key"),
    [({"num_hidden_layers": 3}, r"layers\.2\."), ({"attention_bias": True}, "k_proj.bias")],
)
def test_layers_that_the_model_lacks_are_refused(more, key, saved_part, loaded_part, tmp_path):
    saved = maker("LlamaForCausalLM", tie_word_embeddings=True, **more)()
    model = built(maker("LlamaForCausalLM", tie_word_embeddings=True))
    saved.get_submodule(saved_part).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=f"no place for .*{key}.*strict=False"):
        flow.load_pretrained(model.get_submodule(loaded_part), tmp_path)
    with pytest.warns(UserWarning, match=f"left out .*{key}"):
        assert flow.load_pretrained(model.get_submodule(loaded_part), tmp_path, strict=False) == []
    assert_close(whole(model.lm_head.weight), saved.lm_head.weight)


def test_unused_heads_and_old_buffers_are_left_out(tmp_path, recwarn):
    import transformers

    saved = maker("GPT2LMHeadModel")().transformer
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    save_file(saved.state_dict() | masks, tmp_path / "model.safetensors")
    flow.load_pretrained(model := maker("GPT2LMHeadModel")(), tmp_path)
    assert_close(model.transformer.state_dict(), saved.state_dict())
    assert not [each for each in recwarn if "left out" in str(each.message)]

    model = maker("BertForMaskedLM")()
    (saved := transformers.BertForPreTraining(model.config)).save_pretrained(tmp_path)
    for part in model, model.bert:
        with pytest.warns(UserWarning, match="left out bert.pooler.*cls\\."):
            flow.load_pretrained(part, tmp_path)
    assert_close(model.state_dict(), {key: saved.state_dict()[key] for key in model.state_dict()})


@pytest.mark.parametrize("deferred", [False, True])
def test_tied_names_with_two_values_are_untied(deferred, tmp_path, monkeypatch, maybe_freeze):
    monkeypatch.setattr(formulas, "_BLOCK", 50)
    make = maker("LlamaForCausalLM", tie_word_embeddings=True)
    model, path = built(make) if deferred else make(), tmp_path / "model.safetensors"
    state = {key: value.clone() for key, value in make().state_dict().items()}
    save_file(state, path)
    flow.load_pretrained(model, path)
    assert_close(whole(model.lm_head.weight), state["lm_head.weight"])
    state["lm_head.weight"][-1, -1] += 1
    save_file(state, path := tmp_path / "apart.safetensors")
    optimizer = torch.optim.SGD(model.parameters())
    maybe_freeze()
    for strict in True, False:
        with pytest.raises(CheckpointError, match=r"lm_head\.weight differ.*tie_word_embeddings"):
            flow.load_pretrained(model, path, strict=strict)
    optimizer.param_groups.clear()
    with pytest.warns(UserWarning, match="no longer ties"):
        flow.load_pretrained(model, path)
    assert_close({key: whole(value) for key, value in model.state_dict().items()}, state)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float8_e4m3fn, "0.weight_scale_inv"),
        (torch.float8_e4m3fn, "0.scale_weight"),
        (torch.float8_e5m2, "scales.0"),
        (torch.float16, "0.weight.absmax"),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_weights_are_not_loaded_without_their_scales(dtype, scale, strict, tmp_path):
    model, state = pair(), pair().state_dict()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    state |= {"0.weight": state["0.weight"].to(dtype), scale: torch.ones(1)}
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=f"wrong without {scale}"):
        flow.load_pretrained(model, tmp_path, strict=strict)
    assert_close(model.state_dict(), before)


@pytest.mark.parametrize("extra", ["fc2.weight", "fc1.gain", "attn.bias", "stack.2.weight"])
def test_a_plain_module_refuses_further_layers_but_not_a_head(extra, tmp_path):
    layers = {"fc1": torch.nn.Linear(2, 2), "attn": torch.nn.Linear(2, 2, bias=False)}
    model, path = torch.nn.ModuleDict(layers | {"stack": pair()}), tmp_path / "w.safetensors"
    state = {key: torch.ones_like(value) for key, value in model.state_dict().items()}
    save_file(state | {extra: torch.ones(2)}, path)
    with pytest.raises(CheckpointError, match=f"no place for {extra}"):
        flow.load_pretrained(model, path)
    save_file(state | {"head.weight": torch.ones(2)}, path)
    with pytest.warns(UserWarning, match="left out head.weight"):
        flow.load_pretrained(model, path)
    assert_close(dict(model.state_dict()), state)


@pytest.mark.parametrize(
    "name", ["float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"]
)
def test_an_unused_tensor_may_have_a_rare_dtype(name, tmp_path):
    model, state, path = pair(), pair().state_dict(), tmp_path / "model.safetensors"
    bits = torch.arange(6, dtype=torch.uint8, device="cpu").view(2, 3)
    save_file(state | {"head.weight": bits.view(getattr(torch, name))}, path)
    with pytest.warns(UserWarning, match="left out head.weight"):
        flow.load_pretrained(model, path)
    assert_close(model.state_dict(), state)
    rare = flow.load(path)["head.weight"]
    assert rare.dtype == getattr(torch, name) and rare.view(torch.uint8).tolist() == bits.tolist()


def pair():
    return torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.Linear(5, 3))


def load_shards(path, broken, state):
    for make in pair, lambda: built(pair):
        for load_first in True, False:
            model = make()
            if load_first:
                flow.load_pretrained(model, path)
            flow.to_global(model, everyone(), B)
            flow.to_global(model, flow.placement(device_type(), [3, 0, 1]), S(0))
            if not load_first:
                flow.load_pretrained(model, path)
            assert is_deferred(model) == (make is not pair)
            with pytest.raises(CheckpointError, match=r"broken.safetensors: lacks 1\.bias"):
                flow.load_pretrained(model, broken if flow.env.get_rank() == 2 else path)
            assert {name: t.tolist() for name, t in tensors(model).items()} == state


def test_ranks_load_their_shards_and_fail_together(four_ranks, tmp_path):
    state = pair().state_dict()
    save_file(state, path := tmp_path / "model.safetensors")
    zeros = {key: value * 0 for key, value in state.items() if key != "1.bias"}
    save_file(zeros, broken := tmp_path / "broken.safetensors")
    four_ranks(load_shards, path, broken, {key: value.tolist() for key, value in state.items()})


def test_bad_files_are_named_and_change_nothing(tmp_path):
    model, state = pair(), pair().state_dict()
    before, path = {k: v.clone() for k, v in model.state_dict().items()}, tmp_path / "w.safetensors"

    def refused(source, message):
        with pytest.raises(CheckpointError, match=message):
            flow.load_pretrained(model, source)
        assert_close(model.state_dict(), before)

    refused(path, "w.safetensors: no such file")
    refused(tmp_path, "neither model.safetensors")
    save_file(state | {"1.bias": torch.ones(4)}, path)
    refused(path, r"w.safetensors: 1.bias has shape \(4,\).*\(3,\)")
    save_file(state | {"1.bias": torch.ones(3, dtype=torch.int8)}, path)
    refused(path, "1.bias is torch.int8")
    index = tmp_path / "model.safetensors.index.json"
    for name, message in (
        ("../w", "leaves"),
        (str(path), "leaves"),
        (path.name, "lacks x"),
        (1, "index"),
    ):
        index.write_text(json.dumps({"weight_map": {"x": name}}))
        refused(tmp_path, message)
    for content in path.read_bytes()[:-1], b"", b"\x02" + bytes(7) + b"[]":
        path.write_bytes(content)
        refused(path, "not a valid safetensors file")


def test_missing_tensors_and_files_that_change(tmp_path):
    model, path = built(pair), tmp_path / "w.safetensors"
    save_file({"0.bias": torch.ones(5).half(), "1.bias": torch.ones(3)}, path)
    assert flow.load_pretrained(model, path, strict=False) == ["0.weight", "1.weight"]
    assert_close(whole(model[0].bias), torch.ones(5))
    assert_close(whole(model[0].weight), whole(built(pair)[0].weight))
    path.write_bytes(b"other")
    with pytest.raises(CheckpointError, match="has changed"):
        model[1].bias.tolist()


@given(st.data(), st.sampled_from([torch.bfloat16, torch.int64, torch.bool]), st.integers(1, 40))
def test_any_region_is_read(tmp_path, monkeypatch, data, dtype, block):
    monkeypatch.setattr(formulas, "_BLOCK", block)
    shape = data.draw(st.lists(st.integers(0, 7), max_size=3))
    expected = torch.arange(torch.Size(shape).numel()).view(shape).to(dtype)
    save_file({"x": expected}, tmp_path / "x")
    region = []
    for axis, length in enumerate(shape):
        cuts = sorted(data.draw(st.sets(st.integers(0, length), max_size=4)))
        region.append(tuple(zip(cuts[::2], cuts[1::2], strict=False)))
        kept = [index for run in region[-1] for index in range(*run)]
        expected = expected.index_select(axis, torch.tensor(kept, dtype=torch.int64))
    stored = TensorFile(tmp_path / "x").tensors()["x"]
    assert_close(formulas.evaluate(stored, tuple(region), torch.get_default_device()), expected)
