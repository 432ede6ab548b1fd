"""How the demo reads a chat file, and which of its tokens it learns."""

import json
from pathlib import Path

import pytest
from chat_model import CHAT_ML, make_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st

from braidflow.demo.chat_file import Record, read_chats
from braidflow.demo.tokenizing import IGNORED, Examples
from braidflow.errors import LaunchError

ASKED, ANSWER = "Où?\n\nIci\u2028là\x85", "42"
USER, ASSISTANT = {"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWER}
GOOD = json.dumps({"messages": [USER, ASSISTANT]}, ensure_ascii=False)


@pytest.fixture(autouse=True)
def empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def read(text, encoding="utf-8"):
    Path("chats").write_bytes(text.encode(encoding))
    return read_chats(Path("chats"), encoding)


def chat(*contents, place="line 1"):
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return Record(place, "", messages, range(1, len(contents), 2))


def learned(records, template=CHAT_ML, limit=200):
    """Return the text of each row's targets, and the notes."""
    tokenizer = make_tokenizer(template)
    examples = Examples(records, tokenizer, limit, "chats")
    return [tokenizer.decode(t[t != IGNORED].tolist()) for _, t in examples.rows], examples.notes


@pytest.mark.parametrize(
    "record",
    [
        {"id": 7, "messages": [USER, ASSISTANT | {"tool_calls": None}], "text": "rendered"},
        {"messages": [USER, ASSISTANT | {"content": [{"type": "text", "text": "4"}, "2"]}]},
        {"conversations": [{"from": "Human", "value": ASKED}, {"from": "gpt", "value": ANSWER}]},
        {"prompt": ASKED, "completion": ANSWER, "messages": None},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"instruction": "Où?", "input": "Ici\u2028là\x85", "output": 42, "text": "rendered"},
        {"instruction": ASKED, "input": float("nan"), "output": ANSWER, "prompt": "rendered"},
        {"instruction": "Où?", "question": "Ici\u2028là\x85", "answer": ANSWER},
        {"instruction": ASKED, "context": "", "response": ANSWER},
    ],
)
def test_every_form_gives_the_same_conversation(record):
    assert read(json.dumps(record)) == [Record("line 1", "", [USER, ASSISTANT], [1])]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [USER, ASSISTANT | {"weight": 0}, USER, ASSISTANT | {"weight": 1}]},
        {"messages": [USER, ASSISTANT | {"content": " "}, USER, ASSISTANT, USER]},
        {"prompt": [USER, ASSISTANT, USER], "completion": [ASSISTANT]},
        {"messages": [ASSISTANT, USER, USER, ASSISTANT]},
    ],
)
def test_some_turns_of_the_assistant_are_only_context(record):
    assert read(json.dumps(record))[0].answers == [3]


