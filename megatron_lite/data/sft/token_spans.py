"""Tokenizes the start of a rendered chat, keeping the characters that each token stands for."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CHARACTERS_PER_TOKEN = 32  # far more than in any real text
_ANCHOR = "\ue000"  # a private-use character, which merges with nothing


@dataclass(frozen=True)
class Tokens:
    text: str
    ids: list[int]
    starts: NDArray[np.int64]  # each token's offsets in the text
    ends: NDArray[np.int64]

    def covering(self, start: int, end: int) -> tuple[int, int]:
        """The first token with a character between two offsets, and the one after the last."""
        first = int(self.ends.searchsorted(start, "right"))
        return first, int(self.starts.searchsorted(end)) if start < end else first

    def straddles(self, token: int, offset: int) -> bool:
        return token < len(self.ids) and bool(self.starts[token] < offset < self.ends[token])


class SpanTokenizer:
    """Gives at most `limit` tokens, and adds none: a template writes them all, BOS included."""

    def __init__(self, tokenizer: Any, limit: int) -> None:
        self._backend, self._limit = tokenizer.backend_tokenizer, limit
        self.bos: str = tokenizer.bos_token if adds_bos(tokenizer) else ""
        offsets = self._encode("a a").offsets
        if any(end < start for (_, end), (start, _) in pairwise(offsets)):
            # Some post-processors take spaces out of the offsets. Here they do nothing else.
            self._backend = copy.deepcopy(self._backend)
            self._backend.post_processor = None
        # SentencePiece puts a space before a text, which must not happen in the middle of one.
        self._anchor = "" if self._encode("a").tokens == ["a"] else _ANCHOR

    def tokenize(self, text: str, cuts: Sequence[int] = ()) -> Tokens:
        """Tokenize `text` so that no token crosses one of the offsets in `cuts`."""
        ids: list[int] = []
        offsets = []
        for start, end in pairwise([0, *cuts, len(text)]):
            anchor = self._anchor if start else ""
            encoding = self._encode_start(anchor + text[start:end])
            flat = np.fromiter(chain.from_iterable(encoding.offsets), np.int64)
            found = flat.reshape(-1, 2) - len(anchor)
            skipped = int(np.count_nonzero(found[:, 0] < 0))
            ids += encoding.ids[skipped:]
            offsets.append(found[skipped:] + start)
        starts, ends = np.concatenate(offsets)[: self._limit].T
        return Tokens(text, ids[: self._limit], starts, ends)

    def _encode_start(self, text: str) -> Any:
        """Encode only the start of a huge text, provided that it reaches well past the limit."""
        enough = 2 * self._limit + 64
        encoding = self._encode(text[: enough * _CHARACTERS_PER_TOKEN])
        if len(text) > enough * _CHARACTERS_PER_TOKEN and len(encoding) < enough:
            return self._encode(text)
        return encoding

    def _encode(self, text: str) -> Any:
        return self._backend.encode(text, add_special_tokens=False)


def adds_bos(tokenizer: Any) -> bool:
    """Whether a transformers tokenizer puts a BOS before plain text."""
    return tokenizer.bos_token is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
