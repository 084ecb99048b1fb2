"""Converts Megatron's TikTokenizer vocabulary to a byte-level BPE of the `tokenizers` library.

The file is a JSON list of `{"rank": i, "token_bytes": base64, ...}` with no merges: tiktoken joins
whichever two neighbours make the token of lowest rank. The special tokens take the first ids.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from megatron_lite.config import TIKTOKEN_VOCAB_SIZE, TokenizerConfig
from megatron_lite.errors import ConfigError, DataError

MAX_FILE_BYTES = 128 * 2**20
MAX_TOKEN_BYTES = 1024

_SPECIAL_TOKENS = ("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>")
_PREFIX, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_PATTERNS = {
    "v1": rf"{_PREFIX}+\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": rf"{_PREFIX}{_UPPER}*{_LOWER}+|{_PREFIX}{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_SPELLING = {byte: 256 + number for number, byte in enumerate(_UNPRINTABLE)}


def special_tokens(config: TokenizerConfig) -> list[str]:
    """In the order of their ids. Megatron fills up the named ones with `<SPECIAL_id>`."""
    named, count = (
        config.tiktoken_special_tokens or _SPECIAL_TOKENS,
        config.tiktoken_num_special_tokens,
    )
    most = (config.vocab_size or TIKTOKEN_VOCAB_SIZE) - 256
    if not len(named) <= count <= most:
        raise ConfigError(
            f"--tiktoken-num-special-tokens {count} must cover the {len(named)} named special "
            f"tokens, and leave room for the 256 bytes in --vocab-size {most + 256}; change one."
        )
    tokens = [*named, *(f"<SPECIAL_{i}>" for i in range(len(named), count))]
    if "</s>" not in named or len(set(tokens)) < count:
        raise ConfigError(
            "--tiktoken-special-tokens must name each token once, and </s>, which ends a document."
        )
    return tokens


def build_backend(content: bytes, config: TokenizerConfig) -> Any:
    """A `tokenizers.Tokenizer` that gives the ids that tiktoken gives in Megatron."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    special, source = special_tokens(config), f"--tokenizer-model {config.tokenizer_model}"
    tokens, size = _read_tokens(content, source), config.vocab_size or TIKTOKEN_VOCAB_SIZE
    if len(special) + len(tokens) < size:
        raise ConfigError(
            f"{source} has {len(tokens):,} tokens, which with {len(special)} special ones do not "
            f"fill a vocabulary of {size:,}; give --vocab-size {len(special) + len(tokens)}."
        )
    tokens = tokens[: size - len(special)]
    if both := set(special).intersection(tokens):
        raise ConfigError(
            f"the special token {min(both)} is also an ordinary token of {source}; give it another "
            "name with --tiktoken-special-tokens."
        )
    ids = {token: i for i, token in enumerate([*special, *tokens])}
    # tiktoken takes a piece that is a token whole, even where no merges lead to it.
    backend = Tokenizer(models.BPE(ids, _merges(tokens), ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PATTERNS[config.tiktoken_pattern]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*special, *config.add_special_tokens])
    return backend


def _read_tokens(content: bytes, source: str) -> tuple[str, ...]:
    """The file's tokens by rank, in byte-level spelling."""
    advice = (
        "TikTokenizer reads a JSON list of entries with rank and token_bytes. For a Hugging Face "
        "tokenizer, give its folder and --tokenizer-type HuggingFaceTokenizer."
    )
    try:
        entries = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{source} is not valid JSON ({error}). {advice}") from None
    if not isinstance(entries, list) or len(entries) < 256:
        raise DataError(f"{source} is not a list of 256 tokens or more. {advice}")
    ranks: dict[bytes, int] = {}
    for rank, entry in enumerate(entries):
        if problem := _add_entry(ranks, rank, entry):
            raise DataError(f"{source}: entry {rank} (from 0) {problem}; copy the file again.")
    return tuple(token.decode("latin-1").translate(_SPELLING) for token in ranks)


def _add_entry(ranks: dict[bytes, int], rank: int, entry: Any) -> str | None:
    """Returns what is wrong with the entry, if anything."""
    try:
        token = base64.b64decode(entry["token_bytes"], validate=True)
    except (KeyError, TypeError, ValueError):
        return "has no token_bytes in base64"
    if entry.get("rank") != rank:
        return f"does not have rank {rank}"
    if rank < 256 and token != bytes([rank]):
        return f"is not the byte {rank}"
    if not 0 < len(token) <= MAX_TOKEN_BYTES:
        return f"is not from 1 to {MAX_TOKEN_BYTES} bytes long"
    return None if ranks.setdefault(token, rank) == rank else f"repeats entry {ranks[token]}"


@lru_cache(maxsize=1)  # start-up loads a tokenizer several times
def _merges(tokens: tuple[str, ...]) -> list[tuple[str, str]]:
    """Derive BPE merges from tiktoken's ranks: the last merge of each token's own bytes."""
    ranks = {token: rank for rank, token in enumerate(tokens)}
    splits = (_last_parts(token, ranks) for token in tokens)
    return [(parts[0], parts[1]) for parts in splits if len(parts) == 2]


def _last_parts(token: str, ranks: Mapping[str, int]) -> Sequence[str]:
    parts, absent = list(token), len(ranks)
    while len(parts) > 2:
        joined = [ranks.get(left + right, absent) for left, right in pairwise(parts)]
        if (lowest := min(joined)) == absent:
            break
        i = joined.index(lowest)
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return parts
