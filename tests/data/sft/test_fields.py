"""Nothing in a row is dropped or changed without a word."""

import csv
import json

import pytest

from megatron_lite.data.sft.counts import RowCounts
from megatron_lite.data.sft.dataset import load_sft_dataset
from megatron_lite.data.sft.fields import BadRow
from megatron_lite.data.sft.rows import read_conversation
from tests.data.sft.chats import CHATML, assistant, case, encode, encoder_for, targets_of, user

CHAT = [user("q"), assistant("a")]
PAIR = {"prompt": "q", "completion": "a"}
NAN = float("nan")


def report(encoder, rows):
    return sum((encode(encoder, row).counts for row in rows), RowCounts()).describe(9)


def contents(row):
    return [(message["role"], message["content"]) for message in read_conversation(row).messages]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        *zip(
            case("03-preference.jsonl"),
            [
                '"label" is False.*keep only the rows with good replies',
                '"chosen" marks preference data.*megatron-lite dpo.*make it the last of "messages"',
                '"output" is a list of 2 answers.*keep the best one',
            ],
            strict=True,
        ),
        (PAIR | {"Label": "False"}, '"label" is'),
        (PAIR | {"kto_tag": 0}, '"kto_tag" is'),
        ({"messages": [user("q"), assistant("a", label=False)]}, 'message 2: "label" is'),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, '"chosen" marks'),
        ({"chosen": CHAT, "rejected": CHAT}, '"chosen" marks'),
        (PAIR | {"chosen": "b"}, '"chosen" marks'),
        ({"messages": [user("q"), assistant(["a", "b"])]}, "list of 2 answers"),
        (case("05-lost-fields.jsonl")[3], '"images" holds media'),
        (PAIR | {"Audio": {"path": "a.wav"}}, '"audio" holds media'),
        ({"text": "a cat", "image": "a.png"}, '"image" holds media'),
        ({"messages": [user("q", videos=["a.mp4"]), CHAT[1]]}, 'message 1: "videos" holds'),
        ({"messages": [user([{"text": "q", "image": "a.png"}]), CHAT[1]]}, '"image" holds'),
        ({"messages": [assistant([{"text": "a", "train": False}])]}, "only a whole message"),
        ({"messages": [assistant("a", loss=0.5)]}, '"loss" must be 0 or 1'),
        (case("06-nan-empty.jsonl")[1], r"values only for \['instruction'\]"),
        ({"messages": [user("q"), assistant(NAN)]}, 'it has no "content"'),
        (PAIR | {"history": [["q", NAN]]}, '"history" must be text.*not missing'),
    ],
)
def test_a_row_that_would_teach_the_wrong_thing_is_refused_by_its_key(row, problem):
    with pytest.raises(BadRow, match=problem):
        read_conversation(row)


@pytest.mark.parametrize(
    "more",
    [
        {"label": True, "images": [], "video": ""},
        {"chosen": CHAT, "rejected": [user("q"), assistant("b")]},
        {"label": "sport", "weight": 0.5, "tools": NAN, "system": NAN},
    ],
)
def test_keys_that_say_nothing_against_a_reply_leave_it_as_it_is(more):
    assert read_conversation({"messages": CHAT} | more) == read_conversation(PAIR)


def silenced(**flags):
    return {"messages": [user("q"), assistant("Five.", **flags), user("q"), assistant("Four.")]}


@pytest.mark.parametrize(
    "row",
    [
        *case("04-message-flags.jsonl"),
        silenced(Loss="false"),
        silenced(training=False, weight=1),
        silenced(step_loss_mask=0.0),
        silenced(weight="0.00E+00"),
    ],
)
def test_other_trainers_flags_act_as_weight_0(chatml, row):
    assert targets_of(chatml, row) == ["Four.<|im_end|>"]
    assert not encode(chatml, row).counts.unread


def test_a_flag_that_asks_for_training_changes_nothing(chatml):
    assert len(targets_of(chatml, silenced(loss=True, masked=False, train=1))) == 2


def test_a_whole_row_can_be_kept_out_of_the_loss(chatml):
    assert encode(chatml, PAIR | {"weight": 0}).counts.dropped == 1


def test_the_text_beside_a_prompt_is_used():
    assert list(map(contents, case("05-lost-fields.jsonl")[:3])) == [
        [("system", "Answer in French."), ("user", "Name a pet."), ("assistant", "Un chat.")],
        [
            *(("user", "Name a country."), ("assistant", "Peru.")),
            *(("user", "And its capital?"), ("assistant", "Lima.")),
        ],
        [("user", "Translate.\n\nchien"), ("assistant", "dog")],
    ]
    assert contents({"question": "q", "context": "c", "answer": "a"})[0] == ("user", "q\n\nc")
    assert contents(PAIR | {"history": CHAT}) == contents({"messages": CHAT * 2})


