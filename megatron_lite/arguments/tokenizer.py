"""Parses the tokenizer flags, which training and preprocessing share."""

from dataclasses import replace

from megatron_lite.arguments.flag import Flags
from megatron_lite.config import TokenizerConfig
from megatron_lite.errors import ConfigError

HUGGING_FACE_TYPES = ("HuggingFaceTokenizer", "SFTTokenizer")

_INPUTS = ("--vocab-file", "--merge-file", "--tokenizer-model", "--vocab-size")
_TIKTOKEN = ("--tiktoken-pattern", "--tiktoken-num-special-tokens", "--tiktoken-special-tokens")


def choose_tokenizer(flags: Flags, inherited: TokenizerConfig | None) -> TokenizerConfig:
    """The tokenizer that the flags name, or else the pretrained model's."""
    tokenizer_type = flags.tokenizer_type or _infer_type(flags)
    plain = flags.without(*_TIKTOKEN, "--eos-token")
    config = plain.to_config(TokenizerConfig, tokenizer_type=tokenizer_type)
    if inherited and not _overrides_inherited(flags, inherited):
        return replace(
            _with_flags_of_its_type(inherited, flags),
            make_vocab_size_divisible_by=config.make_vocab_size_divisible_by,
            padded_vocab_size=config.padded_vocab_size,
            chat_template=config.chat_template or inherited.chat_template,
            add_special_tokens=tuple(
                dict.fromkeys(inherited.add_special_tokens + config.add_special_tokens)
            ),
        )
    read = _required_flags(config.tokenizer_type)
    if config.tokenizer_type == "NullTokenizer":
        read += ("--null-tokenizer-eod-id",)
        _check_eod(config)
    if config.tokenizer_type == "TikTokenizer":
        read += ("--vocab-size",)
    given = flags.present(*_INPUTS, "--null-tokenizer-eod-id")
    if unread := [name for name in given if name not in read]:
        flags.notes.append(f"{config.tokenizer_type} does not read {' or '.join(unread)}")
    return _with_flags_of_its_type(config, flags)


def missing_tokenizer_flags(config: TokenizerConfig) -> str:
    names = _required_flags(config.tokenizer_type)
    absent = " and ".join(n for n in names if getattr(config, n[2:].replace("-", "_")) is None)
    return f"{absent} (for --tokenizer-type {config.tokenizer_type})" if absent else ""


def explain_absent_tokenizer(flags: Flags, source: str) -> str:
    """Advice for a model that came without a tokenizer, unless the flags have begun to name one."""
    if flags.present("--tokenizer-type", "--vocab-file", "--merge-file", "--tokenizer-model"):
        return ""
    return (
        f"--tokenizer-model ({source} holds no tokenizer; name the Hugging Face folder or model, "
        "or the SentencePiece file, that it was trained with)"
    )


def _with_flags_of_its_type(config: TokenizerConfig, flags: Flags) -> TokenizerConfig:
    if flags.eos_token:
        if config.tokenizer_type not in HUGGING_FACE_TYPES:
            raise ConfigError(
                f"--eos-token is for a Hugging Face tokenizer, and {config.tokenizer_type} has its "
                "own end of document; remove the flag."
            )
        config = replace(config, eos_token=flags.eos_token)
    if config.tokenizer_type == "TikTokenizer":
        given = flags.present(*_TIKTOKEN, "--vocab-size")
        values = {name[2:].replace("-", "_"): flags.given[name] for name in given}
        if flags.tokenizer_special_tokens:
            values["tiktoken_special_tokens"] = flags.tokenizer_special_tokens
        return replace(config, **values)
    if flags.tokenizer_special_tokens:
        raise ConfigError(
            f"--tokenizer-special-tokens is supported for TikTokenizer, not {config.tokenizer_type}"
            "; in SFT, --add-special-tokens adds tokens to any tokenizer."
        )
    if unread := flags.present(*_TIKTOKEN):
        flags.notes.append(f"{config.tokenizer_type} does not read {' or '.join(unread)}")
    return config


def _required_flags(tokenizer_type: str) -> tuple[str, ...]:
    if tokenizer_type == "GPT2BPETokenizer":
        return ("--vocab-file", "--merge-file")
    return ("--vocab-size",) if tokenizer_type == "NullTokenizer" else ("--tokenizer-model",)


def _infer_type(flags: Flags) -> str:
    if flags.vocab_file or not flags.tokenizer_model:
        return "GPT2BPETokenizer"
    sentencepiece = flags.tokenizer_model.endswith(".model")
    return "GPTSentencePieceTokenizer" if sentencepiece else "HuggingFaceTokenizer"


def _overrides_inherited(flags: Flags, inherited: TokenizerConfig) -> bool:
    kinds = {flags.tokenizer_type or inherited.tokenizer_type, inherited.tokenizer_type}
    if len(kinds) > 1 and kinds != set(HUGGING_FACE_TYPES):
        return True
    files = ("--vocab-file", "--merge-file", "--tokenizer-model")
    return bool(flags.present(*files, *_required_flags(flags.tokenizer_type or "")))


def _check_eod(config: TokenizerConfig) -> None:
    eod, size = config.null_tokenizer_eod_id, config.vocab_size
    if eod is not None and size is not None and eod >= size:
        raise ConfigError(
            f"--null-tokenizer-eod-id {eod} is outside --vocab-size {size}; give {size - 1} or "
            f"less, or a --vocab-size of {eod + 1}."
        )
