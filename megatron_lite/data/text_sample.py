"""A seeded, uniform sample of a corpus of any size, in bounded memory, to train a tokenizer on."""

import heapq
import random
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_MIN_COST = 32  # characters that a shorter passage counts as, since each has a fixed overhead


class TextSample(NamedTuple):
    passages: list[str]
    corpus_characters: int


def sample_text(texts: Iterable[str], limit: int, passage_limit: int, seed: int) -> TextSample:
    """Keep at most `limit` characters, in passages of at most `passage_limit`.

    This is reservoir sampling: each passage draws a random key, and the highest keys stay.
    """
    draw = random.Random(seed).random
    kept: list[tuple[float, str]] = []
    total, cost, cutoff = 0, 0, 0.0
    for text in texts:
        total += len(text)
        for passage in split_passages(text, min(passage_limit, limit)):
            if (key := draw()) >= cutoff:
                heapq.heappush(kept, (key, passage))
                cost += max(len(passage), _MIN_COST)
                while cost > limit:
                    cutoff, dropped = heapq.heappop(kept)
                    cost -= max(len(dropped), _MIN_COST)
    return TextSample([passage for _, passage in kept], total)


def split_passages(text: str, limit: int) -> Iterator[str]:
    """Cut a text before a space where there is one, which is where a token starts anyway."""
    start = 0
    while len(text) - start > limit:
        space = text.rfind(" ", start + 1, start + limit + 1)
        end = space if space > 0 else start + limit
        yield text[start:end]
        start = end
    if start < len(text):
        yield text[start:]
