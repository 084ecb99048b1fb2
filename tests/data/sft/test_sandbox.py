"""A template renders as in transformers, and is stopped when it loops or builds a huge value."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_lite.data.sft.dataset import load_sft_dataset
from megatron_lite.data.sft.rows import read_conversation
from megatron_lite.data.sft.sandbox import RunawayTemplate, TemplateFailure, render_template
from megatron_lite.errors import ConfigError
from tests.data.sft.chats import CHATML, case, conversations, encode, encoder_for, write_rows

LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
HUGE = "{{ 'x' * 10**11 }}"
STATE = "{% set n = namespace(v='x') %}{% for i in range(60) %}{% set n.v = STEP %}{% endfor %}"


def test_a_template_sees_and_can_do_what_it_does_in_transformers(tokenizer):
    template = """
        {{ bos_token }}{{ eos_token }}{{ documents }} {{ add_generation_prompt }}
        {% for m in messages %}
            {% if loop.index > 3 %}{% break %}{% endif %}
            {% generation %}{% set x = 1 %}{{ m.content }}{% endgeneration %}{{ x is defined }}
            {{ m.thinking }} {{ m.reasoning_content }} {{ m.tool_calls | tojson(indent=1) if m.tool_calls }}
        {% endfor %}
        {{ tools | tojson(sort_keys=true) }}{{ dict(a=1) }}
    """  # noqa: E501
    (row,) = case("02-text-beside-call.jsonl")
    row["messages"][1]["reasoning"], row["tools"] = "Hm.", [{"name": "<naïve>", "b": 1, "a": None}]
    encoder, chat = encoder_for(tokenizer, template), read_conversation(row)
    expected = encoder.tokenizer.apply_chat_template(chat.messages, chat.tools, tokenize=False)
    assert encoder.template.render(chat).text == expected


@pytest.mark.parametrize(
    ("runaway", "problem"),
    [
        (HUGE, "too large for memory"),
        ("{{ 'x'.ljust(10**11) }}", "too large for memory"),
        ("{% for i in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "text of over 1,05.,... char"),
        *(
            pytest.param(runaway, problem, marks=pytest.mark.slow)
            for runaway, problem in [
                (LOOP, "runs for seconds"),
                ("{{ 9 ** (9 ** 9) }}", "runs for seconds"),
                (STATE.replace("STEP", "n.v ~ n.v"), "too large for memory|runs for seconds"),
                (STATE.replace("STEP", "[n.v, n.v]") + "{{ n.v }}", "too large|runs for seconds"),
            ]
        ),
    ],
)
def test_a_runaway_template_is_refused_and_the_next_one_renders(tokenizer, runaway, problem):
    with pytest.raises(ConfigError, match=f"^the chat template .*({problem}).*--chat-template"):
        _ = encoder_for(tokenizer, runaway + CHATML).template
    assert render_template("{{ messages[0] }}", {"messages": ["fine"]}) == ["fine"]


def only_on_one_row(runaway):
    return "{% if messages[0].content.startswith('300 ') %}" + runaway + "{% endif %}" + CHATML


def test_a_row_that_sets_it_off_is_named_and_never_skipped(tokenizer):
    encoder = encoder_for(tokenizer, only_on_one_row(HUGE), skip_bad_rows=True)
    with ThreadPoolExecutor(1) as thread, pytest.raises(RunawayTemplate, match=r"chats.jsonl:7: "):
        thread.submit(encode, encoder, {"prompt": "300 cats", "completion": "no"}).result()


def test_several_renderings_keep_their_order_and_stop_at_the_first_failure():
    template = "{{ raise_exception('bad') if n == 0 else 'x' * n }}"
    one, two, failing, huge = ({"messages": [], "n": n} for n in (1, 2, 0, 10**11))
    assert render_template(template, two, one) == ["xx", "x"]
    with pytest.raises(TemplateFailure, match="bad"):
        render_template(template, one, failing, huge)


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(4) as threads:
        texts = threads.map(
            lambda n: render_template("{{ n }}", {"messages": [], "n": n}), range(99)
        )
        assert list(texts) == [[str(n)] for n in range(99)]


def test_a_long_row_is_within_the_limits(chatml):
    assert encode(chatml, {"prompt": "cat", "completion": "yes " * 10**6}).counts.cut == 1


@pytest.mark.slow
def test_a_worker_process_reports_the_row(tokenizer, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", conversations(400))
    encoder = encoder_for(tokenizer, only_on_one_row(LOOP))
    with pytest.raises(RunawayTemplate, match=r"a.jsonl:301: the chat template runs for seconds"):
        load_sft_dataset(str(path), encoder, "tiny", str(tmp_path), workers=2)
