"""Tokenizes a long text in overlapping windows, with the ids that the whole text would get.

A tokenizer needs about 100 bytes of memory for each character, and there is no place at which every
tokenizer lets a text be cut. But a cut disturbs only the tokens near it. So two windows are joined
in the middle of their overlap, where both are seen to give the same tokens.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Encode = Callable[[str], NDArray[Any]]

WINDOW = 2**18  # characters
OVERLAP = 2**11
_STARTS_TRIED = 2**9  # in a run such as "aaaa", only some starts are in step with the last window


def encode_in_windows(
    encode: Encode, text: str, may_join: Callable[[str], bool] = lambda overlap: True
) -> NDArray[Any]:
    """Equal to `encode(text)`. Where windows cannot be joined, larger ones are tried."""
    window, overlap = WINDOW, OVERLAP
    while len(text) > window:
        ends = range(window, len(text), window)
        if all(may_join(text[end - overlap // 2 : end]) for end in ends):
            ids = _joined_windows(encode, text, window, overlap)
            if ids is not None:
                return ids
        window, overlap = 2 * window + 1, 4 * overlap if 16 * overlap < window else 2 * overlap
    return encode(text)


def _joined_windows(encode: Encode, text: str, window: int, overlap: int) -> NDArray[Any] | None:
    parts, end = [], window
    ids = encode(text[:end])  # the last window's, from where it was joined
    while end < len(text):
        for start in range(end - overlap, end - overlap + min(_STARTS_TRIED, overlap // 2)):
            # The overlap alone ends as the last window does, and starts as the next one does.
            shared = encode(text[start:end])
            tail = _common_prefix(ids[::-1], shared[::-1])
            if 2 * tail >= len(shared) > 0:
                break
        else:
            return None
        following = encode(text[start : end + window])
        agreed = _common_prefix(shared, following) + tail - len(shared)
        if 2 * agreed < len(shared):
            return None
        parts.append(ids[:-tail])
        ids, end = following[len(shared) - tail :], end + window
    return np.concatenate([*parts, ids])


def _common_prefix(first: NDArray[Any], second: NDArray[Any]) -> int:
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length
