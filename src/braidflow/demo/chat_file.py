"""Read a file of conversations, in JSON Lines or as a JSON array, in the common forms."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from braidflow.demo.text import read_text
from braidflow.errors import LaunchError

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot"], "assistant"),
}
_TURNS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "input", "context")
_ANSWERS = ("output", "completion", "response", "answer")
_TOOLS = ("tools", "functions", "tool_calls", "function_call")
_REASONING = ("reasoning_content", "thinking")
# Numbers stay as they were written, since an answer may be one. pandas writes NaN for a gap.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_GAP = re.compile(r"[\s,]*")


class Record(NamedTuple):
    """A conversation, or else a plain text."""

    place: str
    text: str = ""
    messages: Sequence[dict[str, str]] = ()
    answers: Sequence[int] = ()
    """The indices of the messages to learn."""

    @property
    def teaches(self) -> bool:
        return bool(self.answers or self.text.strip())


def read_chats(path: Path, encoding: str = "UTF-8") -> list[Record]:
    """Return every record, or raise an error that has the first bad line's cause."""
    records, faults = [], {}
    try:
        for place, source in _entries(read_text(path, encoding)):
            try:
                records.append(_record(place, _DECODER.decode(source)))
            except json.JSONDecodeError as error:
                faults[place] = _syntax_fault(error)
            except (ValueError, RecursionError) as error:
                faults[place] = str(error)
    except json.JSONDecodeError as error:
        faults[f"line {error.lineno}"] = _syntax_fault(error)
    except RecursionError as error:
        raise LaunchError(f"{path}: {error}") from None
    if faults:
        first, *others = faults
        more = f". Also bad: {listed(others)}" if others else ""
        raise LaunchError(f"{path}, {first}: {faults[first]}{more}")
    if not any(record.teaches for record in records):
        raise LaunchError(f"{path} has nothing to learn: no text, and no answer to a question")
    return records


def listed(places: Sequence[str]) -> str:
    more = f" and {len(places) - 5:,} more" if len(places) > 5 else ""
    return ", ".join(places[:5]) + more


def _syntax_fault(error: json.JSONDecodeError) -> str:
    return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"


def _entries(text: str) -> Iterator[tuple[str, str]]:
    """Yield each record's place and source."""
    if not (opening := re.match(r"\s*(\[|(?=\{\s*\n))", text)):
        for number, line in enumerate(text.split("\n"), 1):  # splitlines() would split at U+2028.
            if (source := line.removeprefix("\N{BYTE ORDER MARK}")).strip():  # Joined files.
                yield f"line {number}", source
        return
    if opening[1]:  # An array, and otherwise indented objects, as jq writes them.
        _DECODER.decode(text)
        text = text.rstrip().removesuffix("]")
    number, count, start, end = 1, 0, 0, opening.end()
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        number, count = number + text.count("\n", start, gap.end()), count + 1
        start, end = gap.end(), _DECODER.raw_decode(text, gap.end())[1]
        yield f"line {number} (entry {count})", text[start:end]


def _record(place: str, value: object) -> Record:
    fields = _fields(value, "a record")
    questions, answer = [k for k in _QUESTIONS if k in fields], _first(fields, _ANSWERS)
    if key := _first(fields, _TURNS):
        turns = _turns(fields[key], key)
    elif questions and answer:
        turns = _history(fields.get("history", []))
        if isinstance(fields[questions[0]], list) and _has_roles(fields[questions[0]]):
            turns += [(message, False) for message, _ in _turns(fields[questions[0]], questions[0])]
        else:  # A prompt beside an instruction is that instruction in some model's template.
            parts = [k for k in questions if k != "prompt" or questions[0] != "instruction"]
            asked = "\n\n".join(filter(None, (_text(fields[k], f'"{k}"') for k in parts)))
            turns.append(_turn("user", asked, "the question"))
        if isinstance(fields[answer], list) and _has_roles(fields[answer]):
            turns += _turns(fields[answer], answer)
        else:
            turns.append(_turn("assistant", fields[answer], f'"{answer}"'))
    elif "text" in fields:
        return Record(place, _text(fields["text"], '"text"'))
    else:
        raise ValueError(
            'expected "messages", "conversations", "prompt" with "completion", "instruction" with '
            f'"output", or "text", but only {json.dumps(list(fields)[:8])} have values'
        )
    system = _first(fields, ("system", "system_prompt"))
    if system and fields[system] and all(message["role"] != "system" for message, _ in turns):
        turns.insert(0, _turn("system", fields[system], f'"{system}"'))
    # An opening line of the assistant's answers nothing, so it is only context.
    answers = [index for index, (_, is_learned) in enumerate(turns) if is_learned and index]
    return Record(place, "", [message for message, _ in turns], answers)


_Turn = tuple[dict[str, str], bool]
"""A message, and whether to learn it."""


def _turns(value: object, key: str) -> list[_Turn]:
    if not isinstance(value, list):
        raise ValueError(f'"{key}" must be a list of messages, not {_shown(value)}')
    turns = []
    for number, each in enumerate(value, 1):
        fields = _fields(each, name := f"message {number}")
        role, content = _first(fields, ("role", "from")), _first(fields, ("content", "value"))
        if not role or not content:
            raise ValueError(f'{name} has no "{"content" if role else "role"}"')
        if not (known := _ROLES.get(str(fields[role]).strip().lower())):
            raise ValueError(
                f"{name} has the role {_shown(fields[role])}, not system, user or assistant"
            )
        message, is_learned = _turn(known, fields[content], f"the {content} of {name}")
        message |= {k: _text(fields[k], f"the {k} of {name}") for k in _REASONING if k in fields}
        if (weight := fields.get("weight", "1")) not in ("0", "0.0", False, "1", "1.0", True):
            raise ValueError(f"the weight of {name} must be 0 or 1, not {_shown(weight)}")
        turns.append((message, is_learned and weight in ("1", "1.0", True)))
    return turns


def _history(value: object) -> list[_Turn]:
    if not isinstance(value, list) or any(not isinstance(p, list) or len(p) != 2 for p in value):
        raise ValueError(f'"history" must be a list of [question, answer], not {_shown(value)}')
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in value)
    return [_turn(role, content, '"history"') for pair in turns for role, content in pair]


def _turn(role: str, content: object, name: str) -> _Turn:
    text = _text(content, name)
    return {"role": role, "content": text}, role == "assistant" and bool(text.strip())


def _text(value: object, name: str) -> str:
    parts = value if isinstance(value, list) else [value]
    texts: list[Any] = [p.get("text", p) if isinstance(p, dict) else p for p in parts]
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(f"{name} must be text, not {_shown(text)}")
        if half := re.search("[\ud800-\udfff]", text):
            raise ValueError(f"{name} has half of a character, {_shown(half[0])}")
    return "".join(texts)


def _fields(value: object, name: str) -> dict[str, Any]:
    """Return an object's fields but the nulls, which exported tables have for absent ones."""
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, not {_shown(value)}")
    if tools := [key for key in _TOOLS if value.get(key) not in (None, [], "", "[]")]:
        raise ValueError(f'{name} has "{tools[0]}", but the demo does not train the use of tools')
    return {key: field for key, field in value.items() if field is not None}


def _first(fields: dict[str, Any], keys: Sequence[str]) -> str | None:
    return next((key for key in keys if key in fields), None)


def _has_roles(items: list[object]) -> bool:
    return any(isinstance(item, dict) and _first(item, ("role", "from")) for item in items)


def _shown(value: object) -> str:
    source = json.dumps(value)
    return source if len(source) <= 40 else source[:37] + "..."
