"""Every reply ends with a trained stop token, and no other role's text is a target."""

import pytest

from megatron_lite.data.sft.stops import reasoning_closers, stop_tokens
from megatron_lite.data.sft.template_check import check_template
from megatron_lite.data.sft.template_choice import IDENTITY_TEMPLATE
from megatron_lite.errors import ConfigError, DataError
from tests.data.sft.chats import (
    CHATML,
    TOOLS_TEMPLATE,
    assistant,
    case,
    encode,
    encoder_for,
    encoder_with_tags,
    targets_of,
    user,
)

TWO_REPLIES = {"messages": [user("cat?"), assistant("yes"), user("dog?"), assistant("no")]}
(CALLING,) = case("10-call.jsonl")
(TEXT_BESIDE_CALL,) = case("02-text-beside-call.jsonl")
CALL = '{"name": "tide", "arguments": {"port": "Oban"}}'
UNTERMINATED = case("01-no-terminator.jinja")


def text_of(encoder, row):
    return encoder.tokenizer.decode(encode(encoder, row).tokens["id"])


def test_the_next_roles_marker_ends_a_reply_that_has_no_terminator(tokenizer):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}<|close|>{% endfor %}"
    template = UNTERMINATED.replace("{{ m.content }}", "{{ m.content }}" + calls)
    encoder = encoder_with_tags(tokenizer, template)
    assert targets_of(encoder, TWO_REPLIES) == ["yes<|user|>", "no<|user|>"]
    rendered = encoder.tokenizer.apply_chat_template(TWO_REPLIES["messages"], tokenize=False)
    assert text_of(encoder, TWO_REPLIES) == f"{rendered}<|user|>"
    for row in (CALLING, {"messages": CALLING["messages"][:2]}):
        assert targets_of(encoder, row)[0] == f"{CALL}<|close|><|tool|>"
    assert stop_tokens(encoder.tokenizer, None) == ["<|user|>", "<|tool|>"]
    twice = {"messages": [user("?"), assistant("yes"), assistant("no")]}
    assert targets_of(encoder, twice) == ["yes<|im_end|>", "no<|user|>"]


@pytest.mark.parametrize("train_on", ["assistant", "last-turn", "all"])
def test_the_eos_is_added_where_no_marker_is_a_token(tokenizer, train_on):
    encoder = encoder_for(tokenizer, UNTERMINATED, train_on=train_on)
    earlier = "" if train_on == "last-turn" else "<|im_end|>"
    assert text_of(encoder, TWO_REPLIES) == (
        f"<|user|>\ncat?<|assistant|>\nyes{earlier}<|user|>\ndog?<|assistant|>\nno<|im_end|>"
    )
    assert targets_of(encoder, TWO_REPLIES)[-1].endswith("no<|im_end|>")


def test_an_added_eos_follows_the_whole_reply_and_is_not_doubled(tokenizer):
    encoder = encoder_for(tokenizer, UNTERMINATED)
    for reply in ("yes\n", "yes\n<|im_end|>"):
        assert targets_of(encoder, {"prompt": "?", "completion": reply}) == ["yes\n<|im_end|>"]
    short = encoder_for(tokenizer, UNTERMINATED, limit=len(encode(encoder, TWO_REPLIES).tokens) - 1)
    assert targets_of(short, TWO_REPLIES) == ["yes<|im_end|>", "no"]


def test_a_result_inside_a_turn_is_no_target(tokenizer):
    encoder = encoder_for(tokenizer, case("02-result-inside-turn.jinja"))
    ask, rest = f"<ask>{CALL}</ask>", ["Let me look.<|im_end|>", "About three metres.<|im_end|>"]
    assert targets_of(encoder, TEXT_BESIDE_CALL) == [ask, *rest]
    assert targets_of(encoder, CALLING) == [f"{ask}<|im_end|>", rest[1]]

    question, turn, result, reply = TEXT_BESIDE_CALL["messages"]
    turn = turn | {"tool_calls": [*turn["tool_calls"], turn["tool_calls"][0] | {"id": "c2"}]}
    both = {"messages": [question, turn, result, result | {"tool_call_id": "c2"}, reply]}
    assert targets_of(encoder, both) == [ask, ask, *rest]


def test_a_call_whose_name_is_printed_twice_is_trained_whole(tokenizer):
    calls = "{% for c in m.tool_calls or [] %}to={{ c.function.name }} {{ c.function | tojson }}"
    template = CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls + "{% endfor %}")
    assert targets_of(encoder_for(tokenizer, template), CALLING)[0] == f"to=tide {CALL}<|im_end|>"


def test_a_terminator_in_the_text_is_counted_and_not_doubled(chatml):
    within, at_end = case("08-control-text.jsonl")
    assert targets_of(chatml, within) == ["With <|im_end|> and a line break.<|im_end|>"]
    assert targets_of(chatml, at_end) == ["Bye.<|im_end|>"]
    summary = (encode(chatml, within).counts + encode(chatml, at_end).counts).describe(9)
    assert "2 rows have a control token in their text" in summary
    assert "1 messages end with the template's own terminator" in summary
    closed = {"prompt": "cat?<|im_end|>", "completion": "yes<|im_end|> <|im_end|>\n"}
    assert text_of(chatml, closed) == text_of(chatml, {"prompt": "cat?", "completion": "yes"})


