"""The demo's command line, which both the launcher and the ranks read, and the text it names."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from braidflow.errors import LaunchError

_LEAST = {"steps": 1, "ranks": 1, "tensor": 1, "pipeline": 1, "accumulate": 1, "max_restarts": 0}
_ENCODING_HINT = (
    "save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LaunchError(message)


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    """Return the flags, with the `steps`, `batch_size` and `learning_rate` that suit the model."""
    options = _parser().parse_args(arguments)
    for name, least in _LEAST.items():
        if (count := getattr(options, name)) is not None and count < least:
            raise LaunchError(f"--{name.replace('_', '-')} must be at least {least}, got {count}")
    steps, options.batch_size, options.learning_rate = (
        (20, 8, 1e-4) if options.model else (1000, 32, 5e-3)
    )
    options.steps = options.steps or steps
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
        description="Train a small GPT in parallel, and print what it writes.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="what to learn (default: Python's own manual)")
    add("--encoding", default="UTF-8", metavar="NAME", help="that of --text (default: UTF-8)")
    add("--model", metavar="NAME", help="a Hugging Face model to fine-tune instead")
    add("--steps", type=int, metavar="N", help="default: 1000, or 20 with --model")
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
    return parser


def python_manual() -> str:
    """Return Python's own manual, which needs no download, without indents, tables and rules."""
    from pydoc_data.topics import topics

    lines = (line.strip() for topic in topics.values() for line in topic.splitlines())
    return "\n".join(line for line in lines if line and line[0] not in "|+*=-")


def read_text(path: Path, encoding: str = "UTF-8") -> str:
    try:
        text = path.read_text(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}") from None
    except LookupError:
        raise LaunchError(f"--encoding {encoding} is not a text encoding") from None
    except UnicodeError as error:
        raise LaunchError(
            f"{path} is not a text file in {encoding} ({error}): {_ENCODING_HINT}"
        ) from None
    if "\0" in text:
        raise LaunchError(
            f"{path} is not a text file in {encoding} (it has null bytes): {_ENCODING_HINT}"
        )
    if not text.strip():
        raise LaunchError(f"{path} is empty")
    return "\n".join(text.splitlines())
