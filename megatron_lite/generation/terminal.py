"""The terminal's side of generation: text printed as it comes, and the user's lines in a chat."""

import os
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TextIO

from megatron_lite.data.batch_text import printable
from megatron_lite.generation.engine import Generation

_ENDINGS = {
    "max_new_tokens": "cut off at --max-new-tokens",
    "max_positions": "cut off: the model has no more positions",
    "not_finite": "stopped: the model's logits are not finite",
    "interrupted": "interrupted",
}


class TextStream:
    """Prints a batch's texts one after another: the first as it comes, and the rest in their turn.

    Only the text goes to `out`. With no `out`, as on the other ranks, nothing is printed.
    """

    def __init__(
        self, out: TextIO | None, openings: Sequence[str], on_finish: Callable[[Generation], None]
    ) -> None:
        self._out, self._openings, self._on_finish = out, openings, on_finish
        self._waiting: defaultdict[int, list[str]] = defaultdict(list)
        self._results: dict[int, Generation] = {}
        self._current, self._is_open = 0, False
        self.is_closed = False  # by its reader, as under `| head`

    def __call__(self, index: int, piece: str, result: Generation | None) -> None:
        self._waiting[index].append(piece)
        self._results |= {index: result} if result else {}
        while self._current in self._waiting:
            if not self._is_open:
                self._write(self._heading() + self._openings[self._current])
            self._write("".join(self._waiting.pop(self._current)))
            finished = self._results.pop(self._current, None)
            self._is_open = finished is None
            if finished:
                self._write("\n")
                if self._out and not self.is_closed and finished.finish_reason in _ENDINGS:
                    print(f"[{_ENDINGS[finished.finish_reason]}]", file=sys.stderr, flush=True)
                self._on_finish(finished)
                self._current += 1

    def _heading(self) -> str:
        count = len(self._openings)
        return f"--- {self._current + 1} of {count} ---\n" if count > 1 else ""

    def _write(self, text: str) -> None:
        if self._out is None or self.is_closed or not text:
            return
        try:
            self._out.write(printable(text))
            self._out.flush()
        except BrokenPipeError:  # Python would complain again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._out.fileno())
            self.is_closed = True


def read_line(out: TextIO) -> str | None:
    """The user's next line, or None after Ctrl-D or Ctrl-C. A terminal gets line editing."""
    if sys.stdin is None:
        return None
    is_terminal = sys.stdin.isatty()
    handler, logs = signal.signal(signal.SIGINT, signal.default_int_handler), sys.stdout
    try:
        if not is_terminal:
            line = sys.stdin.buffer.readline().decode("utf-8-sig", errors="surrogateescape")
            return line.rstrip("\r\n") if line else None
        if out.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401

            sys.stdout = out  # `input` edits the line only on the process's own stdout
        return input("> ")
    except (EOFError, KeyboardInterrupt):
        if is_terminal:
            print(file=sys.stderr)
        return None
    finally:
        sys.stdout = logs
        signal.signal(signal.SIGINT, handler)
