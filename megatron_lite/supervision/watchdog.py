"""The watchdog thread, which handles signals and exits the process when other threads cannot.

The training thread may be blocked in a collective, where Python runs no signal handler, and the
heartbeat thread in a call to a frozen store. The watchdog blocks only on a pipe.
"""

import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megatron_lite.supervision.heartbeat import Heartbeat
from megatron_lite.supervision.processes import THREAD_NAME, exit_now
from megatron_lite.supervision.signals import on_main_thread

_CLOSE = 0  # written to the pipe to end the thread; no signal has this number
_FAST_POLL_SECONDS = 0.02


class Watchdog:
    """Passes each signal to `on_signal`, notices a lost store, and exits after a failure."""

    def __init__(self, heartbeat: Heartbeat, on_signal: Callable[[int], None]) -> None:
        self._heartbeat, self._timeouts, self._on_signal = heartbeat, heartbeat.timeouts, on_signal
        self._failed_at: float | None = None
        self._terminated = False
        self.unwinding = False  # the training thread is not stuck, and will raise the failure

    @contextmanager
    def running(self) -> Iterator[None]:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        previous = signal.set_wakeup_fd(writer) if on_main_thread() else None
        thread = threading.Thread(target=self._run, args=(reader,), name=THREAD_NAME, daemon=True)
        thread.start()
        try:
            yield
        finally:
            if previous is not None:
                signal.set_wakeup_fd(previous)
            os.write(writer, bytes([_CLOSE]))
            thread.join()
            os.close(reader)
            os.close(writer)

    def _run(self, reader: int) -> None:
        pipe = select.poll()  # `select.select` cannot take the descriptors of a large job
        pipe.register(reader, select.POLLIN)
        while True:
            pause = _FAST_POLL_SECONDS if self._heartbeat.failure else self._timeouts.heartbeat
            for number in os.read(reader, 256) if pipe.poll(1000 * pause) else b"":
                if number == _CLOSE:
                    return
                self._terminated |= number == signal.SIGTERM
                self._on_signal(number)
            self._check()

    def _check(self) -> None:
        heartbeat, timeouts, now = self._heartbeat, self._timeouts, self._heartbeat.uptime()
        if now - heartbeat.store_replied_at > timeouts.stall:
            heartbeat.report_store_lost()
        if (failure := heartbeat.failure) is None:
            return
        self._failed_at = self._failed_at or now
        urgent = heartbeat.reported.is_set() and (failure.is_hang or self._terminated)
        if (urgent and not self.unwinding) or now - self._failed_at > 2 * timeouts.reply:
            exit_now(failure.to_error().exit_code)
