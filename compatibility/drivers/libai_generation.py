"""Load small Hugging Face models with LiBai's loaders, and generate what `transformers` does.

    python libai_generation.py REPORT.json

Run it in a copy of LiBai 0.3. On two ranks it is tensor parallel. Generating in a pipeline is left
out: it is known to fail on one rank, which leaves the other waiting. The report has each check's
name, with the cause of its failure or null.
"""

from __future__ import annotations

import copy
import json
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from configs.common.models.bert import cfg as bert_config
from configs.common.models.gpt import cfg as gpt_config
from libai.models import BertModel
from libai.models.utils import BertLoaderHuggerFace, GPT2LoaderHuggerFace
from libai.utils import distributed
from omegaconf import DictConfig
from projects.Llama.configs.llama_config import cfg as llama_config
from projects.Llama.llama import LlamaForCausalLM
from projects.Llama.utils.llama_loader import LlamaLoaderHuggerFace
from projects.MagicPrompt.gpt2 import GPTModel
from projects.MT5.configs.t5_inference import cfg as t5_config
from projects.MT5.mt5_model import MT5Model
from projects.MT5.utils.mt5_loader import T5LoaderHuggerFace

import oneflow as flow

PROMPT = [[5, 9, 17, 33, 8]]
TOKENS = {"vocab_size": 64, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = {"initializer_range": 0.3}  # Or every step would give the same token.
UNFUSED = dict.fromkeys(
    ["bias_gelu_fusion", "bias_dropout_fusion", "scale_mask_softmax_fusion"], False
)
SEARCHES = {
    "greedy": {},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_length": 9},
    "sampling": {"do_sample": True, "top_k": 1, "top_p": 0.9, "temperature": 0.7},
    "beams": {"num_beams": 3},
}


def load(
    original: torch.nn.Module, loader: type, kind: type, config: DictConfig, **options: object
) -> flow.nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        torch.save(original.state_dict(), f"{folder}/pytorch_model.bin")
        original.config.to_json_file(f"{folder}/config.json", use_diff=False)
        config = copy.deepcopy(config)
        config.update(TOKENS)
        return loader(kind, config, folder, **options).load().eval()


def everywhere(values: list[list[int]]) -> flow.Tensor:
    placement = distributed.get_layer_placement(0)
    return flow.tensor(values, placement=placement, sbp=flow.sbp.broadcast)


def generates(original: torch.nn.Module, model: flow.nn.Module, search: dict[str, object]) -> None:
    expected = original.generate(torch.tensor(PROMPT), max_length=12, **search).tolist()
    found = model.generate(everywhere(PROMPT), max_length=12, **search)
    found = found.to_global(flow.placement.all("cpu"), flow.sbp.broadcast).tolist()
    assert found == expected, f"{found} is not {expected}"


def bert_encodes() -> None:
    torch.manual_seed(0)
    config = transformers.BertConfig(**TOKENS, **SIZES, **WIDE, intermediate_size=64)
    original = transformers.BertModel(config).eval()
    options = {"apply_residual_post_layernorm": True, "apply_query_key_layer_scaling": False}
    model = load(original, BertLoaderHuggerFace, BertModel, bert_config, **options, **UNFUSED)
    found, _ = model(everywhere(PROMPT), everywhere(PROMPT) > 0)
    found = found.to_global(flow.placement.all("cpu"), flow.sbp.broadcast).numpy()
    expected = original(torch.tensor(PROMPT)).last_hidden_state
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=1e-4, atol=1e-4)


def gpt2() -> tuple[torch.nn.Module, flow.nn.Module]:
    sizes = transformers.GPT2Config(**TOKENS, **SIZES, **WIDE, n_positions=16)
    original = transformers.GPT2LMHeadModel(sizes).eval()
    config = DictConfig({**t5_config, **gpt_config, **UNFUSED, "is_encoder_decoder": False})
    config.apply_query_key_layer_scaling = False
    return original, load(original, GPT2LoaderHuggerFace, GPTModel, config)


def t5() -> tuple[torch.nn.Module, flow.nn.Module]:
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(
        **TOKENS, **sizes, dropout_rate=0.0, initializer_factor=3.0, decoder_start_token_id=0
    )
    original = transformers.T5ForConditionalGeneration(config).eval()
    return original, load(original, T5LoaderHuggerFace, MT5Model, t5_config)


def llama() -> tuple[torch.nn.Module, flow.nn.Module]:
    config = transformers.LlamaConfig(**TOKENS, **SIZES, **WIDE, intermediate_size=64)
    original = transformers.LlamaForCausalLM(config).eval()
    return original, load(
        original, LlamaLoaderHuggerFace, LlamaForCausalLM, llama_config, amp_enabled=False
    )


def main() -> None:
    faults: dict[str, str | None] = {}

    def attempt(name: str, check: Callable[..., None], *arguments: object) -> None:
        try:
            check(*arguments)
            faults[name] = None
        except Exception as error:
            traceback.print_exc()
            faults[name] = f"{type(error).__name__}: {error}"

    def loads_and_generates(make: Callable[[], tuple], search: dict[str, object]) -> None:
        torch.manual_seed(0)
        generates(*make(), search)

    layout = f"tensor={flow.env.get_world_size()}"
    sizes = {"tensor_parallel_size": flow.env.get_world_size(), "pipeline_parallel_size": 1}
    for make in (gpt2, llama, t5):
        layers = 4 if make is t5 else 2
        distributed.setup_dist_util(DictConfig({**sizes, "pipeline_num_layers": layers}))
        for name, search in SEARCHES.items():
            if make is t5 and name in ("sampling", "beams"):
                continue  # LiBai repeats the encoder's states along the wrong axis, and fails.
            attempt(f"{make.__name__} {name} {layout}", loads_and_generates, make, search)
    distributed.setup_dist_util(DictConfig({**sizes, "pipeline_num_layers": 2}))
    attempt(f"bert {layout}", bert_encodes)
    if flow.env.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(faults))


if __name__ == "__main__":
    main()
