"""PREFIX.fingerprint: which tokenizer a dataset was preprocessed with.

The name has one suffix, because Megatron's merge tool takes any other for half of a dataset.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.errors import CheckpointError, DataError
from megatron_lite.formats.checked_json import decode_json, read_bytes

SUFFIX = ".fingerprint"
_MAX_BYTES = 2**20


@dataclass(frozen=True)
class TokenizerRecord:
    """The tokenizer that wrote a dataset. The field names are the stored file's keys."""

    flags: str  # only ever shown
    library: str
    vocab_size: int
    eod: int
    vocabulary: str
    rules: str
    dataset: str = ""  # the fingerprint of the .bin and .idx that it describes

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocab_size: int | None = None) -> Self:
        """With `vocab_size`, tokens that were added after that many are left out."""
        size = min(vocab_size or tokenizer.vocab_size, tokenizer.vocab_size)
        size = tokenizer.vocab_size if tokenizer.library == "none" else size
        vocabulary, rules = tokenizer.vocabulary_digest(size), tokenizer.rules_digest
        return cls(tokenizer.flags, tokenizer.library, size, tokenizer.eod, vocabulary, rules)

    def difference(self, other: "TokenizerRecord") -> str | None:
        """How `other` differs. NullTokenizer has no text, so only its size and its EOD can."""
        if self.vocab_size != other.vocab_size:
            return f"has {other.vocab_size} tokens, not {self.vocab_size}"
        if "none" not in (self.library, other.library) and self.vocabulary != other.vocabulary:
            return "has another vocabulary"
        if self.eod != other.eod:
            return f"ends a document with id {other.eod}, not {self.eod}"
        if self.library == other.library and self.rules != other.rules:
            return "has another normalizer, pre-tokenizer, merge list or set of special tokens"
        return None

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode() + b"\n"


def read_record(
    prefix: str, fingerprint: Callable[[], str], say: Callable[[str], None]
) -> TokenizerRecord | None:
    """A dataset's record, if it has one that was written for its present contents."""
    if not (path := Path(prefix + SUFFIX)).exists():
        return None
    try:
        record = decode_json(TokenizerRecord, read_bytes(path, _MAX_BYTES), path)
    except CheckpointError as error:
        raise DataError(
            f"{error}; copy it again, or delete it to skip the tokenizer check."
        ) from None
    if record.dataset != fingerprint():
        say(
            f"WARNING: {path} was written for other contents than {prefix}.bin and .idx have now, "
            "so their tokenizer is not checked; delete it, or preprocess them again"
        )
        return None
    return record


def mismatch(prefix: str, record: TokenizerRecord, other: str, difference: str) -> DataError:
    return DataError(
        f"{prefix} was preprocessed with {record.flags}, and the tokenizer of {other} "
        f"{difference}. Give that tokenizer, or preprocess the data again; to go on regardless, "
        f"delete {prefix}{SUFFIX}."
    )
