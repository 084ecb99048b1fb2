"""Turns tokens into text as they come."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"  # what a decoder makes of the first bytes of a character


class Detokenizer:
    """Decodes tokens as they come, and holds back a character until all of its bytes are there.

    A token's text depends on what precedes it: SentencePiece drops the space at the start of a
    text. So new tokens are decoded after the last piece's, or at first after the `context`.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], context: Sequence[int]) -> None:
        self._decode, self._context = decode, list(context)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """The text that this token completes."""
        self._pending.append(token)
        piece = self._pending_text()
        if not piece or piece.endswith(_REPLACEMENT):
            return ""
        self._context, self._pending = self._pending, []
        return piece

    def rest(self) -> str:
        """What is still held back, once there are no more tokens."""
        return self._pending_text() if self._pending else ""

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
