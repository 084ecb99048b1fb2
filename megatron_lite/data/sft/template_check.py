"""The check of a chat template at start-up, on the very tokens of probe conversations.

Every reply must end with a stop token that is a target, and no other role's text may be a target.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from megatron_lite.config import SftConfig
from megatron_lite.data.sft.encoding import ConversationEncoder
from megatron_lite.data.sft.fields import BadRow
from megatron_lite.data.sft.rows import Conversation, tool_calls
from megatron_lite.data.sft.stops import PROBE_ARGUMENT, PROBE_PROMPT, probe_conversations
from megatron_lite.errors import ConfigError

_PROBE_LIMIT = 2**15  # tokens; some templates start with pages of instructions


def check_template(
    encoder: ConversationEncoder, name: str, must_pass: bool = True
) -> tuple[ConversationEncoder, list[str]]:
    """Refuse a template that would train the wrong tokens, or return notes on it.

    If it goes wrong only with tools, the returned encoder refuses the rows that call one.
    """
    stops, ending, warnings = encoder.stops, "", []
    if encoder.prompt_format != "identity":  # whose rows hold their own terminators
        ending = f"; a reply ends with {' or '.join(stops.tokens)}" if stops.tokens else ""
        ending += ", which is added where the template leaves it out" if stops.are_added else ""
        if fault := next(_faults(encoder, with_tools=False), None):
            if must_pass:
                raise ConfigError(f"{fault}.")
            warnings.append(f"WARNING: {fault}.")
        encoder = replace(encoder, tool_fault=next(_faults(encoder, with_tools=True), None))
    if tag := encoder.template.unknown_terminator():
        warnings.append(
            f"WARNING: the chat template ends a reply with {tag}, which is not a token of the "
            f"vocabulary, so generation will not stop there; give --add-special-tokens {tag!r}."
        )
    return encoder, [f"chat template: {name}{ending}; --train-on {encoder.train_on}", *warnings]


def _faults(encoder: ConversationEncoder, with_tools: bool) -> Iterator[str]:
    prober = ConversationEncoder(encoder.tokenizer, _PROBE_LIMIT, SftConfig())
    for probe in probe_conversations(prober.template):
        for turn, message in enumerate(probe.messages):
            if message["role"] == "assistant" and bool(probe.tools) == with_tools:
                with suppress(BadRow):  # a row like this one will be refused as well
                    yield from _faults_of_reply(prober, probe, turn)


def _faults_of_reply(prober: ConversationEncoder, probe: Conversation, turn: int) -> Iterator[str]:
    tokenizer, stops, rendering = prober.tokenizer, prober.stops, prober.template.render(probe)
    *_, span = prober.template.spans(rendering, [turn], len(rendering.text) + 1)
    alone = replace(probe, weighted=[other == turn for other in range(len(probe.messages))])
    tokens = prober.encode_conversation(alone).tokens
    targets = [] if tokens is None else tokens["id"][tokens["target"]].tolist()
    text = tokenizer.backend_tokenizer.decode(targets, skip_special_tokens=False)
    stop_ids = tokenizer.convert_tokens_to_ids([*stops.tokens, stops.eos])
    if any(word in text.lower() for word in PROBE_PROMPT.lower().split()):
        problem = "repeats the text of a user or a tool where a reply belongs"
    elif span.ends_turn and not (targets and targets[-1] in stop_ids):
        problem = "ends a reply with text that the tokenizer does not read as a stop token"
    elif tool_calls(probe.messages[turn]) and PROBE_ARGUMENT not in text:
        problem = "puts a call's arguments outside its turn"
    else:
        return
    yield (
        f"the chat template {problem}, so a probe chat would train on {text[-200:]!r}; give "
        "--chat-template FILE with another template"
    )