def test_an_input_that_the_prompt_already_quotes_is_not_said_twice(chatml):
    row = {"prompt": "Translate chien.", "input": "chien", "response": "dog"}
    assert contents(row)[0] == ("user", "Translate chien.")
    assert '"input" in 1 rows' in report(chatml, [row])


def test_nan_is_a_missing_value_and_empty_replies_are_counted(chatml):
    fruit, _, fish = case("06-nan-empty.jsonl")
    assert contents(fruit) == [("user", "Name a fruit."), ("assistant", "Plum.")]
    blank = PAIR | {"completion": " \n"}
    assert "; 2 empty replies" in report(chatml, [fruit, fish, blank])


def test_each_of_the_other_shapes_is_read(chatml):
    text, *chats = case("20-refused-shapes.jsonl")
    greeting = [("user", "Hi."), ("assistant", "Hello.")]
    assert list(map(contents, chats)) == [[("user", "5+5?"), ("assistant", "10")], *[greeting] * 4]
    assert targets_of(chatml, text) == ["Rain fell all day.<|im_end|>"]
    summary = report(chatml, [text, *chats])
    assert '1 rows are "text"' in summary
    assert "not read" not in summary


@pytest.mark.parametrize("text", ["cat", "<s>cat", "<s>cat<|im_end|>"])
def test_a_text_row_has_one_bos_and_one_eos(chatml, text):
    assert (
        chatml.tokenizer.decode(encode(chatml, {"text": text}).tokens["id"]) == "<s>cat<|im_end|>"
    )


def test_a_csv_file_may_mix_the_shapes(chatml, tmp_path):
    rows = [PAIR, {"query": "q", "response": "a"}, {"input": "q", "output": "a"}]
    rows += [{"instruction": "q", "response": "a"}, {"text": "cat"}]
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, sorted({key for row in rows for key in row}))
        writer.writeheader()
        writer.writerows(rows)
    file = load_sft_dataset(str(path), chatml, "tiny", str(tmp_path))
    assert file.row_counts.describe(9) == report(chatml, [PAIR] * 4 + rows[-1:])


def test_every_key_that_is_not_read_is_listed_with_its_count(chatml):
    parts = [{"type": "text", "text": "q", "cache": "on"}]
    rows = [
        {"id": 1, "messages": [user(parts, mood="glad"), assistant("a", mood="sad")]},
        {"id": 2, "messages": [user("unanswered", loss=True)], "Notes {}\x1b": [], "gone": None},
        PAIR | {"Prompt": "again", "answer": "b"},
        {"system": "S", "messages": [{"role": "system", "content": "T"}, *CHAT]},
        {"messages": [user("q", name="Ada", thinking="hm"), assistant("a")]},
    ]
    listed = report(chatml, rows).partition("keys that were not read: ")[2].split(", ")
    assert set(listed) == {
        *('"id" in 2 rows', '"mood" in 2 messages', '"cache" in 1 text parts'),
        *('"loss" in 1 messages', r'"Notes {}\u001b" in 1 rows'),
        *('"prompt" in 1 rows', '"answer" in 1 rows', '"system" in 1 rows'),
        *('"name" in 1 messages', '"thinking" in 1 messages'),
    }


def test_the_keys_of_a_tool_call_are_listed_too():
    call = {"index": 0, "type": "function", "function": {"name": "f", "argz": {"x": 1}}}
    unread = read_conversation({"messages": [assistant("", tool_calls=[call])]}).unread
    assert unread == {'"index" in {} tool calls': 1, '"argz" in {} tool calls': 1}


def test_keys_without_number_take_bounded_room(chatml):
    summary = report(chatml, [PAIR | {f"key {n}": n for n in range(250)}])
    assert summary.endswith('"key 199" in 1 rows, 50 more')


def test_conversions_and_trimmed_white_space_are_counted(tokenizer, chatml):
    rows = [PAIR | {"completion": 1.5}, PAIR | {"prompt": ["a", "b"]}, PAIR | {"completion": "  a"}]
    assert "2 rows have a fraction or a list of strings" in report(chatml, rows)
    assert "trims" not in report(chatml, rows)
    trimming = encoder_for(tokenizer, CHATML.replace("m.content", "m.content | trim"))
    assert "trims the white space around a message of 1 rows" in report(trimming, rows)


def test_a_clean_row_draws_no_remark(chatml):
    row = {"messages": json.dumps(CHAT), "prompt": "", "completion": ""}
    assert report(chatml, [row]).endswith("0 dropped with no target")
