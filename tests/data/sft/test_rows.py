import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.data.sft.fields import BadRow
from megatron_lite.data.sft.rows import read_conversation
from megatron_lite.data.sft.template_choice import plain_template
from megatron_lite.errors import DataError
from tests.data.sft.chats import assistant, encode, encoder_for, user

PARTS = [{"type": "text", "text": "Add\n\n"}, {"type": "text", "text": "1 2"}]
CHAT = [user("Add\n\n1 2"), assistant("3")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "tools": None, "id": 5},
        {"Messages": json.dumps(CHAT), "tools": ""},
        {"messages": [{"role": "USER", "content": PARTS}, {"role": " Assistant", "content": 3}]},
        {"conversations": [{"from": "Human", "value": PARTS}, {"from": "gpt", "value": "3"}]},
        {"instruction": "Add", "input": "1 2", "output": "3"},
        {"instruction": "Add\n\n1 2", "input": "", "output": "3", "messages": ""},
        {"prompt": "Add\n\n1 2", "completion": "3"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"prompt": json.dumps(CHAT[:1]), "completion": json.dumps(CHAT[1:])},
        {"instruction": "", "output": "", "prompt": "Add\n\n1 2", "completion": "3"},
    ],
)
def test_every_shape_of_row_is_the_same_conversation(row):
    assert read_conversation(row) == read_conversation({"messages": CHAT})
    assert read_conversation(row).messages == CHAT


def test_alpaca_has_a_system_prompt_and_history():
    row = {"system": "S", "history": [["q", "a"]], "instruction": "i", "output": "o"}
    assert read_conversation(row).messages == [
        {"role": "system", "content": "S"},
        *(user("q"), assistant("a"), user("i"), assistant("o")),
    ]


def test_replies_within_a_prompt_carry_no_loss():
    row = {"prompt": [*CHAT, user("More")], "completion": "4"}
    assert read_conversation(row).weighted == [True, False, True, True]


def test_sharegpt_function_turns_become_tool_calls():
    function, tool = {"name": "f", "arguments": {"x": 1}}, {"name": "f", "parameters": {}}
    sharegpt = {
        "conversations": [
            {"from": "human", "value": "q"},
            {"from": "function_call", "value": json.dumps(function)},
            {"from": "observation", "value": '{"y": 2}'},
        ],
        "tools": json.dumps([tool]),
    }
    conversation = read_conversation(sharegpt)
    assert conversation.tools == [{"type": "function", "function": tool}]
    assert conversation.messages[1:] == [
        assistant("", tool_calls=[{"type": "function", "function": function}]),
        {"role": "tool", "content": '{"y": 2}'},
    ]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"title": "x"}, r"expected the keys .* values only for \['title'\]"),
        ({"prompt": "q", "completion": None, "text": "q"}, 'or "text" alone'),
        ({"messages": []}, "has no messages"),
        ({"messages": "[{"}, "not valid JSON"),
        ({"messages": [user("q"), {"role": "robot"}]}, "message 2: the role is 'robot'"),
        ({"messages": [user("q"), assistant(None)]}, 'message 2: it has no "content"'),
        ({"messages": [user([{"type": "image_url"}])]}, "must be text or a list of text parts"),
        ({"messages": [assistant("a", weight=0.5)]}, '"weight" must be 0 or 1'),
        ({"messages": [assistant("", tool_calls=[{"name": "f", "arguments": "{"}])]}, "of 'f'"),
        ({"messages": "[" * 5000}, "nested more than"),
    ],
)
def test_a_bad_row_says_what_is_wrong(row, problem):
    with pytest.raises(BadRow, match=problem):
        read_conversation(row)


KEYS = """messages conversations role from content value tool_calls function name arguments tools
    weight text type instruction input output history prompt completion system id
    chosen label loss masked images question answer context system_prompt""".split()  # noqa: SIM905
TEXT = st.sampled_from(["user", "gpt", "assistant", "tool", "function_call", "{}", "[1]", " ", ""])
JSON = st.recursive(
    st.none()
    | st.just(float("nan"))
    | st.booleans()
    | st.integers(-1, 2)
    | TEXT
    | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=6,
)
CALL = st.fixed_dictionaries({"name": TEXT}, optional={"arguments": JSON, "id": JSON})
MESSAGE = st.fixed_dictionaries(
    {"role": TEXT, "content": TEXT | JSON},
    optional={"tool_calls": st.lists(CALL, max_size=2) | JSON, "weight": JSON},
)
ROW = st.dictionaries(st.sampled_from(KEYS), JSON) | st.fixed_dictionaries(
    {"messages": st.lists(MESSAGE, max_size=4)}, optional={"tools": JSON}
)


@pytest.fixture(scope="module")
def plain_encoder(tokenizer):
    return encoder_for(tokenizer, plain_template(with_bos=False))


@settings(max_examples=150)
@given(ROW)
def test_any_row_gives_tokens_or_an_error_that_names_its_line(plain_encoder, row):
    with suppress(BadRow):
        assert all(isinstance(m["content"], str) for m in read_conversation(row).messages)
    try:
        encoded = encode(plain_encoder, row)
    except DataError as error:
        assert str(error).startswith("chats.jsonl:7: ")
    else:
        assert (
            encoded.counts.dropped or encoded.tokens["target"].sum() == encoded.counts.targets > 0
        )
