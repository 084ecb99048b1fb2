"""The prompts file, and the conversation of a chat."""

import pytest

from megatron_lite.config import TokenizerConfig
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.errors import DataError
from megatron_lite.generation.chat import Chat
from megatron_lite.generation.prompts import PromptEncoder, read_prompts
from tests.data.sft.chats import assistant, user, write_rows

OPEN = "<|im_start|>assistant\n"


def chatml(*turns, system=None):
    roles = [("system", system)] * bool(system)
    roles += [(("user", "assistant")[n % 2], text) for n, text in enumerate(turns)]
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in roles) + OPEN


def pair(side):
    return {"chosen": side("yes"), "rejected": side("no")}


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return load_tokenizer(TokenizerConfig("HuggingFaceTokenizer", tokenizer_model=str(chat_model)))


def read(tokenizer, path, notes=None):
    return read_prompts(str(path), tokenizer, 64, print if notes is None else notes.append)


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"prompt": "the cat "}, "the cat "),
        ({"Text": "the cat"}, "the cat"),
        ({"messages": [user("a")]}, chatml("a")),
        ({"messages": [user("a"), assistant("b")]}, chatml("a")),
        ({"messages": [user("a"), assistant("b"), user("c")]}, chatml("a", "b", "c")),
        ({"conversations": [{"from": "human", "value": "a"}]}, chatml("a")),
        ({"prompt": [user("a")]}, chatml("a")),
        ({"instruction": "a"}, chatml("a")),
        ({"question": "a", "answer": "b"}, chatml("a")),
        ({"prompt": "a", "completion": "b"}, chatml("a")),
        ({"prompt": "a", "system": "s"}, chatml("a", system="s")),
        ({"prompt": "a", "chosen": "b"}, chatml("a")),
        ({"prompt": [user("a")], **pair(lambda reply: [assistant(reply)])}, chatml("a")),
        (pair(lambda reply: [user("a"), assistant(reply)]), chatml("a")),
        ({"question": "a", "chosen_response": "b", "rejected_response": "c"}, chatml("a")),
        (
            {"prompt": "a", **pair(lambda r: [user("a"), assistant("b"), user("c"), assistant(r)])},
            chatml("a", "b", "c"),
        ),
        (pair(lambda reply: f"\n\nHuman: a\n\nAssistant: {reply}"), chatml("a")),
        ({"prompt": "\n\nHuman: a\n\nAssistant:", **pair(str)}, chatml("a")),
        (pair(lambda reply: f"the cat s{reply}"), "the cat"),
    ],
)
def test_a_row_is_tokenized_as_transformers_would(tokenizer, oracle, tmp_path, row, text):
    (prompt,) = read(tokenizer, write_rows(tmp_path / "rows.jsonl", [row]))
    ids = oracle.tokenizer.encode(text, add_special_tokens=not text.endswith(OPEN))
    assert (prompt.text, list(prompt.ids)) == (text, ids)


@pytest.mark.parametrize("has_bos", [False, True])
def test_a_pairs_rendered_prompt_gets_no_second_template_or_bos(
    tokenizer, oracle, tmp_path, has_bos
):
    row = {"prompt": oracle.tokenizer.bos_token * has_bos + chatml("a"), **pair(str)}
    (prompt,) = read(tokenizer, write_rows(tmp_path / "rows.jsonl", [row]))
    assert list(prompt.ids) == oracle.tokenizer.encode(chatml("a"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.txt", "\ufeffnaïve cat\r\n\r\n42\r\n".encode()),
        ("notepad.txt", "naïve cat\n42".encode("utf-16")),
        ("excel.csv", "id;Prompt\r\n1;naïve cat\r\n2;42\r\n;\r\n".encode()),
        ("array.json", '[\n {"prompt": "naïve cat"},\n {"prompt": "42"}\n]'.encode()),
    ],
)
def test_files_as_people_save_them(tokenizer, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [prompt.text for prompt in read(tokenizer, tmp_path / name)] == ["naïve cat", "42"]


def test_keys_that_are_not_read_are_named(tokenizer, tmp_path):
    notes = []
    read(tokenizer, write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "temperature": 1}]), notes)
    assert len(notes) == 1 and "temperature" in notes[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"promt": "a"}', 'expected "prompt" or "text".*promt'),
        ('{"prompt": null}', "the row has no values"),
        ("the cat", "must be a JSON object.*end the file's name in .txt"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "no message to reply to"),
        ('{"prompt": "%s"}' % ("~" * 63), "has 64 tokens, and the model has 64 positions"),
        ('{"prompt": "%s"}' % ("~" * 10**6), "has 1,000,000 characters, and the model has 64"),
    ],
    ids=range(6),
)
def test_a_bad_row_is_named_by_its_line(tokenizer, tmp_path, line, message):
    (path := tmp_path / "rows.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}\n')
    with pytest.raises(DataError, match=f"rows.jsonl:3: .*{message}"):
        read(tokenizer, path)


def test_an_empty_cell_is_counted_aloud(tokenizer, tmp_path):
    notes = []
    (path := tmp_path / "cells.csv").write_text("id,prompt\n1,\n2,a\n")
    assert [prompt.text for prompt in read(tokenizer, path, notes)] == ["", "a"]
    assert "1 of 2 prompts are empty" in notes[0]


def test_a_file_with_no_prompts_is_refused(tokenizer, tmp_path):
    (path := tmp_path / "blank.txt").write_text("\n \n")
    with pytest.raises(DataError, match="has no prompts"):
        read(tokenizer, path)


def test_a_chat_keeps_its_turns_until_it_is_cleared(tokenizer):
    chat = Chat(PromptEncoder(tokenizer, 4096), 16, pytest.fail)
    assert chat.handle_line("/system s") is chat.handle_line("  ") is None
    assert chat.handle_line("a").text == chatml("a", system="s")
    chat.add_reply("b")
    assert chat.handle_line("/etc c").text == chatml("a", "b", "/etc c", system="s")
    assert chat.handle_line("/clear") is None
    assert chat.handle_line("d").text == chatml("d", system="s")


@pytest.mark.parametrize("line", ["/help", "/quit", " /Clear "])
def test_a_command_that_the_chat_lacks_is_not_sent_to_the_model(tokenizer, line):
    notes = []
    assert Chat(PromptEncoder(tokenizer, 4096), 16, notes.append).handle_line(line) is None
    assert "/exit" in notes[0]


def test_a_long_chat_forgets_its_start_and_a_long_message_is_left_out(tokenizer, oracle):
    notes, room = [], 8
    positions = len(oracle.tokenizer.encode(chatml(*"abc"), add_special_tokens=False)) + room
    chat = Chat(PromptEncoder(tokenizer, positions), room, notes.append)
    for question, reply in ("ab", "cd"):
        chat.handle_line(question)
        chat.add_reply(reply)
    assert not notes
    assert chat.handle_line("~" * positions) is None
    assert chat.handle_line("e").text == chatml("c", "d", "e")
    assert "The message is left out" in notes[0] and "first 2 messages are forgotten" in notes[1]
