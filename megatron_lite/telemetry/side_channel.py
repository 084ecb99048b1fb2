"""Runs the writes to a log's destination so that its failure cannot cost a checkpoint."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from megatron_lite.telemetry.streams import warn

PATIENCE_SECONDS = 5.0
MAX_BACKLOG = 100_000  # writes


class SideChannel:
    """One destination, such as W&B. A write that raises drops it, with one warning.

    Writes run in order on a thread, and the caller waits for each. If one takes too long, the
    caller goes on and later ones queue up behind it, so a short outage loses nothing.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._dropped = self._warned_of_delay = False
        self._writes: SimpleQueue[tuple[Callable[[], object], threading.Event] | None]
        self._writes = SimpleQueue()
        self._latest = threading.Event()  # set when the latest write is done
        self._latest.set()
        threading.Thread(target=self._work, name=f"writer of {name}", daemon=True).start()

    def write(self, function: Callable[[], object]) -> None:
        if self._dropped:
            return
        if self._writes.qsize() >= MAX_BACKLOG:
            self._drop("has stopped answering")
            return
        caught_up = self._latest.is_set()
        self._submit(function)
        if caught_up and not self._latest.wait(PATIENCE_SECONDS) and not self._warned_of_delay:
            self._warned_of_delay = True
            warn(f"{self._name} does not answer. The run goes on, and it may catch up.")

    def close(self, function: Callable[[], object], timeout: float) -> bool:
        """Make a last call, after a failure too. Returns whether the channel worked to the end."""
        healthy = self._latest.is_set() and not self._dropped
        self._submit(function)
        self._writes.put(None)
        if not self._latest.wait(timeout if healthy else min(timeout, PATIENCE_SECONDS)):
            self._drop("has not taken its last records")
        return not self._dropped

    def _submit(self, function: Callable[[], object]) -> None:
        self._latest = threading.Event()
        self._writes.put((function, self._latest))

    def _work(self) -> None:
        while write := self._writes.get():
            function, done = write
            try:
                function()
            except BaseException as error:  # whatever a library raises, even SystemExit
                reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
                self._drop(f"cannot be written: {reason.rstrip('.')}")
            done.set()

    def _drop(self, problem: str) -> None:
        if not self._dropped:
            self._dropped = True
            warn(f"{self._name} {problem}. The run goes on without it.")
