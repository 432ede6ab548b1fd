"""What a run reads and where it writes. The launcher checks both before it starts a rank."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
from argparse import Namespace
from pathlib import Path

from braidflow.demo.chat_file import Record, read_chats
from braidflow.demo.text import python_manual, read_text
from braidflow.errors import LaunchError

_DEFAULT_OUTPUT = Path("tuned")
_SETTINGS = "fine-tune.json"


def checked_records(options: Namespace) -> list[Record]:
    """Return what there is to learn, once the folders that the run writes are known to suit."""
    if options.chat:
        records = read_chats(options.chat, options.encoding)
    else:
        text = read_text(options.text, options.encoding) if options.text else python_manual()
        records = [Record("line 1", text)]
    if options.model:
        _check_output(options)
        if options.checkpoint:
            _check_settings(options, records)
    return records


def free_output(options: Namespace) -> Path:
    """Make the output folder. If its name is taken by now, a number follows it."""
    wanted = options.output or _DEFAULT_OUTPUT
    numbered = (Path(f"{wanted.resolve()}-{number}") for number in itertools.count(2))
    folder = next(filter(_is_free, itertools.chain([wanted], numbered)))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def keep_settings(options: Namespace, records: list[Record]) -> None:
    """Note beside a new run's checkpoints what they will be of."""
    if not _has_steps(folder := Path(options.checkpoint)):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _SETTINGS).write_text(json.dumps(_settings(options, records)), "utf-8")


def _check_output(options: Namespace) -> None:
    if options.output and not _is_free(options.output):
        raise LaunchError(f"--output {options.output} exists: name a new or empty folder")
    folder = options.output.resolve() if options.output else Path.cwd()
    checkpoints = [Path(options.checkpoint).resolve()] if options.checkpoint else []
    if options.output and any(each.is_relative_to(folder) for each in checkpoints):
        raise LaunchError("--checkpoint must be outside --output, which is for the model alone")
    for written in (folder, *checkpoints):
        nearest = next(each for each in (written, *written.parents) if os.path.exists(each))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise LaunchError(f"cannot write to {written}: {nearest} is no folder, or is read-only")


def _check_settings(options: Namespace, records: list[Record]) -> None:
    """Another run's checkpoint would pass for this one's result, and overrule its flags."""
    folder = Path(options.checkpoint)
    if _has_steps(folder) and (folder / _SETTINGS).is_file():
        try:
            saved = dict(json.loads((folder / _SETTINGS).read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise LaunchError(f"cannot read {folder / _SETTINGS}: {error}") from None
        for name, value in _settings(options, records).items():
            if saved.get(name) != value:
                raise LaunchError(
                    f"--checkpoint {folder} is of a run that differs in {name}: repeat that run's "
                    "command, or name another folder"
                )


def _settings(options: Namespace, records: list[Record]) -> dict[str, object]:
    data = hashlib.sha256()
    for record in records if options.chat or options.text else ():
        data.update(json.dumps(record[1:]).encode())
    return {
        "--model": os.path.normpath(options.model),
        "its data": data.hexdigest(),
        "--lora": options.lora,
        "--batch-size": options.batch_size,
        "--learning-rate": options.learning_rate,
        "--max-length": options.max_length,
    }


def _has_steps(folder: Path) -> bool:
    return any(folder.glob("step-*"))


def _is_free(folder: Path) -> bool:
    try:
        return not os.path.lexists(folder) or not any(folder.iterdir())
    except OSError:
        return False
