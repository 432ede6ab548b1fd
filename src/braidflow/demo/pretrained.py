"""Load a Hugging Face model for the demo, save it, and sample from it."""

from __future__ import annotations

import importlib.util
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from braidflow.demo.chat_file import Record
from braidflow.errors import LaunchError, MissingExtraError

_CHAT_LENGTH, _TEXT_LENGTH = 1024, 128
_LORA_RANK = 16


def load_tokenizer(options: Namespace) -> tuple[Any, int]:
    """Return the tokenizer and the most tokens in a row. Neither needs the weights."""
    needs = [("--model", "hf", "transformers"), *[("--lora", "lora", "peft")] * options.lora]
    for flag, extra, package in needs:
        if importlib.util.find_spec(package) is None:
            raise MissingExtraError(
                f"{flag} needs the extra braidflow[{extra}]: `braidflow doctor` shows how to "
                "install it"
            )
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = _load(transformers.AutoConfig, options.model).get_text_config()
    limit = options.max_length or (_CHAT_LENGTH if options.chat else _TEXT_LENGTH)
    if 0 < (positions := getattr(config, "max_position_embeddings", None) or 0) < limit:
        if options.max_length:
            raise LaunchError(f"--max-length {limit} is over the model's limit of {positions}")
        limit = positions
    return _load(transformers.AutoTokenizer, options.model), limit


def load_model(options: Namespace) -> Any:
    import transformers

    model = _load(transformers.AutoModelForCausalLM, options.model, dtype=torch.float32)
    if not options.lora:
        return model
    import peft

    config = peft.LoraConfig(r=_LORA_RANK, lora_alpha=2 * _LORA_RANK, target_modules="all-linear")
    with warnings.catch_warnings():  # PEFT corrects this itself, for transposed weights.
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        return peft.get_peft_model(model, config)


def save(model: Any, tokenizer: Any, folder: Path) -> None:
    # `save_pretrained` refuses some settings that published models have, such as a temperature
    # without sampling. They are kept as they came.
    generation = model.generation_config
    model.generation_config = type(generation)()
    model.save_pretrained(folder)
    model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)


def sample(model: Any, tokenizer: Any, record: Record, limit: int) -> str:
    """Return the start of a record, and how the model goes on."""
    if record.answers:
        messages = list(record.messages[: record.answers[0]])
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer.encode(prompt, add_special_tokens=False)[1 - limit :]
        opening = f"> {messages[-1]['content'][:400]}\n"
    else:
        tokens = tokenizer.encode(record.text[:400])[: min(8, limit - 1)]
        opening = ""
    inputs = torch.tensor([tokens], device=model.device)
    written = model.eval().generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=min(80, limit - len(tokens)),
    )[0]
    shown = written[len(tokens) :] if record.answers else written
    return opening + tokenizer.decode(shown, skip_special_tokens=True)


def usage(folder: Path, is_chat: bool) -> str:
    prompt = "[{'role': 'user', 'content': 'Hello!'}]" if is_chat else "'Once'"
    return (
        f"Saved the model and its tokenizer in {folder}, for `from_pretrained`. To try it:\n\n"
        "    from transformers import pipeline\n"
        f"    generate = pipeline('text-generation', {str(folder.absolute())!r})\n"
        f"    print(generate({prompt}))"
    )


def _load(kind: Any, name: str, **options: object) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise LaunchError(f"cannot load the model {name}: {cause}") from None
