"""Standard output, with a progress bar on a terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


@contextmanager
def root_logger_at(level: int | None) -> Iterator[None]:
    """--logging-level, for the messages of hooks and libraries. `RunLog` applies it to ours."""
    root = logging.getLogger()
    earlier, handlers = root.level, list(root.handlers)
    if level is not None:
        logging.basicConfig()  # with no handler, nothing below a warning would show
        root.setLevel(level)
    try:
        yield
    finally:
        if level is not None:
            root.setLevel(earlier)
            root.handlers = handlers


class Console:
    """Prints lines above the progress bar, if there is one."""

    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None
        self.tokens_per_s: float | None = None  # of the last log window, for the bar

    @property
    def has_bar(self) -> bool:
        return self._bar is not None

    def print(self, text: str) -> None:
        if self._bar is not None:
            self._bar.clear()
        sys.stdout.write(text + "\n")  # one write, so that other ranks' output cannot split it
        sys.stdout.flush()
        if self._bar is not None:
            self._bar.refresh()

    def start_bar(self, done: int, total: int) -> None:
        """Show the bar, but only if stdout and stderr are both a terminal."""
        if done < total and sys.stdout.isatty() and sys.stderr.isatty():
            self._bar = tqdm(
                total=total,
                initial=done,
                unit="step",
                leave=False,
                dynamic_ncols=True,
                smoothing=0.05,
            )

    def advance(self, loss: float | None) -> None:
        if self._bar is not None:
            if loss is not None:
                rate = f", {self.tokens_per_s:,.0f} tokens/s" if self.tokens_per_s else ""
                self._bar.set_postfix_str(f"loss {loss:.4f}{rate}", refresh=False)
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            sys.stderr.flush()  # its last carriage return, or the next line would be indented
            self._bar = None
