"""Turn records into a pretrained model's tokens, and those into padded batches."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from braidflow.demo.chat_file import Record, listed
from braidflow.errors import LaunchError

IGNORED = -100
"""The target that `cross_entropy` leaves out."""
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}:{{ '\\n' + m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
_Spans = list[tuple[int, int]]


class Examples:
    """Rows of at most `limit` tokens. Each is an array of inputs above their targets."""

    def __init__(self, records: Sequence[Record], tokenizer: Any, limit: int, source: str) -> None:
        self.rows: list[np.ndarray] = []
        self.notes: list[str] = []
        self._tokenizer, self._limit, self._source = tokenizer, limit, source
        if any(record.answers for record in records):
            self._prepare_for_chats()
        troubles: dict[str, list[str]] = {}
        for record in records:
            if trouble := self._add(record):
                troubles.setdefault(trouble, []).append(record.place)
        reports = [
            f"{what}: {len(places):,} ({listed(places)})" for what, places in troubles.items()
        ]
        if not self.rows:
            raise LaunchError(f"{source} has nothing to learn. {'. '.join(reports)}")
        self.notes += reports

    def batch(self, step: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a step's inputs and targets. Each pass over the rows has an order of its own.

        Padding comes last, where no token of a causal model attends to it, so it needs no mask.
        """
        count = len(self.rows)
        places = (divmod(index, count) for index in range(step * size, (step + 1) * size))
        rows = [self.rows[_order(count, epoch)[index]] for epoch, index in places]
        inputs = np.zeros((size, max(row.shape[1] for row in rows)), np.int64)
        targets = np.full_like(inputs, IGNORED)
        for index, row in enumerate(rows):
            inputs[index, : row.shape[1]], targets[index, : row.shape[1]] = row
        return inputs, targets

    def _prepare_for_chats(self) -> None:
        tokenizer = self._tokenizer
        if not tokenizer.is_fast:
            raise LaunchError("to find the answers' tokens, --chat needs a fast tokenizer")
        if not tokenizer.chat_template:
            if not tokenizer.eos_token:
                raise LaunchError("the tokenizer has no chat template, and no token to end a turn")
            tokenizer.chat_template = PLAIN_TEMPLATE
            self.notes.append(
                'The tokenizer has no chat template. It gets a plain one, with "User:" and '
                '"Assistant:", which is saved with it.'
            )

    def _add(self, record: Record) -> str | None:
        """Add a record's rows, and say what happened to it if it is not learned whole."""
        if not record.teaches:
            return "Skipped, with no answer"
        if record.text:
            tokens = self._tokenizer.encode(record.text)
            if (end := self._tokenizer.eos_token_id) is not None and tokens[-1:] != [end]:
                tokens.append(end)
            # Pieces overlap by a token, so that each token is a target once.
            for start in range(0, len(tokens) - 1, self._limit - 1):
                piece = tokens[start : start + self._limit]
                self.rows.append(np.array([piece[:-1], piece[1:]], np.int32))
            return None if len(tokens) > 1 else "Skipped, with under two tokens"
        before, is_cut = len(self.rows), False
        for text, spans in self._rendered(record):
            found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            ids, (starts, ends) = (
                np.array(found.input_ids),
                np.reshape(found.offset_mapping, (-1, 2)).T,
            )
            is_answer = np.any([(ends > start) & (starts < end) for start, end in spans], axis=0)
            is_cut |= bool(is_answer[self._limit :].any())
            if len(learned := np.flatnonzero(is_answer[1 : self._limit])):
                row = np.array([ids[:-1], np.where(is_answer, ids, IGNORED)[1:]], np.int32)
                self.rows.append(row[:, : learned[-1] + 1].copy())
        if len(self.rows) == before:
            return f"Skipped, with no answer within --max-length {self._limit}"
        return f"Cut at --max-length {self._limit}" if is_cut else None

    def _rendered(self, record: Record) -> Iterator[tuple[str, _Spans]]:
        """Yield a conversation's text, with the characters that the assistant writes.

        Some templates rewrite earlier turns, to drop their reasoning for instance. An answer then
        starts a new text, so that it follows what the model will be given.
        """
        text, spans = "", _Spans()
        for index in record.answers:
            before = list(record.messages[:index])
            prompt = self._render(record, before, add_generation_prompt=True)
            answered = self._render(record, [*before, record.messages[index]])
            start = len(prompt)
            if not answered.startswith(prompt):  # The answer starts where another would differ.
                other = self._render(record, [*before, {"role": "assistant", "content": "\0"}])
                pairs = enumerate(zip(answered, other, strict=False))
                start = next((at for at, (a, b) in pairs if a != b), len(answered))
            if not answered.startswith(text):
                yield text, spans
                spans = []
            text = answered
            spans.append((start, len(text)))
        yield text, spans

    def _render(self, record: Record, messages: list[dict[str, str]], **options: bool) -> str:
        from jinja2 import TemplateError

        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise LaunchError(
                f"{self._source}, {record.place}: the model's chat template refuses it: {error}"
            ) from None


@functools.lru_cache(maxsize=2)
def _order(count: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(epoch).permutation(count)
