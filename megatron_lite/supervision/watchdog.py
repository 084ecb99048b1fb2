"""The thread that ends the process when nothing else can.

The training thread may be stuck in a collective, where Python runs no signal handler, and the
heartbeat's in a call to a frozen store. This one waits on nothing but a pipe.
"""

import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megatron_lite.supervision.heartbeat import Heartbeat
from megatron_lite.supervision.processes import THREAD_NAME, exit_now
from megatron_lite.supervision.progress import Timing, Uptime
from megatron_lite.supervision.signals import on_main_thread

_CLOSE = 0  # the number of no signal
_AFTER_VERDICT_SECONDS = 0.02


class Watchdog:
    def __init__(
        self, heartbeat: Heartbeat, timing: Timing, uptime: Uptime, on_signal: Callable[[int], None]
    ) -> None:
        self._heartbeat, self._timing, self._uptime = heartbeat, timing, uptime
        self._on_signal = on_signal
        self._verdict_at: float | None = None
        self._terminated = False
        self.unwinding = False  # the training thread has come back, and will raise the verdict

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
            pause = _AFTER_VERDICT_SECONDS if self._heartbeat.verdict else self._timing.period
            for number in os.read(reader, 256) if pipe.poll(1000 * pause) else b"":
                if number == _CLOSE:
                    return
                self._terminated |= number == signal.SIGTERM
                self._on_signal(number)
            self._check()

    def _check(self) -> None:
        heartbeat, timing, now = self._heartbeat, self._timing, self._uptime()
        if now - heartbeat.heard_at > timing.patience:
            heartbeat.report_store_lost()
        if (verdict := heartbeat.verdict) is None:
            return
        self._verdict_at = self._verdict_at or now
        urgent = heartbeat.settled.is_set() and (verdict.hang or self._terminated)
        if (urgent and not self.unwinding) or now - self._verdict_at > 2 * timing.grace:
            exit_now(verdict.error().exit_code)
