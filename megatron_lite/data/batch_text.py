"""Text for a terminal, and the samples of a microbatch as such text, for --show-batch."""

import itertools
import re
from collections.abc import Iterator

from megatron_lite.data.batch import NO_TARGET, Ids, MicroBatch
from megatron_lite.data.tokenizers import Tokenizer

# A terminal would act on the controls. Bidirectional overrides reorder the text around them.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text with its control characters spelled out, as in `\\x1b`. Newlines and tabs stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def mark_targets(tokens: Ids, labels: Ids, tokenizer: Tokenizer) -> str:
    """The text of a sample, with brackets round what the model is trained to predict."""
    marked = [(int(tokens[0]), False)]
    marked += zip(tokens[1:].tolist(), (labels[:-1] != NO_TARGET).tolist(), strict=True)
    if labels[-1] != NO_TARGET:  # the last target is not among the inputs
        marked.append((int(labels[-1]), True))
    pieces = []
    for is_target, run in itertools.groupby(marked, key=lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run])
        pieces.append(f"[[{text}]]" if is_target else text)
    return printable("".join(pieces))


def unpack_samples(microbatch: MicroBatch, length: int | None) -> Iterator[tuple[Ids, Ids]]:
    """Samples of one length or, for conversations, the segments. Padding is left out."""
    start = 0
    for size in itertools.repeat(length) if length else microbatch.segments:
        if start == microbatch.work.tokens:
            return
        yield microbatch.tokens[start : start + size], microbatch.labels[start : start + size]
        start += size
