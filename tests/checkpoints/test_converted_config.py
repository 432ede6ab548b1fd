"""The config that `checkpoint convert` puts beside the weights."""

import json

import pytest
import torch

import braidflow as flow
from braidflow._tools.cli.checkpoint import convert_checkpoint
from braidflow.errors import CheckpointError


@pytest.fixture
def converted(tmp_path):
    def run(text, *dtypes, encoding="utf-8"):
        flow.save({str(each): torch.ones(2, dtype=each) for each in dtypes}, tmp_path / "run")
        (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
        convert_checkpoint(tmp_path / "run", tmp_path / "out", config=tmp_path / "config.json")
        return json.loads((tmp_path / "out" / "config.json").read_text("utf-8"))

    return run


def test_from_pretrained_gives_the_trained_weights(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=50, dtype="bfloat16")
    config.save_pretrained(tmp_path / "hub")
    flow.save(state := GPT2LMHeadModel(config).float().state_dict(), tmp_path / "run")
    convert_checkpoint(tmp_path / "run", tmp_path / "out", config=tmp_path / "hub")
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_dtype_in_the_config_changes_and_nothing_else(converted, encoding):
    def config(dtype):
        inner = {"dtype": dtype, "parts": [{"torch_dtype": dtype}], "kv_dtype": "bfloat16"}
        return {"torch_dtype": dtype, "text": inner, "vocabulary": {"dtype": 7, "é": 8}}

    text = json.dumps(config("bfloat16"), indent=1, ensure_ascii=False)
    assert converted(text, torch.float32, encoding=encoding) == config("float32")


@pytest.mark.parametrize(
    ("dtypes", "name"),
    [
        ((torch.int64, torch.bfloat16), "bfloat16"),
        ((torch.bfloat16, torch.float32), "float32"),
        ((torch.bfloat16, torch.float16), "float32"),
    ],
)
def test_the_dtype_holds_all_the_weights(converted, dtypes, name):
    assert converted("{}", *dtypes) == {"dtype": name}


def test_a_quantized_config_needs_quantized_weights(converted):
    config = {"dtype": "bfloat16", "quantization_config": {"quant_method": "fp8"}}
    with pytest.raises(CheckpointError, match="the weights are not quantized"):
        converted(json.dumps(config), torch.float32)
    assert converted(json.dumps(config), torch.float32, torch.float8_e4m3fn) == config


@pytest.mark.parametrize("text", ["", "[]", '{"a": 1,}'])
def test_a_bad_config_is_named_before_anything_is_written(converted, text, tmp_path):
    with pytest.raises(CheckpointError, match=r"config\.json: not a valid JSON object"):
        converted(text, torch.float32)
    assert not (tmp_path / "out").exists()


def test_a_config_that_is_there_already_may_not_round_the_weights(tmp_path):
    flow.save({"w": torch.ones(2)}, tmp_path / "run")
    (tmp_path / "config.json").write_text('{"torch_dtype": "bfloat16"}')
    with pytest.raises(CheckpointError, match=r"would round the float32 weights.*--config"):
        convert_checkpoint(tmp_path / "run", tmp_path)
    (tmp_path / "config.json").write_text('{"torch_dtype": "float32"}')
    assert flow.load(convert_checkpoint(tmp_path / "run", tmp_path))["w"].tolist() == [1, 1]
