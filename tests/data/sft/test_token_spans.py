"""A reply's first characters never merge with its header, under any kind of tokenizer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from megatron_lite.config import SftConfig
from megatron_lite.data.sft.encoding import ConversationEncoder
from tests.data.sft.chats import CHATML, assistant, case, encode, targets_of, user

CORPUS = ["a:\n    return 1\n\n\tyes", "a\n\n\nyes no: yes", "assistant\n    return", "a     b"]
SPACED_PROMPT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)
NO_PROMPT = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)


def build_encoder(kind, template):
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Replace("\u2581", " ")
        alphabet = list(map(chr, range(9, 127)))
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.post_processor = processors.ByteLevel(trim_offsets=kind == "trimmed offsets")
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<unk>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    hf = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    hf.chat_template = template
    return ConversationEncoder(hf, 256, SftConfig())


@pytest.fixture(scope="module", params=["bytes", "trimmed offsets", "sentencepiece"])
def encoders(request):
    return [build_encoder(request.param, template) for template in (CHATML, SPACED_PROMPT)]


def check(encoder, messages):
    hf, tokens = encoder.tokenizer, encode(encoder, {"messages": messages}).tokens
    prompt = hf.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
    assert tokens["id"][: tokens["target"].argmax()].tolist() == prompt
    replies = [f"{message['content']}<|im_end|>" for message in messages[1::2]]
    assert targets_of(encoder, {"messages": messages}) == replies
    whole = hf.apply_chat_template(messages, return_dict=False)
    assert hf.decode(tokens["id"]) == hf.decode(whole)
    return tokens["id"].tolist() == whole


def test_an_indented_reply_is_a_target_whole_after_the_prompts_own_ids(encoders):
    (row,) = case("07-indent.jsonl")
    for encoder in encoders:
        is_tokenized_whole = check(encoder, [user(row["prompt"]), assistant(row["completion"])])
        assert not is_tokenized_whole


def test_a_reply_that_merges_with_nothing_keeps_the_ids_of_the_whole_text(encoders):
    assert check(encoders[0], [user("?"), assistant("no")])


REPLY = st.lists(st.sampled_from([" ", "   ", "\n", "\t", "yes", "return", ":"]), max_size=4)


@settings(max_examples=25)
@given(REPLY.map("".join), REPLY.map("".join))
def test_any_reply_does(encoders, first, second):
    for encoder in encoders:
        check(encoder, [user("?"), assistant(first), user("?"), assistant(second)])


def test_a_space_that_follows_the_prompt_stays_with_the_reply():
    encoder = build_encoder("bytes", NO_PROMPT)
    for reply in ("yes", "    return 1"):
        messages = [user("?"), assistant(reply)]
        whole = encoder.tokenizer.apply_chat_template(messages, return_dict=False)
        assert encode(encoder, {"messages": messages}).tokens["id"].tolist() == whole
        assert targets_of(encoder, {"messages": messages}) == [f" {reply}<|im_end|>"]
