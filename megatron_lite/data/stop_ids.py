"""The ids at which generation stops, here and in an export."""

from collections.abc import Callable
from typing import Any

from megatron_lite.data.sft.stops import stop_tokens
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.data.tokenizers.null import NullTokenizer
from megatron_lite.errors import ConfigError
from megatron_lite.formats.manifest import HuggingFaceOrigin


def stop_ids(
    tokenizer: Tokenizer,
    origin: HuggingFaceOrigin | None,
    data_state: dict[str, Any] | None,
    say: Callable[[str], None],
) -> list[int]:
    """The end of document, the original model's stops, and the tokens that end trained replies."""
    if isinstance(tokenizer, NullTokenizer):
        return [tokenizer.eod]
    stops: list[Any] = [tokenizer.eod]
    for settings in (origin.generation_config, origin.config) if origin else ():
        ids = settings.get("eos_token_id")
        stops += ids if isinstance(ids, list) else [ids]
    converted = tokenizer.huggingface()
    try:
        stops += converted.convert_tokens_to_ids(stop_tokens(converted, data_state))
    except ConfigError as error:
        say(f"WARNING: the token that ends a turn is not among the stop tokens: {error}")
    return list(dict.fromkeys(stop for stop in stops if isinstance(stop, int)))