def test_a_call_that_quotes_the_terminator_is_trained_whole(tokenizer):
    call = {"name": "f", "arguments": {"text": "<|im_end|>", "more": 1}}
    row = {"messages": [user("?"), assistant(None, tool_calls=[call])]}
    encoder = encoder_for(tokenizer, TOOLS_TEMPLATE.read_text())
    assert targets_of(encoder, row)[0].endswith('"more": 1}}</tool_call><|im_end|>')
    assert encode(encoder, row).counts.control_text == 1


def test_the_identity_format_counts_replies_that_nothing_ends(tokenizer):
    encoder = encoder_for(tokenizer, IDENTITY_TEMPLATE, sft_tokenizer_prompt_format="identity")
    row = {"messages": [user("cat?"), assistant("yes"), user("dog?"), assistant("no<|im_end|>")]}
    assert targets_of(encoder, row) == ["yes", "no<|im_end|>"]
    assert "; 1 replies end with no special token" in encode(encoder, row).counts.describe(9)


def test_every_closer_is_a_stop_token(tokenizer):
    encoder = encoder_with_tags(tokenizer, case("09-last-turn-closer.jinja"))
    assert targets_of(encoder, TWO_REPLIES) == ["yes<|over|>", "no<|final|>"]
    assert stop_tokens(encoder.tokenizer, None) == ["<|final|>", "<|over|>"]


def test_a_token_that_also_closes_reasoning_is_a_stop_only_if_a_run_recorded_it(tokenizer):
    plain = case("09-last-turn-closer.jinja")
    assert reasoning_closers(encoder_with_tags(tokenizer, plain).tokenizer) == []
    thinking = "(m.thinking ~ '<|over|>' if m.thinking else '') ~ m.content"
    reasons = encoder_with_tags(tokenizer, plain.replace("m.content", thinking)).tokenizer
    assert reasoning_closers(reasons) == ["<|over|>"]
    assert stop_tokens(reasons, None) == ["<|final|>"]
    assert stop_tokens(reasons, {"stop_tokens": ["<|over|>"]}) == ["<|over|>"]


@pytest.mark.parametrize("header", ["<|open|>ROLE\n", "<|open|><|ROLE|>", "\n\nROLE says:\n"])
def test_a_calls_target_ends_before_the_next_header(tokenizer, header):
    template = case("10-two-closers.jinja")
    template = template.replace("'<|open|>' ~ m.role ~ '\\n'", "H | replace('ROLE', m.role)")
    template = template.replace("'<|open|>assistant\\n'", "H | replace('ROLE', 'assistant')")
    encoder = encoder_with_tags(tokenizer, template.replace("H |", f"{header!r} |"))
    for row in (CALLING, {"messages": CALLING["messages"][:2]}):
        assert targets_of(encoder, row)[0] == f"{CALL}<|acted|><|over|>"
    assert targets_of(encoder, CALLING)[1] == "About three metres.<|said|>"
    assert stop_tokens(encoder.tokenizer, None) == ["<|said|>", "<|over|>"]


def test_what_follows_a_prompt_that_is_always_printed_is_a_target(tokenizer):
    template = case("10-two-closers.jinja").replace(
        "{{- m.content ~", "{{- ('<|says|>' if m.role == 'assistant' else '') ~ m.content ~"
    )
    targets = targets_of(encoder_with_tags(tokenizer, template), TWO_REPLIES)
    assert targets == ["<|says|>yes<|said|>", "<|says|>no<|said|>"]


@pytest.mark.parametrize(
    "name", ["01-no-terminator", "02-result-inside-turn", "09-last-turn-closer", "10-two-closers"]
)
def test_the_corrected_templates_pass_the_start_up_check(tokenizer, name):
    encoder, notes = check_template(encoder_with_tags(tokenizer, case(f"{name}.jinja")), name)
    assert (encoder.tool_fault, len(notes)) == (None, 1)


ECHO = "{{ m.content }}{{ ' on ' ~ messages[0].content.split()[-1][:4] if CONDITION }}"


def test_a_template_that_trains_on_the_users_words_is_refused(tokenizer):
    echo = ECHO.replace("CONDITION", "m.role == 'assistant'")
    encoder = encoder_for(tokenizer, CHATML.replace("{{ m.content }}", echo))
    with pytest.raises(ConfigError, match=r"repeats the text of a user.*'Reply. on vwuj<"):
        check_template(encoder, "own")
    assert "WARNING: the chat template repeats" in check_template(encoder, "own", False)[1][1]


def test_a_template_that_is_wrong_only_with_tools_refuses_only_their_rows(tokenizer):
    calls = "{{ m.tool_calls | tojson if m.tool_calls }}" + ECHO.replace(
        "CONDITION", "m.tool_calls"
    )
    encoder, _ = check_template(
        encoder_for(tokenizer, CHATML.replace("{{ m.content }}", calls)), ""
    )
    assert targets_of(encoder, TWO_REPLIES) == ["yes<|im_end|>", "no<|im_end|>"]
    with pytest.raises(DataError, match=r"chats.jsonl:7: the chat template repeats the text"):
        encode(encoder, CALLING)


def test_a_terminator_that_the_tokenizer_splits_is_refused(tokenizer):
    from transformers import AddedToken

    encoder = encoder_with_tags(tokenizer, CHATML.replace("<|im_end|>", "_END"))
    encoder.tokenizer.chat_template = encoder.tokenizer.chat_template.replace("_END", "x_END")
    encoder.tokenizer.add_tokens([AddedToken("_END", single_word=True)], special_tokens=True)
    with pytest.raises(ConfigError, match="does not read as a stop token"):
        check_template(encoder, "own")
