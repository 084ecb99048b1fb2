"""Reads and writes a Hugging Face tokenizer's folder, keeping its tokenizer.json as it is.

In transformers 5, a class such as GPT2Tokenizer takes only the vocabulary from tokenizer.json, and
brings its own normalizer and pre-tokenizer. The generic class runs the file unchanged, in
transformers 4 too, so that is the class that we load and that our folders name.
"""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_lite.config import ModelSource
from megatron_lite.errors import ConfigError
from megatron_lite.formats.hub import fetch_file, folder_of
from megatron_lite.formats.storage import is_file, is_folder

TOKENIZER_JSON = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # in transformers 4, and in 5

_SENTENCEPIECE = "tokenizer.model"  # llama.cpp's converter reads it where a model has one
_KEPT = (TOKENIZER_JSON, SETTINGS, _SENTENCEPIECE)
_ALSO_READ = ("config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_VOCABULARIES = (
    *("vocab.json", "merges.txt", "vocab.txt", "spiece.model", "sentencepiece.model"),
    *("sentencepiece.bpe.model", "tekken.json", "tiktoken.model"),
)
_TEMPLATES = "additional_chat_templates"
# They describe the folder that was read, or are written in a form that transformers 4 also takes.
_NOT_COPIED = {
    *("auto_map", "backend", "chat_template", "extra_special_tokens", "fast_tokenizer_files"),
    *("from_slow", "is_local", "local_files_only", "model_specific_special_tokens", "name_or_path"),
    *("merges_file", "special_tokens_map_file", "tokenizer_file", "vocab_file"),
}


def fetch_tokenizer(source: ModelSource) -> Path:
    """Download all that a tokenizer is loaded from, and return its folder."""
    if source.commit:
        names = [
            *_KEPT,
            *_ALSO_READ,
            *([] if fetch_file(source, TOKENIZER_JSON) else _VOCABULARIES),
        ]
        listed = source.files or [f"{_TEMPLATES}/tool_use.jinja"]
        for name in names + [name for name in listed if name.startswith(f"{_TEMPLATES}/")]:
            fetch_file(source, name)
        if not _has_vocabulary(folder_of(source)):
            raise _no_tokenizer(source.location)
    return folder_of(source)


def is_bare_file(name: str) -> bool:
    """Whether --tokenizer-model names a tokenizer.json, and not a folder or a Hub model."""
    return is_file(Path(name)) or (name.endswith(".json") and not is_folder(Path(name)))


def load_backend(content: bytes) -> Any:
    """A tokenizer.json as the `tokenizers` library runs it, with no import of transformers."""
    from tokenizers import Tokenizer

    return Tokenizer.from_str(_decoded(content))


def _decoded(content: bytes) -> str:
    return content.decode(json.detect_encoding(content))


def read_bare_file(content: bytes, name: str, eos: str | None) -> tuple[Any, dict[str, bytes]]:
    """Like `read_tokenizer`, for the contents of a tokenizer.json. No file beside it is read."""
    try:
        load_backend(content)
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(
            f"--tokenizer-model {name} is not a tokenizer.json: {error}. For a SentencePiece or "
            "tiktoken file, give its --tokenizer-type."
        ) from None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, TOKENIZER_JSON).write_bytes(_decoded(content).encode())
        Path(folder, SETTINGS).write_text(json.dumps({"tokenizer_class": GENERIC_CLASSES[0]}))
        return read_tokenizer(Path(folder), name, eos)


