"""Chooses the chat template to train with: the user's, the tokenizer's, or one of ours."""

from megatron_lite.config import Config, SftConfig
from megatron_lite.data.records import parse_object
from megatron_lite.data.sft.token_spans import adds_bos
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.errors import ConfigError

IDENTITY_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def plain_template(with_bos: bool) -> str:
    """For a tokenizer with no template of its own. It needs no special token but the EOS."""
    return ("{{ bos_token }}" if with_bos else "") + (
        "{% if tools %}Tools: {{ tools | tojson }}\n\n{% endif %}"
        "{% for message in messages %}"
        "{{ message.role | capitalize }}:\n{{ message.content or '' }}"
        "{% for call in message.tool_calls or [] %}"
        "{{ '\\n' if message.content or not loop.first }}Call: {{ call.function | tojson }}"
        "{% endfor %}"
        "{{ eos_token if message.role == 'assistant' }}\n"
        "{% endfor %}"
        "{% if add_generation_prompt %}Assistant:\n{% endif %}"
    )


def with_template(config: Config, tokenizer: Tokenizer) -> tuple[Tokenizer, str]:
    """Return the tokenizer with the chat template to train with, and the template's name."""
    assert isinstance(config.recipe, SftConfig)
    given = config.tokenizer.chat_template
    if config.recipe.sft_tokenizer_prompt_format == "identity":
        return tokenizer.with_chat_template(IDENTITY_TEMPLATE), "identity, which adds nothing"
    hf = tokenizer.huggingface()
    if given and hf.chat_template:
        return tokenizer.with_chat_template(_template_from_json(hf.chat_template, given)), given
    if hf.chat_template:
        return tokenizer, "the tokenizer's own"
    if given:
        raise ConfigError(f"--chat-template {given} is empty; write a Jinja template into it.")
    name = "the plain default, as the tokenizer has none"
    return tokenizer.with_chat_template(plain_template(adds_bos(hf))), name


def _template_from_json(text: str, path: str) -> str:
    """The template in a `chat_template.json` or `tokenizer_config.json`; any other text as is."""
    try:
        template = parse_object(text).get("chat_template")
    except ValueError:
        return text
    for named in template if isinstance(template, list) else ():
        if isinstance(named, dict) and named.get("name") == "default":
            template = named.get("template")
    if not (template and isinstance(template, str)):
        raise ConfigError(
            f'--chat-template {path} is JSON with no template under "chat_template"; give a Jinja '
            "file, such as the model's chat_template.jinja."
        )
    return template
