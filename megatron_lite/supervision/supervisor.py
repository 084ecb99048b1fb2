"""The training loop's interface to supervision: stop requests, the exit status and failures."""

import os
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from signal import SIGINT, SIGTERM
from typing import Any, Self

import torch
import torch.distributed as dist

from megatron_lite.clock import Clock
from megatron_lite.config import Config
from megatron_lite.errors import TrainingError
from megatron_lite.parallel import group
from megatron_lite.parallel.barrier import StoreBarrier
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.failure import mark_reported, print_stderr
from megatron_lite.parallel.rendezvous import backend_name
from megatron_lite.supervision import job_failure
from megatron_lite.supervision.heartbeat import Heartbeat
from megatron_lite.supervision.job_failure import JobFailure
from megatron_lite.supervision.out_of_memory import explain_out_of_memory
from megatron_lite.supervision.processes import exit_now, run_with_timeout
from megatron_lite.supervision.progress import CONNECTING, ProgressTracker, Timeouts, Uptime
from megatron_lite.supervision.signals import SignalHandler, stop_signals
from megatron_lite.supervision.status_file import StatusFile
from megatron_lite.supervision.watchdog import Watchdog


class Supervisor:
    """Runs the heartbeat and watchdog threads. Every rank enters it around the whole run."""

    def __init__(self, config: Config, barrier: StoreBarrier, clock: Clock) -> None:
        self.config = config  # the run replaces it once the vocabulary is known
        self._barrier, self._clock = barrier, clock
        self._device = torch.device("cpu")
        self._single_rank = barrier.size == 1
        self._stop_signals = stop_signals(config.cluster)
        command_handler = SignalHandler.installed()
        self._signals = command_handler or SignalHandler()
        self._owns_process = bool(command_handler) or not self._single_rank
        # Two counters, each written by one thread. The watchdog may see a Ctrl-C only after the
        # main thread has handled it, so a shared flag could be set again after it was cleared.
        self._interrupts_seen, self._interrupts_handled = int(self.is_interrupted()), 0
        self.announces_interrupt = True  # False where a step is too short to be waited for
        self._started = 0.0
        if config.cluster.exit_duration_in_mins:
            self._started = clock() - (time.monotonic() - self._signals.started)

        timeouts = Timeouts.derive(config.cluster.hang_timeout_seconds, barrier.size)
        # Use a separate connection: a store client serves one call at a time, and some calls block.
        shared: Any = barrier.store  # torch's stubs lack `clone`
        store = dist.PrefixStore("supervision", shared.clone() if shared else dist.HashStore())
        self._tracker = ProgressTracker(config.cluster, barrier, Uptime(max_gap=timeouts.reply))
        self._heartbeat = Heartbeat(store, barrier.size, self._tracker, timeouts, self._on_failure)
        self._watchdog = Watchdog(self._heartbeat, self._on_signal)
        self._status_file = StatusFile(config.cluster.exit_status_file, barrier)
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        caught = list(self._stop_signals)
        # When a rank dies, the launcher sends SIGTERM to the rest. They must survive to name it.
        if not self._single_rank and signal.getsignal(SIGTERM) == signal.SIG_DFL:
            caught.append(SIGTERM)
        self._fatal_sigterm = SIGTERM in caught and SIGTERM not in self._stop_signals
        self._heartbeat.start(self._await_first_heartbeats)
        self._cleanup.callback(self._heartbeat.close)
        self._cleanup.callback(self._status_file.close)
        self._cleanup.enter_context(self._watchdog.running())
        self._cleanup.enter_context(self._signals.catching(caught))
        try:
            self._status_file.open()
        except Exception as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._cleanup:
            if isinstance(error, Exception):
                self._report_failure(error)
            elif error is None:
                try:
                    self._barrier.wait()  # or the first rank to leave would look dead
                except Exception as barrier_error:
                    self._report_failure(barrier_error)
                    raise

    def connect(
        self, device: torch.device, make_groups: Callable[[], ParallelContext]
    ) -> ParallelContext:
        """Make the process groups under hang detection, and follow their operations from now on."""
        self._device = device
        self.set_phase(CONNECTING + backend_name(device), 0)
        parallel = self._tracker.parallel = make_groups()
        self.set_phase("start-up", 0)
        return parallel

    def begin_run(self, pending_write: Callable[[], object]) -> None:
        """Call once --save is locked. `pending_write` gives this rank's write, while it runs."""
        self._tracker.pending_write = pending_write
        with self._barrier.sync_errors():
            self._status_file.claim()

    def unlimited(self) -> AbstractContextManager[None]:
        """Keep a block, such as a user's hook, out of the limits of start-up and of a save."""
        return self._tracker.unlimited()

    def set_phase(self, phase: str, iteration: int) -> None:
        """Record what this rank is doing, which counts as progress. Raises after a failure."""
        if self._heartbeat.failure:
            raise self._heartbeat.failure.to_error()
        self._tracker.set_phase(phase, iteration)

    def time_to_limit(self) -> float:
        """The seconds until --exit-duration-in-mins is reached; infinite without that flag."""
        minutes = self.config.cluster.exit_duration_in_mins
        return 60 * minutes - (self._clock() - self._started) if minutes else float("inf")

    def stop_requests(self) -> list[float]:
        """A 0 or 1 for each stop signal and the time limit, for the step's all-reduce to sum."""
        out_of_time = self.time_to_limit() < 0
        signalled = [number in self._signals.received for number in self._stop_signals]
        return [float(request) for request in (*signalled, out_of_time)]

    def stop_reason(self, requests: Sequence[float], iteration: int) -> str | None:
        """The end of the line `exiting program ...`, or None to go on. The same on every rank."""
        cluster = self.config.cluster
        *signalled, out_of_time = requests
        for number, count in zip(self._stop_signals, signalled, strict=True):
            if count:
                return f"after receiving {number.name}."
        if out_of_time:
            return f"after {(self._clock() - self._started) / 60:g} minutes"
        if cluster.exit_interval and iteration % cluster.exit_interval == 0:
            return f"at iteration {iteration}"
        return None

    def has_stop_signal(self) -> bool:
        """Whether this rank has had a signal that stops the run at the end of a step."""
        return any(number in self._signals.received for number in self._stop_signals)

    def is_interrupted(self) -> bool:
        """Whether this rank has had a Ctrl-C."""
        return SIGINT in self._signals.received

    def forget_interrupt(self) -> None:
        """Mark a Ctrl-C as handled, so that the next one does not count as a second and quit."""
        if self.is_interrupted():
            self._interrupts_handled += 1
            self._signals.received.discard(SIGINT)

    def write_exit_status(self, status: str) -> None:
        if self._barrier.rank == 0:
            self._status_file.write(status)

    def _await_first_heartbeats(self) -> None:
        """Wait until every rank has sent its first heartbeat."""
        lost = TrainingError("a rank ended or froze just after it had joined the job.")
        timeout = 60 * self.config.cluster.distributed_timeout_minutes
        if failure := self._barrier.wait(timeout=timeout, give_up=lambda: lost):
            raise failure

    def _report_failure(self, error: Exception) -> None:
        """Print the job's first failure once, and raise it if it is not `error` itself."""
        if (
            (failure := self._heartbeat.failure)
            and failure.is_hang
            and self._tracker.status().writing
        ):
            exit_now(self._await_failure().to_error().exit_code)  # Python would wait for the writer
        self._watchdog.unwinding = True
        explained = explain_out_of_memory(error, self.config, self._device)
        if self._single_rank:
            self._status_file.write_failure(explained)
        elif _is_lost_connection(explained) or self._tracker.status().phase.startswith(CONNECTING):
            fallback = job_failure.from_exception(explained, self._tracker.status())
            self._heartbeat.report_blocked(fallback)
            explained = self._await_failure().to_error()
        else:
            self._heartbeat.report_error(explained)
            self._await_failure()
            mark_reported(explained)
        if explained is not error:
            raise explained from error

    def _await_failure(self) -> JobFailure:
        self._heartbeat.reported.wait()
        assert self._heartbeat.failure is not None
        return self._heartbeat.failure

    def _on_failure(self, failure: JobFailure, is_reporter: bool) -> None:
        error = self._barrier.failure = failure.to_error()
        if is_reporter:
            print_stderr(f"error: {failure.message}\n{failure.stack}".rstrip())
            self._status_file.write_failure(error)
        if failure.is_hang and self._device.type == "cuda" and not self._single_rank:
            # NCCL dumps its flight recorder only at its own timeout, and the job exits before that.
            run_with_timeout(lambda: _dump_flight_recorder(self._barrier.rank), 2)

    def _on_signal(self, number: int) -> None:
        """Runs on the watchdog's thread, as soon as the signal arrives."""
        self._interrupts_seen += number == SIGINT
        unhandled = self._interrupts_seen - self._interrupts_handled
        if number == SIGTERM and unhandled > 0 and dist.is_torchelastic_launched():
            exit_now(128 + SIGINT)  # this is how torchrun passes on a second Ctrl-C
        elif number == SIGTERM and self._fatal_sigterm:
            self._heartbeat.report_blocked(job_failure.from_sigterm(self._tracker.status()))
        elif number == SIGTERM:
            self._heartbeat.report_sigterm()
        elif number == SIGINT and unhandled == 1:
            if self._barrier.rank == 0 and self.announces_interrupt:
                print_stderr("stopping at the end of a step; press Ctrl-C again to quit at once")
        elif number == SIGINT and unhandled > 1 and self._owns_process:
            exit_now(128 + SIGINT)


def _is_lost_connection(error: Exception) -> bool:
    """Whether communication failed. gloo raises a plain RuntimeError, so check where it did."""
    if isinstance(error, dist.DistError):
        return True
    frames = traceback.extract_tb(error.__traceback__)
    places = (group.__file__, str(Path(dist.__file__).parent))
    return type(error) is RuntimeError and bool(frames) and frames[-1].filename.startswith(places)


def _dump_flight_recorder(rank: int) -> None:
    prefix = os.environ.get("TORCH_FR_DUMP_TEMP_FILE")
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace", None)
    if prefix and dump:
        with suppress(OSError):
            Path(f"{prefix}{rank}").write_bytes(dump())