def read_tokenizer(folder: Path, name: str, eos: str | None) -> tuple[Any, dict[str, bytes]]:
    """Return a transformers tokenizer, and the files that `write_tokenizer` starts from."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        files = {file: (folder / file).read_bytes() for file in _KEPT if (folder / file).is_file()}
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if TOKENIZER_JSON in files and type(tokenizer) is not PreTrainedTokenizerFast:
            # Some folders leave these settings to the defaults of their class.
            implied = tokenizer.special_tokens_map | {"padding_side": tokenizer.padding_side}
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, **implied)
    except Exception as error:  # from JSON or from Rust, with no common base
        if not _has_vocabulary(folder):  # transformers would ask for packages that cannot help
            raise _no_tokenizer(name) from None
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"--tokenizer-model {name} is not a folder or hub name with a tokenizer: {cause}"
        ) from None
    # Given a model's config.json alone, transformers makes a tokenizer with no vocabulary.
    has_words = tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)
    if not (has_words and hasattr(tokenizer, "backend_tokenizer")):
        raise _no_tokenizer(name)
    if eos or tokenizer.eos_token_id is None:
        _name_special_tokens(tokenizer, name, eos)
    return tokenizer, files


def _name_special_tokens(tokenizer: Any, name: str, eos: str | None) -> None:
    """Set the EOS, which tokenizer.json does not name, and the BOS, which its rules show."""
    added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    if eos not in tokenizer.get_vocab():
        special = [text for text, token in added.items() if token.special]
        among = f"; its special tokens are {' '.join(special[:12])}" if special else ""
        among += " ..." * (len(special) > 12)
        if eos:
            raise ConfigError(f"--eos-token {eos!r} is not a token of {name}{among}")
        has_settings = is_bare_file(name) and is_file(Path(name).with_name(SETTINGS))
        folder = f", or give its folder, which has a {SETTINGS}" if has_settings else ""
        raise ConfigError(
            f"--tokenizer-model {name} does not say which token ends a document; name it with "
            f"--eos-token TOKEN{folder}{among}"
        )
    roles = {"eos_token": added.get(eos, eos)}
    probe = tokenizer("a", return_special_tokens_mask=True)
    if tokenizer.bos_token is None and probe["special_tokens_mask"][:2] == [1, 0]:
        bos = tokenizer.convert_ids_to_tokens(probe["input_ids"][0])
        roles["bos_token"] = added.get(bos, bos)
    tokenizer.add_special_tokens(roles)


def _has_vocabulary(folder: Path) -> bool:
    return any(is_file(folder / name) for name in (TOKENIZER_JSON, _SENTENCEPIECE, *_VOCABULARIES))


def _no_tokenizer(name: str) -> ConfigError:
    return ConfigError(
        f"{name} has no tokenizer.json or vocabulary file; give --tokenizer-model a folder or Hub "
        "name that has one."
    )


def write_tokenizer(
    folder: Path, tokenizer: Any, source: Mapping[str, bytes], added: Sequence[str]
) -> None:
    """Write a folder that transformers 4 and 5 load alike. `added` are the tokens that we added."""
    files = dict(source)
    current = tokenizer.backend_tokenizer.to_str()
    rules = json.loads(files.setdefault(TOKENIZER_JSON, current.encode()))
    if added:
        entries = {entry["id"]: entry for entry in rules.get("added_tokens", [])}
        new = {
            entry["id"]: entry
            for entry in json.loads(current)["added_tokens"]
            if entry["id"] not in entries or entry["content"] in added
        }
        if entries | new != entries:
            rules["added_tokens"] = [entry for _, entry in sorted((entries | new).items())]
            files[TOKENIZER_JSON] = _json_bytes(rules)
    settings = _settings(tokenizer, json.loads(files.get(SETTINGS, "{}")))
    if "add_prefix_space" in (splitter := rules.get("pre_tokenizer") or {}):
        # transformers 4 overwrites the pre-tokenizer's setting with this one.
        settings["add_prefix_space"] = splitter["add_prefix_space"]
    files[SETTINGS] = _json_bytes(settings)
    templates = tokenizer.chat_template or {}
    for name, text in ({"default": templates} if isinstance(templates, str) else templates).items():
        file = "chat_template" if name == "default" else f"{_TEMPLATES}/{Path(name).name}"
        files[f"{file}.jinja"] = text.encode()
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _settings(tokenizer: Any, source: dict[str, Any]) -> dict[str, Any]:
    roles = tokenizer.special_tokens_map
    settings = {key: value for key, value in source.items() if key not in _NOT_COPIED} | roles
    if own := {k: v for k, v in roles.items() if k not in tokenizer.SPECIAL_TOKENS_ATTRIBUTES}:
        settings["extra_special_tokens"] = own
    added = tokenizer.added_tokens_decoder
    return settings | {
        "tokenizer_class": GENERIC_CLASSES[0],
        "additional_special_tokens": list(map(str, tokenizer.extra_special_tokens)),
        "added_tokens_decoder": {str(i): added[i].__getstate__() for i in sorted(added)},
        "model_input_names": ["input_ids", "attention_mask"],  # generate() refuses token_type_ids
        "padding_side": tokenizer.padding_side,
    }


def _json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n"
