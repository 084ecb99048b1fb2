"""Which tokens are trained, under templates of every habit."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AddedToken, AutoTokenizer

from megatron_lite.config import SftConfig
from megatron_lite.data.sft.encoding import ConversationEncoder, as_sample
from megatron_lite.data.sft.template_choice import IDENTITY_TEMPLATE, plain_template
from megatron_lite.errors import ConfigError, DataError
from tests.data.sft.chats import (
    CHATML,
    TAGGED_CHATML,
    TOOLS_TEMPLATE,
    assistant,
    conversations,
    encode,
    encoder_for,
    targets_of,
    user,
)

SYSTEM = {"role": "system", "content": "no"}
QUOTING = {"messages": [SYSTEM, user("yes or no"), assistant("yes"), user("yes?"), assistant("no")]}

# Reasoning is kept only in the last turn, so no earlier rendering is a prefix of the whole.
FORGETS_REASONING = CHATML.replace(
    "{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1].lstrip() }}"
)
# No generation prompt, and the system message moves to whichever user turn is last.
MOVES_SYSTEM = (
    "{{ bos_token }}{% for m in messages[1:] %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content ~ ' ' if loop.revindex <= 2 }}{{ m.content | trim }} [/INST]"
    "{% else %} {{ m.content | trim }} </s>{% endif %}{% endfor %}"
)
ENDS_CHAT_WITH_EOS = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<|end|>\n{% endfor %}"
    "{{ '[assistant]\\n' if add_generation_prompt else eos_token }}"
)
ALWAYS_PROMPTS = CHATML.replace("if add_generation_prompt", "if true")
OTHER_LAST_TOKEN = CHATML.replace(
    "<|im_end|>", "{{ '</s>' if loop.last and m.role == 'assistant' else '<|im_end|>' }}"
)
NO_SPECIAL_TOKENS = (
    "{% for m in messages %}### {{ m.role }}:\n{{ m.content }} [END]\n\n{% endfor %}"
)
LOOKS_AT_EDGES = CHATML.replace(
    "{{ m.content }}", "{{ '!' if m.content[0] == 'y' and m.content[-1] == '?' }}{{ m.content }}"
)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, ["yes<|im_end|>", "no<|im_end|>"]),
        (TAGGED_CHATML, ["yes<|im_end|>", "no<|im_end|>"]),
        (MOVES_SYSTEM, [" yes </s>", " no </s>"]),
        (ENDS_CHAT_WITH_EOS, ["yes<|end|>", "no<|end|>"]),
        (ALWAYS_PROMPTS, ["yes<|im_end|>", "no<|im_end|>"]),
        (OTHER_LAST_TOKEN, ["yes<|im_end|>", "no</s>"]),
        (LOOKS_AT_EDGES, ["yes<|im_end|>", "no<|im_end|>"]),
        (plain_template(with_bos=True), ["yes<|im_end|>", "no<|im_end|>"]),
    ],
    ids=range(8),
)
def test_targets_are_the_replies_and_their_terminators(tokenizer, template, expected):
    encoder = encoder_for(tokenizer, template)
    whole = encoder.tokenizer.apply_chat_template(QUOTING["messages"], return_dict=True)
    for _ in ("found", "remembered"):
        assert targets_of(encoder, QUOTING) == expected
    ids = encode(encoder, QUOTING).tokens["id"].tolist()
    assert ids == whole["input_ids"]
    assert ids.count(encoder.tokenizer.bos_token_id) == ("bos_token" in template)


def test_a_template_that_rewrites_earlier_turns(tokenizer):
    thought = "<think>the cat</think>\n\nyes"
    row = {"messages": [user("?"), assistant(thought), user("?"), assistant(thought)]}
    expected = ["yes<|im_end|>", f"{thought}<|im_end|>"]
    assert targets_of(encoder_for(tokenizer, FORGETS_REASONING), row) == expected


INLINE = assistant("<think>\nthe cat\n</think>\n\nyes")
APART = assistant("yes", reasoning_content="the cat")
NEVER_REASONS = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
# The last turn's reasoning is taken out of the content, or its own key, and written anew.
REWRITES_REASONING = CHATML.replace(
    "{{ m.content }}",
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content or "
    "m.content.split('</think>')[0].split('<think>')[-1].strip() }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1].lstrip() }}",
)


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize(("template", "reply"), [(NEVER_REASONS, INLINE), (CHATML, APART)])
def test_dropping_the_last_turns_reasoning_is_an_error(tokenizer, template, reply, train_on):
    encoder = encoder_for(tokenizer, template, train_on=train_on)
    with pytest.raises(DataError, match="drop the reasoning of message 2; give --chat-template"):
        encode(encoder, {"messages": [user("the cat?"), reply]})
    no_target = [user("?"), assistant("no"), user("?"), reply | {"weight": 0}]
    assert encode(encoder, {"messages": no_target}).counts.reasoning_dropped == 0


@pytest.mark.parametrize("reply", [INLINE, APART])
def test_dropping_the_reasoning_of_earlier_targets_is_counted(tokenizer, reply):
    encoder, row = encoder_for(tokenizer, REWRITES_REASONING), {"messages": [user("?"), reply] * 3}
    expected = ["yes<|im_end|>", "yes<|im_end|>", "<think>the cat</think>yes<|im_end|>"]
    assert targets_of(encoder, row) == expected
    assert "the reasoning of 2 earlier turns" in encode(encoder, row).counts.describe(9)
    last_only = encoder_for(tokenizer, REWRITES_REASONING, train_on="last-turn")
    assert encode(last_only, row).counts.reasoning_dropped == 0


def test_a_template_prints_the_same_date_on_any_day(tokenizer):
    dated = "\n{{ strftime_now('%d %b %Y, %F %H:%M') if strftime_now is defined }}"
    text = tokenizer.decode(encode(encoder_for(tokenizer, dated + CHATML), QUOTING).tokens["id"])
    assert text.startswith("\n26 Jul 2024, 2024-07-26 00:00<|im_start|>")


@pytest.mark.parametrize(
    ("template", "tag"),
    [(NO_SPECIAL_TOKENS, "[END]"), (OTHER_LAST_TOKEN, None), (IDENTITY_TEMPLATE, None)],
    ids=range(3),
)
def test_only_a_tag_outside_the_vocabulary_is_an_unknown_terminator(tokenizer, template, tag):
    assert encoder_for(tokenizer, template).template.unknown_terminator() == tag


def test_an_eos_follows_a_terminator_that_is_no_token(tokenizer):
    targets = targets_of(encoder_for(tokenizer, NO_SPECIAL_TOKENS), QUOTING)
    assert targets == ["yes [END]<|im_end|>", "no [END]<|im_end|>"]


TEXT = (
    st.lists(
        st.sampled_from(
            ["yes", " ", "\n", "日本", "<|im_end|>", "<|im_start|>assistant\n", "~", "9"]
        ),
        max_size=4,
    )
    .map("".join)
    .filter(lambda text: not text.rstrip().endswith("<|im_end|>"))
)  # that is not doubled
MESSAGE = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": TEXT})


@given(TEXT, st.lists(MESSAGE, max_size=4), TEXT)
def test_any_chat_gets_the_labels_that_generation_tags_give(chatml, oracle, first, more, last):
    row = {"messages": [user(first), *more, assistant(last)]}
    ids, labels = oracle.labelled(row)
    sample = as_sample(encode(chatml, row).tokens)
    assert sample.tokens.tolist() == ids.tolist()
    assert sample.labels.tolist() == [*labels.tolist(), -100]


def test_the_assistant_may_speak_first(tokenizer):
    row = {"messages": [assistant("yes"), user("no"), assistant("")]}
    assert targets_of(encoder_for(tokenizer), row) == ["yes<|im_end|>", "<|im_end|>"]


def test_a_header_token_is_no_target_and_swallows_none_of_the_reply(chat_model):
    hf = AutoTokenizer.from_pretrained(chat_model)
    hf.add_tokens([AddedToken("<|assistant|>", rstrip=True)], special_tokens=True)
    hf.chat_template = CHATML.replace("<|im_start|>{{ m.role }}\n", "<|{{ m.role }}|>").replace(
        "<|im_start|>assistant\n", "<|assistant|>"
    )
    row = {"messages": [user("cat?"), assistant("\nyes")]}
    assert targets_of(ConversationEncoder(hf, 64, SftConfig()), row) == ["\nyes<|im_end|>"]


def test_the_plain_template(tokenizer):
    hf = encoder_for(tokenizer, plain_template(with_bos=False)).tokenizer
    text = hf.apply_chat_template(
        QUOTING["messages"][:4], tokenize=False, add_generation_prompt=True
    )
    assert text == (
        "System:\nno\nUser:\nyes or no\nAssistant:\nyes<|im_end|>\nUser:\nyes?\nAssistant:\n"
    )


@pytest.mark.parametrize(
    ("train_on", "silent", "expected"),
    [
        ("last-turn", None, ["no<|im_end|>"]),
        ("assistant", 3, ["yes<|im_end|>"]),
        ("all", None, ["U<|im_end|>\nA:yes<|im_end|>\nU:cat<|im_end|>\nA:no<|im_end|>\n"]),
        ("all", 1, ["U<|im_end|>\nA:", "\nU:cat<|im_end|>\nA:no<|im_end|>\n"]),
        ("all", 2, ["U<|im_end|>\nA:yes<|im_end|>\nU:", "<|im_end|>\nA:no<|im_end|>\n"]),
    ],
)
def test_train_on_and_weight_0(tokenizer, train_on, silent, expected):
    messages = [user(""), assistant("yes"), user("cat"), assistant("no")]
    if silent:
        messages[silent]["weight"] = 0
    found = targets_of(encoder_for(tokenizer, train_on=train_on), {"messages": messages})
    shorter = {"<|im_start|>user\n": "U:", "<|im_start|>assistant\n": "A:", "user\n": "U"}
    for header, letter in shorter.items():
        found = [text.replace(header, letter) for text in found]
    assert found == expected


def test_megatrons_identity_format_adds_nothing(tokenizer):
    encoder = encoder_for(tokenizer, IDENTITY_TEMPLATE, sft_tokenizer_prompt_format="identity")
    row = {"messages": [user("<s>cat?\n"), assistant("yes</s>"), user("dog?"), assistant("no</s>")]}
    assert tokenizer.decode(encode(encoder, row).tokens["id"]) == "<s>cat?\nyes</s>dog?no</s>"
    assert targets_of(encoder, row) == ["yes</s>", "no</s>"]


def test_megatrons_default_format_trains_all_and_keeps_a_lines_chats_apart(tokenizer):
    encoder = encoder_for(tokenizer, sft_tokenizer_prompt_format="default")
    ids = encoder.tokenizer.apply_chat_template(QUOTING["messages"], return_dict=True)["input_ids"]
    sample = as_sample(encode(encoder, {"messages": QUOTING["messages"] * 2}).tokens)
    assert sample.labels.tolist() == [*ids[1:], -100] * 2
    assert sample.positions.tolist() == [*range(len(ids))] * 2
    assert sample.segments == (len(ids), len(ids))


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        (CHATML.replace("m.content", "m.content | reverse | join"), "does not copy"),
        (CHATML.replace("m.content", "m.content if loop.last"), "does not render message 3"),
        (CHATML + "{{ raise_exception('No system') if messages[4] }}", "No system"),
    ],
)
def test_turns_that_cannot_be_found_are_an_error(tokenizer, template, problem):
    with pytest.raises(DataError, match=f"chats.jsonl:7: .*{problem}"):
        encode(encoder_for(tokenizer, template), QUOTING)


@pytest.mark.parametrize("template", ["{% if %}", "{{ messages.__class__.__mro__[1] }}"])
def test_a_broken_or_prying_template_is_not_a_bad_row(tokenizer, template):
    with pytest.raises(ConfigError, match="--chat-template"):
        encode(encoder_for(tokenizer, template, skip_bad_rows=True), QUOTING)


def test_a_cut_reply_gains_no_terminator_and_is_counted(tokenizer):
    row = {"messages": [user("cat"), assistant("the cat sat on the mat")]}
    whole = encode(encoder_for(tokenizer), row)
    length = len(whole.tokens)
    assert encode(encoder_for(tokenizer, limit=length), row).counts.cut == 0

    encoder = encoder_for(tokenizer, limit=length - 3)
    assert targets_of(encoder, row) == ["the cat sat on the"]
    assert (encode(encoder, row).counts.cut, encode(encoder, row).counts.tokens) == (1, length - 3)

    dropped = encode(encoder_for(tokenizer, limit=5), row)
    assert (dropped.tokens, dropped.counts.dropped, dropped.counts.cut) == (None, 1, 0)


def test_a_huge_row_is_cut_to_the_same_tokens(tokenizer):
    messages = [message for row in conversations(300) for message in row["messages"]]
    short, long = (
        encode(encoder_for(tokenizer, limit=n), {"messages": messages}) for n in (40, 900)
    )
    assert short.tokens.tolist() == long.tokens[:40].tolist()


def with_call(arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {
        "tools": [{"type": "function", "function": {"name": "f", "description": "Finds trees"}}],
        "messages": [
            user("tree?"),
            assistant(None, tool_calls=[call, call]),
            {"role": "tool", "tool_call_id": "call_1", "content": "under the mat"},
            assistant("under the mat"),
        ],
    }


ARGUMENTS = {"kind": "naïve", "limit": None}
CALL = '{"name": "f", "arguments": {"kind": "naïve", "limit": null}}'


@pytest.mark.parametrize("given", [ARGUMENTS, json.dumps(ARGUMENTS, separators=(",", ":"))])
@pytest.mark.parametrize(
    "arguments",
    ["c.function.arguments | tojson", "c.function.arguments", "'' + c.function.arguments"],
    ids=["as an object", "printed", "joined"],
)
def test_arguments_come_out_as_json_however_given_or_read(tokenizer, given, arguments):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }} {{ " + arguments + " }};{% endfor %}"
    template = CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls)
    call = 'f {"kind": "naïve", "limit": null};'
    expected = [f"{call}{call}<|im_end|>", "under the mat<|im_end|>"]
    assert targets_of(encoder_for(tokenizer, template), with_call(given)) == expected


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (TOOLS_TEMPLATE.read_text(), f"<tool_call>{CALL}</tool_call>"),
        (plain_template(with_bos=False), f"Call: {CALL}"),
    ],
    ids=["example", "plain"],
)
def test_tools_reach_the_template_and_only_calls_are_targets(tokenizer, template, call):
    encoder, row = encoder_for(tokenizer, template), with_call(ARGUMENTS)
    encoded = encode(encoder, row)
    assert "Finds trees" in tokenizer.decode(encoded.tokens["id"])
    assert not encoded.counts.partly_rendered
    assert targets_of(encoder, row) == [f"{call}\n{call}<|im_end|>", "under the mat<|im_end|>"]


@pytest.mark.parametrize(
    "calls", ["", "{{ m.tool_calls | map(attribute='function.name') | join }}"]
)
def test_a_template_that_would_drop_tool_calls_is_an_error_with_a_way_out(tokenizer, calls):
    template = CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls)
    with pytest.raises(DataError, match=r"drop the tool calls of message 2; give --chat-template"):
        encode(encoder_for(tokenizer, template), with_call(ARGUMENTS))


def test_definitions_and_system_messages_that_are_left_out_are_counted(tokenizer):
    with_tools = QUOTING | {"tools": with_call({})["tools"]}
    no_system = CHATML.replace("in messages", "in messages if m.role != 'system'")
    assert encode(encoder_for(tokenizer), QUOTING).counts.partly_rendered == 0
    assert encode(encoder_for(tokenizer), with_tools).counts.partly_rendered == 1
    assert encode(encoder_for(tokenizer, no_system), QUOTING).counts.partly_rendered == 1
