"""The demo's command line, which both the launcher and the ranks read."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from braidflow.errors import LaunchError

_LEAST = {"steps": 1, "ranks": 1, "tensor": 1, "pipeline": 1, "accumulate": 1, "max_restarts": 0}
_LEAST |= {"batch_size": 1, "max_length": 2}
_FOR_A_MODEL = ("chat", "output", "lora", "max_length", "batch_size", "learning_rate")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LaunchError(message)


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    """Return the flags, with the `batch_size` and `learning_rate` that suit the model."""
    options = _parser().parse_args(arguments)
    for name, least in _LEAST.items():
        if (count := getattr(options, name)) is not None and count < least:
            raise LaunchError(f"--{name.replace('_', '-')} must be at least {least}, got {count}")
    if options.learning_rate is not None and not 0 < options.learning_rate < math.inf:
        raise LaunchError(f"--learning-rate must be positive, got {options.learning_rate}")
    if options.model:
        options.batch_size = options.batch_size or 8
        options.learning_rate = options.learning_rate or (3e-4 if options.lora else 1e-4)
        if options.text and options.text.suffix.lower() in (".jsonl", ".ndjson", ".json"):
            options.chat, options.text = options.text, None
    elif given := [name for name in _FOR_A_MODEL if getattr(options, name)]:
        raise LaunchError(f"--{given[0].replace('_', '-')} needs --model, the model to fine-tune")
    else:
        options.steps, options.batch_size, options.learning_rate = options.steps or 1000, 32, 5e-3
    if options.batch_size % options.accumulate:
        raise LaunchError(
            f"--accumulate must divide the batch of {options.batch_size}, got {options.accumulate}"
        )
    if options.ranks and options.ranks % (copy := options.tensor * options.pipeline):
        raise LaunchError(
            f"--tensor {options.tensor} with --pipeline {options.pipeline} needs a multiple of "
            f"{copy} ranks, got --ranks {options.ranks}"
        )
    return options


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "braidflow demo",
        description="Train a small GPT in parallel, or fine-tune a Hugging Face model and save it.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    data = parser.add_mutually_exclusive_group().add_argument
    data("--text", type=Path, metavar="FILE", help="what to learn (default: Python's own manual)")
    data("--chat", type=Path, metavar="FILE", help="conversations for --model, in JSON Lines")
    add("--encoding", default="UTF-8", metavar="NAME", help="that of the file (default: UTF-8)")
    add("--model", metavar="NAME", help="a Hugging Face model to fine-tune instead, or its folder")
    add("--steps", type=int, metavar="N", help="default: 1000; with --model a pass, or at least 20")
    add("--ranks", type=int, metavar="N", help="default: one for each GPU, or 2 on a CPU")
    add("--tensor", type=int, default=1, metavar="N", help="ranks that share each layer")
    add("--pipeline", type=int, default=1, metavar="N", help="pipeline stages")
    add("--zero", type=int, choices=[1, 2, 3], help="the ZeRO stage")
    add("--accumulate", type=int, default=1, metavar="N", help="micro-batches to a step")
    add("--recompute", action="store_true", help="recompute every layer in backward")
    add(
        "--amp",
        nargs="?",
        const="bfloat16",
        choices=["bfloat16", "float16"],
        help="mixed precision (bfloat16 if no dtype follows)",
    )
    add("--fuse", action="store_true", help="fuse kernels, which needs a C++ compiler")
    add("--checkpoint", metavar="DIR", help="save here, and resume from here")
    add("--max-restarts", type=int, default=0, metavar="N", help="restarts after a failure")
    add = parser.add_argument_group("with --model").add_argument
    add("--output", type=Path, metavar="DIR", help="a new folder for the result (default: tuned)")
    add("--lora", action="store_true", help="train LoRA adapters, and merge them in at the end")
    add("--max-length", type=int, metavar="N", help="tokens to a row (default: 1024; --text: 128)")
    add("--batch-size", type=int, metavar="N", help="rows to a step, on all ranks (default: 8)")
    add("--learning-rate", type=float, metavar="X", help="default: 1e-4, or 3e-4 with --lora")
    return parser