def test_a_system_prompt_and_a_history_come_first():
    record = {"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]]}
    [found] = read(json.dumps(record))
    assert [message["content"] for message in found.messages] == list("sabcd")
    assert found.answers == [2, 4]


@settings(max_examples=40)
@given(
    texts=st.lists(st.text('a"\\\n\r\u2028\x85\f],é😀').map("x{}".format), min_size=1, max_size=3),
    form=st.sampled_from(["lines", "indented", "array", "indented array"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n \n"]),
    start=st.sampled_from(["", "\ufeff", "\n"]),
    end=st.sampled_from(["", "\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-16", "gb18030"]),
)
def test_a_file_reads_the_same_however_it_is_saved(texts, form, newline, start, end, encoding):
    records = [{"text": text} for text in texts]
    values, indent = [records] if "array" in form else records, 2 if "indented" in form else None
    source = "\n".join(json.dumps(value, ensure_ascii=False, indent=indent) for value in values)
    found = read((start + source + end).replace("\n", newline), encoding)
    assert [record.text for record in found] == texts


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (GOOD[:-1], "not valid JSON (Expecting ',' delimiter at column"),
        ("{'text': 'a'}", "not valid JSON"),
        ('"hello"', 'a record must be a JSON object, not "hello"'),
        ('{"prompt": "a"}', 'but only ["prompt"] have values'),
        ('{"messages": "a"}', '"messages" must be a list'),
        ('{"messages": [{"role": "user"}]}', 'message 1 has no "content"'),
        (GOOD.replace("assistant", "asistant"), 'message 2 has the role "asistant"'),
        (GOOD.replace('"42"', '[{"type": "image"}]'), "content of message 2 must be text"),
        (GOOD.replace('"42"', '"", "tool_calls": [{}]'), 'message 2 has "tool_calls"'),
        (GOOD.replace('"42"', '"a", "weight": 0.5'), "weight of message 2 must be 0 or 1"),
        ('{"text": "\\ud83d"}', "half of a character"),
        pytest.param("[" * 100_000, "recursion", id="nested"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(line, cause):
    with pytest.raises(LaunchError, match=r"^chats, line 3: .*Also bad: line 5$") as refusal:
        read("\r\n".join([GOOD, "", line, GOOD, "?"]))
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f"[\n{GOOD},\n\n{{}}\n]", r"line 4 \(entry 2\): expected"),
        (f"[\n{GOOD}\n{GOOD}\n]", "line 3: not valid JSON"),
        (json.dumps({"messages": [USER]}), "nothing to learn"),
        ("[]", "nothing to learn"),
    ],
)
def test_a_bad_file_is_refused(text, complaint):
    with pytest.raises(LaunchError, match=complaint):
        read(text)


def test_a_byte_of_another_encoding_is_reported_with_its_line():
    Path("chats").write_bytes('{"text": "a"}\r\r\n{"text": "é"}'.encode("cp1252"))
    with pytest.raises(LaunchError, match=r"line 3: .*--encoding"):
        read_chats(Path("chats"))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHAT_ML, ["two<|im_end|>\nfour é<|im_end|>\n"]),
        (None, ["two<|im_end|>\nfour é<|im_end|>\n"]),
        (  # Only the last turn keeps its reasoning.
            CHAT_ML.replace(
                "m.content", "('!' if loop.last and loop.index is even else '') + m.content"
            ),
            ["!two<|im_end|>\n", "!four é<|im_end|>\n"],
        ),
        (  # A prompt is no start of the answered conversation.
            "{{ 'Answer: ' if add_generation_prompt }}" + CHAT_ML,
            ["two<|im_end|>\nfour é<|im_end|>\n"],
        ),
    ],
    ids=["chatml", "none", "rewriting", "other prompt"],
)
def test_only_the_answers_are_learned(template, expected):
    targets, notes = learned([chat("one", "two", "three", "four é")], template)
    assert targets == expected
    assert ("no chat template" in "".join(notes)) == (template is None)


def test_what_is_cut_or_skipped_is_reported():
    long = " ".join(["six"] * 20)
    chats = [("one", "two"), ("one", long), (long, "two"), ("one",), ("one", "two", long)]
    records = [chat(*each, place=f"line {number}") for number, each in enumerate(chats, 1)]
    assert learned(records, limit=12) == (
        ["two<|im_end|>\n", "six six six", "two<|im_end|>\n"],
        [
            "Cut at --max-length 12: 1 (line 2)",
            "Skipped, with no answer within --max-length 12: 1 (line 3)",
            "Skipped, with no answer: 1 (line 4)",
        ],
    )
    with pytest.raises(LaunchError, match=r"nothing to learn.*--max-length 4"):
        learned(records, limit=4)


def test_a_template_that_refuses_a_conversation_names_its_line():
    with pytest.raises(LaunchError, match=r"chats, line 9: .*must alternate"):
        learned([chat("a", "b", place="line 9")], "{{ raise_exception('must alternate') }}")


def test_a_long_text_is_learned_whole_and_each_pass_has_each_row():
    records = [Record("line 1", "one two three four five six seven")]
    assert learned(records, limit=4) == ([" two three four", " five six seven", "<|im_end|>"], [])
    examples = Examples(records, make_tokenizer(), 4, "chats")
    batches = [examples.batch(step, 1)[0].tolist()[0] for step in range(6)]
    rows = sorted(inputs.tolist() for inputs, _ in examples.rows)
    assert sorted(batches[:3]) == sorted(batches[3:]) == rows
