"""Writes the tokenizer and generation_config.json of an export for transformers or PEFT."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint import durable_io
from megatron_lite.checkpoint.durable_io import write_json
from megatron_lite.checkpoint.hf.architectures import (
    ExportTarget,
)
from megatron_lite.config import TokenizerConfig
from megatron_lite.data.sft.stops import reasoning_closers
from megatron_lite.data.stop_ids import stop_ids
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.errors import ConfigError
from megatron_lite.formats.manifest import (
    HuggingFaceOrigin,
    Manifest,
    stored_tokenizer,
)

NO_ORIGIN = HuggingFaceOrigin({}, {})
_TEST_TEXT = "It's 2048 tokens:  don't\n\n  SPLIT(x[0]), s'il vous pla\u00eet."


def write_tokenizer(
    output: Path, folder: Path, manifest: Manifest, say: Callable[[str], None]
) -> dict[str, Any]:
    """Write a checkpoint's tokenizer and generation config. Returns the special token ids."""
    origin, tokenizer = manifest.huggingface or NO_ORIGIN, stored_tokenizer(folder, manifest)
    tokens = _save_tokenizer(output, tokenizer, origin, manifest.data_state, say)
    # With `_from_model_config` set, transformers would rebuild it and lose the stop tokens.
    generation = origin.generation_config | tokens | {"_from_model_config": False}
    write_json(output / "generation_config.json", generation)
    return tokens


def _save_tokenizer(
    folder: Path,
    config: TokenizerConfig,
    origin: HuggingFaceOrigin,
    data_state: dict[str, Any] | None,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Save the tokenizer. Returns the special token ids, including every stop token."""
    tokenizer = load_tokenizer(config)
    if config.tokenizer_type == "NullTokenizer":
        say("NullTokenizer has no text, so the export has no tokenizer")
        return {"bos_token_id": None, "pad_token_id": None, "eos_token_id": [tokenizer.eod]}
    converted = tokenizer.huggingface()
    with durable_io.wrap_os_errors("write the tokenizer in", folder):
        tokenizer.save_huggingface(folder)
    stops = stop_ids(tokenizer, origin, data_state, say)
    with suppress(ConfigError):  # a template that cannot be probed
        for token in reasoning_closers(converted):
            if (number := converted.convert_tokens_to_ids(token)) in stops:
                say(
                    f"WARNING: {token} is a stop token, but it also closes a reply's reasoning; if "
                    f"the model still reasons, remove {number} from generation_config.json"
                )
    return {
        "bos_token_id": converted.bos_token_id,
        "pad_token_id": converted.pad_token_id,
        "eos_token_id": stops,
    }


def check_auto_tokenizer(
    folder: Path, config: TokenizerConfig, target: ExportTarget, say: Callable[[str], None]
) -> None:
    """Warn if AutoTokenizer overrides the tokenizer's files, as it does for some families."""
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if load_tokenizer(config).encode_batch([_TEST_TEXT]) != [theirs.encode(_TEST_TEXT)]:
        say(
            f"WARNING: for a {target.model_type} model, AutoTokenizer splits text in another way "
            "than training did; load the tokenizer with PreTrainedTokenizerFast.from_pretrained"
        )
