"""A tokenizer's vocabulary size for --dry-run, read from local files without transformers."""

from os.path import isfile  # unlike Path.is_file, false in a folder that cannot be entered
from pathlib import Path

from megatron_lite.config import TIKTOKEN_VOCAB_SIZE, TokenizerConfig
from megatron_lite.errors import DataError


def local_vocab_size(tokenizer: TokenizerConfig) -> int | None:
    if tokenizer.tokenizer_type == "NullTokenizer":
        return tokenizer.vocab_size
    from megatron_lite.data.tokenizers import HUGGING_FACE_TYPES, load_tokenizer  # imports numpy

    if tokenizer.tokenizer_type in HUGGING_FACE_TYPES:
        return _hugging_face_vocabulary(tokenizer)
    files = [tokenizer.tokenizer_model]
    if tokenizer.tokenizer_type == "GPT2BPETokenizer":
        files = [tokenizer.vocab_file, tokenizer.merge_file]
    if all(file and isfile(file) for file in files):  # noqa: PTH113
        return load_tokenizer(tokenizer).vocab_size
    if tokenizer.tokenizer_type == "TikTokenizer":
        return (tokenizer.vocab_size or TIKTOKEN_VOCAB_SIZE) + len(tokenizer.add_special_tokens)
    return None


def _hugging_face_vocabulary(tokenizer: TokenizerConfig) -> int | None:
    """Read without transformers, which takes seconds to import."""
    name = tokenizer.tokenizer_model or ""
    path = next(filter(isfile, [Path(name), Path(name, "tokenizer.json")]), None)
    if not (name and path):
        return None
    from megatron_lite.data.tokenizers.hf_files import load_backend

    try:
        ids: dict[str, int] = load_backend(path.read_bytes()).get_vocab()
    except Exception as error:  # the library raises nothing narrower
        raise DataError(f"{path} is not a tokenizer: {error}") from None
    return max(ids.values(), default=-1) + 1 + len(set(tokenizer.add_special_tokens) - ids.keys())
